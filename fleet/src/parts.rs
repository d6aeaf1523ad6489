//! The parts of the fleet service. Each keeps its state to itself, and uses only those before it.

use std::sync::Arc;

use anyhow::Result;

use crate::{
    boxes::Boxes,
    enrolment::Enrolment,
    jobs::{Jobs, Peeks, RecorderInbox},
    link::Link,
    store::Store,
};

pub(crate) struct Parts {
    pub(crate) link: Link,
    pub(crate) store: Store,
    pub(crate) boxes: Arc<Boxes>,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) peeks: Peeks,
    pub(crate) enrolment: Enrolment,
}

impl Parts {
    pub(crate) async fn load(link: Link, store: Store, recorder: RecorderInbox) -> Result<Self> {
        let boxes = Arc::new(Boxes::load(link.clone(), store.clone()).await?);
        let jobs =
            Arc::new(Jobs::load(link.clone(), store.clone(), boxes.clone(), recorder).await?);
        let enrolment = Enrolment::new(link.clone(), store.clone(), boxes.clone(), jobs.clone());
        Ok(Self {
            link,
            store,
            boxes,
            jobs,
            peeks: Peeks::default(),
            enrolment,
        })
    }
}
