//! A seeded storm of kills, cuts, stalls, slow links and clock jumps while `ctl` sends commands, checked against a model.
//!
//! `ROOST_STORM_COMMANDS`, `ROOST_STORM_FAULTS` and `ROOST_STORM_SEED` size it. The seed fixes the choices of commands
//! and faults, but not where the scheduler has got to when one strikes.

mod model;

use std::{
    collections::BTreeMap,
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use fastrand::Rng;
use roost_rig::{Agent, FakeClock, Lab, PATIENCE, Process, Proxy, Signal, eventually};

use self::model::Model;
use super::ACTIONS;

const BOXES: usize = 5;
const SENDERS: usize = 3;
const YEAR: i64 = 365 * 86_400;
/// How long a link stays slow.
const SLOW_SPELL: Duration = Duration::from_secs(3);

fn setting(name: &str, default: usize) -> usize {
    std::env::var(format!("ROOST_STORM_{name}")).map_or(default, |text| text.parse().unwrap())
}

/// One `ctl send` to all boxes. It is repeated under its id until the broker has answered for each.
struct Sender {
    n: usize,
    arguments: String,
    then_cancel: bool,
    ctl: Process,
}

struct Storm {
    lab: Lab,
    boxes: Vec<Agent>,
    /// One for each box, and the last for `ctl`.
    proxies: Vec<Proxy>,
    /// One for each box, and the last for the broker. None in a storm without clock jumps.
    clocks: Vec<FakeClock>,
    /// The proxies that are slow, and until when.
    slow: Vec<(usize, Instant)>,
    senders: Vec<Sender>,
    cancels: Vec<Process>,
    model: Model,
    /// The faults that have struck, by kind.
    faults: Arc<Mutex<BTreeMap<&'static str, usize>>>,
}

impl Storm {
    fn new(clocks: Vec<FakeClock>) -> Self {
        let lab = Lab::start();
        let proxies: Vec<_> = (0..=BOXES).map(|_| Proxy::to(lab.plain)).collect();
        let add = |index: usize| {
            let name = format!("pi{index}");
            Agent::new(
                lab.path(&name),
                Some(proxies[index].reroute(&lab.login(&name, "agent"))),
                // Some linger, so that a kill meets them.
                &ACTIONS.replace("echo did", "case {n} in *[37]) sleep 0.05;; esac; echo did"),
            )
        };
        let boxes = (0..BOXES).map(add).collect();
        let (slow, senders, cancels, model, faults) = Default::default();
        let mut storm = Self {
            lab,
            boxes,
            proxies,
            clocks,
            slow,
            senders,
            cancels,
            model,
            faults,
        };
        storm.kill_and_start_broker();
        (0..BOXES).for_each(|index| _ = storm.start_box(index).wait_for("up as"));
        storm
    }

    fn on_clock(&self, index: usize, command: Command) -> Command {
        match self.clocks.get(index) {
            Some(clock) => clock.for_program(command),
            None => command,
        }
    }

    fn kill_and_start_broker(&mut self) {
        self.lab.broker.end(Signal::KILL);
        self.lab.broker = Process::spawn(&mut self.on_clock(BOXES, self.lab.broker_command()));
        self.lab.broker.wait_for("listening:");
    }

    fn start_box(&mut self, index: usize) -> &mut Process {
        let command = self.on_clock(index, self.boxes[index].command());
        self.boxes[index].spawn(command)
    }

    fn mend_slow_links(&mut self, now: Instant) {
        for (index, _) in self.slow.extract_if(.., |(_, until)| *until <= now) {
            self.proxies[index].throttle(None);
        }
    }

    fn ctl(&self, arguments: &str) -> Process {
        Process::spawn(
            &mut self
                .lab
                .ctl_command(&self.proxies[BOXES].reroute(&self.lab.admin()), arguments),
        )
    }

    fn send(&mut self, random: &mut Rng) {
        let repeatable = random.u8(..4) == 0;
        let short_lived = random.u8(..10) == 0;
        let then_cancel = random.u8(..10) == 0;
        let n = self.model.send(repeatable, short_lived, then_cancel);
        let arguments = format!(
            "--json send {} {} n={n} --id job{n}. --ttl {} {}",
            (0..BOXES)
                .map(|index| format!("pi{index}"))
                .collect::<Vec<_>>()
                .join(","),
            if repeatable { "again" } else { "once" },
            if short_lived { "2s" } else { "1d" },
            if random.bool() {
                "--detach"
            } else {
                "--wait 100ms"
            },
        );
        self.senders.push(Sender {
            n,
            ctl: self.ctl(&arguments),
            arguments,
            then_cancel,
        });
    }

    fn tend_senders(&mut self) {
        self.cancels.retain_mut(|ctl| !ctl.has_ended());
        for mut sender in self
            .senders
            .extract_if(.., |sender| sender.ctl.has_ended())
            .collect::<Vec<_>>()
        {
            let ran = sender.ctl.wait();
            assert!(!matches!(ran.code, Some(2 | 101)), "{ran:?}");
            let lines = if ran.code.is_some() {
                ran.json()
            } else {
                Vec::new()
            };
            if lines.len() < BOXES
                || lines
                    .iter()
                    .any(|line| line["status"] == "unsent" || line["status"] == "unknown")
            {
                self.senders.push(Sender {
                    ctl: self.ctl(&sender.arguments),
                    ..sender
                });
                continue;
            }
            self.model.accept(sender.n, lines);
            if sender.then_cancel {
                self.cancels
                    .push(self.ctl(&format!("cancel job{}.", sender.n)));
            }
        }
    }

    fn strike(&mut self, random: &mut Rng) {
        let kinds = if self.clocks.is_empty() { 11 } else { 15 };
        let kind = random.u8(..kinds);
        let index = random.usize(..BOXES);
        let bytes = random.usize(..1_500);
        let stall = random.bool();
        let has_runner = |&index: &usize| !self.boxes[index].runners().is_empty();
        let index = (0..BOXES)
            .find(has_runner)
            .filter(|_| kind == 3)
            .unwrap_or(index);
        let name = match kind {
            0 => {
                self.kill_and_start_broker();
                "broker kills"
            }
            3 if self.boxes[index].end_runners(Signal::KILL) > 0 => {
                self.model.kill(&format!("pi{index}"));
                "runner kills"
            }
            1..=3 => {
                let agent = &mut self.boxes[index];
                assert!(!agent.process().has_ended(), "an agent has died by itself");
                agent.kill();
                self.start_box(index);
                "agent kills"
            }
            4 | 5 => {
                match self
                    .senders
                    .iter_mut()
                    .find_map(|it| (!it.ctl.has_ended()).then_some(&mut it.ctl))
                {
                    Some(ctl) => {
                        ctl.signal(Signal::KILL);
                        "ctl kills"
                    }
                    None => return,
                }
            }
            10 => {
                self.proxies[index].throttle(Some(16));
                self.slow.push((index, Instant::now() + SLOW_SPELL));
                "slow links"
            }
            11.. => {
                let offsets = [0, FakeClock::offset_to_1970(), -3_600, 3_600, -YEAR, YEAR];
                self.clocks[if kind < 13 { index } else { BOXES }]
                    .set_ahead_by(offsets[bytes % offsets.len()]);
                "clock jumps"
            }
            6..=9 => {
                let mut left = Some(bytes);
                let faults = self.faults.clone();
                return self.proxies[if kind < 8 { index } else { BOXES }].judge(
                    move |_, piece| {
                        let before = left?;
                        left = before.checked_sub(piece.len());
                        left.is_none().then(|| {
                            *faults
                                .lock()
                                .unwrap()
                                .entry(if stall { "stalls" } else { "cuts" })
                                .or_default() += 1;
                            (before, stall)
                        })
                    },
                );
            }
        };
        *self.faults.lock().unwrap().entry(name).or_default() += 1;
    }

    fn fault_count(&self) -> usize {
        self.faults.lock().unwrap().values().sum()
    }

    /// Ends the faults, and gives the history once every job in it is finished.
    fn calm(&mut self) -> Vec<serde_json::Value> {
        self.mend_slow_links(Instant::now() + SLOW_SPELL);
        for proxy in &self.proxies {
            proxy.judge(|_, _| None);
            proxy.cut();
        }
        eventually("each command is accepted", || {
            self.tend_senders();
            (self.senders.is_empty() && self.cancels.is_empty()).then_some(())
        });
        assert!(
            self.boxes
                .iter_mut()
                .all(|agent| !agent.process().has_ended()),
            "an agent has died by itself"
        );
        let with = |status| {
            self.lab
                .ctl(&format!("--json jobs --status {status}"))
                .ok()
                .json()
        };
        let open = || [with("queued"), with("running")].concat();
        let mut left = open();
        while let Some(job) = left.last() {
            left = eventually(&format!("{job} or another has finished"), || {
                Some(open()).filter(|now| now.len() < left.len())
            });
        }
        // Each box answers this only after every copy of a command that was still on its way.
        self.lab.ctl("send pi* once n=999999999 --wait 60s").ok();
        self.lab.ctl("--json jobs").ok().json()
    }
}

#[test]
fn in_a_storm_of_faults_each_command_ends_in_a_true_status_takes_effect_once_and_keeps_its_order() {
    weather(Storm::new(Vec::new()));
}

#[test]
#[ignore = "needs faketime"]
fn clocks_that_jump_both_ways_in_the_storm_change_none_of_that() {
    weather(Storm::new(
        (0..=BOXES).map(|_| FakeClock::ahead_by(0)).collect(),
    ));
}

fn weather(mut storm: Storm) {
    let commands = setting("COMMANDS", 300);
    let faults = setting("FAULTS", 25);
    let seed = setting("SEED", 2) as u64;
    let mut for_commands = Rng::with_seed(seed);
    let mut for_faults = Rng::with_seed(!seed);
    let mut sent = 0;
    let mut last_sent = Instant::now();
    let mut next_fault = Instant::now();
    while sent < commands || storm.fault_count() < faults {
        storm.tend_senders();
        storm.mend_slow_links(Instant::now());
        if storm.senders.len() < SENDERS {
            storm.send(&mut for_commands);
            sent += BOXES;
            last_sent = Instant::now();
        }
        assert!(
            last_sent.elapsed() < PATIENCE,
            "no command is accepted any more"
        );
        // The faults keep pace with the commands, whatever the machine's speed.
        if storm.fault_count() * commands < faults * sent && Instant::now() >= next_fault {
            storm.strike(&mut for_faults);
            next_fault = Instant::now() + Duration::from_millis(for_faults.u64(..60));
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    let jobs = storm.calm();
    let effects = storm
        .boxes
        .iter()
        .enumerate()
        .map(|(index, agent)| (format!("pi{index}"), agent.lines("effects")));
    let outcomes = storm.model.check(&jobs, effects);
    println!(
        "seed {seed}: {sent} commands {outcomes:?}, {} faults {:?}",
        storm.fault_count(),
        storm.faults.lock().unwrap()
    );
}
