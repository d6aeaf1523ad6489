//! Every topic that Roost builds or parses.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Name;

/// Every box's heartbeat.
pub const HEARTBEATS: &str = "roost/control/heartbeat/+";
/// Every command.
pub const COMMANDS: &str = "roost/cmd/#";
/// Every reply.
pub const REPLIES: &str = "roost/reply/#";
/// Every request to the fleet service.
pub const REQUESTS: &str = "roost/fleet/#";
/// The start of those with the verb `files`.
pub const FILE_REQUESTS: &str = "roost/fleet/files/";
/// Every notice of a dropped command.
pub const DROPPED: &str = "roost/dropped/#";
/// Where Home Assistant says that it has started.
pub const HOME_ASSISTANT_STATUS: &str = "homeassistant/status";

/// All that is Roost's own, other than its discovery topics.
pub const ROOST: &str = "roost/#";
/// The discovery configs of every box.
pub const DISCOVERY: &str = "homeassistant/device/roost/#";

/// The commands of one agent.
pub fn commands_for(agent: &Name) -> String {
    format!("roost/cmd/{agent}/#")
}

/// The measurements of one login.
pub fn telemetry_of(login: &str) -> String {
    format!("roost/telemetry/{login}/#")
}

/// The replies to one sender, from every agent.
pub fn replies_to(sender: &Name) -> String {
    format!("roost/reply/{sender}/#")
}

/// The fleet service's replies to one sender.
pub fn fleet_replies_to(sender: &Name) -> String {
    format!("roost/reply/{sender}/fleet/#")
}

/// The agent's level of any topic in the command tree, well-formed or not.
pub fn addressee(topic: &str) -> Option<&str> {
    topic.strip_prefix("roost/cmd/")?.split('/').next()
}

/// The sender's level of any topic in the reply tree.
pub fn reply_recipient(topic: &str) -> Option<&str> {
    topic.strip_prefix("roost/reply/")?.split('/').next()
}

/// Who asks whom to do what. All three stand in the topic, so the ACL judges them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub agent: Name,
    pub action: Name,
    pub sender: Name,
}

impl Route {
    /// Where the reply goes if the command names no Response Topic.
    pub fn reply_topic(&self) -> Topic {
        Topic::Reply {
            sender: self.sender.clone(),
            agent: self.agent.clone(),
        }
    }
}

/// Why the broker gave up a command that it never sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dropped {
    Expired,
    Withdrawn,
    /// Its agent, its sender or a grant was removed.
    Revoked,
    /// It was never accepted, or was pushed out of a full queue.
    Refused,
    /// Its stored copy has changed on disk. Only its agent and the number of the copy can be relied on.
    Damaged,
}

impl Dropped {
    const ALL: [Self; 5] = [
        Self::Expired,
        Self::Withdrawn,
        Self::Revoked,
        Self::Refused,
        Self::Damaged,
    ];
    fn level(self) -> &'static str {
        match self {
            Self::Expired => "expired",
            Self::Withdrawn => "withdrawn",
            Self::Revoked => "revoked",
            Self::Refused => "refused",
            Self::Damaged => "damaged",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Topic {
    Heartbeat(Name),
    Clock,
    Command(Route),
    /// Also stands for any topic below this one.
    Reply {
        sender: Name,
        agent: Name,
    },
    Request {
        verb: Name,
        sender: Name,
    },
    /// The broker's notice to the fleet service. It carries the command as it was sent.
    Dropped(Dropped, Route),
    Status {
        name: Name,
        fact: Name,
    },
    Telemetry {
        name: Name,
        quantity: Name,
    },
    Discovery(Name),
}

impl Topic {
    /// The branch on which `agent` answers `sender`.
    pub fn reply(sender: &Name, agent: &Name) -> Self {
        Self::Reply {
            sender: sender.clone(),
            agent: agent.clone(),
        }
    }

    /// Reads a topic that Roost's programs receive.
    pub fn parse(topic: &str) -> Option<Self> {
        let name = Name::exact;
        let route = |agent, action, sender| {
            Some(Route {
                agent: name(agent)?,
                action: name(action)?,
                sender: name(sender)?,
            })
        };
        // One level more than the longest form, so that a longer topic matches none but a reply's.
        let levels: Vec<&str> = topic.strip_prefix("roost/")?.splitn(6, '/').collect();
        Some(match levels[..] {
            ["control", "heartbeat", who] => Self::Heartbeat(name(who)?),
            ["control", "clock"] => Self::Clock,
            ["cmd", agent, action, sender] => Self::Command(route(agent, action, sender)?),
            ["reply", sender, agent, ..] => Self::Reply {
                sender: name(sender)?,
                agent: name(agent)?,
            },
            ["fleet", verb, sender] => Self::Request {
                verb: name(verb)?,
                sender: name(sender)?,
            },
            ["dropped", why, agent, action, sender] => Self::Dropped(
                Dropped::ALL
                    .into_iter()
                    .find(|known| known.level() == why)?,
                route(agent, action, sender)?,
            ),
            _ => return None,
        })
    }

    /// Whether `topic` can be published on, and is this reply branch or lies below it.
    pub fn is_branch_of(&self, topic: &str) -> bool {
        crate::filter::is_topic(topic) && Self::parse(topic).as_ref() == Some(self)
    }
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Heartbeat(name) => write!(f, "roost/control/heartbeat/{name}"),
            Self::Clock => write!(f, "roost/control/clock"),
            Self::Command(Route {
                agent,
                action,
                sender,
            }) => {
                write!(f, "roost/cmd/{agent}/{action}/{sender}")
            }
            Self::Reply { sender, agent } => write!(f, "roost/reply/{sender}/{agent}"),
            Self::Request { verb, sender } => write!(f, "roost/fleet/{verb}/{sender}"),
            Self::Dropped(
                why,
                Route {
                    agent,
                    action,
                    sender,
                },
            ) => {
                write!(f, "roost/dropped/{}/{agent}/{action}/{sender}", why.level())
            }
            Self::Status { name, fact } => write!(f, "roost/status/{name}/{fact}"),
            Self::Telemetry { name, quantity } => write!(f, "roost/telemetry/{name}/{quantity}"),
            Self::Discovery(name) => write!(f, "homeassistant/device/roost/{name}/config"),
        }
    }
}

/// Topics whose readers trust them to come from one login: what they carry, a filter for them, and the level that
/// names the login. Without such a level they come from the fleet service or the broker alone.
pub const SPOKEN_FOR: [(&str, &str, Option<usize>); 8] = [
    ("heartbeat", HEARTBEATS, Some(3)),
    ("telemetry", "roost/telemetry/+/#", Some(2)),
    ("command", "roost/cmd/+/+/+", Some(4)),
    ("reply", "roost/reply/+/+/#", Some(3)),
    ("fleet request", "roost/fleet/+/+", Some(3)),
    ("clock", "roost/control/clock", None),
    ("status", "roost/status/#", None),
    ("notice of a dropped command", DROPPED, None),
];

/// Topics that are for two logins only: what they carry, a filter for them, and the levels that name the two.
pub const PRIVATE: [(&str, &str, [usize; 2]); 3] = [
    ("commands", "roost/cmd/+/+/+", [2, 4]),
    ("replies", "roost/reply/+/+/#", [2, 3]),
    (
        "commands that were dropped",
        "roost/dropped/+/+/+/+",
        [3, 5],
    ),
];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_built_topic_parses_back() {
        let [pi, ana, ping] = ["pi1", "ana", "ping"].map(Name::known);
        let route = Route {
            agent: pi.clone(),
            action: ping.clone(),
            sender: ana.clone(),
        };
        for topic in [
            Topic::Heartbeat(pi.clone()),
            Topic::Clock,
            Topic::Command(route.clone()),
            Topic::reply(&ana, &pi),
            Topic::Request {
                verb: ping,
                sender: ana,
            },
            Topic::Dropped(Dropped::Revoked, route),
        ] {
            assert_eq!(Topic::parse(&topic.to_string()), Some(topic));
        }
    }

    #[test]
    fn a_response_topic_must_lie_in_its_own_branch() {
        let branch = Topic::reply(&Name::known("ana"), &Name::known("pi1"));
        assert!(branch.is_branch_of("roost/reply/ana/pi1"));
        assert!(branch.is_branch_of("roost/reply/ana/pi1/a/B/c/d/e"));
        for other in [
            "roost/reply/ana/pi10",
            "roost/reply/bob/pi1",
            "roost/reply/ana/pi1/#",
            "roost/cmd/ana/pi1",
        ] {
            assert!(!branch.is_branch_of(other), "{other}");
        }
    }
}
