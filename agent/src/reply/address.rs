//! Where replies go.

use roost_client::Message;
use roost_proto::{
    Blob, Encoding, Incarnation, Name, Reply, Route, Topic,
    live::{Answer, Follow},
    property,
};
use roost_text::quoted;
use serde::{Deserialize, Serialize};

/// Where and how one sender of a command wants its replies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ReplyTo {
    pub(crate) topic: String,
    pub(crate) cbor: bool,
    pub(crate) correlation: Option<Blob>,
    pub(crate) progress: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) follow: Option<Follow>,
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
            follow: None,
            incarnation: None,
            earlier: None,
        }
    }

    /// Where a message asks to be answered. With a Response Topic that is not its sender's, that is the default one, and
    /// the second part says why it must be refused.
    pub(crate) fn of(route: &Route, message: &Message) -> (Self, Option<String>) {
        let mut address = Self {
            cbor: message.encoding() == Encoding::Cbor,
            correlation: message.correlation.as_ref().map(|data| Blob(data.to_vec())),
            follow: message
                .user_property(property::FOLLOW)
                .and_then(Follow::named),
            incarnation: message.incarnation(),
            ..Self::plain(&route.sender, &route.agent)
        };
        let mut objection = None;
        match &message.response_topic {
            Some(topic) if route.reply_topic().is_branch_of(topic) => {
                address.topic.clone_from(topic)
            }
            Some(topic) => {
                objection = Some(format!(
                    "the Response Topic {} is not at or below {}",
                    quoted(topic),
                    address.topic
                ))
            }
            None => {}
        }
        (address, objection)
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
        let follow = self.follow.filter(|_| !reply.status.is_final());
        self.carrying(encoding, reply)
            .with_property(property::EARLIER, self.earlier.as_ref())
            .with_property(property::FOLLOW, follow.map(Follow::as_str))
    }

    pub(crate) fn live_message(&self, answer: &Answer) -> Message {
        self.carrying(Encoding::Cbor, answer).live()
    }

    fn carrying(&self, encoding: Encoding, payload: &impl Serialize) -> Message {
        Message {
            correlation: self.correlation.clone().map(|data| data.0.into()),
            ..Message::encoded(&self.topic, encoding, payload)
        }
        .with_property(property::LOGIN, self.incarnation.as_ref())
    }
}
