//! What each of Roost's programs publishes and subscribes to.
//!
//! The programs take their subscriptions from here, and `ctl acl check` holds a rules file against the same lists.

use crate::{
    Name, Route, Topic, builtin, topic,
    verbs::{self, Verb},
};

/// One subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interest {
    pub filter: String,
    /// QoS 1, not 0.
    pub confirmed: bool,
    /// Leaves out what the subscriber itself publishes.
    pub no_local: bool,
}

impl Interest {
    /// At QoS 0, so that it is never queued and reaches no disk.
    pub fn live(filter: impl ToString) -> Self {
        Self {
            filter: filter.to_string(),
            confirmed: false,
            no_local: false,
        }
    }

    pub fn confirmed(filter: impl ToString) -> Self {
        Self {
            confirmed: true,
            ..Self::live(filter)
        }
    }
}

/// A program, or a use of one, that has a shipped role of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Component {
    Agent,
    Sensor,
    Operator,
    Admin,
    Fleet,
    Joiner,
}

impl Component {
    pub const ALL: [Self; 6] = [
        Self::Agent,
        Self::Sensor,
        Self::Operator,
        Self::Admin,
        Self::Fleet,
        Self::Joiner,
    ];

    pub fn role(self) -> Name {
        Name::known(match self {
            Self::Agent => "agent",
            Self::Sensor => "sensor",
            Self::Operator => "operator",
            Self::Admin => "admin",
            Self::Fleet => "fleet",
            Self::Joiner => "joiner",
        })
    }

    /// Whether its session must outlast its connection.
    pub fn is_persistent(self) -> bool {
        matches!(self, Self::Agent | Self::Fleet)
    }

    pub fn subscriptions(self, id: &Name) -> Vec<Interest> {
        let clock = Interest::live(Topic::Clock);
        let heartbeats = Interest::live(topic::HEARTBEATS);
        let from_others = |filter| Interest {
            no_local: true,
            ..Interest::confirmed(filter)
        };
        match self {
            Self::Agent => vec![Interest::confirmed(topic::commands_for(id)), clock],
            Self::Sensor => vec![clock],
            Self::Operator | Self::Admin => {
                vec![Interest::confirmed(topic::replies_to(id)), heartbeats]
            }
            Self::Joiner => vec![Interest::confirmed(topic::fleet_replies_to(id))],
            Self::Fleet => vec![
                from_others(topic::COMMANDS),
                from_others(topic::REPLIES),
                Interest::confirmed(topic::DROPPED),
                Interest::confirmed(sync_topic()),
                Interest::live(topic::REQUESTS),
                Interest::live(topic::HOME_ASSISTANT_STATUS),
                heartbeats,
            ],
        }
    }

    /// One example of each topic that it publishes on, with whether it sets the retain flag there.
    pub fn publications(self, id: &Name) -> Vec<(Topic, bool)> {
        let other = || Name::known("any");
        let request = |verb| {
            (
                Topic::Request {
                    verb: Name::known(verb),
                    sender: id.clone(),
                },
                false,
            )
        };
        let command = |action| {
            (
                Topic::Command(Route {
                    agent: other(),
                    action,
                    sender: id.clone(),
                }),
                false,
            )
        };
        let heartbeat = (Topic::Heartbeat(id.clone()), false);
        let reply = (Topic::reply(&other(), id), false);
        match self {
            Self::Agent => vec![heartbeat, reply],
            Self::Sensor => {
                vec![
                    heartbeat,
                    (
                        Topic::Telemetry {
                            name: id.clone(),
                            quantity: other(),
                        },
                        false,
                    ),
                ]
            }
            Self::Operator => OPERATOR_VERBS
                .map(request)
                .into_iter()
                .chain([command(Name::known(builtin::PING))])
                .collect(),
            Self::Admin => Self::Operator
                .publications(id)
                .into_iter()
                .chain(ADMIN_VERBS.map(request))
                .collect(),
            Self::Joiner => vec![request(verbs::Join::NAME)],
            Self::Fleet => vec![
                reply,
                (sync_topic(), false),
                command(Name::known(builtin::INFO)),
                command(Name::known(builtin::CANCEL)),
                (Topic::Clock, false),
                (
                    Topic::Status {
                        name: other(),
                        fact: other(),
                    },
                    true,
                ),
                (Topic::Discovery(other()), true),
            ],
        }
    }
}

pub fn sync_topic() -> Topic {
    Topic::Request {
        verb: Name::known(verbs::SYNC),
        sender: Name::fleet(),
    }
}

/// The requests that an operator needs. They give no power over other logins, and nor does `files`.
pub const OPERATOR_VERBS: [&str; 6] = {
    use verbs::*;
    [
        Agents::NAME,
        Resolve::NAME,
        Actions::NAME,
        Jobs::NAME,
        Cancel::NAME,
        Run::NAME,
    ]
};

const ADMIN_VERBS: [&str; 18] = {
    use verbs::*;
    [
        ALL_JOBS,
        Tag::NAME,
        Rules::NAME,
        Denials::NAME,
        Users::NAME,
        UserAdd::NAME,
        UserPasswd::NAME,
        UserRole::NAME,
        UserRemove::NAME,
        Rename::NAME,
        Reload::NAME,
        ClearRetained::NAME,
        Clients::NAME,
        Enroll::NAME,
        Tokens::NAME,
        Revoke::NAME,
        CourierPack::NAME,
        CourierUnpack::NAME,
    ]
};
