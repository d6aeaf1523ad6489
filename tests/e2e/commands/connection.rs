//! An agent whose connection, session or broker goes away.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use roost_rig::{Signal, mqtt::hello};

use super::*;

fn heartbeats(lab: &Lab) -> impl FnMut() -> Value + use<> {
    let mut dashboard = Mqtt::connect(&lab.admin());
    dashboard.subscribe("roost/control/heartbeat/pi1");
    move || serde_json::from_slice(&dashboard.take().payload).unwrap()
}

#[test]
fn an_agent_whose_session_is_lost_subscribes_again_and_reports_a_refusal() {
    let mut lab = Lab::start();
    let (mut pi1, proxy) = box_behind_proxy(&lab, "pi1", "heartbeat = '1s'");
    let direct = Profile {
        addresses: lab.admin().addresses,
        ..pi1.login.clone().unwrap()
    };
    proxy.judge(|_, _| Some((0, false)));
    Mqtt::connect_with(&direct, hello("pi1")).leave();
    proxy.judge(|_, _| None);
    pi1.process().wait_for_nth("up as", 2);
    lab.ctl("send pi1 ping --wait 60s").ok();

    lab.edit_rules(|rules| rules.replacen(r#""roost/cmd/{id}/#", "#, "", 1));
    proxy.cut();
    pi1.process()
        .wait_for("no subscribe grant for roost/cmd/pi1/#");
    eventually("the fleet view says so", || {
        lab.describe("pi1")["warning"]
            .as_str()?
            .contains("subscription")
            .then_some(())
    });
}

#[test]
fn heartbeats_go_on_while_an_action_outlasts_the_keep_alive() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "heartbeat = '1s'");
    let mut next_beat = heartbeats(&lab);
    let mut send = lab.spawn_ctl("send pi1 hold n=a --wait 10m");
    while next_beat()["running"] != 1 {}
    let started = Instant::now();
    // The agent's keep-alive is 15 s.
    while started.elapsed() < Duration::from_secs(16) {
        assert_eq!(next_beat()["running"], 1);
    }
    release(&pi1, "a");
    send.wait().ok().says("released a");
}

#[test]
fn neither_heartbeats_nor_an_outage_write_to_the_disk_and_the_outage_is_logged_briefly() {
    let lab = Lab::start();
    let (mut pi1, proxy) = box_behind_proxy(&lab, "pi1", "heartbeat = '100ms'");
    let dir = pi1.dir.clone();
    let stored = || ["journal.db", "journal.db-wal"].map(|file| fs::read(dir.join(file)).ok());
    let mut next_beat = heartbeats(&lab);
    eventually("ten heartbeats pass without a write", || {
        let before = stored();
        (0..10).for_each(|_| _ = next_beat());
        (stored() == before).then_some(())
    });

    let before = stored();
    let lines = pi1.process().log().lines().count();
    let attempts = Arc::new(AtomicUsize::new(0));
    let counter = attempts.clone();
    proxy.judge(move |_, piece| {
        counter.fetch_add(has(piece, "MQTT").into(), Ordering::Relaxed);
        Some((0, false))
    });
    eventually("it has tried eight times", || {
        (attempts.load(Ordering::Relaxed) >= 8).then_some(())
    });
    let log = pi1.process().log();
    assert!(
        stored() == before && log.lines().count() <= lines + 5,
        "{log}"
    );
}

#[test]
fn two_boxes_with_one_login_show_as_a_login_used_twice() {
    let lab = Lab::start();
    let pi1 = box_with(&lab, "pi1", "");
    let mut clone = Agent::new(lab.path("clone"), pi1.login.clone(), "");
    clone.spawn(clone.command());
    eventually("the fleet view warns", || {
        lab.ctl("agents")
            .stdout
            .contains("its login is used twice")
            .then_some(())
    });
}

#[test]
fn a_box_that_lost_power_together_with_the_broker_shows_as_down() {
    let mut lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    lab.wait_until("pi1", "up");
    lab.broker.end(Signal::KILL);
    pi1.kill();
    lab.start_broker();
    assert_eq!(lab.describe("pi1")["state"], "down");
}
