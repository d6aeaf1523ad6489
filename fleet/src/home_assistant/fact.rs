//! The facts under `roost/status/<name>/`.

use roost_proto::{Name, Topic};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fact {
    /// `ON` with each heartbeat, never retained. `OFF`, retained, while the box is down.
    Online,
    Boot,
    Queued,
    Last,
    /// A JSON object with the list `problems`, which may be empty.
    Problem,
    /// Nobody publishes this, and Home Assistant may not.
    Gone,
}

impl Fact {
    pub(super) fn key(self) -> &'static str {
        match self {
            Self::Online => "online",
            Self::Boot => "boot",
            Self::Queued => "queued",
            Self::Last => "last",
            Self::Problem => "problem",
            Self::Gone => "gone",
        }
    }

    pub(crate) fn topic(self, name: &Name) -> String {
        Topic::Status {
            name: name.clone(),
            fact: Name::known(self.key()),
        }
        .to_string()
    }
}
