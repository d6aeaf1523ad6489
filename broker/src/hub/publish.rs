//! The gate that every PUBLISH passes.

use std::time::Duration;

use bytestring::ByteString;
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{self, Packet, PublishProperties},
};
use roost_acl::{Operation, Role};
use roost_proto::{Name, Topic, Ttl, filter, property, topic};
use roost_text::quoted;

use super::{
    ConnectionId, Hub, SessionId,
    connect::{RECEIVE_MAXIMUM, TOPIC_ALIAS_MAXIMUM},
    route::Routed,
};
use crate::{
    deadline::Deadline,
    message::{self, Message},
    wire::{Code, Fault, Numbered, is_clean_text},
};

/// How many of the publishes that follow in the same read are put to the router together with one that it has not seen.
const LOOK_AHEAD: usize = 32;

#[derive(Clone, Debug)]
pub(super) struct Publication {
    pub(super) message: Message,
    pub(super) qos: QoS,
    pub(super) retain: bool,
    pub(super) origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// `answered`: the client waits for an acknowledgement, so the message can still be refused when its commit fails.
    Client { session: SessionId, answered: bool },
    /// A will, or the notice of a refusal.
    Broker,
    /// The notice of a command that has left a queue. It takes that command's room, so no limit stops it.
    Notice,
}

impl Hub {
    pub(super) fn on_publish(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        publish: Publish,
        following: &[Packet],
    ) -> Result<(), Fault> {
        let Publish { dup, retain, qos, topic, packet_id, payload, properties } = publish;
        let properties = properties.unwrap_or_default();
        if (dup && packet_id.is_none()) || !properties.subscription_ids.is_empty() {
            return Err(Fault::protocol("a PUBLISH has DUP at QoS 0, or a subscription identifier"));
        }
        let topic = self.resolve_alias(id, topic, &properties)?;
        let message = self.read_message(topic, &properties, payload)?;
        let origin = Origin::Client { session, answered: packet_id.is_some() };
        let mut publication = Publication { message, qos, retain, origin };
        self.counts.received += 1;

        let answer = packet_id
            .map(|id| (if qos == QoS::ExactlyOnce { Numbered::PubRec } else { Numbered::PubAck }, id.get()));
        if let Some((kind, packet_id)) = answer {
            let connection = &self.connections[id];
            if kind == Numbered::PubRec
                && let Some(&commit) = self.sessions[session].received.get(&packet_id)
            {
                self.succeed(id, kind, packet_id, Routed { matched: true, commit });
                return Ok(());
            }
            if connection.dialect.v5
                && connection.outbox.unanswered.max(connection.unreleased) >= RECEIVE_MAXIMUM.into()
            {
                return Err(Fault::new(
                    Code::ReceiveMaximumExceeded,
                    "more publishes are unanswered than Receive Maximum allows",
                ));
            }
        }
        match (self.admit(session, &mut publication, following), answer) {
            (Ok(_), None) => {}
            (Ok(mut routed), Some((kind, packet_id))) => {
                if kind == Numbered::PubRec {
                    routed.commit = self.note_received(id, session, packet_id, routed.commit);
                }
                self.succeed(id, kind, packet_id, routed);
            }
            (Err(fault), _) => self.refuse(id, session, &publication, answer, fault)?,
        }
        Ok(())
    }

    fn resolve_alias(
        &mut self,
        id: ConnectionId,
        topic: ByteString,
        properties: &PublishProperties,
    ) -> Result<ByteString, Fault> {
        let aliases = &mut self.connections[id].aliases;
        match properties.topic_alias.map(u16::from) {
            None if topic.is_empty() => Err(Fault::protocol("a PUBLISH has neither a topic nor an alias")),
            None => Ok(topic),
            Some(alias) if alias > TOPIC_ALIAS_MAXIMUM => {
                Err(Fault::new(Code::BadAlias, "a topic alias is above the maximum"))
            }
            Some(alias) if topic.is_empty() => {
                aliases.get(&alias).cloned().ok_or(Fault::protocol("a topic alias has not been set"))
            }
            Some(alias) => {
                // A topic that is past the limit is refused, and so is each use of its alias: a byte more shows that.
                let kept = &topic[..topic.ceil_char_boundary(self.limits.topic_bytes + 1)];
                aliases.insert(alias, kept.into());
                Ok(topic)
            }
        }
    }

    fn read_message(
        &self,
        topic: ByteString,
        properties: &PublishProperties,
        payload: bytes::Bytes,
    ) -> Result<Message, Fault> {
        let user_texts = properties.user_properties.iter().flat_map(|(key, value)| [key, value]);
        let mut texts = properties.content_type.iter().chain(&properties.response_topic).chain(user_texts);
        if !is_clean_text(&topic) || !texts.all(|text| is_clean_text(text)) {
            return Err(Fault::malformed("a topic or property has a control character"));
        } else if !filter::is_topic(&topic) {
            return Err(Fault::new(
                Code::BadTopic,
                format!("{} is not a topic to publish on", quoted(&topic)),
            ));
        } else if properties.response_topic.as_ref().is_some_and(|topic| !filter::is_topic(topic)) {
            return Err(Fault::protocol("a Response Topic is empty or has a wildcard"));
        }
        let expires = Deadline::after(self.clock.now(), properties.message_expiry_interval.map(Into::into));
        Ok(Message { topic, properties: message::pass_through(properties), payload, expires })
    }

    pub(super) fn read_will(&self, will: &v5::LastWill) -> Result<Publication, Fault> {
        let properties = PublishProperties {
            correlation_data: will.correlation_data.clone(),
            content_type: will.content_type.clone(),
            user_properties: will.user_properties.clone(),
            is_utf8_payload: will.is_utf8_payload.unwrap_or(false),
            response_topic: will.response_topic.clone(),
            ..Default::default()
        };
        let message = self.read_message(will.topic.clone(), &properties, will.message.clone())?.detached();
        Ok(Publication { message, qos: will.qos, retain: will.retain, origin: Origin::Broker })
    }

    /// The limits on topics, then the ACL.
    pub(super) fn authorize(
        &mut self,
        login: &Name,
        role: &Role,
        publication: &Publication,
    ) -> Result<(), Fault> {
        let topic = &publication.message.topic;
        if let Some(excess) = self.limits.topic_excess(topic) {
            return Err(Fault::new(Code::BadTopic, excess));
        }
        let attempt = if publication.retain { Operation::Retain } else { Operation::Publish };
        self.denials.judge(login, role, attempt, topic, self.clock.now())
    }

    fn admit(
        &mut self,
        session: SessionId,
        publication: &mut Publication,
        following: &[Packet],
    ) -> Result<Routed, Fault> {
        let (who, topic) = (&self.sessions[session], &publication.message.topic);
        let passes = |topic: &str, retain| {
            self.limits.topic_excess(topic).is_none() && who.role.allows_publish(&who.login, topic, retain)
        };
        if !passes(topic, publication.retain) {
            let (login, role) = (who.login.clone(), who.role.clone());
            self.authorize(&login, &role, publication)?;
        } else if !following.is_empty() && !self.router.knows(topic) {
            // A new filter would void the answers.
            let following = following
                .iter()
                .take(LOOK_AHEAD)
                .take_while(|packet| !matches!(packet, Packet::Subscribe(_)));
            let topics = following.filter_map(|packet| match packet {
                Packet::Publish(next) if filter::is_topic(&next.topic) && passes(&next.topic, false) => {
                    Some(&*next.topic)
                }
                _ => None,
            });
            self.router.learn(&topics.chain([&**topic]).collect::<Vec<_>>());
        }
        self.accept(publication)
    }

    /// Applies what is particular to commands, then routes.
    fn accept(&mut self, publication: &mut Publication) -> Result<Routed, Fault> {
        if topic::addressee(&publication.message.topic).is_none() {
            return self.route(publication, None);
        }
        let Some(Topic::Command(route)) = Topic::parse(&publication.message.topic) else {
            return Err(Fault::new(
                Code::BadTopic,
                "a command's topic is roost/cmd/<agent>/<action>/<sender>, in lower case",
            ));
        };
        if publication.retain {
            return Err(Fault::new(Code::NotAuthorized, "a command cannot be retained"));
        }
        let (message, now) = (&publication.message, self.clock.now());
        let seconds = |count: u32| Duration::from_secs(count.into());
        let own = self.deadlines.get(&route.agent).and_then(|actions| actions.get(&route.action));
        let ttl = Ttl::read(message.expires.left_s(now).map(seconds), message.user_property(property::TTL));
        let ttl = ttl.under(own.copied().map(seconds));
        let stamps =
            [(property::TTL, &*ttl.property()), (property::LOGIN, &*self.incarnation_of(&route.sender))];
        publication.message = message.with_user_properties(&stamps);
        publication.message.expires = Deadline::after(now, Some(ttl.left().as_secs() as u32));
        // At QoS 0 a command for a box that is away would vanish.
        publication.qos = publication.qos.max(QoS::AtLeastOnce);
        self.route(publication, Some(&route))
    }

    /// Publishes the wills and notices that have gathered.
    pub(super) fn publish_own(&mut self) {
        while !self.own_publications.is_empty() {
            for mut publication in std::mem::take(&mut self.own_publications) {
                if let Err(fault) = self.accept(&mut publication) {
                    self.complain(format_args!(
                        "dropped a will or notice on {}: {}",
                        quoted(&publication.message.topic),
                        fault.reason
                    ));
                }
            }
        }
    }
}
