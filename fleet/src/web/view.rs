//! What one login may see: no more than its role could subscribe to or ask for.

use std::{sync::Arc, time::Instant};

use roost_acl::{Credentials, Operation, Role};
use roost_proto::{
    LoginName, Name, SecretHash, Topic, topic,
    usage::{Excess, Share},
    verbs::{self, Denial, Job, State, Verb},
};
use serde::Serialize;

use crate::{
    boxes::{Member, Version},
    broker::Broker,
    home_assistant::Fact,
    jobs::Search,
    parts::Parts,
};

const RECENT: usize = 20;
/// Of each stream of a job. `ctl job` has the rest.
const OUTPUT_BYTES: usize = 4_096;

pub(super) struct Viewer {
    parts: Arc<Parts>,
    login: LoginName,
    hash: SecretHash,
    /// The versions of the roster and of the history that it has been sent.
    boxes_sent: Option<Version>,
    jobs_sent: Option<u64>,
}

#[derive(Serialize)]
pub(super) struct Update {
    /// Whether `boxes` has every box, not only those that have changed.
    whole: bool,
    boxes: Vec<Tile>,
    /// Missing if unchanged, or not for this role.
    jobs: Option<Vec<Job>>,
    denials: Option<Vec<Denial>>,
    /// The shares that logins have been over lately.
    excesses: Vec<Excess>,
}

#[derive(Serialize)]
pub(super) struct Tile {
    pub(super) name: Name,
    pub(super) state: State,
    last_heard: Option<jiff::Timestamp>,
    loads: Vec<f32>,
    pub(super) load1: Option<f64>,
    pub(super) mem_used_pct: Option<f64>,
    pub(super) disk_used_pct: Option<f64>,
    pub(super) temp_c: Option<f64>,
    /// Commands that have not started, and those that have.
    pub(super) queued: Option<u64>,
    pub(super) running: Option<u64>,
    warning: Option<String>,
    /// For the metrics.
    #[serde(skip)]
    pub(super) sensors: roost_proto::sensor::Readings,
}

impl Viewer {
    pub(super) fn new(parts: Arc<Parts>, (login, hash): Credentials) -> Self {
        Self {
            parts,
            login,
            hash,
            boxes_sent: None,
            jobs_sent: None,
        }
    }

    /// `None` once the login has been removed or has a new password.
    fn role(&self) -> Option<Arc<Role>> {
        let directory = self.parts.link.directory();
        let hash = directory.hash_of(&self.login)?;
        directory
            .role_of(&self.login)
            .filter(|_| *hash == self.hash)
            .map(|role| role.for_client(""))
    }

    /// What has changed since the last call.
    pub(super) async fn update(&mut self) -> Option<Update> {
        let role = self.role()?;
        let (whole, boxes) = self.changed_tiles(&role);
        let version = Some(self.parts.jobs.version());
        let has_job_news = std::mem::replace(&mut self.jobs_sent, version) != version || whole;
        let mut update = Update {
            whole,
            boxes,
            jobs: None,
            denials: None,
            excesses: self.excesses().await,
        };
        if has_job_news && role.allows_verb(&self.login, verbs::Jobs::NAME) {
            update.jobs = self.recent_jobs().await;
        }
        if role.allows_verb(&self.login, verbs::Denials::NAME) {
            update.denials = self.recent_denials().await;
        }
        Some(update)
    }

    /// With whether they are all that there are.
    fn changed_tiles(&mut self, role: &Role) -> (bool, Vec<Tile>) {
        let roster = self.parts.boxes.roster();
        let seen = self.boxes_sent.replace(roster.version());
        match seen.and_then(|seen| roster.changed_since(seen)) {
            Some(changed) => (false, self.tiles(role, changed)),
            None => (true, self.tiles(role, roster.iter())),
        }
    }

    pub(super) fn all_tiles(&self) -> Vec<Tile> {
        let Some(role) = self.role() else {
            return Vec::new();
        };
        self.tiles(&role, self.parts.boxes.roster().iter())
    }

    fn tiles<'a>(
        &self,
        role: &Role,
        members: impl Iterator<Item = (&'a Name, &'a Member)>,
    ) -> Vec<Tile> {
        let now = Instant::now();
        let time = self.parts.store.now();
        let reads = |topic: String| role.allows(Operation::Subscribe, &self.login, &topic);
        let tile = |(name, member): (&Name, &Member)| {
            let agent = member.describe(name, now, &time);
            let sees_jobs = agent.takes_commands && reads(Fact::Queued.topic(name));
            let beat = agent.heartbeat.unwrap_or_default();
            Tile {
                name: agent.name,
                state: agent.state,
                last_heard: agent.last_heard,
                loads: member.loads(),
                load1: beat.load1,
                mem_used_pct: beat.mem_used_pct,
                disk_used_pct: beat.disk_used_pct,
                temp_c: beat.temp_c,
                queued: sees_jobs.then_some(agent.queued.saturating_sub(agent.running)),
                running: sees_jobs.then_some(agent.running),
                warning: agent.warning,
                sensors: beat.sensors,
            }
        };
        members
            .filter(|(name, _)| reads(Topic::Heartbeat((*name).clone()).to_string()))
            .map(tile)
            .collect()
    }

    async fn recent_jobs(&self) -> Option<Vec<Job>> {
        let filter = verbs::Jobs {
            limit: Some(RECENT),
            ..Default::default()
        };
        let search = Search {
            sender: self.parts.link.view_of(&self.login.as_name()?),
            filter,
        };
        let mut jobs = self.parts.jobs.search(search).await.ok()?.items;
        for Job { reply, .. } in &mut jobs {
            for output in [&mut reply.stdout.0, &mut reply.stderr.0] {
                reply.truncated |= output.len() > OUTPUT_BYTES;
                output.truncate(OUTPUT_BYTES);
            }
        }
        Some(jobs)
    }

    async fn recent_denials(&self) -> Option<Vec<Denial>> {
        let mut denials = self.parts.link.own_broker()?.denials().await.ok()?;
        denials.truncate(RECENT);
        Some(denials)
    }

    /// Whoever may see every box may also see how the broker is doing.
    fn sees_all(&self) -> bool {
        self.role()
            .is_some_and(|role| role.allows(Operation::Subscribe, &self.login, topic::HEARTBEATS))
    }

    fn visible_broker(&self) -> Option<&dyn Broker> {
        self.parts.link.own_broker().filter(|_| self.sees_all())
    }

    pub(super) async fn broker_metrics(&self) -> Option<Vec<(&'static str, u64)>> {
        Some(self.visible_broker()?.metrics().await.ok()?.values)
    }

    pub(super) async fn notable_shares(&self) -> Option<Vec<(LoginName, Share)>> {
        self.visible_broker()?.notable_shares().await.ok()
    }

    pub(super) async fn excesses(&self) -> Vec<Excess> {
        if !self.sees_all() {
            return Vec::new();
        }
        self.parts.link.excesses(&self.parts.store.now()).await
    }
}
