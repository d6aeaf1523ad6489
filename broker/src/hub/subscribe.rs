//! Subscriptions.

use std::collections::{BTreeMap, VecDeque};

use bytestring::ByteString;
use rmqtt_codec::{
    types::QoS,
    v5::{self, RetainHandling, UnsubscribeAckReason},
};
use roost_acl::Operation;
use roost_proto::filter;
use roost_text::quoted;
use slab::Slab;

use super::{ConnectionId, Hub, SessionId, outbox::Held};
use crate::{
    router::FilterId,
    store::{Change, SubscriptionRecord},
    wire::{Code, Fault, is_clean_text},
};

/// Who gets what one filter matches.
#[derive(Default)]
pub(super) struct Audience {
    pub(super) subscribers: Slab<Subscriber>,
    /// The members of each shared subscription, starting with the one whose turn it is. None is empty.
    pub(super) groups: BTreeMap<Box<str>, VecDeque<Subscriber>>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Subscriber {
    pub(super) session: SessionId,
    pub(super) options: SubscriptionRecord,
}

/// A session's place in an audience.
#[derive(Debug)]
pub(super) struct Subscription {
    filter: FilterId,
    seat: Seat,
    options: SubscriptionRecord,
}

#[derive(Debug)]
enum Seat {
    Own(usize),
    Shared(Box<str>),
}

impl Subscription {
    /// What an agent itself asks for, so that its own SUBSCRIBE changes nothing.
    pub(super) const FOR_COMMANDS: SubscriptionRecord =
        SubscriptionRecord { qos: QoS::AtLeastOnce, no_local: false, retain_as_published: true, id: None };
}

impl Hub {
    pub(super) fn on_subscribe(
        &mut self,
        id: ConnectionId,
        session: SessionId,
        packet: &v5::Subscribe,
    ) -> Result<(), Fault> {
        // A protocol error in any filter voids the whole packet.
        for (text, options) in &packet.topic_filters {
            match filter::split_shared(text).filter(|_| is_clean_text(text)) {
                None => return Err(Fault::malformed(format!("{} is not a topic filter", quoted(text)))),
                Some((Some(_), _)) if options.no_local => {
                    return Err(Fault::protocol("a shared subscription cannot have No Local"));
                }
                Some(_) => {}
            }
        }
        let (mut outcomes, mut replays) = (Vec::new(), Vec::new());
        for (text, asked) in &packet.topic_filters {
            let options = SubscriptionRecord {
                qos: asked.qos,
                no_local: asked.no_local,
                retain_as_published: asked.retain_as_published,
                id: packet.id,
            };
            let is_new = !self.sessions[session].subscriptions.contains_key(text);
            let outcome = self.check_subscription(session, text, is_new);
            if outcome.is_ok() {
                self.subscribe(session, ByteString::from(&**text), options);
                let wanted = asked.retain_handling == RetainHandling::AtSubscribe
                    || (is_new && asked.retain_handling == RetainHandling::AtSubscribeNew);
                replays.extend((wanted && !text.starts_with("$share/")).then_some((text, options)));
            }
            outcomes.push(outcome.map(|()| asked.qos));
        }
        let commit = self.store.until_saved(self.sessions[session].saved_by);
        self.send_after(id, commit, Held::Promise, |dialect, out| {
            dialect.sub_ack(out, packet.packet_id, &outcomes)
        });
        self.connections[id].outbox.fence();
        replays.into_iter().try_for_each(|(filter, options)| self.replay_retained(session, filter, options))
    }

    fn check_subscription(&mut self, id: SessionId, text: &str, is_new: bool) -> Result<(), Fault> {
        let (session, limits) = (&self.sessions[id], &self.limits);
        let inner = filter::split_shared(text).map_or(text, |(_, inner)| inner);
        let fault = if let Some(excess) = limits.topic_excess(text) {
            Fault::new(Code::BadFilter, excess)
        } else if !session.role.allows(Operation::Subscribe, &session.login, inner) {
            return self.denials.judge(
                &session.login,
                &session.role,
                Operation::Subscribe,
                inner,
                self.clock.now(),
            );
        } else if is_new && session.subscriptions.len() >= limits.subscriptions_per_session {
            Fault::new(
                Code::QuotaExceeded,
                "the session has too many subscriptions (limits.subscriptions_per_session)",
            )
        } else if is_new && self.counts.subscriptions >= limits.subscriptions {
            Fault::new(Code::QuotaExceeded, "the broker has too many subscriptions (limits.subscriptions)")
        } else {
            return Ok(());
        };
        let login = session.login.clone();
        self.complain(format_args!(
            "refused login {login} the subscription {}: {}",
            quoted(text),
            fault.reason
        ));
        Err(fault)
    }

    /// Adds or changes a subscription. Repeating one writes nothing.
    pub(super) fn subscribe(&mut self, id: SessionId, text: ByteString, options: SubscriptionRecord) {
        if self.sessions[id].subscriptions.get(&text).is_some_and(|old| old.options == options) {
            return;
        }
        if let Some(old) = self.sessions[id].subscriptions.remove(&text) {
            self.leave_audience(id, &old);
        }
        self.save(id, |session| Change::Subscription(session, text.clone(), Some(options)));
        self.join_audience(id, text, options);
    }

    pub(super) fn join_audience(&mut self, id: SessionId, text: ByteString, options: SubscriptionRecord) {
        let Some((group, inner)) = filter::split_shared(&text) else { return };
        let (filter, audience) = self.router.entry(inner);
        let subscriber = Subscriber { session: id, options };
        let seat = match group {
            None => Seat::Own(audience.subscribers.insert(subscriber)),
            Some(group) => {
                audience.groups.entry(group.into()).or_default().push_back(subscriber);
                Seat::Shared(group.into())
            }
        };
        self.sessions[id].subscriptions.insert(text, Subscription { filter, seat, options });
        self.counts.subscriptions += 1;
    }

    pub(super) fn leave_audience(&mut self, id: SessionId, subscription: &Subscription) {
        let audience = self.router.get_mut(subscription.filter);
        match &subscription.seat {
            Seat::Own(seat) => _ = audience.subscribers.remove(*seat),
            Seat::Shared(group) => {
                let members = audience.groups.entry(group.clone()).or_default();
                members.retain(|member| member.session != id);
                if members.is_empty() {
                    audience.groups.remove(group);
                }
            }
        }
        if audience.subscribers.is_empty() && audience.groups.is_empty() {
            self.router.remove(subscription.filter);
        }
        self.counts.subscriptions -= 1;
    }

    /// False if there was no such subscription.
    pub(super) fn unsubscribe(&mut self, id: SessionId, text: &str) -> bool {
        let Some((text, subscription)) = self.sessions[id].subscriptions.remove_entry(text) else {
            return false;
        };
        self.leave_audience(id, &subscription);
        self.save(id, |session| Change::Subscription(session, text, None));
        true
    }

    pub(super) fn on_unsubscribe(&mut self, id: ConnectionId, session: SessionId, packet: &v5::Unsubscribe) {
        let code = |text: &ByteString| match self.unsubscribe(session, text) {
            true => UnsubscribeAckReason::Success,
            false if filter::split_shared(text).is_some() => UnsubscribeAckReason::NoSubscriptionExisted,
            false => UnsubscribeAckReason::TopicFilterInvalid,
        };
        let codes = packet.topic_filters.iter().map(code).collect();
        let commit = self.store.until_saved(self.sessions[session].saved_by);
        self.send_after(id, commit, Held::Promise, |dialect, out| {
            dialect.unsub_ack(out, packet.packet_id, codes)
        });
    }
}
