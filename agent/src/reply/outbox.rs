//! Sending final replies until the broker has taken them.

use std::{collections::HashMap, time::Duration};

use anyhow::Result;
use roost_client::{Client, PublishError, Refusal};
use roost_host::report;
use roost_proto::{Blob, Name, Reply, Topic};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{
    journal::Journal,
    reply::{address::ReplyTo, uplink::Uplink},
};

/// Replies of up to 256 KiB each are in memory while they are under way.
const MAX_UNDER_WAY: usize = 16;
/// After a full queue or an unclear answer.
const SHORT_PAUSE: Duration = Duration::from_secs(1);
/// After a refusal by the ACL, which takes a person to mend.
const LONG_PAUSE: Duration = Duration::from_secs(15);

/// A refused reply is tried again ever more slowly, until it costs the link no more than this on average.
const RETRY_BYTES_PER_SECOND: u64 = 100;
/// A reply that has gone down with this many connections, each while it was under way, goes without most of its output.
const MAX_LOST_TRANSFERS: u32 = 3;
/// One that fails sooner was not lost to a slow link.
const SHORTEST_TRANSFER: Duration = Duration::from_secs(2);
/// What is then left of the end of each stream.
const LAST_RESORT_BYTES: usize = 1_024;

/// That the broker has a reply is noted with the next command, or else after this time or this many. A crash before
/// then only sends the same reply again.
const NOTE_PAUSE: Duration = Duration::from_secs(1);
const MAX_UNNOTED: usize = 256;

/// How one try at sending a reply has ended.
struct Attempt {
    key: i64,
    bytes: usize,
    took: Duration,
    outcome: Result<(), PublishError>,
}

/// What has gone wrong with one reply so far.
#[derive(Clone, Copy, Default)]
struct Setbacks {
    failures: u32,
    lost_transfers: u32,
}

/// The reply with no more than the last `kept` bytes of each stream.
fn shortened(mut reply: Reply, kept: usize, why: &str) -> Reply {
    let mut left_out = 0;
    for Blob(output) in [&mut reply.stdout, &mut reply.stderr] {
        left_out += output.drain(..output.len().saturating_sub(kept)).len();
    }
    reply.note_left_out(left_out as u64, format_args!(": {why}"));
    reply
}

pub(crate) struct Outbox {
    agent: Name,
    client: Client,
    pub(crate) uplink: Uplink,
    journal: Journal,
    setbacks: HashMap<i64, Setbacks>,
    /// Replies up to this key have been tried in this round.
    tried: i64,
    under_way: JoinSet<Attempt>,
    /// Those that the broker has, and the journal does not know yet.
    pub(crate) taken: Vec<i64>,
    last_taken: Instant,
    /// Whether the journal may owe a reply after `tried`.
    pub(crate) may_owe_more: bool,
    /// Whether it had more to send than room for, when it last looked.
    is_behind: bool,
    next_round: Option<Instant>,
    last_complaint: Option<PublishError>,
}

impl Outbox {
    pub(crate) fn new(agent: Name, client: Client, uplink: Uplink, journal: Journal) -> Self {
        Self {
            agent,
            uplink,
            setbacks: HashMap::new(),
            client,
            journal,
            tried: 0,
            under_way: JoinSet::new(),
            taken: Vec::new(),
            last_taken: Instant::now(),
            may_owe_more: true,
            is_behind: false,
            next_round: None,
            last_complaint: None,
        }
    }

    /// Tries all that is left again, as soon as nothing is under way.
    pub(crate) fn start_over(&mut self) {
        self.next_round = Some(Instant::now());
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.under_way.is_empty()
    }

    pub(crate) fn is_behind(&self) -> bool {
        self.is_behind
    }

    /// Sends what the journal owes, without holding up heartbeats of this interval.
    pub(crate) async fn send(&mut self, heartbeat: Duration) -> Result<()> {
        self.uplink.tidy();
        if self.is_idle()
            && self
                .next_round
                .take_if(|at| *at <= Instant::now())
                .is_some()
        {
            self.tried = 0;
            self.may_owe_more = true;
        }
        let room = MAX_UNDER_WAY - self.under_way.len();
        if self.may_owe_more && room > 0 && self.uplink.is_open() {
            let due = self.journal.due(self.tried, room).await?;
            self.may_owe_more = due.len() == room;
            for (key, caller, reply) in due {
                self.tried = key;
                if caller.is_for_another_box_than(&self.agent) {
                    tracing::warn!(
                        "dropped a reply for {}: this box has joined under another name",
                        caller.topic
                    );
                    self.taken.push(key);
                } else if !self.taken.contains(&key) {
                    self.launch(key, caller, reply, heartbeat);
                }
            }
        }
        self.is_behind = self.may_owe_more && !self.is_idle();
        if self.last_taken.elapsed() > NOTE_PAUSE || self.taken.len() >= MAX_UNNOTED {
            self.note_taken().await?;
        }
        Ok(())
    }

    pub(crate) async fn note_taken(&mut self) -> Result<()> {
        if !self.taken.is_empty() {
            self.journal.delivered(self.taken.clone()).await?;
            self.taken.clear();
        }
        Ok(())
    }

    fn launch(&mut self, key: i64, caller: ReplyTo, mut reply: Reply, heartbeat: Duration) {
        if self
            .setbacks
            .get(&key)
            .is_some_and(|it| it.lost_transfers >= MAX_LOST_TRANSFERS)
        {
            reply = shortened(
                reply,
                LAST_RESORT_BYTES,
                "the box's link keeps failing before all of it is through",
            );
        }
        let message = caller.message(&reply);
        let bytes = message.payload.len();
        let started = Instant::now();
        let client = self.client.clone();
        let first_try = self.uplink.publish(message, heartbeat);
        self.under_way.spawn(async move {
            let outcome = match first_try.await {
                // Too large for this broker, or its topic is. The outcome must still get through.
                Err(PublishError::Refused {
                    kind: Refusal::Invalid,
                    ..
                }) => {
                    let branch = Topic::parse(&caller.topic)
                        .map_or(caller.topic.clone(), |branch| branch.to_string());
                    let bare = shortened(reply, 0, "the broker takes no message that large");
                    client
                        .publish(
                            ReplyTo {
                                topic: branch,
                                ..caller
                            }
                            .message(&bare),
                        )
                        .await
                }
                other => other,
            };
            Attempt {
                key,
                bytes,
                took: started.elapsed(),
                outcome: outcome.map(drop),
            }
        });
    }

    /// Returns when [`Outbox::send`] has something to do. Safe to cancel.
    pub(crate) async fn news(&mut self) {
        let first = match (self.under_way.join_next().await, self.next_round) {
            (Some(answered), _) => answered,
            (None, Some(at)) => return sleep_until(at).await,
            (None, None) => return std::future::pending().await,
        };
        let answered: Vec<_> = std::iter::once(first)
            .chain(std::iter::from_fn(|| self.under_way.try_join_next()))
            .flatten()
            .collect();
        for Attempt {
            key,
            bytes,
            took,
            outcome,
        } in answered
        {
            let Err(error) = outcome else {
                self.setbacks.remove(&key);
                self.taken.push(key);
                self.last_taken = Instant::now();
                continue;
            };
            let refused = matches!(error, PublishError::Refused { .. });
            let pause = if matches!(
                error,
                PublishError::Refused {
                    kind: Refusal::NotAuthorized | Refusal::Invalid,
                    ..
                }
            ) {
                LONG_PAUSE
            } else {
                SHORT_PAUSE
            };
            let setbacks = self.setbacks.entry(key).or_default();
            setbacks.lost_transfers +=
                u32::from(matches!(error, PublishError::Unknown(_)) && took > SHORTEST_TRANSFER);
            let longest = pause + Duration::from_secs(bytes as u64 / RETRY_BYTES_PER_SECOND);
            let pause = longest.min(pause.saturating_mul(1 << setbacks.failures.min(16)));
            setbacks.failures += 1;
            self.next_round.get_or_insert(Instant::now() + pause);
            if refused && self.last_complaint.replace(error.clone()).as_ref() != Some(&error) {
                tracing::error!(
                    "the broker refused a reply, which is kept and tried again: {}",
                    report::line(&error.explain())
                );
            }
        }
    }
}
