//! What a message that has passed the broker tells the history. No I/O.

use roost_client::Message;
use roost_proto::{
    Blob, Dropped, Encoding, Incarnation, Name, Reply, Request, Route, Topic, property,
};
use roost_store::clock::{Now, Stamp};
use serde::{Deserialize, Serialize};

use super::standing::Copy;
use crate::broker::CopyKey;

/// Longer Correlation Data is not kept, so the fleet service's own word on such a job comes without it.
const MAX_CORRELATION_BYTES: usize = 1_024;

/// How the sender of a job wants to be answered. It is stored as CBOR.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ReplyFormat {
    cbor: bool,
    correlation: Option<Blob>,
}

impl ReplyFormat {
    /// A reply under the fleet service's own name.
    pub(super) fn message(self, sender: &Name, reply: &Reply) -> Message {
        let encoding = if self.cbor {
            Encoding::Cbor
        } else {
            Encoding::Json
        };
        Message {
            correlation: self.correlation.map(|data| data.0.into()),
            ..Message::encoded(Topic::reply(sender, &Name::fleet()), encoding, reply)
        }
    }
}

/// A command as the fleet service saw it pass.
#[derive(Clone, Debug)]
pub(super) struct Sighting {
    pub(super) route: Route,
    pub(super) incarnation: Option<Incarnation>,
    pub(super) request: Request,
    /// Its id was made up for this send.
    pub(super) is_fresh: bool,
    pub(super) deadline: Stamp,
    pub(super) copy: Copy,
    pub(super) format: ReplyFormat,
}

/// What a box has said of a command.
#[derive(Clone, Debug)]
pub(crate) struct Report {
    pub(crate) sender: Name,
    pub(crate) incarnation: Option<Incarnation>,
    pub(crate) agent: Name,
    pub(crate) reply: Reply,
}

#[derive(Clone, Debug)]
pub(super) enum Entry {
    Command(Sighting),
    /// The broker has refused a command for this reason, and never queued it.
    Refusal(Sighting, String),
    /// The broker has given up a queued copy.
    Dropped(Sighting, Dropped),
    Reply(Report),
}

impl Entry {
    /// The notices under `roost/dropped/` count only if they can be the broker's own.
    pub(super) fn read(
        topic: Topic,
        message: &Message,
        trusts_notices: bool,
        now: &Now,
    ) -> Option<Self> {
        match topic {
            Topic::Command(route) if !route.sender.is_fleet() => {
                Some(Self::Command(sighting(route, message, now)))
            }
            Topic::Dropped(why, route) if trusts_notices && !route.sender.is_fleet() => {
                let sighting = sighting(route, message, now);
                // The broker adds its reason last, and only to a command that it never queued. A copy there is the
                // sender's invention.
                Some(match message.user_properties.last() {
                    Some((key, reason)) if key == property::REASON && why == Dropped::Refused => {
                        Self::Refusal(sighting, reason.clone())
                    }
                    _ => Self::Dropped(sighting, why),
                })
            }
            Topic::Reply { sender, agent } if !agent.is_fleet() => {
                report(sender, agent, message).map(Self::Reply)
            }
            _ => None,
        }
    }
}

fn sighting(route: Route, message: &Message, now: &Now) -> Sighting {
    let key = message
        .user_property(property::COPY)
        .and_then(|key| key.parse().ok())
        .map(CopyKey);
    let correlation = message
        .correlation
        .as_ref()
        .filter(|data| data.len() <= MAX_CORRELATION_BYTES);
    Sighting {
        request: Request::read(&route.action, message.encoding(), &message.payload),
        route,
        incarnation: message.incarnation(),
        is_fresh: message.user_property(property::FRESH).is_some(),
        deadline: now.after(message.ttl().left()),
        copy: key.map_or(Copy::Untracked, Copy::Queued),
        format: ReplyFormat {
            cbor: message.encoding() == Encoding::Cbor,
            correlation: correlation.map(|data| Blob(data.to_vec())),
        },
    }
}

fn report(recipient: Name, agent: Name, message: &Message) -> Option<Report> {
    let reply = message.encoding().decode(&message.payload).ok()?;
    // A box tells the fleet service itself that a command runs, where its sender has not asked.
    let named = message
        .user_property(property::SENDER)
        .filter(|_| recipient.is_fleet());
    let Some(sender) = named.and_then(Name::exact) else {
        return Some(Report {
            sender: recipient,
            incarnation: message.incarnation(),
            agent,
            reply,
        });
    };
    let incarnation = message
        .user_property(property::SENDERS_LOGIN)
        .and_then(|text| text.parse().ok());
    Some(Report {
        sender,
        incarnation,
        agent,
        reply,
    })
}
