//! The messages that one session has still to get, or to acknowledge.

use std::{collections::VecDeque, rc::Rc};

use rmqtt_codec::types::QoS;
use roost_store::clock::Now;

use crate::{Limits, deadline::Deadline, message::Parcel, store::RowId};

/// How soon deadlines from an earlier boot notice that the wall clock has been set.
const RECHECK_MS: i64 = 10_000;

#[derive(Debug)]
pub(super) enum Body {
    /// A backlog lives on disk, and costs 24 bytes of memory for each message.
    Stored {
        row: RowId,
        size: u32,
        /// A command in its own agent's session. If it is dropped, the fleet service is told.
        is_command: bool,
    },
    Held(Rc<Parcel>),
}

/// A message at QoS 1 or 2 that has never been sent.
#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) body: Body,
    pub(super) expires: Deadline,
}

const _: () = assert!(size_of::<Waiting>() <= 24);

impl Waiting {
    pub(super) fn row(&self) -> Option<RowId> {
        match self.body {
            Body::Stored { row, .. } => Some(row),
            Body::Held(_) => None,
        }
    }
    pub(super) fn size(&self) -> u32 {
        match &self.body {
            Body::Stored { size, .. } => *size,
            Body::Held(parcel) => parcel.message.size() as u32,
        }
    }
}

/// The packet that a sent message waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "MQTT's own names")]
pub(super) enum Stage {
    PubAck,
    PubRec,
    PubComp,
}

impl Stage {
    pub(super) fn first(qos: QoS) -> Self {
        if qos == QoS::ExactlyOnce { Self::PubRec } else { Self::PubAck }
    }
}

/// A message that may have been sent.
#[derive(Clone, Copy, Debug)]
pub(super) struct InFlight {
    pub(super) packet_id: u16,
    pub(super) stage: Stage,
    /// `None` in a session that ends with its connection, which never sends anything twice.
    pub(super) row: Option<RowId>,
    pub(super) size: u32,
    pub(super) expires: Deadline,
    /// How often this process has sent it again.
    pub(super) resends: u8,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    waiting: VecDeque<Waiting>,
    /// What would be waiting if the rules allowed it.
    withheld: Vec<Waiting>,
    /// The rules forbid something that is in flight. That cannot be set aside, so nothing stored is sent.
    is_paused: bool,
    /// Oldest first, each with the count of packet ids that had been handed out before it.
    in_flight: VecDeque<(u64, InFlight)>,
    /// How many of `in_flight`, from the first, have been sent on the present connection.
    pub(super) on_wire: usize,
    ids_handed_out: u64,
    bytes: usize,
    /// QoS 0 messages for a socket that is congested.
    live: VecDeque<Rc<Parcel>>,
    live_bytes: usize,
    /// The monotonic time at which something may have expired.
    recheck: Option<i64>,
}

impl Queue {
    pub(super) fn len(&self) -> usize {
        self.waiting.len() + self.withheld.len() + self.in_flight.len()
    }

    /// An empty queue takes any one message.
    pub(super) fn is_full(&self, size: usize, limits: &Limits) -> bool {
        self.len() >= limits.queue_messages || (self.bytes + size > limits.queue_bytes && self.len() > 0)
    }

    /// Whether a new message has nothing before it.
    pub(super) fn is_clear(&self) -> bool {
        self.waiting.is_empty() && self.on_wire == self.in_flight.len()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// All that has never been sent.
    pub(super) fn unsent(&self) -> impl Iterator<Item = &Waiting> {
        self.waiting.iter().chain(&self.withheld)
    }

    /// Sets aside the stored messages that `forbidden` picks and, with `release`, puts the others back in their places.
    /// Gives how many are held back.
    pub(super) fn withhold(&mut self, forbidden: impl Fn(RowId) -> bool, release: bool) -> usize {
        let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
        if release && !self.withheld.is_empty() {
            waiting.append(&mut self.withheld);
            waiting.sort_by_key(Waiting::row);
        }
        self.withheld.extend(waiting.extract_if(.., |waiting| waiting.row().is_some_and(&forbidden)));
        self.waiting = waiting.into();
        let in_flight = self.in_flight.iter().filter(|(_, sent)| sent.row.is_some_and(&forbidden)).count();
        self.is_paused = in_flight > 0 || (self.is_paused && !release);
        self.withheld.len() + in_flight
    }

    pub(super) fn push(&mut self, waiting: Waiting, now: &Now) {
        self.note_deadline(waiting.expires, now);
        self.bytes += waiting.size() as usize;
        self.waiting.push_back(waiting);
    }

    pub(super) fn note_deadline(&mut self, deadline: Deadline, now: &Now) {
        if let Some(left) = deadline.left_ms(now) {
            self.recheck = Some(self.recheck.unwrap_or(i64::MAX).min(now.uptime() + left.min(RECHECK_MS)));
        }
    }

    pub(super) fn front(&self) -> Option<&Waiting> {
        self.waiting.front()
    }

    pub(super) fn pop(&mut self) -> Option<Waiting> {
        self.waiting.pop_front().inspect(|waiting| self.bytes -= waiting.size() as usize)
    }

    /// Takes out the unsent messages that `doomed` picks.
    pub(super) fn extract(&mut self, mut doomed: impl FnMut(&Waiting) -> bool) -> Vec<Waiting> {
        let mut waiting = Vec::from(std::mem::take(&mut self.waiting));
        let mut taken: Vec<_> = waiting.extract_if(.., |waiting| doomed(waiting)).collect();
        taken.extend(self.withheld.extract_if(.., |waiting| doomed(waiting)));
        self.waiting = waiting.into();
        self.bytes -= taken.iter().map(|waiting| waiting.size() as usize).sum::<usize>();
        taken
    }

    /// Takes out what has expired and passes `ready`. It looks only when something may have.
    pub(super) fn extract_expired(&mut self, now: &Now, ready: impl Fn(&Waiting) -> bool) -> Vec<Waiting> {
        if self.recheck.take_if(|recheck| *recheck <= now.uptime()).is_none() {
            return Vec::new();
        }
        let expired = self.extract(|waiting| waiting.expires.has_passed(now) && ready(waiting));
        if let Some(next) =
            self.unsent().map(|waiting| waiting.expires).min_by_key(|it| it.left_ms(now).unwrap_or(i64::MAX))
        {
            self.note_deadline(next, now);
        }
        expired
    }

    /// A packet id that is not in use.
    pub(super) fn next_packet_id(&mut self) -> u16 {
        const IDS: u64 = u16::MAX as u64;
        loop {
            self.ids_handed_out += 1;
            let id = ((self.ids_handed_out - 1) % IDS) as u16 + 1;
            // Only a message that has been in flight for a whole round of ids can have this one.
            let mut old = self.in_flight.iter().take_while(|(before, _)| before + IDS <= self.ids_handed_out);
            if !old.any(|(_, sent)| sent.packet_id == id) {
                return id;
            }
        }
    }

    pub(super) fn launch(&mut self, sent: InFlight) {
        self.bytes += sent.size as usize;
        self.in_flight.push_back((self.ids_handed_out, sent));
        self.on_wire += 1;
    }

    /// Adds a message that was in flight before the restart. It counts as a whole round of ids old.
    pub(super) fn restore_in_flight(&mut self, sent: InFlight) {
        self.bytes += sent.size as usize;
        self.in_flight.push_back((0, sent));
        self.ids_handed_out = u64::from(u16::MAX) + u64::from(sent.packet_id);
    }

    /// Notes that [`Queue::unconfirmed`] is being sent again.
    pub(super) fn resend(&mut self) {
        let (_, sent) = &mut self.in_flight[self.on_wire];
        sent.resends = sent.resends.saturating_add(1);
        self.on_wire += 1;
    }

    /// The next message to send again on this connection.
    pub(super) fn unconfirmed(&self) -> Option<InFlight> {
        self.in_flight.get(self.on_wire).map(|(_, sent)| *sent)
    }

    pub(super) fn in_flight(&mut self, packet_id: u16) -> Option<&mut InFlight> {
        self.in_flight.iter_mut().map(|(_, sent)| sent).find(|sent| sent.packet_id == packet_id)
    }

    /// Takes out the first message in flight that `pick` picks.
    pub(super) fn land(&mut self, pick: impl Fn(&InFlight) -> bool) -> Option<InFlight> {
        let index = self.in_flight.iter().position(|(_, sent)| pick(sent))?;
        let (_, sent) = self.in_flight.remove(index)?;
        self.on_wire -= usize::from(index < self.on_wire);
        self.bytes -= sent.size as usize;
        Some(sent)
    }

    pub(super) fn has_live(&self) -> bool {
        !self.live.is_empty()
    }

    pub(super) fn is_live_full(&self, limits: &Limits) -> bool {
        self.live.len() >= limits.queue_messages || self.live_bytes >= limits.queue_bytes
    }

    pub(super) fn push_live(&mut self, parcel: Rc<Parcel>) {
        self.live_bytes += parcel.message.size();
        self.live.push_back(parcel);
    }

    pub(super) fn pop_live(&mut self) -> Option<Rc<Parcel>> {
        self.live.pop_front().inspect(|parcel| self.live_bytes -= parcel.message.size())
    }

    pub(super) fn retain_live(&mut self, keep: impl Fn(&Parcel) -> bool) {
        self.live.retain(|parcel| keep(parcel));
        self.live_bytes = self.live.iter().map(|parcel| parcel.message.size()).sum();
    }

    /// Gives back the memory of a backlog that has drained.
    pub(super) fn shrink(&mut self) {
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
        let (mut rng, mut queue) = (fastrand::Rng::with_seed(5), Queue::default());
        let sent = |packet_id| InFlight {
            packet_id,
            stage: Stage::PubAck,
            row: None,
            size: 1,
            expires: Deadline::NEVER,
            resends: 0,
        };
        let mut stuck = vec![65_535, 3, 2];
        stuck.iter().for_each(|&id| queue.restore_in_flight(sent(id)));
        for _ in 0..200_000 {
            let id = queue.next_packet_id();
            assert!(id != 0 && !stuck.contains(&id), "{id}");
            queue.launch(sent(id));
            if rng.u32(..20_000) == 0 { stuck.push(id) } else { _ = queue.land(|sent| sent.packet_id == id) }
        }
        assert_eq!(queue.len(), stuck.len());
    }
}
