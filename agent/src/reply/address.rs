//! Where replies go.

use roost_client::Message;
use roost_proto::{Blob, Encoding, Incarnation, Name, Reply, Topic, property};
use serde::{Deserialize, Serialize};

/// Where and how one sender of a command wants its replies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplyTo {
    pub(crate) topic: String,
    pub(crate) cbor: bool,
    pub(crate) correlation: Option<Blob>,
    pub(crate) progress: bool,
    /// Of its login. The broker keeps the replies from a later login of that name.
    #[serde(default)]
    pub(crate) incarnation: Option<Incarnation>,
    /// Set if it has asked after the command had finished: when that was, or empty.
    #[serde(default)]
    pub(crate) earlier: Option<String>,
}

impl ReplyTo {
    /// One that takes the defaults.
    pub(crate) fn plain(sender: &Name, agent: &Name) -> Self {
        Self {
            topic: Topic::reply(sender, agent).to_string(),
            cbor: false,
            correlation: None,
            progress: false,
            incarnation: None,
            earlier: None,
        }
    }

    /// As it is after the box has joined under another name.
    pub(crate) fn is_for_another_box_than(&self, name: &Name) -> bool {
        matches!(Topic::parse(&self.topic), Some(Topic::Reply { agent, .. }) if agent != *name)
    }

    pub(crate) fn message(&self, reply: &Reply) -> Message {
        let encoding = if self.cbor {
            Encoding::Cbor
        } else {
            Encoding::Json
        };
        Message {
            correlation: self.correlation.clone().map(|data| data.0.into()),
            ..Message::encoded(&self.topic, encoding, reply)
        }
        .with_property(property::LOGIN, self.incarnation.as_ref())
        .with_property(property::EARLIER, self.earlier.as_ref())
    }
}
