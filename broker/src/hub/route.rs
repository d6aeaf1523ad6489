//! Finding every receiver of a message before any of them gets it, so that its answer can be honest.

use rmqtt_codec::types::QoS;
use roost_acl::WhenFull;
use roost_proto::{Route, property, topic};
use slab::Slab;

use super::{
    Hub, SessionId,
    deliver::Delivery,
    postponed::Waiter,
    publish::{Origin, Publication},
    session::Session,
    subscribe::Subscriber,
};
use crate::{
    message::{Manner, Message},
    store::Commit,
    wire::{Code, Fault},
};

pub(super) struct Target {
    session: SessionId,
    manner: Manner,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Routed {
    pub(super) matched: bool,
    /// What its acknowledgement must wait for.
    pub(super) commit: Commit,
}

/// A session with several matching subscriptions gets the message once, at the highest QoS, with all their identifiers.
fn add(
    targets: &mut Vec<Target>,
    sessions: &mut Slab<Session>,
    subscriber: &Subscriber,
    publication: &Publication,
) {
    let (session, options) = (&mut sessions[subscriber.session], subscriber.options);
    let (qos, retain) = (options.qos.min(publication.qos), options.retain_as_published && publication.retain);
    if targets.get(session.target).is_none_or(|target| target.session != subscriber.session) {
        session.target = targets.len();
        targets.push(Target {
            session: subscriber.session,
            manner: Manner { qos, retain, subscription_ids: Default::default() },
        });
    }
    let manner = &mut targets[session.target].manner;
    (manner.qos, manner.retain) = (manner.qos.max(qos), manner.retain || retain);
    if let Some(id) = options.id {
        manner.subscription_ids.push(id.get());
    }
}

impl Hub {
    pub(super) fn route(
        &mut self,
        publication: &Publication,
        command: Option<&Route>,
    ) -> Result<Routed, Fault> {
        let mut targets = std::mem::take(&mut self.targets);
        self.find_targets(publication, &mut targets);
        self.pass_over_successor(&publication.message, &mut targets);
        if publication.origin == Origin::Broker && command.is_none() {
            self.pass_over_full(publication, &mut targets);
        }
        let routed = self
            .check(publication, command, &targets)
            .map(|()| self.fan_out(publication, command, &mut targets));
        targets.clear();
        self.targets = targets;
        routed
    }

    fn find_targets(&mut self, publication: &Publication, targets: &mut Vec<Target>) {
        let publisher =
            if let Origin::Client { session, .. } = publication.origin { Some(session) } else { None };
        let (sessions, limits, size) = (&mut self.sessions, &self.limits, publication.message.size());
        let mut shared = Vec::new();
        self.router.route(&publication.message.topic, |audience| {
            for (_, subscriber) in &audience.subscribers {
                if !(subscriber.options.no_local && Some(subscriber.session) == publisher) {
                    add(targets, sessions, subscriber, publication);
                }
            }
            // In turn, but a member that is connected and has room comes before one that is not.
            for members in audience.groups.values_mut() {
                let has_room = |member: &Subscriber| !sessions[member.session].queue.is_full(size, limits);
                let ready = members
                    .iter()
                    .position(|member| sessions[member.session].connection.is_some() && has_room(member));
                let chosen = ready.or_else(|| members.iter().position(has_room)).unwrap_or(0);
                shared.push(members[chosen]);
                members.rotate_left(chosen + 1);
            }
        });
        // Each shared subscription delivers a copy of its own, also to a session that gets another.
        for member in shared {
            sessions[member.session].target = usize::MAX;
            add(targets, sessions, &member, publication);
        }
    }

    /// The reply to a command of a removed login is not for a new login of that name.
    fn pass_over_successor(&self, message: &Message, targets: &mut Vec<Target>) {
        if let Some(sender) = topic::reply_recipient(&message.topic)
            && let Some(incarnation) = message.user_property(property::LOGIN)
            && incarnation != self.incarnation_of(sender)
        {
            targets.retain(|target| &*self.sessions[target.session].login != sender);
        }
    }

    fn is_stored(&self, target: &Target) -> bool {
        target.manner.qos != QoS::AtMostOnce && self.sessions[target.session].key.is_some()
    }

    /// Whether the target is a session of the command's agent that can take it.
    fn is_addressee(&self, target: &Target, command: &Route) -> bool {
        let session = &self.sessions[target.session];
        session.login == command.agent
            && (target.manner.qos != QoS::AtMostOnce || session.connection.is_some())
    }

    /// Refuses the message for everybody if anybody who refuses when full has no room for it.
    fn check(
        &self,
        publication: &Publication,
        command: Option<&Route>,
        targets: &[Target],
    ) -> Result<(), Fault> {
        if let Some(command) =
            command.filter(|command| !targets.iter().any(|target| self.is_addressee(target, command)))
        {
            return Err(Fault::new(
                Code::BadTopic,
                format!("no such agent: `{}` takes no commands", command.agent),
            )
            .hint("`ctl agents` lists the boxes"));
        }
        if publication.retain {
            self.retained.check_room(&publication.message, &self.limits)?;
        }
        if publication.qos == QoS::AtMostOnce || publication.origin == Origin::Notice {
            return Ok(());
        }
        // Each stored copy passes through memory, all in one step.
        let further_copies = targets.iter().filter(|target| self.is_stored(target)).count().saturating_sub(1);
        if further_copies as u64 * publication.message.size() as u64 > self.limits.store_bytes / 4 {
            return Err(Fault::new(
                Code::QuotaExceeded,
                "its copies would take over a quarter of limits.store_bytes",
            ));
        }
        targets.iter().try_for_each(|target| self.check_target(publication, target))
    }

    fn check_target(&self, publication: &Publication, target: &Target) -> Result<(), Fault> {
        let (session, size) = (&self.sessions[target.session], publication.message.size());
        let refuses = session.when_full() == WhenFull::Refuse;
        if target.manner.qos == QoS::AtMostOnce {
            Ok(())
        } else if refuses && session.queue.is_full(size, &self.limits) {
            Err(Fault::new(Code::QuotaExceeded, format!("the queue of `{}` is full", session.login))
                .hint("wait until it has caught up, or raise limits.queue_messages and limits.queue_bytes"))
        } else if refuses && self.is_store_full(session, size) {
            Err(Fault::new(Code::QuotaExceeded, "the broker's store is full (limits.store_bytes)"))
        } else {
            // What nobody waits for is kept in memory until it can be stored, so that must not go on without end.
            let failing =
                self.store.failing().filter(|_| session.key.is_some() && !publication.origin.is_refusable());
            failing.cloned().map_or(Ok(()), Err)
        }
    }

    /// Nobody can send a will again, so a receiver that cannot take it must not keep it from the others.
    fn pass_over_full(&mut self, will: &Publication, targets: &mut Vec<Target>) {
        targets.retain(|target| {
            let Err(fault) = self.check_target(will, target) else { return true };
            let (login, topic) =
                (self.sessions[target.session].login.clone(), roost_text::quoted(&will.message.topic));
            self.complain(format_args!(
                "login {login} misses the will or notice on {topic}: {}",
                fault.reason
            ));
            false
        });
    }

    /// Whether the store has no room for this session's next message. Backlogs that can be dropped leave room for those
    /// that cannot, and both leave room for clients that keep up: it takes the fleet service and `ctl` to clear a backlog.
    pub(super) fn is_store_full(&self, session: &Session, size: usize) -> bool {
        let eighths = || match session.when_full() {
            _ if session.connection.is_some() && session.queue.is_clear() => 8,
            WhenFull::Refuse => 7,
            WhenFull::DropOldest => 6,
        };
        session.key.is_some()
            && self.store.queued_bytes + size as u64 > self.limits.store_bytes / 8 * eighths()
    }

    fn fan_out(
        &mut self,
        publication: &Publication,
        command: Option<&Route>,
        targets: &mut Vec<Target>,
    ) -> Routed {
        let must_be_sure =
            publication.origin.is_refusable() && (publication.qos == QoS::ExactlyOnce || command.is_some());
        let is_behind = self.postponed.has(&publication.message.topic);
        let matched = !targets.is_empty();
        // The history can follow a copy only if no other session of the agent gets one.
        let addressees = |command| targets.iter().filter(|target| self.is_addressee(target, command)).count();
        let command = command.map(|command| (command, addressees(command) == 1));
        if !must_be_sure && !is_behind {
            let stored = self.deliver_all(publication, command, targets);
            return Routed { matched, commit: if stored { self.store.barrier() } else { 0 } };
        }
        let mut live: Vec<_> = targets.extract_if(.., |target| !self.is_stored(target)).collect();
        let stored = self.deliver_all(publication, command, targets);
        // The publisher's session stores the packet id of a QoS 2 message, in the same commit.
        let is_noted = publication.qos == QoS::ExactlyOnce
            && matches!(publication.origin, Origin::Client { session, .. } if self.sessions[session].key.is_some());
        let awaits_commit = must_be_sure && (stored || is_noted);
        if !awaits_commit && !is_behind {
            self.deliver_each(publication, None, &mut live);
        } else if !live.is_empty() {
            let waiter = |Target { session, manner }| Waiter {
                session,
                serial: self.sessions[session].serial,
                manner,
            };
            let commit = if awaits_commit { self.store.next_commit() } else { 0 };
            self.postponed.push(commit, &publication.message, live.into_iter().map(waiter).collect());
        }
        Routed { matched, commit: if stored { self.store.barrier() } else { 0 } }
    }

    /// Retains the message if it asks for that, and delivers it. True if that has written what must be waited for.
    fn deliver_all(
        &mut self,
        publication: &Publication,
        command: Option<(&Route, bool)>,
        targets: &mut [Target],
    ) -> bool {
        let retained = publication.retain && self.retain(publication) && publication.qos != QoS::AtMostOnce;
        self.deliver_each(publication, command, targets) || retained
    }

    fn deliver_each(
        &mut self,
        publication: &Publication,
        command: Option<(&Route, bool)>,
        targets: &mut [Target],
    ) -> bool {
        let mut delivery = Delivery::new(&publication.message, publication.origin);
        let mut stored = false;
        let mut rest = &targets[..];
        let mut stamped = None;
        if let Some((command, is_sole)) =
            command.filter(|(command, _)| targets.iter().any(|target| self.is_addressee(target, command)))
        {
            // The addressee goes first: the key of its row tells the fleet service which copy a later notice means.
            targets.sort_by_key(|target| !self.is_addressee(target, command));
            delivery.vouched = matches!(publication.origin, Origin::Client { session, .. } if self.sessions[session].login == command.sender);
            let row = self.deliver(targets[0].session, &targets[0].manner, &mut delivery);
            rest = &targets[1..];
            stored |= row.is_some();
            let for_fleet = rest.iter().any(|target| self.sessions[target.session].login.is_fleet());
            stamped = row
                .filter(|_| is_sole && for_fleet)
                .map(|row| publication.message.with_user_properties(&[(property::COPY, &row.to_string())]));
        }
        for target in rest {
            let row = match &stamped {
                Some(stamped) if self.sessions[target.session].login.is_fleet() => self.deliver(
                    target.session,
                    &target.manner,
                    &mut Delivery::new(stamped, publication.origin),
                ),
                _ => self.deliver(target.session, &target.manner, &mut delivery),
            };
            stored |= row.is_some();
        }
        stored
    }
}

impl Origin {
    pub(super) fn is_refusable(self) -> bool {
        matches!(self, Self::Client { answered: true, .. })
    }
}
