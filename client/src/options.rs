//! How a client connects.

use std::time::Duration;

use roost_proto::needs::{Component, Interest};

use crate::{Message, Profile};

#[derive(Clone, Debug)]
pub struct Options {
    pub profile: Profile,
    /// Keeps a session that never expires, under the login's name as the client id.
    pub persistent: bool,
    /// Stored retained messages are not asked for.
    pub subscriptions: Vec<Interest>,
    pub will: Option<Message>,
    /// How many QoS 1 messages the broker may send ahead of their acknowledgements.
    pub window: u16,
    pub keep_alive: Duration,
    /// The size of the socket's send buffer. A small one keeps an upload from filling a slow link's queues.
    pub send_buffer: Option<u32>,
}

impl Options {
    pub fn new(profile: Profile) -> Self {
        let keep_alive = Duration::from_secs(15);
        Self {
            profile,
            persistent: false,
            subscriptions: Vec::new(),
            will: None,
            window: 256,
            keep_alive,
            send_buffer: None,
        }
    }

    /// The session and subscriptions that `ctl acl check` expects of this component.
    pub fn of(component: Component, profile: Profile) -> Self {
        let subscriptions = component.subscriptions(&profile.name);
        Self {
            persistent: component.is_persistent(),
            subscriptions,
            ..Self::new(profile)
        }
    }
}
