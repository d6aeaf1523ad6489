//! What one login may see: no more than its role could subscribe to or ask for.

use std::{
    fmt::Write,
    sync::{Arc, atomic::Ordering},
    time::Instant,
};

use roost_acl::{Operation, Role};
use roost_proto::{
    Name, SecretHash, Topic,
    verbs::{self, Denial, Job, State, Verb},
};
use serde::Serialize;

use crate::{
    history::{self, Search},
    presence::{fact, status_topic},
    roster::Member,
    service::Service,
};

const RECENT: usize = 20;
/// Of each stream of a job. `ctl job` has the rest.
const OUTPUT_BYTES: usize = 4_096;

pub(super) struct Viewer {
    service: Arc<Service>,
    login: (Name, SecretHash),
    /// The versions of the roster and of the history that it has been sent.
    sent: Option<(u64, u64)>,
}

#[derive(Serialize)]
pub(super) struct Update {
    /// Whether `boxes` has every box, not only those that have changed.
    whole: bool,
    boxes: Vec<Tile>,
    /// Missing if unchanged, or not for this role.
    jobs: Option<Vec<Job>>,
    denials: Option<Vec<Denial>>,
}

#[derive(Serialize)]
struct Tile {
    name: Name,
    state: State,
    last_heard: Option<jiff::Timestamp>,
    loads: Vec<f32>,
    load1: Option<f64>,
    mem_used_pct: Option<f64>,
    disk_used_pct: Option<f64>,
    temp_c: Option<f64>,
    /// Commands that have not started, and those that have.
    queued: Option<u64>,
    running: Option<u64>,
    warning: Option<String>,
}

impl Viewer {
    pub(super) fn new(service: Arc<Service>, login: (Name, SecretHash)) -> Self {
        Self { service, login, sent: None }
    }

    /// `None` once the login has been removed or has a new password.
    fn role(&self) -> Option<Arc<Role>> {
        let directory = self.service.directory.borrow();
        directory
            .role_of(&self.login.0)
            .filter(|_| directory.credentials(&self.login.0).as_ref() == Some(&self.login))
            .cloned()
    }

    fn tile(&self, role: &Role, name: &Name, member: &Member, now: Instant) -> Option<Tile> {
        let reads = |topic: String| role.allows(Operation::Subscribe, &self.login.0, &topic);
        let agent = reads(Topic::Heartbeat(name.clone()).to_string())
            .then(|| member.describe(name, now, &self.service.now()))?;
        let sees_jobs = member.takes_commands && reads(status_topic(name, fact::QUEUED));
        let beat = agent.heartbeat.unwrap_or_default();
        Some(Tile {
            name: agent.name,
            state: agent.state,
            last_heard: agent.last_heard,
            loads: member.loads.iter().copied().collect(),
            load1: beat.load1,
            mem_used_pct: beat.mem_used_pct,
            disk_used_pct: beat.disk_used_pct,
            temp_c: beat.temp_c,
            queued: sees_jobs.then_some(agent.queued.saturating_sub(agent.running)),
            running: sees_jobs.then_some(agent.running),
            warning: agent.warning,
        })
    }

    /// What has changed since the last call.
    pub(super) async fn update(&mut self) -> Option<Update> {
        let (role, service, login) = (self.role()?, self.service.clone(), self.login.0.clone());
        let (history_version, now) = (service.history_version.load(Ordering::Relaxed), Instant::now());
        let (known, boxes) = {
            let roster = service.roster();
            let known = self
                .sent
                .replace((roster.version, history_version))
                .filter(|(seen, _)| *seen >= roster.membership_version);
            let changed = roster
                .members
                .iter()
                .filter(|(_, member)| known.is_none_or(|(seen, _)| member.version > seen));
            (known, changed.filter_map(|(name, member)| self.tile(&role, name, member, now)).collect())
        };
        let mut update = Update { whole: known.is_none(), boxes, jobs: None, denials: None };
        if role.allows_verb(&login, verbs::Jobs::NAME)
            && known.is_none_or(|(_, seen)| seen != history_version)
        {
            let search = Search {
                sender: service.view_of(&login),
                filter: verbs::Jobs { limit: Some(RECENT), ..Default::default() },
            };
            update.jobs = service
                .read(move |history| history::search(history, &search))
                .await
                .ok()
                .map(|page| page.items);
            for reply in update.jobs.iter_mut().flatten().map(|job| &mut job.reply) {
                reply.truncated |= reply.stdout.0.len().max(reply.stderr.0.len()) > OUTPUT_BYTES;
                [&mut reply.stdout, &mut reply.stderr]
                    .into_iter()
                    .for_each(|output| output.0.truncate(OUTPUT_BYTES));
            }
        }
        if let Some(broker) =
            service.broker.as_ref().filter(|_| role.allows_verb(&login, verbs::Denials::NAME))
        {
            update.denials =
                broker.denials().await.ok().map(|denials| denials.into_iter().take(RECENT).collect());
        }
        Some(update)
    }

    /// Prometheus's text format. Names need no escaping in a label.
    pub(super) async fn metrics(&self) -> String {
        let (role, now, mut text) = (self.role().unwrap_or_default(), Instant::now(), String::new());
        if let Some(broker) = self
            .service
            .broker
            .as_ref()
            .filter(|_| role.allows(Operation::Subscribe, &self.login.0, roost_proto::topic::HEARTBEATS))
        {
            for (name, value) in broker.metrics().await.unwrap_or_default() {
                let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
                _ = writeln!(text, "# TYPE roost_{name} {kind}\nroost_{name} {value}");
            }
        }
        let tiles: Vec<_> = self
            .service
            .roster()
            .members
            .iter()
            .filter_map(|(name, member)| self.tile(&role, name, member, now))
            .collect();
        type Gauge = fn(&Tile) -> Option<f64>;
        let gauges: [(&str, Gauge); 6] = [
            ("up", |tile| Some(f64::from(tile.state == State::Up))),
            ("queued_commands", |tile| Some((tile.queued? + tile.running?) as f64)),
            ("load1", |tile| tile.load1),
            ("memory_used_percent", |tile| tile.mem_used_pct),
            ("disk_used_percent", |tile| tile.disk_used_pct),
            ("temperature_celsius", |tile| tile.temp_c),
        ];
        for (gauge, value) in gauges {
            _ = writeln!(text, "# TYPE roost_box_{gauge} gauge");
            for (name, value) in tiles.iter().filter_map(|tile| Some((&tile.name, value(tile)?))) {
                _ = writeln!(text, "roost_box_{gauge}{{box=\"{name}\"}} {value}");
            }
        }
        text
    }
}
