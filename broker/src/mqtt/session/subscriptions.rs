//! Who has subscribed to what.

use std::collections::{BTreeMap, VecDeque};

use bytestring::ByteString;
use foldhash::HashMap;
use roost_proto::filter;
use slab::Slab;

use super::{registry::Sessions, targets::Targets};
use crate::mqtt::{
    ids::SessionId,
    limits::Limits,
    message::Message,
    publication::Publication,
    router::{FilterId, Router},
    shares::{Account, Charge, Resource},
    store::SubscriptionOptions,
    wire::{Code, Fault},
};

/// The memory that one takes, beside the three copies of its text.
const SUBSCRIPTION_BYTES: u64 = 512;
/// For a filter with levels after a wildcard. Any number of those can share a stem, and then the router keeps a log for
/// each, and compares each with everybody's new topics.
const INNER_WILDCARD_BYTES: u64 = 8 << 10;

fn memory_of(filter: &str) -> u64 {
    let has_inner_wildcard = filter.contains("+/");
    let base = if has_inner_wildcard {
        INNER_WILDCARD_BYTES
    } else {
        SUBSCRIPTION_BYTES
    };
    base + 3 * filter.len() as u64
}

/// For a new subscription, given how many its session has.
pub(crate) fn check_subscription(
    account: &Account,
    filter: &str,
    of_session: usize,
    limits: &Limits,
) -> Result<(), Fault> {
    if of_session >= limits.subscriptions_per_session {
        account.note_hit(Resource::Subscriptions);
        let reason = "the session has too many subscriptions (limits.subscriptions_per_session)";
        return Err(Fault::new(Code::QuotaExceeded, reason));
    }
    account.check(Resource::Subscriptions, 1)?;
    account.check(Resource::State, memory_of(filter))
}

/// Who gets what one filter matches.
#[derive(Default)]
struct Audience {
    subscribers: Slab<Subscriber>,
    /// The members of each shared subscription, starting with the one whose turn it is. None is empty.
    groups: BTreeMap<Box<str>, VecDeque<Subscriber>>,
}

#[derive(Clone, Copy, Debug)]
struct Subscriber {
    session: SessionId,
    options: SubscriptionOptions,
}

/// A session's place in an audience.
#[derive(Debug)]
struct Subscription {
    filter: FilterId,
    seat: Seat,
    options: SubscriptionOptions,
    _charges: [Charge; 2],
}

#[derive(Debug)]
enum Seat {
    Own(usize),
    Shared(Box<str>),
}

#[derive(Default)]
pub(crate) struct Subscriptions {
    router: Router<Audience>,
    by_session: HashMap<SessionId, HashMap<ByteString, Subscription>>,
}

impl Subscriptions {
    /// Gives back the memory of subscriptions that have ended.
    pub(crate) fn shrink(&mut self) {
        self.router.shrink();
        self.by_session.shrink_to(2 * self.by_session.len());
    }

    pub(crate) fn count_of(&self, session: SessionId) -> usize {
        self.by_session.get(&session).map_or(0, HashMap::len)
    }

    pub(crate) fn filters_of(&self, session: SessionId) -> impl Iterator<Item = &ByteString> {
        self.by_session
            .get(&session)
            .into_iter()
            .flat_map(HashMap::keys)
    }

    pub(crate) fn options(&self, session: SessionId, text: &str) -> Option<SubscriptionOptions> {
        Some(self.by_session.get(&session)?.get(text)?.options)
    }

    /// Adds or replaces a subscription.
    pub(crate) fn insert(
        &mut self,
        session: SessionId,
        account: &Account,
        text: ByteString,
        options: SubscriptionOptions,
    ) {
        self.remove(session, &text);
        let Some((group, inner)) = filter::split_shared(&text) else {
            return;
        };
        let (filter, audience) = self.router.entry(inner);
        let subscriber = Subscriber { session, options };
        let seat = match group {
            None => Seat::Own(audience.subscribers.insert(subscriber)),
            Some(group) => {
                audience
                    .groups
                    .entry(group.into())
                    .or_default()
                    .push_back(subscriber);
                Seat::Shared(group.into())
            }
        };
        let _charges = [
            account.charge(Resource::Subscriptions, 1),
            account.charge(Resource::State, memory_of(&text)),
        ];
        let subscription = Subscription {
            filter,
            seat,
            options,
            _charges,
        };
        self.by_session
            .entry(session)
            .or_default()
            .insert(text, subscription);
    }

    /// False if there was no such subscription.
    pub(crate) fn remove(&mut self, session: SessionId, text: &str) -> bool {
        let Some(own) = self.by_session.get_mut(&session) else {
            return false;
        };
        let Some(subscription) = own.remove(text) else {
            return false;
        };
        own.shrink_to(4 * own.len() + 4);
        self.leave_audience(session, subscription);
        true
    }

    pub(crate) fn remove_all(&mut self, session: SessionId) {
        for subscription in self
            .by_session
            .remove(&session)
            .unwrap_or_default()
            .into_values()
        {
            self.leave_audience(session, subscription);
        }
    }

    fn leave_audience(&mut self, session: SessionId, subscription: Subscription) {
        let audience = self.router.get_mut(subscription.filter);
        match subscription.seat {
            Seat::Own(seat) => _ = audience.subscribers.remove(seat),
            Seat::Shared(group) => {
                let members = audience.groups.entry(group.clone()).or_default();
                members.retain(|member| member.session != session);
                if members.is_empty() {
                    audience.groups.remove(&group);
                }
            }
        }
        if audience.subscribers.is_empty() && audience.groups.is_empty() {
            self.router.remove(subscription.filter);
        }
    }

    /// Whether a message on this topic would be routed without a question to the router.
    pub(crate) fn knows(&mut self, topic: &str) -> bool {
        self.router.knows(topic)
    }

    /// Asks the router about topics that are about to come.
    pub(crate) fn learn(&mut self, topics: &[&str]) {
        self.router.learn(topics);
    }

    pub(crate) fn find_targets(
        &mut self,
        publication: &Publication,
        sessions: &Sessions,
        limits: &Limits,
        targets: &mut Targets,
    ) {
        let publisher = publication.origin.publisher();
        let topic = &*publication.message.topic;
        let mut chosen = Vec::new();
        self.router.route(&publication.message.topic, |audience| {
            for (_, &Subscriber { session, options }) in &audience.subscribers {
                if !(options.no_local && Some(session) == publisher)
                    && sessions[session].may_read(topic)
                {
                    targets.merge(session, options, publication);
                }
            }
            for members in audience.groups.values_mut() {
                chosen.extend(take_turn(members, sessions, &publication.message, limits));
            }
        });
        // Each shared subscription delivers a copy of its own, also to a session that gets another.
        for Subscriber { session, options } in chosen {
            targets.push(session, options, publication);
        }
    }
}

/// In turn, but a member that is connected and has room comes before one that is not. One that may not read it gets no turn.
fn take_turn(
    members: &mut VecDeque<Subscriber>,
    sessions: &Sessions,
    message: &Message,
    limits: &Limits,
) -> Option<Subscriber> {
    let may_read = |member: &Subscriber| sessions[member.session].may_read(&message.topic);
    let has_room = |member: &Subscriber| {
        may_read(member)
            && !sessions[member.session]
                .queue()
                .is_full(message.size(), limits)
    };
    let is_ready =
        |member: &Subscriber| sessions[member.session].connection().is_some() && has_room(member);
    let ready = members.iter().position(is_ready);
    let place = ready
        .or_else(|| members.iter().position(has_room))
        .or_else(|| members.iter().position(may_read))?;
    let member = members[place];
    members.rotate_left(place + 1);
    Some(member)
}
