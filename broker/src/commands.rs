//! Roost's rules for commands, as the MQTT server's policy.
//!
//! A command is addressed to its box, has a deadline, and names its sender's login. The fleet service is the witness,
//! and is told of each command that will never run. Live messages are stored for nobody, and pass the witness by.

mod barred;
mod deadlines;
mod notices;

use std::time::Duration;

use foldhash::HashMap;
use rmqtt_codec::types::QoS;
use roost_acl::{Directory, Role};
use roost_fleet::KnownCommand;
use roost_proto::{
    Encoding, LoginName, MAX_COMMAND_BYTES, Name, Request, Route, Topic, Ttl, live, property,
    topic,
    verbs::{UserRemove, Verb},
};
use roost_store::clock::Now;
use tokio::sync::watch;

use self::{barred::Barred, deadlines::Deadlines};
use crate::mqtt::{
    Code, Deadline, Envelope, Fault, Loss, Message, Pace, Policy, Publication, Routing, RowId,
    Treatment,
};

/// What the fleet service tells the policy. Clones share it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Briefing {
    pub(crate) deadlines: Deadlines,
    pub(crate) barred: Barred,
}

pub(crate) struct Commands {
    directory: watch::Receiver<Directory>,
    briefing: Briefing,
    /// Limits the refused commands of each login that enter the job history.
    refusals: HashMap<LoginName, Pace>,
}

impl Commands {
    pub(crate) fn new(directory: watch::Receiver<Directory>, briefing: Briefing) -> Self {
        Self {
            directory,
            briefing,
            refusals: HashMap::default(),
        }
    }

    /// Empty for a name that is no login.
    fn incarnation_of(&self, login: &str) -> String {
        let directory = self.directory.borrow();
        let incarnation = directory
            .logins
            .get(login)
            .and_then(|login| login.incarnation.as_deref());
        incarnation.unwrap_or_default().into()
    }

    /// The reply to a command of a removed login is not for a new login of that name.
    fn route_other(&self, publication: &mut Publication) -> Routing {
        let message = &publication.message;
        if message.topic.starts_with(topic::FILE_REQUESTS) {
            publication.qos = QoS::AtMostOnce;
            return Routing::Bulk;
        }
        let Some(sender) = topic::reply_recipient(&message.topic) else {
            return Routing::Plain;
        };
        let is_live = is_live(message);
        if is_live {
            publication.qos = QoS::AtMostOnce;
        }
        let incarnation = message.user_property(property::LOGIN);
        if incarnation.is_some_and(|it| it != self.incarnation_of(sender)) {
            Routing::HiddenFrom(sender.into())
        } else if is_live && *sender != *Name::fleet() {
            Routing::HiddenFrom(Name::fleet().to_string())
        } else if is_live {
            Routing::Bulk
        } else {
            Routing::Plain
        }
    }

    /// What passes the history by must be nothing that any agent would run.
    fn route_ask(&self, publication: &mut Publication, route: &Route) -> Result<Routing, Fault> {
        let message = &publication.message;
        let is_ask = message.size() <= live::MAX_ASK_BYTES
            && Encoding::Cbor.decode::<live::Ask>(&message.payload).is_ok();
        // The fleet service also sends pieces of files.
        if !is_ask && !route.sender.is_fleet() {
            let reason = "a live message to a box is `read`, `leave`, `peek` or `compare`, in CBOR, of at most 8 KiB";
            return Err(Fault::new(Code::NotAuthorized, reason));
        }
        let incarnation = self.incarnation_of(&route.sender);
        publication.message = message.with_user_properties(&[(property::LOGIN, &*incarnation)]);
        publication.qos = QoS::AtMostOnce;
        Ok(Routing::HiddenFrom(Name::fleet().to_string()))
    }

    /// Gives a command its deadline, and its sender's incarnation.
    fn stamp(&self, command: &Message, route: &Route, now: &Now) -> Message {
        let expiry = command
            .expires
            .left_s(now)
            .map(|seconds| Duration::from_secs(seconds.into()));
        let ttl = Ttl::read(expiry, command.user_property(property::TTL))
            .under(self.briefing.deadlines.of(route));
        let stamps = [
            (property::TTL, &*ttl.property()),
            (property::LOGIN, &*self.incarnation_of(&route.sender)),
        ];
        let expires = Deadline::after(now, Some(ttl.left().as_secs() as u32));
        Message {
            expires,
            ..command.with_user_properties(&stamps)
        }
    }
}

impl Policy for Commands {
    fn treatment(&self, login: &LoginName, role: &Role) -> Treatment {
        if login.is_fleet() {
            Treatment::Witness
        } else if role.takes_commands()
            && let Some(agent) = login.as_name()
        {
            Treatment::Addressee {
                filter: topic::commands_for(&agent),
            }
        } else {
            Treatment::Ordinary
        }
    }

    fn is_admin(&self, login: &LoginName, role: &Role) -> bool {
        role.allows_verb(login, UserRemove::NAME)
    }

    fn greeting(&self, login: &LoginName) -> Option<(&'static str, String)> {
        Some((property::LOGIN, self.incarnation_of(login)))
    }

    fn renaming_property(&self) -> Option<&'static str> {
        Some(property::RENAMED)
    }

    fn admit(&self, publication: &mut Publication, now: &Now) -> Result<Routing, Fault> {
        if topic::addressee(&publication.message.topic).is_none() {
            return Ok(self.route_other(publication));
        }
        let Some(route) = route_of(&publication.message.topic) else {
            let reason = "a command's topic is roost/cmd/<agent>/<action>/<sender>, in lower case";
            return Err(Fault::new(Code::BadTopic, reason));
        };
        if publication.retain {
            return Err(Fault::new(
                Code::NotAuthorized,
                "a command cannot be retained",
            ));
        }
        if is_live(&publication.message) {
            return self.route_ask(publication, &route);
        }
        publication.message = self.stamp(&publication.message, &route, now);
        // At QoS 0 a command for a box that is away would vanish.
        publication.qos = publication.qos.max(QoS::AtLeastOnce);
        if self.briefing.barred.has(
            &route,
            || read_request(&route, &publication.message),
            now.uptime(),
        ) {
            // The fleet service answers it with the outcome that it has.
            return Ok(Routing::HiddenFrom(route.agent.to_string()));
        }
        self.briefing.barred.check_room(&route, now.uptime())?;
        Ok(Routing::Addressed(envelope(route), no_such_agent))
    }

    fn envelope(&self, topic: &str) -> Option<Envelope> {
        route_of(topic).map(envelope)
    }

    fn for_witness(&self, command: &Message, row: RowId) -> Message {
        notices::with_copy(command, row)
    }

    fn on_lost(
        &self,
        agent: &LoginName,
        row: RowId,
        command: Option<&Message>,
        why: Loss,
    ) -> Option<Message> {
        match command {
            Some(command) => Some(notices::of_loss(
                route_of(&command.topic)?,
                command,
                row,
                why,
            )),
            None => Some(notices::of_damage(&agent.as_name()?, row)),
        }
    }

    fn on_refused(
        &mut self,
        login: &LoginName,
        command: &Message,
        reason: &str,
        now: &Now,
    ) -> Option<Message> {
        let route = route_of(&command.topic).filter(|_| !is_live(command))?;
        let is_for_a_box = self
            .directory
            .borrow()
            .role_of(&route.agent)
            .is_some_and(|role| role.takes_commands());
        if *login != route.sender || command.payload.len() > MAX_COMMAND_BYTES || !is_for_a_box {
            return None;
        }
        let pace = self
            .refusals
            .entry(login.clone())
            .or_insert(Pace::every(100, 100));
        pace.admit(now)?;
        Some(notices::of_refusal(
            route,
            command,
            &self.incarnation_of(login),
            reason,
        ))
    }
}

/// Whether a queued message is a copy of this command.
pub(crate) fn is_copy_of(
    message: &Message,
    KnownCommand { sender, id, .. }: &KnownCommand,
) -> bool {
    let Some(route) = route_of(&message.topic).filter(|route| route.sender == *sender) else {
        return false;
    };
    read_request(&route, message).id.as_ref() == Some(id)
}

fn is_live(message: &Message) -> bool {
    message.user_property(property::LIVE).is_some()
}

fn read_request(route: &Route, command: &Message) -> Request {
    Request::read(
        &route.action,
        Encoding::of(command.content_type()),
        &command.payload,
    )
}

fn route_of(topic: &str) -> Option<Route> {
    topic::addressee(topic)?;
    match Topic::parse(topic)? {
        Topic::Command(route) => Some(route),
        _ => None,
    }
}

fn envelope(route: Route) -> Envelope {
    Envelope {
        addressee: route.agent.into(),
        author: route.sender.into(),
    }
}

fn no_such_agent(agent: &LoginName) -> Fault {
    Fault::new(
        Code::BadTopic,
        format!("no such agent: `{agent}` takes no commands"),
    )
    .hint("`ctl agents` lists the boxes")
}
