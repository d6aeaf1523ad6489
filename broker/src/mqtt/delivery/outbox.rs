//! The bytes on their way to one socket.
//!
//! What depends on a commit is held until that has ended, and acknowledgements keep their order behind it. Live traffic
//! goes past, so that it never waits for an fsync.

use std::{collections::VecDeque, task::Waker};

use crate::mqtt::{
    shares::{Account, Charge, Resource, SMALL_PACKET_BYTES},
    store::Commit,
    wire::{AckKind, Dialect, Fault},
};

/// Past this, messages wait in their session's queue, where they are shared and counted.
const CONGESTED_BYTES: usize = 256 * 1024;

/// Thirty publishers can each bring a full read in one turn.
const BURST_BYTES: usize = 2 << 20;

/// What held bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Held {
    /// They only wait their turn.
    InTurn,
    /// Success for a publish.
    Success(AckKind, u16),
    /// A message that this commit stores.
    Message,
    /// Anything else that is true only once the commit has succeeded.
    Promise,
}

/// What becomes of held bytes whose commit has failed.
enum Fate {
    Refusal(AckKind, u16),
    Dropped,
    /// MQTT has no way to refuse it.
    EndsConnection,
}

impl Held {
    fn fate(self, dialect: Dialect) -> Fate {
        match self {
            Self::Success(kind, packet_id) if dialect.v5 => Fate::Refusal(kind, packet_id),
            Self::Message => Fate::Dropped,
            Self::Success(..) | Self::Promise | Self::InTurn => Fate::EndsConnection,
        }
    }
}

/// One piece of the held bytes.
#[derive(Debug)]
struct Mark {
    commit: Option<Commit>,
    held: Held,
    length: usize,
}

#[derive(Debug)]
pub(crate) struct Outbox {
    ready: Vec<u8>,
    /// How much of `ready` the socket has taken.
    written: usize,
    held: Vec<u8>,
    marks: VecDeque<Mark>,
    /// How many marks have ever been released.
    released: u64,
    /// How many marks, from the first, nothing may overtake.
    fence: usize,
    /// How many marks are [`Held::Success`].
    unanswered: usize,
    used_lately: bool,
    /// Whether the socket took all of the last write, and that was lately.
    keeps_up: bool,
    waker: Option<Waker>,
    memory: Charge,
}

impl Outbox {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            ready: Vec::new(),
            written: 0,
            held: Vec::new(),
            marks: VecDeque::new(),
            released: 0,
            fence: 0,
            unanswered: 0,
            used_lately: false,
            keeps_up: false,
            waker: None,
            memory: account.charge(Resource::Output, 0),
        }
    }

    #[inline]
    fn recount_memory(&mut self) {
        let bytes = self.ready.capacity()
            + self.held.capacity()
            + self.marks.capacity() * size_of::<Mark>();
        self.memory.set(bytes as u64);
    }

    /// Answers are never held back, so a client that reads none can take its login past its share with them.
    pub(crate) fn is_overdrawn(&self) -> bool {
        let is_blocked = !self.keeps_up && self.unwritten().len() > SMALL_PACKET_BYTES;
        is_blocked && self.memory.account().is_over(Resource::Output)
    }

    /// Whether its login has the memory for so many bytes more here. If not, that is noted.
    #[inline]
    pub(crate) fn affords(&self, bytes: usize) -> bool {
        self.len() + bytes <= self.ready.capacity().max(SMALL_PACKET_BYTES)
            || self.affords_growth(bytes)
    }

    #[cold]
    fn affords_growth(&self, bytes: usize) -> bool {
        let account = self.memory.account();
        let affords = account.has_room(Resource::Output, bytes as u64);
        if !affords {
            account.note_hit(Resource::Output);
        }
        affords
    }
    /// Writes bytes that may overtake held ones.
    #[inline]
    pub(super) fn send(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.fence > 0 {
            self.hold(None, Held::InTurn, write);
            self.fence();
        } else {
            let capacity = self.ready.capacity();
            write(&mut self.ready);
            if self.ready.capacity() != capacity {
                self.recount_memory();
            }
            self.wake();
        }
    }

    /// Writes bytes that keep their turn.
    #[inline]
    pub(super) fn send_in_turn(
        &mut self,
        commit: Option<Commit>,
        held: Held,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        match commit {
            None if self.marks.is_empty() => self.send(write),
            None => self.hold(None, Held::InTurn, write),
            Some(_) => self.hold(commit, held, write),
        }
    }

    fn hold(&mut self, commit: Option<Commit>, held: Held, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.held.len();
        write(&mut self.held);
        self.marks.push_back(Mark {
            commit,
            held,
            length: self.held.len() - start,
        });
        self.unanswered += usize::from(matches!(held, Held::Success(..)));
        self.recount_memory();
    }

    /// Lets nothing overtake what is held now.
    pub(crate) fn fence(&mut self) {
        self.fence = self.marks.len();
    }

    /// Lets go of what waited for commits up to this one.
    pub(super) fn release(&mut self, settled: Commit) {
        let mut length = 0;
        while let Some(mark) = self.marks.pop_front_if(|mark| mark.commit <= Some(settled)) {
            length += mark.length;
            self.released += 1;
            self.fence = self.fence.saturating_sub(1);
            self.unanswered -= usize::from(matches!(mark.held, Held::Success(..)));
        }
        self.ready.extend_from_slice(&self.held[..length]);
        self.held.drain(..length);
        self.recount_memory();
        self.wake();
    }

    /// Takes back what a failed commit was to make true. False if that cannot be done: all that is held is then
    /// dropped, and the connection must end.
    pub(super) fn retract(&mut self, failed: Commit, fault: &Fault, dialect: Dialect) -> bool {
        let old = std::mem::take(&mut self.held);
        let mut rest = &old[..];
        for mark in &mut self.marks {
            let bytes = rest.split_off(..mark.length).unwrap_or_default();
            let start = self.held.len();
            match mark.held.fate(dialect) {
                _ if mark.commit != Some(failed) => self.held.extend_from_slice(bytes),
                Fate::Refusal(kind, packet_id) => {
                    dialect.refusal(&mut self.held, kind, packet_id, fault)
                }
                Fate::Dropped => {}
                Fate::EndsConnection => {
                    self.drop_held();
                    return false;
                }
            }
            mark.length = self.held.len() - start;
        }
        true
    }

    fn drop_held(&mut self) {
        self.held = Vec::new();
        self.marks = VecDeque::new();
        self.fence = 0;
        self.unanswered = 0;
        self.recount_memory();
    }

    /// With whatever is still in them, even the rest of a packet.
    pub(crate) fn free_buffers(&mut self) {
        self.ready = Vec::new();
        self.written = 0;
        self.keeps_up = false;
        self.drop_held();
    }

    pub(crate) fn is_holding(&self) -> bool {
        !self.marks.is_empty()
    }

    /// How many held pieces have left, and how many will have with one that is held next.
    pub(super) fn progress(&self) -> (u64, u64) {
        (self.released, self.released + self.marks.len() as u64 + 1)
    }

    pub(super) fn unanswered(&self) -> usize {
        self.unanswered
    }

    pub(crate) fn len(&self) -> usize {
        self.ready.len() - self.written + self.held.len()
    }

    pub(super) fn is_congested(&self) -> bool {
        self.len() > CONGESTED_BYTES
    }

    /// Whether a new message goes straight in. A socket that keeps up may be handed a whole turn's burst.
    #[inline]
    pub(super) fn takes_news(&self, bytes: usize) -> bool {
        let limit = if self.keeps_up {
            BURST_BYTES
        } else {
            CONGESTED_BYTES
        };
        self.len() <= limit && self.affords(bytes)
    }

    pub(crate) fn unwritten(&self) -> &[u8] {
        &self.ready[self.written..]
    }

    /// True if that has freed memory for which others may be waiting.
    pub(crate) fn advance(&mut self, written: usize) -> bool {
        self.written += written;
        self.used_lately = true;
        self.keeps_up = self.written == self.ready.len();
        if self.written >= self.ready.len() - self.written {
            self.ready.drain(..self.written);
            self.written = 0;
        }
        let is_spare = self.memory.amount() > 2 * SMALL_PACKET_BYTES as u64 && self.is_empty();
        let is_wanted = is_spare && self.memory.account().is_short_of(Resource::Output);
        if is_wanted {
            self.free_buffers();
        }
        is_wanted
    }

    fn is_empty(&self) -> bool {
        self.len() == 0 && !self.is_holding()
    }

    /// Gives back the buffers of a connection that has been idle since the last call.
    pub(super) fn shrink(&mut self) {
        let was_used = std::mem::take(&mut self.used_lately);
        if !was_used && self.is_empty() {
            self.free_buffers();
        }
    }

    pub(crate) fn wake_on_news(&mut self, waker: &Waker) {
        self.waker = Some(waker.clone());
    }

    #[inline]
    pub(super) fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mqtt::wire::Code;

    const SUCCESS: Held = Held::Success(AckKind::PubAck, 7);

    fn commits() -> [Commit; 2] {
        let first = Commit::after(None);
        [first, Commit::after(Some(first))]
    }

    fn holding(pieces: &[(Option<Commit>, Held, &str)]) -> Outbox {
        let mut outbox = Outbox::new(&Account::alone(&Default::default()));
        for &(commit, held, text) in pieces {
            outbox.send_in_turn(commit, held, |out| out.extend(text.bytes()));
        }
        outbox
    }

    fn fail(outbox: &mut Outbox, commit: Commit, v5: bool) -> bool {
        let goes_on = outbox.retract(
            commit,
            &Fault::new(Code::QuotaExceeded, "full"),
            Dialect::new(v5, None),
        );
        outbox.release(commit);
        goes_on
    }

    #[test]
    fn acknowledgements_keep_their_order_behind_a_commit_and_live_bytes_go_past() {
        let [first, second] = commits();
        let mut outbox = holding(&[
            (Some(first), SUCCESS, "a"),
            (None, SUCCESS, "b"),
            (Some(second), SUCCESS, "c"),
        ]);
        outbox.send(|out| out.push(b'L'));
        assert_eq!(outbox.unwritten(), b"L");
        outbox.release(first);
        assert_eq!((outbox.unwritten(), outbox.unanswered()), (&b"Lab"[..], 1));
        outbox.release(second);
        assert_eq!(
            (outbox.unwritten(), outbox.is_holding()),
            (&b"Labc"[..], false)
        );
    }

    #[test]
    fn nothing_overtakes_a_fence() {
        let [first, _] = commits();
        let mut outbox = holding(&[(Some(first), Held::Promise, "suback")]);
        outbox.fence();
        outbox.send(|out| out.push(b'L'));
        assert_eq!(outbox.unwritten(), b"");
        outbox.release(first);
        assert_eq!(outbox.unwritten(), b"subackL");
    }

    #[test]
    fn a_failed_commit_turns_its_success_into_a_refusal_drops_its_message_and_spares_the_next() {
        let [first, second] = commits();
        let mut outbox = holding(&[
            (Some(first), Held::Message, "m"),
            (Some(first), SUCCESS, "a"),
            (Some(second), SUCCESS, "next"),
        ]);
        assert!(fail(&mut outbox, first, true));
        let refusal = outbox.unwritten().to_vec();
        assert_eq!((refusal[0], &refusal[2..5]), (0x40, &[0, 7, 0x97][..]));
        outbox.release(second);
        assert_eq!(outbox.unwritten(), [&refusal[..], b"next"].concat());
    }

    #[test]
    fn what_mqtt_cannot_refuse_ends_the_connection_and_is_never_sent() {
        let [first, second] = commits();
        for (held, v5) in [(Held::Promise, true), (SUCCESS, false)] {
            let mut outbox = holding(&[(Some(first), held, "a"), (Some(second), SUCCESS, "b")]);
            assert!(!fail(&mut outbox, first, v5));
            outbox.release(second);
            assert_eq!(outbox.unwritten(), b"");
        }
    }
}
