//! Waiting for the store, and what follows when a commit ends.

use tokio::sync::oneshot;

use super::{ConnectionId, Hub, SessionId, outbox::Held, queue::Body};
use crate::{
    store::{Change, Commit, Outcome, Unstored},
    wire::{Dialect, Fault},
};

impl Hub {
    /// Writes a packet that leaves in its turn, and not before `commit` has ended.
    #[inline]
    pub(super) fn send_after(
        &mut self,
        id: ConnectionId,
        commit: Commit,
        held: Held,
        write: impl FnOnce(Dialect, &mut Vec<u8>),
    ) {
        let commit = self.await_commit(id, commit);
        let connection = &mut self.connections[id];
        let dialect = connection.dialect;
        connection.outbox.send_in_turn(commit, held, |out| write(dialect, out));
    }

    /// Has the connection's outbox told when the commit ends. Returns 0 for one that has ended.
    pub(super) fn await_commit(&mut self, id: ConnectionId, commit: Commit) -> Commit {
        if commit <= self.store.settled() {
            return 0;
        }
        if !std::mem::replace(&mut self.connections[id].outbox.listed, true) {
            self.holding.push(id);
        }
        commit
    }

    /// Has the session pumped again after the next commit or tick.
    pub(super) fn stall(&mut self, id: SessionId) {
        if !std::mem::replace(&mut self.sessions[id].stalled, true) {
            self.stalled.push(id);
        }
    }

    pub(super) fn resume_stalled(&mut self) {
        for id in std::mem::take(&mut self.stalled) {
            if let Some(session) = self.sessions.get_mut(id) {
                session.stalled = false;
                self.pump(id);
            }
        }
    }

    /// Answers once all that has been written so far is on disk, or cannot be.
    pub(crate) fn when_saved(&mut self) -> oneshot::Receiver<Result<(), Fault>> {
        let (answer, answered) = oneshot::channel();
        match self.store.barrier() {
            commit if commit > self.store.settled() => self.waiters.push((commit, answer)),
            _ => _ = answer.send(Ok(())),
        }
        answered
    }

    /// Acts on a commit that has ended, and hands over the next.
    pub(crate) fn tend_store(&mut self) {
        if let Some(outcome) = self.store.collect(false) {
            self.settle(outcome);
            self.resume_stalled();
        }
        // A notice belongs in the commit that removes its command.
        self.publish_own();
        self.store.submit();
    }

    /// Blocks until all that has been written is on disk. Only for rare steps that must read every queued message.
    pub(crate) fn flush(&mut self) -> Result<(), Fault> {
        for _in_flight_then_open in 0..2 {
            self.publish_own();
            self.store.hurry();
            self.store.submit();
            self.store.collect(true).into_iter().for_each(|outcome| self.settle(outcome));
        }
        self.store.failing().cloned().map_or(Ok(()), Err)
    }

    fn settle(&mut self, Outcome { commit, failure }: Outcome) {
        if let Some((_, unstored)) = &failure {
            self.undo(commit, unstored);
        }
        self.release_postponed(commit, failure.is_some());
        let fault = failure.map(|(fault, _)| fault);
        for id in std::mem::take(&mut self.holding) {
            let Some(connection) = self.connections.get_mut(id) else { continue };
            let broken =
                fault.as_ref().filter(|fault| !connection.outbox.retract(commit, fault, connection.dialect));
            connection.outbox.release(commit);
            connection.outbox.listed = connection.outbox.is_holding();
            self.holding.extend(connection.outbox.listed.then_some(id));
            if let Some(fault) = broken {
                self.close(id, Some(fault.clone()));
            }
        }
        for (_, waiter) in self.waiters.extract_if(.., |(awaited, _)| *awaited <= commit) {
            _ = waiter.send(fault.clone().map_or(Ok(()), Err));
        }
    }

    /// Takes out of memory what a failed commit did not store.
    fn undo(&mut self, commit: Commit, unstored: &Unstored) {
        let is_unstored = |row| unstored.rows.binary_search(&row).is_ok();
        for (_, session) in &mut self.sessions {
            // The rows are deleted too: a write that failed at its fsync may still turn up after a restart.
            for waiting in session
                .queue
                .extract(|waiting| matches!(waiting.body, Body::Stored { row, .. } if is_unstored(row)))
            {
                let Body::Stored { row, size, .. } = waiting.body else { continue };
                self.store.remove(row, size);
            }
            while let Some(sent) = session.queue.land(|sent| sent.row.is_some_and(is_unstored)) {
                sent.row.into_iter().for_each(|row| self.store.remove(row, sent.size));
            }
            for (packet_id, _) in session.received.extract_if(|_, stored_by| *stored_by == commit) {
                session.key.into_iter().for_each(|session| {
                    self.store.change(Change::Received { session, packet_id, held: false })
                });
                if let Some(connection) = session.connection.map(|id| &mut self.connections[id]) {
                    connection.unreleased = connection.unreleased.saturating_sub(1);
                }
            }
        }
        for topic in &unstored.retained {
            if let Ok(on_disk) = self.store.retained(topic) {
                self.retained.set(topic, on_disk);
            }
        }
    }
}
