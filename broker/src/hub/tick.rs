//! What happens because time has passed.

use std::time::Duration;

use roost_proto::Dropped;
use roost_store::clock::Reading;
use roost_text::quoted;

use super::{Hub, SessionId, denials::QUIET_MS, queue::Body};
use crate::{
    store::Change,
    wire::{Code, Fault},
};

/// Keep-alives, wills and expiry are this precise.
pub(crate) const TICK: Duration = Duration::from_millis(200);
const TICKS_PER_SECOND: u64 = 5;
/// A longer gap between two ticks could use up the grace of the shortest keep-alive.
const HELD_UP_MS: i64 = 500;

impl Hub {
    pub(crate) fn tick(&mut self) {
        self.counts.ticks += 1;
        if self.clock.tend(Reading::take()) {
            self.store.change(Change::Boot(self.clock.now().boot().clone()));
        }
        let now = &self.clock.now().clone();
        let each_second = self.counts.ticks.is_multiple_of(TICKS_PER_SECOND);
        // While the broker was held up, by a slow disk or a paused VM, it was not the clients who were silent.
        let gap = now.uptime() - std::mem::replace(&mut self.last_tick, now.uptime());
        let deaf_ms = if gap > HELD_UP_MS { gap } else { 0 };
        let mut silent = Vec::new();
        for (id, connection) in &mut self.connections {
            connection.last_heard = now.uptime().min(connection.last_heard + deaf_ms);
            connection.outbox.shrink();
            if connection.patience_ms > 0 && now.uptime() - connection.last_heard > connection.patience_ms {
                silent.push(id);
            }
        }
        for id in silent {
            self.close(id, Some(Fault::new(Code::KeepAliveTimeout, "silent for one and a half keep-alives")));
        }

        let (mut ended, mut expired, mut dropping) = (Vec::new(), Vec::new(), Vec::new());
        for (id, session) in &mut self.sessions {
            self.own_publications
                .extend(session.delayed_will.take_if(|will| will.0.has_passed(now)).map(|will| will.1));
            // A command's notice is made from its row, so that has to be on disk.
            let on_disk =
                |body: &Body| !matches!(*body, Body::Stored { row, .. } if !self.store.is_readable(row));
            if session.heeds_expiry() {
                let taken = session.queue.extract_expired(now, |waiting| on_disk(&waiting.body));
                expired.extend(taken.into_iter().map(|waiting| (id, waiting)));
            }
            ended.extend(session.ends.has_passed(now).then_some(id));
            if each_second {
                session.queue.shrink();
                dropping.extend((session.dropped > 0 && session.quiet_until <= now.uptime()).then_some(id));
            }
        }
        expired.iter().for_each(|(id, waiting)| self.discard(*id, waiting, Dropped::Expired));
        dropping.into_iter().for_each(|id| self.log_drops(id));
        ended.into_iter().for_each(|id| self.expire_session(id));

        if self.counts.ticks.is_multiple_of(10 * TICKS_PER_SECOND) {
            self.expire_retained();
        }
        // Nobody waits for an acknowledged message to be deleted, or for a retained one at QoS 0, so these ride with the
        // next commit that somebody does wait for. This bounds how long they take when there is none.
        if each_second {
            self.store.hurry();
            self.resume_stalled();
        }
    }

    /// Not paced like a complaint: no stranger's noise may hide a loss.
    pub(super) fn log_drops(&mut self, id: SessionId) {
        let session = &mut self.sessions[id];
        let dropped = std::mem::take(&mut session.dropped);
        if dropped > 0 {
            self.counts.dropped += dropped;
            session.quiet_until = self.clock.now().uptime() + QUIET_MS;
            tracing::warn!(
                "the queue of login {}, client {}, is full: dropped its {dropped} oldest messages",
                session.login,
                quoted(&session.client_id)
            );
        }
    }
}
