//! The parts of the fleet service. Each keeps its state to itself, and uses only those before it.

use std::sync::Arc;

use anyhow::Result;
use roost_client::Awaited;
use tokio::sync::Semaphore;

use crate::{
    boxes::Boxes,
    enrolment::Enrolment,
    files::Spool,
    jobs::{Jobs, RecorderInbox},
    link::Link,
    store::Store,
};

/// So many pieces of files are in memory at most, however many boxes ask. One login works on eight requests at most.
const MAX_PIECES: usize = 16;

pub(crate) struct Parts {
    pub(crate) link: Link,
    pub(crate) store: Store,
    pub(crate) boxes: Arc<Boxes>,
    pub(crate) jobs: Arc<Jobs>,
    pub(crate) awaited: Awaited,
    pub(crate) spool: Arc<Spool>,
    pub(crate) room_for_pieces: Semaphore,
    pub(crate) enrolment: Enrolment,
}

impl Parts {
    pub(crate) async fn load(
        link: Link,
        store: Store,
        spool: Spool,
        recorder: RecorderInbox,
    ) -> Result<Self> {
        let boxes = Arc::new(Boxes::load(link.clone(), store.clone()).await?);
        let jobs =
            Arc::new(Jobs::load(link.clone(), store.clone(), boxes.clone(), recorder).await?);
        let enrolment = Enrolment::new(link.clone(), store.clone(), boxes.clone(), jobs.clone());
        Ok(Self {
            awaited: Awaited::new(link.client().clone()),
            link,
            store,
            boxes,
            jobs,
            spool: spool.into(),
            room_for_pieces: Semaphore::new(MAX_PIECES),
            enrolment,
        })
    }
}
