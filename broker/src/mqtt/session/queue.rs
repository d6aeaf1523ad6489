//! The messages that one session has still to get, or to acknowledge.

use std::{collections::VecDeque, rc::Rc};

use rmqtt_codec::types::QoS;

use roost_store::clock::Now;

use crate::mqtt::{deadline::Deadline, limits::Limits, message::Outbound, store::RowId};

/// How soon deadlines from an earlier boot notice that the wall clock has been set.
const RECHECK_MS: i64 = 10_000;

#[derive(Debug)]
pub(crate) enum Body {
    /// A backlog lives on disk, and costs 24 bytes of memory for each message.
    Stored {
        row: RowId,
        size: u32,
        /// It is addressed to this session's login, so the policy is told if it is lost.
        is_addressed: bool,
    },
    Held(Rc<Outbound>),
}

/// A message at QoS 1 or 2 that has never been sent.
#[derive(Debug)]
pub(crate) struct Waiting {
    pub(crate) body: Body,
    pub(crate) expires: Deadline,
}

const _: () = assert!(size_of::<Waiting>() <= 24);

impl Waiting {
    pub(crate) fn row(&self) -> Option<RowId> {
        match self.body {
            Body::Stored { row, .. } => Some(row),
            Body::Held(_) => None,
        }
    }
    pub(crate) fn size(&self) -> u32 {
        match &self.body {
            Body::Stored { size, .. } => *size,
            Body::Held(outbound) => outbound.message.size() as u32,
        }
    }
}

/// The packet that a sent message waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "MQTT's own names")]
pub(crate) enum Stage {
    PubAck,
    PubRec,
    PubComp,
}

/// A message that may have been sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InFlight {
    pub(crate) packet_id: u16,
    pub(crate) stage: Stage,
    /// `None` in a session that ends with its connection, which never sends anything twice.
    pub(crate) row: Option<RowId>,
    pub(crate) size: u32,
    pub(crate) expires: Deadline,
    /// How often this process has sent it again.
    pub(crate) resends: u8,
}

impl InFlight {
    pub(crate) fn new(
        packet_id: u16,
        qos: QoS,
        row: Option<RowId>,
        size: u32,
        expires: Deadline,
    ) -> Self {
        let stage = if qos == QoS::ExactlyOnce {
            Stage::PubRec
        } else {
            Stage::PubAck
        };
        Self {
            packet_id,
            stage,
            row,
            size,
            expires,
            resends: 0,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Queue {
    waiting: VecDeque<Waiting>,
    /// What would be waiting if the rules allowed it.
    withheld: Vec<Waiting>,
    /// The rules forbid something that is in flight. That cannot be set aside, so nothing stored is sent.
    is_paused: bool,
    /// Oldest first, each with the count of packet ids that had been handed out before it.
    in_flight: VecDeque<(u64, InFlight)>,
    /// How many of `in_flight`, from the first, have been sent on the present connection.
    on_wire: usize,
    ids_handed_out: u64,
    bytes: usize,
    /// QoS 0 messages for a socket that is congested.
    live: VecDeque<Rc<Outbound>>,
    live_bytes: usize,
    /// The monotonic time at which something may have expired.
    recheck: Option<i64>,
}

impl Queue {
    pub(crate) fn len(&self) -> usize {
        self.waiting.len() + self.withheld.len() + self.in_flight.len()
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

    pub(crate) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// All that has never been sent.
    pub(crate) fn unsent(&self) -> impl DoubleEndedIterator<Item = &Waiting> {
        self.waiting.iter().chain(&self.withheld)
    }

    /// Sets aside the stored messages that `forbidden` picks and, with `release`, puts the others back in their places.
    /// Gives how many are held back.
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
        self.is_paused = in_flight > 0 || (self.is_paused && !release);
        self.withheld.len() + in_flight
    }

    pub(crate) fn push(&mut self, waiting: Waiting, now: &Now) {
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
        self.bytes -= waiting.size() as usize;
        Some(waiting)
    }

    /// Takes out the unsent messages that `doomed` picks.
    pub(crate) fn extract(&mut self, mut doomed: impl FnMut(&Waiting) -> bool) -> Vec<Waiting> {
        let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
        let mut taken: Vec<_> = waiting.extract_if(.., |waiting| doomed(waiting)).collect();
        taken.extend(self.withheld.extract_if(.., |waiting| doomed(waiting)));
        self.waiting = waiting.into();
        self.bytes -= taken
            .iter()
            .map(|waiting| waiting.size() as usize)
            .sum::<usize>();
        taken
    }

    /// Takes out what has expired and passes `ready`. It looks only when something may have.
    pub(crate) fn extract_expired(
        &mut self,
        now: &Now,
        ready: impl Fn(&Waiting) -> bool,
    ) -> Vec<Waiting> {
        if self
            .recheck
            .take_if(|recheck| *recheck <= now.uptime())
            .is_none()
        {
            return Vec::new();
        }
        let expired = self.extract(|waiting| waiting.expires.has_passed(now) && ready(waiting));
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
        self.in_flight.push_back((self.ids_handed_out, sent));
        self.on_wire += 1;
    }

    /// Adds a message that was in flight before the restart. It counts as a whole round of ids old.
    pub(crate) fn restore_in_flight(&mut self, sent: InFlight) {
        self.bytes += sent.size as usize;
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
        Some(sent)
    }

    pub(crate) fn has_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub(crate) fn is_live_full(&self, limits: &Limits) -> bool {
        self.live.len() >= limits.queue_messages || self.live_bytes >= limits.queue_bytes
    }

    pub(crate) fn push_live(&mut self, outbound: Rc<Outbound>) {
        self.live_bytes += outbound.message.size();
        self.live.push_back(outbound);
    }

    pub(crate) fn pop_live(&mut self) -> Option<Rc<Outbound>> {
        let outbound = self.live.pop_front()?;
        self.live_bytes -= outbound.message.size();
        Some(outbound)
    }

    pub(crate) fn retain_live(&mut self, keep: impl Fn(&Outbound) -> bool) {
        self.live.retain(|outbound| keep(outbound));
        self.live_bytes = self
            .live
            .iter()
            .map(|outbound| outbound.message.size())
            .sum();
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
    use super::*;

    #[test]
    fn a_packet_id_is_never_handed_out_while_it_is_in_flight() {
        let mut rng = fastrand::Rng::with_seed(5);
        let mut queue = Queue::default();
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
