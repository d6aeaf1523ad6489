//! The messages that one session has still to get, or to acknowledge.

use std::{collections::VecDeque, rc::Rc};

use roost_store::clock::Now;

use super::{
    authors::{Authors, Tab},
    entry::{Body, HeldMessage, InFlight, Waiting},
};
use crate::mqtt::{
    deadline::Deadline,
    limits::Limits,
    message::Outbound,
    shares::{Account, Resource},
    store::RowId,
};

/// How soon deadlines from an earlier boot notice that the wall clock has been set.
const RECHECK_MS: i64 = 10_000;

#[derive(Debug)]
pub(crate) struct Queue {
    waiting: VecDeque<Waiting>,
    /// What would be waiting if the rules allowed it.
    withheld: Vec<Waiting>,
    /// The rules forbid something that is in flight. That cannot be set aside, so nothing stored is sent.
    is_paused: bool,
    /// The rules have changed, and what it has stored has yet to be judged by them.
    is_under_review: bool,
    /// Oldest first, each with the count of packet ids that had been handed out before it.
    in_flight: VecDeque<(u64, InFlight)>,
    /// How many of `in_flight`, from the first, have been sent on the present connection.
    on_wire: usize,
    ids_handed_out: u64,
    bytes: usize,
    /// QoS 0 messages for a socket that is congested.
    live: VecDeque<Rc<HeldMessage>>,
    live_bytes: usize,
    /// The monotonic time at which something may have expired.
    recheck: Option<i64>,
    /// What its session's login pays for.
    own: Tab,
    authors: Authors,
}

impl Queue {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            waiting: VecDeque::new(),
            withheld: Vec::new(),
            is_paused: false,
            is_under_review: false,
            in_flight: VecDeque::new(),
            on_wire: 0,
            ids_handed_out: 0,
            bytes: 0,
            live: VecDeque::new(),
            live_bytes: 0,
            recheck: None,
            own: Tab::new(account),
            authors: Authors::default(),
        }
    }

    /// How much of the store, or else of the memory, it would free if no other queue had the same messages.
    pub(crate) fn weight(&self, resource: Resource) -> u64 {
        let cost = self.own.cost();
        match resource {
            Resource::Store => cost.on_disk,
            _ if cost.on_disk > 0 => cost.in_memory + self.live_bytes as u64,
            _ => cost.in_memory + (self.live_bytes + self.bytes) as u64,
        }
    }

    pub(crate) fn has_author(&self, author: &Account) -> bool {
        self.authors.tab_of(author).is_some()
    }

    /// A queue that others have filled still takes a sixteenth more from each author, up to half as much again.
    pub(super) fn spares_room_for(&self, author: &Account, limits: &Limits) -> bool {
        let is_below = |messages: usize, bytes: usize, sixteenths: usize| {
            16 * messages < sixteenths * limits.queue_messages
                && 16 * bytes < sixteenths * limits.queue_bytes
        };
        let has_little = |tab: &Tab| is_below(tab.messages(), tab.cost().on_disk as usize, 1);
        let is_unsent = self.len() > self.in_flight.len();
        is_unsent
            && self.authors.tab_of(author).is_none_or(has_little)
            && is_below(self.len(), self.bytes, 24)
    }
    pub(crate) fn len(&self) -> usize {
        self.waiting.len() + self.withheld.len() + self.in_flight.len()
    }

    pub(crate) fn len_with_live(&self) -> usize {
        self.len() + self.live.len()
    }

    /// An empty queue takes any one message.
    pub(crate) fn is_full(&self, size: usize, limits: &Limits) -> bool {
        self.len() >= limits.queue_messages
            || (self.bytes + size > limits.queue_bytes && self.len() > 0)
    }

    /// Whether a new message has nothing before it.
    pub(crate) fn is_clear(&self) -> bool {
        self.waiting.is_empty() && self.on_wire == self.in_flight.len()
    }

    pub(crate) fn on_wire(&self) -> usize {
        self.on_wire
    }

    /// Its connection has ended. What was in flight will be sent again, and QoS 0 is gone.
    pub(crate) fn rewind(&mut self) {
        self.on_wire = 0;
        self.retain_live(|_| false);
    }

    /// The stored messages that have yet to be acknowledged: oldest first, unless some are withheld.
    pub(crate) fn rows(&self) -> impl DoubleEndedIterator<Item = RowId> {
        let in_flight = self.in_flight.iter().filter_map(|(_, sent)| sent.row);
        in_flight.chain(self.unsent().filter_map(Waiting::row))
    }

    /// The stored messages in the order of sending, each with its size.
    pub(crate) fn rows_to_send(&self) -> impl Iterator<Item = (RowId, u32)> {
        let again = self
            .in_flight
            .range(self.on_wire..)
            .map(|(_, sent)| (sent.row, sent.size));
        let first_time = self
            .waiting
            .iter()
            .map(|waiting| (waiting.row(), waiting.size()));
        again
            .chain(first_time)
            .map_while(|(row, size)| Some((row?, size)))
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused || self.is_under_review
    }

    pub(crate) fn is_under_review(&self) -> bool {
        self.is_under_review
    }

    pub(crate) fn begin_review(&mut self) {
        self.is_under_review = true;
    }

    /// All that has never been sent.
    pub(crate) fn unsent(&self) -> impl DoubleEndedIterator<Item = &Waiting> {
        self.waiting.iter().chain(&self.withheld)
    }

    /// Ends a review. It sets aside the stored messages that `forbidden` picks and, with `release`, puts the others back
    /// in their places. Gives how many are held back.
    pub(crate) fn withhold(&mut self, forbidden: impl Fn(RowId) -> bool, release: bool) -> usize {
        let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
        if release && !self.withheld.is_empty() {
            waiting.append(&mut self.withheld);
            waiting.sort_by_key(Waiting::row);
        }
        self.withheld
            .extend(waiting.extract_if(.., |waiting| waiting.row().is_some_and(&forbidden)));
        self.waiting = waiting.into();
        let in_flight = self
            .in_flight
            .iter()
            .filter(|(_, sent)| sent.row.is_some_and(&forbidden))
            .count();
        self.is_under_review = false;
        self.is_paused = in_flight > 0 || (self.is_paused && !release);
        self.withheld.len() + in_flight
    }

    /// With its author, if that is to pay for it.
    pub(crate) fn push(&mut self, mut waiting: Waiting, payer: Option<&Account>, now: &Now) {
        let cost = waiting.cost();
        match (
            &mut waiting.body,
            payer.and_then(|payer| self.authors.add(payer, cost)),
        ) {
            (Body::Stored { author, .. }, Some(id)) => *author = Some(id),
            _ => self.own.add(cost),
        }
        self.note_deadline(waiting.expires, now);
        self.bytes += waiting.size() as usize;
        self.waiting.push_back(waiting);
    }

    fn note_deadline(&mut self, deadline: Deadline, now: &Now) {
        if let Some(left) = deadline.left_ms(now) {
            self.recheck = Some(
                self.recheck
                    .unwrap_or(i64::MAX)
                    .min(now.uptime() + left.min(RECHECK_MS)),
            );
        }
    }

    pub(crate) fn front(&self) -> Option<&Waiting> {
        self.waiting.front()
    }

    pub(crate) fn pop(&mut self) -> Option<Waiting> {
        let waiting = self.waiting.pop_front()?;
        self.note_gone(&waiting);
        Some(waiting)
    }

    fn note_gone(&mut self, waiting: &Waiting) {
        self.bytes -= waiting.size() as usize;
        match waiting.body {
            Body::Stored {
                author: Some(id), ..
            } => self.authors.subtract(id, waiting.cost()),
            _ => self.own.subtract(waiting.cost()),
        }
    }

    /// Takes out the unsent messages that `doomed` picks.
    pub(crate) fn extract(&mut self, mut doomed: impl FnMut(&Waiting) -> bool) -> Vec<Waiting> {
        let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
        let mut taken: Vec<_> = waiting.extract_if(.., |waiting| doomed(waiting)).collect();
        taken.extend(self.withheld.extract_if(.., |waiting| doomed(waiting)));
        self.waiting = waiting.into();
        for waiting in &taken {
            self.note_gone(waiting);
        }
        taken
    }

    /// Takes out what has expired. It looks only when something may have.
    pub(crate) fn extract_expired(&mut self, now: &Now) -> Vec<Waiting> {
        if self
            .recheck
            .take_if(|recheck| *recheck <= now.uptime())
            .is_none()
        {
            return Vec::new();
        }
        let expired = self.extract(|waiting| waiting.expires.has_passed(now));
        if let Some(next) = self
            .unsent()
            .map(|waiting| waiting.expires)
            .min_by_key(|it| it.left_ms(now).unwrap_or(i64::MAX))
        {
            self.note_deadline(next, now);
        }
        expired
    }

    /// A packet id that is not in use.
    pub(crate) fn next_packet_id(&mut self) -> u16 {
        const IDS: u64 = u16::MAX as u64;
        loop {
            self.ids_handed_out += 1;
            let id = ((self.ids_handed_out - 1) % IDS) as u16 + 1;
            // Only a message that has been in flight for a whole round of ids can have this one.
            let mut old = self
                .in_flight
                .iter()
                .take_while(|(before, _)| before + IDS <= self.ids_handed_out);
            if !old.any(|(_, sent)| sent.packet_id == id) {
                return id;
            }
        }
    }

    pub(crate) fn launch(&mut self, sent: InFlight) {
        self.bytes += sent.size as usize;
        self.own.add(sent.cost());
        self.in_flight.push_back((self.ids_handed_out, sent));
        self.on_wire += 1;
    }

    /// Adds a message that was in flight before the restart. It counts as a whole round of ids old.
    pub(crate) fn restore_in_flight(&mut self, sent: InFlight) {
        self.bytes += sent.size as usize;
        self.own.add(sent.cost());
        self.in_flight.push_back((0, sent));
        self.ids_handed_out = u64::from(u16::MAX) + u64::from(sent.packet_id);
    }

    /// Notes that [`Queue::unconfirmed`] is being sent again.
    pub(crate) fn resend(&mut self) {
        let (_, sent) = &mut self.in_flight[self.on_wire];
        sent.resends = sent.resends.saturating_add(1);
        self.on_wire += 1;
    }

    /// The next message to send again on this connection.
    pub(crate) fn unconfirmed(&self) -> Option<InFlight> {
        self.in_flight.get(self.on_wire).map(|(_, sent)| *sent)
    }

    pub(crate) fn in_flight(&mut self, packet_id: u16) -> Option<&mut InFlight> {
        self.in_flight
            .iter_mut()
            .map(|(_, sent)| sent)
            .find(|sent| sent.packet_id == packet_id)
    }

    /// Takes out the first message in flight that `pick` picks.
    pub(crate) fn land(&mut self, pick: impl Fn(&InFlight) -> bool) -> Option<InFlight> {
        let index = self.in_flight.iter().position(|(_, sent)| pick(sent))?;
        let (_, sent) = self.in_flight.remove(index)?;
        self.on_wire -= usize::from(index < self.on_wire);
        self.bytes -= sent.size as usize;
        self.own.subtract(sent.cost());
        Some(sent)
    }

    pub(crate) fn has_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub(crate) fn is_live_full(&self, limits: &Limits) -> bool {
        self.live.len() >= limits.queue_messages || self.live_bytes >= limits.queue_bytes
    }

    pub(crate) fn push_live(&mut self, held: Rc<HeldMessage>) {
        self.live_bytes += held.outbound.message.size();
        self.own.add(HeldMessage::COST);
        self.live.push_back(held);
    }

    pub(crate) fn front_live(&self) -> Option<&Outbound> {
        self.live.front().map(|held| &held.outbound)
    }

    pub(crate) fn pop_live(&mut self) -> Option<Rc<HeldMessage>> {
        let held = self.live.pop_front()?;
        self.live_bytes -= held.outbound.message.size();
        self.own.subtract(HeldMessage::COST);
        Some(held)
    }

    pub(crate) fn retain_live(&mut self, keep: impl Fn(&Outbound) -> bool) {
        for _ in 0..self.live.len() {
            if let Some(held) = self.pop_live().filter(|held| keep(&held.outbound)) {
                self.push_live(held);
            }
        }
    }

    /// Gives back the memory of a backlog that has drained.
    pub(crate) fn shrink(&mut self) {
        fn shrink<T>(queue: &mut VecDeque<T>) {
            if queue.capacity() > 4 * queue.len() + 4 {
                queue.shrink_to(2 * queue.len());
            }
        }
        shrink(&mut self.waiting);
        shrink(&mut self.in_flight);
        shrink(&mut self.live);
    }
}

#[cfg(test)]
mod tests {
    use rmqtt_codec::types::QoS;

    use super::*;
    use crate::mqtt::session::Addressing;

    #[test]
    fn each_login_is_charged_for_exactly_what_it_has_in_a_queue() {
        let mut rng = fastrand::Rng::with_seed(14);
        let now =
            roost_store::clock::Clock::resume(Vec::new(), "", roost_store::clock::Reading::take())
                .now()
                .clone();
        let accounts = [(); 3].map(|()| Account::alone(&Limits::default()));
        let mut queue = Queue::new(&accounts[0]);
        let mut model = std::collections::BTreeMap::new();
        for row in (1..5_000).map(RowId::for_test) {
            match rng.u8(..8) {
                0..4 => {
                    let payer = rng.usize(..3);
                    let waiting = Waiting::stored(
                        row,
                        rng.u32(40..9_000),
                        Addressing::OnlyCopy,
                        Deadline::NEVER,
                    );
                    model.insert(row, (payer, waiting.cost().on_disk));
                    queue.push(waiting, (payer > 0).then(|| &accounts[payer]), &now);
                }
                4 | 5 => {
                    if let Some(next) = queue.pop() {
                        queue.launch(InFlight::new(
                            1,
                            QoS::AtLeastOnce,
                            next.row(),
                            next.size(),
                            next.expires,
                        ));
                        model.get_mut(&next.row().unwrap()).unwrap().0 = 0;
                    }
                }
                6 => {
                    _ = queue
                        .land(|_| true)
                        .map(|sent| model.remove(&sent.row.unwrap()))
                }
                _ => {
                    for gone in queue.extract(|_| rng.u8(..20) == 0) {
                        model.remove(&gone.row().unwrap());
                    }
                }
            }
            for (index, account) in accounts.iter().enumerate() {
                let own = model.values().filter(|(payer, _)| *payer == index);
                assert_eq!(
                    account.used(Resource::Store),
                    own.map(|(_, bytes)| bytes).sum::<u64>()
                );
            }
        }
        drop(queue);
        assert!(
            accounts
                .iter()
                .all(|it| it.used(Resource::Store) + it.used(Resource::Backlog) == 0)
        );
    }

    #[test]
    fn a_packet_id_is_never_handed_out_while_it_is_in_flight() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut queue = Queue::new(&Account::alone(&Limits::default()));
        let sent = |packet_id| InFlight::new(packet_id, QoS::AtLeastOnce, None, 1, Deadline::NEVER);
        let mut stuck = vec![65_535, 3, 2];
        for &id in stuck.iter() {
            queue.restore_in_flight(sent(id));
        }
        for _ in 0..200_000 {
            let id = queue.next_packet_id();
            assert!(id != 0 && !stuck.contains(&id), "{id}");
            queue.launch(sent(id));
            if rng.u32(..20_000) == 0 {
                stuck.push(id)
            } else {
                _ = queue.land(|sent| sent.packet_id == id)
            }
        }
        assert_eq!(queue.len(), stuck.len());
    }
}
