//! What the senders did and were told, and what may therefore have happened on the boxes.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

#[derive(Default)]
pub(super) struct Model {
    /// By `n`, which is also the order in which they were first sent.
    commands: Vec<Command>,
    kills: HashMap<String, usize>,
}

struct Command {
    repeatable: bool,
    short_lived: bool,
    cancelled: bool,
    /// Commands from this one on were first sent after the broker had accepted it.
    precedes: usize,
    /// What `ctl` said of each box.
    told: Vec<Value>,
}

impl Model {
    pub(super) fn send(&mut self, repeatable: bool, short_lived: bool, cancelled: bool) -> usize {
        self.commands.push(Command {
            repeatable,
            short_lived,
            cancelled,
            precedes: 0,
            told: Vec::new(),
        });
        self.commands.len() - 1
    }

    pub(super) fn accept(&mut self, n: usize, told: Vec<Value>) {
        self.commands[n].precedes = self.commands.len();
        self.commands[n].told = told;
    }

    pub(super) fn kill(&mut self, agent: &str) {
        *self.kills.entry(agent.into()).or_default() += 1;
    }

    /// Checks the history against each box's effects. Gives the number of jobs with each status.
    pub(super) fn check(
        &self,
        history: &[Value],
        boxes: impl Iterator<Item = (String, Vec<String>)>,
    ) -> BTreeMap<String, usize> {
        let mut outcomes = BTreeMap::new();
        for (agent, effects) in boxes {
            let effects: Vec<usize> = effects
                .iter()
                .filter_map(|line| line.parse().ok())
                .collect();
            let of_box = history.iter().filter(|job| job["agent"] == agent);
            let mut jobs = HashMap::new();
            for job in of_box {
                assert_eq!(
                    jobs.insert(job["id"].as_str().unwrap(), job),
                    None,
                    "recorded twice: {job}"
                );
            }
            let mut harmed = 0;
            let mut completed = Vec::new();
            for (n, command) in self.commands.iter().enumerate() {
                let job = jobs
                    .get(&*format!("job{n}."))
                    .unwrap_or_else(|| panic!("job{n} on {agent} is lost"));
                let status = job["status"].as_str().unwrap();
                let runs = effects.iter().filter(|it| **it == n).count();
                let told = command
                    .told
                    .iter()
                    .find(|line| line["agent"] == agent)
                    .unwrap();
                assert!(command.allows(job, runs), "{runs} effects of {job}");
                assert!(
                    ["queued", "running", status]
                        .map(Value::from)
                        .contains(&told["status"]),
                    "{told}, but {job}"
                );
                harmed += runs
                    .saturating_sub(1)
                    .max(usize::from(["interrupted", "refused"].contains(&status)));
                completed
                    .extend((status == "ok").then(|| (effects.iter().position(|it| *it == n), n)));
                *outcomes.entry(status.to_owned()).or_default() += 1;
                *outcomes.entry("repeats".into()).or_default() += runs.saturating_sub(1);
            }
            assert!(
                harmed <= *self.kills.get(&agent).unwrap_or(&0),
                "a kill harms one command of {agent} at most"
            );
            completed.sort_unstable();
            let mut newest = 0;
            for (_, n) in completed {
                assert!(
                    newest < self.commands[n].precedes,
                    "job{newest} overtook job{n} on {agent}"
                );
                newest = newest.max(n);
            }
        }
        outcomes
    }
}

impl Command {
    /// Whether the job's status is true of a command that took effect this often.
    fn allows(&self, job: &Value, runs: usize) -> bool {
        (runs <= 1 || self.repeatable)
            && match job["status"].as_str().unwrap() {
                "ok" => runs >= 1,
                "interrupted" => true,
                // Its runner was killed before the spawn.
                "refused" => runs == 0,
                "expired" => self.short_lived && runs == 0,
                "cancelled" => self.cancelled && (runs == 0 || job["started"] == true),
                _ => false,
            }
    }
}
