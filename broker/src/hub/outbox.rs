//! The bytes on their way to one socket.
//!
//! What depends on a commit is held until that has ended, and acknowledgements keep their order behind it. Live traffic
//! goes past, so that it never waits for an fsync.

use std::{collections::VecDeque, task::Waker};

use crate::{
    store::Commit,
    wire::{Dialect, Fault, Numbered},
};

/// Past this, messages wait in their session's queue, where they are shared and counted.
const CONGESTED_BYTES: usize = 256 * 1024;

/// Thirty publishers can each bring a full read in one turn.
const BURST_BYTES: usize = 2 << 20;

/// What held bytes are, which decides their fate if their commit fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Held {
    /// They only wait their turn.
    InTurn,
    /// Success for a publish. It becomes a refusal.
    Success(Numbered, u16),
    /// A message that this commit stores. It is not sent.
    Message,
    /// Anything else. MQTT has no way to refuse it, so the connection ends.
    Promise,
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    ready: Vec<u8>,
    /// How much of `ready` the socket has taken.
    written: usize,
    held: Vec<u8>,
    /// The commit, kind and length of each piece of `held`.
    marks: VecDeque<(Commit, Held, usize)>,
    /// How many marks, from the first, nothing may overtake.
    fence: usize,
    /// How many marks are [`Held::Success`].
    pub(super) unanswered: usize,
    /// Whether the hub has this connection on its list for the next commit.
    pub(super) listed: bool,
    used_lately: bool,
    /// Whether the socket took all of the last write, and that was lately.
    keeps_up: bool,
    waker: Option<Waker>,
}

impl Outbox {
    /// Writes bytes that may overtake held ones.
    #[inline]
    pub(super) fn send(&mut self, write: impl FnOnce(&mut Vec<u8>)) {
        if self.fence > 0 {
            self.hold(0, Held::InTurn, write);
            self.fence = self.marks.len();
        } else {
            write(&mut self.ready);
            self.wake();
        }
    }

    /// Writes bytes that keep their turn. `commit` is 0 if they wait for none.
    #[inline]
    pub(super) fn send_in_turn(&mut self, commit: Commit, held: Held, write: impl FnOnce(&mut Vec<u8>)) {
        match commit {
            0 if self.marks.is_empty() => self.send(write),
            0 => self.hold(0, Held::InTurn, write),
            _ => self.hold(commit, held, write),
        }
    }

    fn hold(&mut self, commit: Commit, held: Held, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.held.len();
        write(&mut self.held);
        self.marks.push_back((commit, held, self.held.len() - start));
        self.unanswered += usize::from(matches!(held, Held::Success(..)));
    }

    /// Lets nothing overtake what is held now.
    pub(super) fn fence(&mut self) {
        self.fence = self.marks.len();
    }

    /// Lets go of what waited for commits up to `settled`.
    pub(super) fn release(&mut self, settled: Commit) {
        let mut length = 0;
        while let Some((_, held, bytes)) = self.marks.pop_front_if(|(commit, ..)| *commit <= settled) {
            length += bytes;
            self.fence = self.fence.saturating_sub(1);
            self.unanswered -= usize::from(matches!(held, Held::Success(..)));
        }
        self.ready.extend_from_slice(&self.held[..length]);
        self.held.drain(..length);
        self.wake();
    }

    /// Takes back what a failed commit was to make true. If that cannot be done, all that is held is dropped and the
    /// connection must end.
    pub(super) fn retract(&mut self, failed: Commit, fault: &Fault, dialect: Dialect) -> bool {
        let old = std::mem::take(&mut self.held);
        let (mut rest, mut retracted) = (&old[..], true);
        for (commit, held, length) in &mut self.marks {
            let (bytes, start) = (rest.split_off(..*length).unwrap_or_default(), self.held.len());
            match *held {
                _ if *commit != failed => self.held.extend_from_slice(bytes),
                Held::Success(kind, id) if dialect.v5 => dialect.refusal(&mut self.held, kind, id, fault),
                Held::Message => {}
                _ => retracted = false,
            }
            *length = self.held.len() - start;
        }
        if !retracted {
            (self.held, self.marks, self.fence, self.unanswered) = Default::default();
        }
        retracted
    }

    pub(crate) fn is_holding(&self) -> bool {
        !self.marks.is_empty()
    }

    pub(super) fn len(&self) -> usize {
        self.ready.len() - self.written + self.held.len()
    }

    pub(super) fn is_congested(&self) -> bool {
        self.len() > CONGESTED_BYTES
    }

    /// Whether a new message goes straight in. A socket that keeps up may be handed a whole turn's burst.
    #[inline]
    pub(super) fn takes_news(&self) -> bool {
        self.len() <= if self.keeps_up { BURST_BYTES } else { CONGESTED_BYTES }
    }

    pub(crate) fn unwritten(&self) -> &[u8] {
        &self.ready[self.written..]
    }

    pub(crate) fn advance(&mut self, written: usize) {
        self.written += written;
        self.used_lately = true;
        self.keeps_up = self.written == self.ready.len();
        if self.written >= self.ready.len() - self.written {
            self.ready.drain(..self.written);
            self.written = 0;
        }
    }

    /// Gives back the buffers of a connection that has been idle since the last call.
    pub(super) fn shrink(&mut self) {
        if !std::mem::take(&mut self.used_lately) && self.len() == 0 && !self.is_holding() {
            (self.ready, self.held, self.marks, self.keeps_up) = Default::default();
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
