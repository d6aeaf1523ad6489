//! The programs as systemd sees them, and a `--join` beside an agent that already runs.

use std::{os::unix::net::UnixDatagram, process::Command};

use roost_rig::{Lab, PATIENCE, Process, Signal, run};

use super::{assert_answers, blank, enroll, join_command};

/// The socket on which systemd hears a `Type=notify` service.
struct Systemd(UnixDatagram);

impl Systemd {
    fn start(lab: &Lab, mut command: Command) -> (Self, Process) {
        let socket = UnixDatagram::bind(lab.path("notify")).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        // systemd names the process that it expects to hear from, which only that process's parent shell can know.
        let mut shell = Command::new("sh");
        shell
            .args(["-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"])
            .arg(command.get_program())
            .args(command.get_args());
        command
            .env("NOTIFY_SOCKET", lab.path("notify"))
            .env("WATCHDOG_USEC", "3000000");
        shell.env_clear().envs(
            command
                .get_envs()
                .filter_map(|(key, value)| Some((key, value?))),
        );
        (
            Self(socket),
            Process::spawn(shell.current_dir(lab.path(""))),
        )
    }

    fn hears(&self, text: &str) {
        let mut buffer = [0; 4_096];
        let started = std::time::Instant::now();
        while started.elapsed() < PATIENCE {
            let length = self.0.recv(&mut buffer).unwrap();
            if String::from_utf8_lossy(&buffer[..length]).contains(text) {
                return;
            }
        }
        panic!("systemd never heard {text:?}");
    }
}

#[test]
fn the_broker_is_ready_once_it_answers_and_then_feeds_the_watchdog() {
    let mut lab = Lab::start();
    lab.broker.end(Signal::TERM).ok();
    let (systemd, mut broker) = Systemd::start(&lab, lab.broker_command());
    systemd.hears("READY=1");
    lab.ctl("agents").ok();
    systemd.hears("WATCHDOG=1");
    systemd.hears("WATCHDOG=1");
    broker.end(Signal::TERM).ok();
}

#[test]
fn the_service_waits_for_a_login_and_takes_over_each_one_that_join_saves() {
    let lab = Lab::start();
    let pi = blank(&lab, "pi");
    let (systemd, mut service) = Systemd::start(&lab, pi.command());
    systemd.hears("STATUS=this box has not joined a broker");
    systemd.hears("READY=1");
    systemd.hears("WATCHDOG=1");
    // A socket that nobody reads would block the service.
    drop(systemd);
    for name in ["first", "second"] {
        run(&mut join_command(&pi, &enroll(&lab, name)))
            .ok()
            .says("takes over");
        assert_answers(&lab, name);
    }
    lab.wait_until("first", "down");
    service.end(Signal::TERM).ok();
}

#[test]
fn a_service_with_a_revoked_token_says_why_and_joins_once_the_file_is_replaced() {
    let lab = Lab::start();
    let (pi1, revoked) = (blank(&lab, "pi1"), enroll(&lab, "pi1"));
    lab.ctl(&format!("token revoke {}", revoked.login)).ok();
    lab.write("pi1/roost-join.txt", revoked.encode());
    let (systemd, _service) = Systemd::start(&lab, pi1.command());
    systemd.hears("expired or been revoked");
    lab.write("pi1/roost-join.txt", enroll(&lab, "pi1").encode());
    systemd.hears("STATUS=up");
}
