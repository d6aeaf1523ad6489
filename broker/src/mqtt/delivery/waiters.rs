//! Callers inside the program who wait for a commit, a review, or for a client to have taken what is queued for it.

use tokio::sync::oneshot;

use crate::mqtt::{
    session::{SessionRef, Sessions},
    store::{Commit, RowId},
    wire::Fault,
};

struct Drain {
    session: SessionRef,
    /// The newest message that it waits for.
    last_row: RowId,
    done: oneshot::Sender<()>,
}

#[derive(Default)]
pub(crate) struct Waiters {
    for_commit: Vec<(Commit, oneshot::Sender<Result<(), Fault>>)>,
    for_drain: Vec<Drain>,
    for_review: Vec<oneshot::Sender<Result<(), String>>>,
}

impl Waiters {
    pub(crate) fn await_commit(
        &mut self,
        commit: Option<Commit>,
    ) -> oneshot::Receiver<Result<(), Fault>> {
        let (answer, answered) = oneshot::channel();
        match commit {
            Some(commit) => self.for_commit.push((commit, answer)),
            None => _ = answer.send(Ok(())),
        }
        answered
    }

    pub(crate) fn settle(&mut self, commit: Commit, failure: Option<&Fault>) {
        for (_, answer) in self
            .for_commit
            .extract_if(.., |(awaited, _)| *awaited <= commit)
        {
            _ = answer.send(failure.cloned().map_or(Ok(()), Err));
        }
    }

    pub(crate) fn await_review(&mut self) -> oneshot::Receiver<Result<(), String>> {
        let (answer, answered) = oneshot::channel();
        self.for_review.push(answer);
        answered
    }

    pub(crate) fn end_review(&mut self, outcome: &Result<(), String>) {
        for answer in self.for_review.drain(..) {
            _ = answer.send(outcome.clone());
        }
    }

    pub(crate) fn await_drain(
        &mut self,
        session: SessionRef,
        last_row: RowId,
    ) -> oneshot::Receiver<()> {
        let (done, drained) = oneshot::channel();
        self.for_drain.push(Drain {
            session,
            last_row,
            done,
        });
        drained
    }

    /// Answers those whose messages have all left their queue, and forgets those who have given up.
    #[inline]
    pub(crate) fn check_drains(&mut self, sessions: &Sessions) {
        if self.for_drain.is_empty() {
            return;
        }
        let is_over = |drain: &mut Drain| {
            let oldest = sessions
                .resolve(drain.session)
                .and_then(|id| sessions[id].queue().rows().next());
            drain.done.is_closed() || oldest.is_none_or(|oldest| oldest > drain.last_row)
        };
        for drain in self.for_drain.extract_if(.., is_over) {
            _ = drain.done.send(());
        }
    }
}
