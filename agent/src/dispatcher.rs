//! The agent's main loop. It gathers what has happened, commits one step of the journal, and only then acts.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use anyhow::Result;
use roost_client::{Client, Event, Events, Failure, Incoming, Message, Profile, Receipt};
use roost_host::report;
use roost_proto::{Digest, Encoding, Name, Reply, Route, Topic, live::Answer, property};
use roost_text::quoted;
use tokio::{
    sync::{Mutex, oneshot, watch},
    time::{Instant, interval, sleep_until},
};

use crate::{
    Config, Runners,
    errand::{Errands, needs_content},
    heartbeat::heart::Health,
    intake::{arrival::Arrival, deadline::Clock, question::Question},
    journal::{Admission, Effects, Journal, Login, Seq, Step},
    reply::{address::ReplyTo, outbox::Outbox, uplink::Uplink},
    run::running::{News, Running, RunningActions, Sign},
};

/// How often a failed step is tried again, and commands from a drive are looked for.
const TICK: Duration = Duration::from_millis(500);
/// How long an agent that is told to stop waits for running actions. Its container or its service may take them along.
const WIND_DOWN: Duration = Duration::from_secs(10);
/// The same for those that outlive it for certain. `poweroff` ends as the shutdown begins, and its result should still go out.
const LAST_RESULTS: Duration = Duration::from_secs(2);
/// Receive Maximum bounds commands at QoS 1. This bounds those that another broker passes on at QoS 0.
const MAX_UNJOURNALED: usize = 1_024;

/// The connection to the broker. A courier's pass has none.
#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) client: Client,
    pub(crate) events: Events,
    pub(crate) profile: Profile,
    pub(crate) errands: Errands,
}

pub(crate) struct Dispatcher {
    journal: Journal,
    config: watch::Receiver<Arc<Config>>,
    health: watch::Sender<Health>,
    link: Option<Link>,
    outbox: Option<Outbox>,
    clock: Clock,
    /// The broker has answered this connection's subscriptions, which it does after sending what had queued.
    is_subscribed: bool,
    /// What the next step must store. It stays here until a commit has succeeded.
    next: Step,
    /// One for each of the next step's arrivals, and for any other message between them.
    receipts: Vec<Receipt>,
    /// For what the journal has. They wait while replies do, so that the broker slows a sender who floods this box.
    journaled: Vec<Receipt>,
    step_due: bool,
    /// A step is due at the next tick.
    waiting: bool,
    running: RunningActions,
    comparing: Arc<Mutex<()>>,
    /// The latest kinds of failure in this outage, which have been logged.
    failures: VecDeque<Failure>,
}

impl Dispatcher {
    pub(crate) fn new(
        agent: Name,
        journal: Journal,
        config: watch::Receiver<Arc<Config>>,
        health: watch::Sender<Health>,
        link: Option<Link>,
    ) -> Self {
        let clock = Clock::new();
        let first = config.borrow().clone();
        let login = link.as_ref().map(|Link { profile, .. }| Login {
            credential: Digest::of(&(&journal.id, &profile.name, &profile.password)),
            admission: Admission::Awaited,
        });
        let outbox = link.as_ref().map(
            |Link {
                 client, profile, ..
             }| {
                let uplink = Uplink::new(client.clone(), profile.clone());
                Outbox::new(agent.clone(), client.clone(), uplink, journal.clone())
            },
        );
        Self {
            outbox,
            next: Step {
                recover: true,
                login,
                ..Step::new(agent, first, clock.now())
            },
            is_subscribed: false,
            running: RunningActions::new(
                journal.runs.clone(),
                link.as_ref().map(|link| link.errands.clone()),
            ),
            journal,
            config,
            health,
            link,
            clock,
            receipts: Vec::new(),
            journaled: Vec::new(),
            step_due: true,
            waiting: false,
            failures: VecDeque::new(),
            comparing: Arc::default(),
        }
    }

    /// Runs until `stop`, which gives how long running actions may then take. Gives the link back for the goodbye.
    pub(crate) async fn run(
        mut self,
        stop: impl Future<Output = Option<Duration>>,
    ) -> Option<Link> {
        let mut stop = std::pin::pin!(stop);
        let mut ticks = interval(TICK);
        let mut abandon_at = None;
        self.journal.runs.end_those_of_other_journals().await;
        loop {
            self.act().await;
            let stopping = !self.next.may_start;
            let overdue = abandon_at.is_some_and(|at| at <= Instant::now());
            let is_done = match abandon_at {
                Some(_) => self.running.can_all_be_left(),
                None => self.running.count() == 0,
            };
            if stopping && (overdue || is_done && self.outbox.as_ref().is_none_or(Outbox::is_idle))
            {
                if let Some(outbox) = &mut self.outbox {
                    _ = outbox.note_taken().await;
                }
                return self.link;
            }
            tokio::select! {
                Some(event) = async { self.link.as_mut()?.events.next().await } => {
                    self.on_event(event);
                    while let Some(event) = self.link.as_mut().and_then(|link| link.events.ready()) {
                        self.on_event(event);
                    }
                }
                Some(news) = self.running.next_news() => self.on_news(news),
                Some(()) = async { self.outbox.as_mut()?.news().await; Some(()) } => {}
                _ = ticks.tick() => self.step_due |= self.waiting || self.journal.has_submissions().await,
                patience = &mut stop, if !stopping => {
                    self.next.may_start = false;
                    let longest = match self.next.config.runners {
                        Runners::Systemd => LAST_RESULTS,
                        Runners::Tasks | Runners::Processes => WIND_DOWN,
                    };
                    abandon_at = patience.map(|patience| Instant::now() + patience.min(longest));
                }
                Some(()) = async { sleep_until(abandon_at?).await; Some(()) } => {}
            }
        }
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Message(incoming) => self.on_message(incoming),
            Event::Connected(connected) => {
                self.failures.clear();
                self.is_subscribed = true;
                self.step_due = true;
                for running in self.running.all().filter(|running| running.has_started) {
                    self.tell_history(running);
                    let followers = running.watchers.iter().filter(|it| it.follow.is_some());
                    self.tell(followers, &running.notice);
                }
                connected.log();
                let deaf = connected
                    .refused
                    .iter()
                    .any(|(filter, _)| roost_proto::topic::addressee(filter).is_some());
                self.health.send_modify(|health| {
                    health.connections += 1;
                    health.will_refused = connected.will_refused;
                    health.deaf = deaf;
                });
                if let Some(outbox) = &mut self.outbox {
                    outbox.start_over();
                }
            }
            // One line for each kind of failure, however long it lasts.
            Event::Disconnected(failure) => {
                // What has not been journaled has not been acknowledged, and comes again.
                self.next.arrivals.clear();
                self.receipts.clear();
                self.journaled.clear();
                self.is_subscribed = false;
                if let Failure::Renamed(name) = &failure {
                    self.health
                        .send_modify(|health| health.new_name = Some(name.clone()));
                }
                if let Some(Login { admission, .. }) = &mut self.next.login {
                    *admission = match failure {
                        _ if failure.is_refusal() || *admission == Admission::Refused => {
                            Admission::Refused
                        }
                        // That may be because the login has been removed, which the next try shows.
                        Failure::Dismissed(_) => Admission::Awaited,
                        _ => Admission::Unreachable,
                    };
                }
                if let Some(link) = &self.link {
                    let line = report::line(&failure.clone().explain(&link.profile));
                    roost_program::service::set_status(&line);
                    if !self.failures.contains(&failure) {
                        tracing::warn!("{line}; trying again until it works");
                        self.failures.push_front(failure);
                        self.failures.truncate(8);
                    }
                }
            }
        }
    }

    fn on_message(
        &mut self,
        Incoming {
            message,
            receipt,
            transit,
        }: Incoming,
    ) {
        self.note_admission();
        match Topic::parse(&message.topic) {
            Some(Topic::Command(route)) if route.agent == self.next.agent && message.is_live() => {
                self.on_live(route, &message)
            }
            Some(Topic::Command(route))
                if route.agent == self.next.agent && self.next.arrivals.len() < MAX_UNJOURNALED =>
            {
                let is_older_than_agent =
                    message.ttl().waited().as_millis() as i64 > self.clock.now().running;
                let is_backlog = !self.is_subscribed || is_older_than_agent;
                self.next
                    .arrivals
                    .push(Arrival::read(route, &message, transit, is_backlog));
            }
            Some(Topic::Clock) => {
                let clock = Encoding::Json
                    .decode::<roost_proto::Clock>(&message.payload)
                    .ok()
                    .filter(|clock| !message.retain && !clock.unsure);
                let date =
                    clock.map(|clock| clock.time.as_millisecond() + transit.as_millis() as i64);
                self.next.anchor |= date.is_some_and(|date| self.clock.set(date));
            }
            // Left unacknowledged, so that it comes again.
            Some(Topic::Command(route)) if route.agent == self.next.agent => return,
            _ => tracing::warn!(
                "ignored a message on {}, which is not a command for this box",
                quoted(&message.topic)
            ),
        }
        self.receipts.extend(receipt);
        self.step_due |=
            self.next.anchor || !self.next.arrivals.is_empty() || !self.receipts.is_empty();
    }

    fn on_live(&mut self, route: Route, message: &Message) {
        let Some(Link {
            client, errands, ..
        }) = &self.link
        else {
            return;
        };
        if route.sender.is_fleet() && errands.awaited.deliver(message) {
            return;
        }
        let Some(question) = Question::read(route, message) else {
            return;
        };
        let Some(put) = question.put().cloned() else {
            return self.running.ask(question);
        };
        let (client, config) = (client.clone(), self.config.borrow().clone());
        let turn = self.comparing.clone().try_lock_owned();
        tokio::spawn(async move {
            // It reads the whole file, so only one at a time.
            let needs_content = turn.is_err() || needs_content(&config, put).await;
            client.announce(
                question
                    .answer_to
                    .live_message(&Answer::Compared { needs_content }),
            );
        });
    }

    fn note_admission(&mut self) {
        if let (Some(Link { client, .. }), Some(login)) = (&self.link, &mut self.next.login)
            && client.is_admitted()
        {
            login.admission = Admission::Admitted(client.incarnation());
        }
    }

    fn on_news(&mut self, news: News) {
        match news {
            News::Sign(seq, Sign::Started) => {
                if let Some(running) = self.running.get(seq) {
                    self.tell(&running.watchers, &running.notice);
                }
            }
            News::Sign(seq, Sign::Running) => {
                if let Some(running) = self
                    .running
                    .get(seq)
                    .filter(|running| running.watchers.is_empty())
                {
                    self.tell_history(running);
                }
            }
            News::Sign(seq, Sign::Output(piece, done)) => self.pass_on_output(seq, *piece, done),
            News::Sign(_, Sign::Printed(printed, to, done)) => {
                self.send_large(vec![to.live_message(&Answer::Printed(printed))], done)
            }
            News::Sign(seq, Sign::Moved { bytes, of }) => {
                if let Some((link, running)) = self.link.as_ref().zip(self.running.get(seq)) {
                    for follower in running.watchers.iter().filter(|it| it.follow.is_some()) {
                        link.client
                            .announce(follower.live_message(&Answer::Moved { bytes, of }));
                    }
                }
            }
            News::Sign(_, Sign::Rebooting) => {}
            News::Ended(seq, outcome) => {
                self.next.results.push((seq, *outcome));
                self.step_due = true;
            }
        }
    }

    /// To those who have asked for progress, and do not read the output themselves.
    fn pass_on_output(&mut self, seq: Seq, piece: Reply, done: oneshot::Sender<()>) {
        let Some(Running {
            notice, watchers, ..
        }) = self.running.get(seq)
        else {
            return;
        };
        let piece = Reply {
            stdout: piece.stdout,
            stderr: piece.stderr,
            offsets: piece.offsets,
            ..notice.clone()
        };
        let plain = watchers.iter().filter(|it| it.follow.is_none());
        self.send_large(plain.map(|it| it.message(&piece)).collect(), done);
    }

    /// Drops `done` when they have gone out, so that a slow link gets fewer and larger ones.
    fn send_large(&mut self, messages: Vec<Message>, done: oneshot::Sender<()>) {
        let Some(outbox) = &mut self.outbox else {
            return;
        };
        let heartbeat = self.next.config.heartbeat.0;
        let send = |message| outbox.uplink.publish(message, heartbeat);
        let under_way: Vec<_> = messages.into_iter().map(send).collect();
        tokio::spawn(async move {
            for sent in under_way {
                _ = sent.await;
            }
            drop(done);
        });
    }

    /// A sender that has not asked for progress expects one reply only, so this goes to the fleet service.
    fn tell_history(
        &self,
        Running {
            notice,
            sender: (sender, incarnation),
            ..
        }: &Running,
    ) {
        if let Some(link) = &self.link {
            let fleet = ReplyTo {
                cbor: true,
                ..ReplyTo::plain(&Name::fleet(), &self.next.agent)
            };
            let message = fleet
                .message(notice)
                .with_property(property::SENDER, Some(sender));
            drop(
                link.client
                    .publish(message.with_property(property::SENDERS_LOGIN, incarnation.as_ref())),
            );
        }
    }

    /// Progress is not kept: the final reply has it all again.
    fn tell<'a>(&self, watchers: impl IntoIterator<Item = &'a ReplyTo>, progress: &Reply) {
        let Some(link) = &self.link else { return };
        for watcher in watchers {
            drop(link.client.publish(watcher.message(progress)));
        }
    }

    async fn act(&mut self) {
        let mut outcome = None;
        if std::mem::take(&mut self.step_due) {
            outcome = Some(self.step().await);
            self.waiting |= matches!(outcome, Some(Err(_)));
        }
        if let Some(outbox) = &mut self.outbox
            && let Err(error) = outbox.send(self.next.config.heartbeat.0).await
        {
            self.waiting = true;
            outcome = Some(Err(error));
        }
        self.acknowledge();
        let problem = outcome.map(|outcome| outcome.err().map(|error| report::line(&error)));
        let running = self.running.count() as u32;
        self.health.send_if_modified(|health| {
            health.running = running;
            let Some(problem) = problem.filter(|problem| *problem != health.problem) else {
                return false;
            };
            match &problem {
                Some(problem) => {
                    tracing::error!("no command can run until this is mended: {problem}")
                }
                None => tracing::info!("the journal works again"),
            }
            health.problem = problem;
            true
        });
    }

    fn acknowledge(&mut self) {
        if !self.outbox.as_ref().is_some_and(Outbox::is_behind) {
            self.journaled.drain(..).for_each(Receipt::acknowledge);
        }
    }

    async fn step(&mut self) -> Result<()> {
        self.next.config = self.config.borrow().clone();
        self.next.now = self.clock.now();
        self.note_admission();
        let writes = !self.next.arrivals.is_empty() || !self.next.results.is_empty();
        self.next.delivered = self
            .outbox
            .as_ref()
            .filter(|_| writes)
            .map(|outbox| outbox.taken.clone())
            .unwrap_or_default();
        let Effects {
            full,
            starts,
            kills,
            watchers,
            delayed,
            waiting,
        } = self.journal.step(self.next.clone()).await?;
        if let Some(outbox) = &mut self.outbox {
            outbox.taken.drain(..self.next.delivered.len());
            outbox.may_owe_more = true;
        }
        self.waiting = waiting;
        let has_recovered = std::mem::take(&mut self.next.recover);
        self.next.anchor = false;
        self.next.results.clear();
        if !full {
            self.next.arrivals.clear();
            self.journaled.append(&mut self.receipts);
            self.acknowledge();
        }
        for start in starts {
            self.running.start(start, self.next.config.clone());
        }
        self.running.release_ended();
        if has_recovered {
            self.running.clear_leftovers();
        }
        for (seq, watcher) in watchers {
            if let Some(running) = self.running.get(seq).filter(|running| running.has_started) {
                self.tell([&watcher], &running.notice);
            }
            self.running.add_watcher(seq, watcher);
        }
        if let Some(link) = &self.link {
            for (caller, answer) in delayed {
                link.client.announce(caller.live_message(&answer));
            }
        }
        for seq in kills {
            self.running.cancel(seq);
        }

        anyhow::ensure!(
            !full,
            "the journal is at its size limit; commands wait in the broker until old ones age out"
        );
        Ok(())
    }
}
