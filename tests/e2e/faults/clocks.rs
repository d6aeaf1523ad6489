//! A broker whose clock jumps, or starts in 1970.

use roost_rig::{FakeClock, Lab, Signal, eventually, let_pass};

use super::{ACTIONS, absent_box, let_the_machine_settle, replace_broker, status};

const HOUR: i64 = 3_600;
const YEAR: i64 = 365 * 24 * HOUR;

fn restart_with(lab: &mut Lab, clock: &FakeClock) {
    replace_broker(lab, clock.for_program(lab.broker_command()));
}

/// Stops the broker, and starts it as if its machine had been off.
fn reboot_with(lab: &mut Lab, clock: &FakeClock) {
    let_the_machine_settle();
    lab.broker.end(Signal::TERM).ok();
    for store in ["broker/broker.db", "broker/fleet.db"] {
        let db = rusqlite::Connection::open(lab.path(store)).unwrap();
        db.execute("UPDATE boot SET id = 'an earlier boot'", [])
            .unwrap();
    }
    restart_with(lab, clock);
}

#[test]
#[ignore = "needs faketime"]
fn a_clock_that_is_a_year_ahead_for_a_while_erases_and_expires_nothing() {
    let mut lab = Lab::start();
    let clock = FakeClock::ahead_by(0);
    restart_with(&mut lab, &clock);
    let mut pi1 = lab.agent("pi1", ACTIONS);
    lab.ctl("send pi1 once n=1 --id done").ok();
    pi1.stop();
    lab.ctl("send pi1 once n=2 --id open --detach").ok();
    lab.ctl("enroll later").ok();

    clock.set_ahead_by(YEAR);
    let_pass(7);
    restart_with(&mut lab, &clock);
    let_pass(2);
    clock.set_ahead_by(0);

    lab.ctl("token list").ok().says("later");
    assert_eq!(
        [status(&lab, "done"), status(&lab, "open")],
        ["ok", "queued"]
    );
    pi1.start();
    assert_eq!(lab.ctl("job open --wait").ok().stdout, "did-2\n");
}

#[test]
#[ignore = "needs faketime"]
fn deadlines_that_were_set_in_1970_hold_after_the_clock_is_corrected() {
    let mut lab = Lab::start();
    let clock = FakeClock::ahead_by(FakeClock::offset_to_1970());
    restart_with(&mut lab, &clock);
    let mut pi1 = absent_box(&lab);
    lab.ctl("send pi1 once n=1 --id short --ttl 3s --detach")
        .ok();
    lab.ctl("send pi1 once n=2 --id long --ttl 7d --detach")
        .ok();
    clock.set_ahead_by(0);
    let_pass(4);
    restart_with(&mut lab, &clock);
    pi1.start();
    lab.ctl("job long --wait").ok();
    lab.ctl("job short --wait").exits(3).says("expired");
    assert_eq!(pi1.lines("effects"), ["2"]);
}

#[test]
#[ignore = "needs faketime"]
fn a_restart_into_1970_lengthens_no_deadline() {
    let mut lab = Lab::start();
    let mut pi1 = absent_box(&lab);
    lab.ctl("send pi1 once n=1 --id short --ttl 3s --detach")
        .ok();
    let clock = FakeClock::ahead_by(FakeClock::offset_to_1970());
    restart_with(&mut lab, &clock);
    let_pass(4);
    pi1.start();
    lab.ctl("send pi1 once n=2 --wait 60s").ok();
    assert_eq!(pi1.lines("effects"), ["2"]);
    assert_eq!(status(&lab, "short"), "expired");
}

#[test]
#[ignore = "needs faketime"]
fn after_a_boot_in_1970_commands_wait_until_the_clock_tells_how_long_the_broker_was_off() {
    let mut lab = Lab::start();
    let mut pi1 = absent_box(&lab);
    lab.ctl("send pi1 once n=1 --id short --ttl 1h --detach")
        .ok();
    lab.ctl("send pi1 once n=2 --id long --ttl 7d --detach")
        .ok();
    let clock = FakeClock::ahead_by(FakeClock::offset_to_1970());
    reboot_with(&mut lab, &clock);
    pi1.start();
    let_pass(2);
    assert_eq!(
        [status(&lab, "short"), status(&lab, "long")],
        ["queued", "queued"]
    );

    clock.set_ahead_by(2 * HOUR);
    lab.ctl("job long --wait").ok();
    eventually("the other has expired", || {
        (status(&lab, "short") == "expired").then_some(())
    });
    assert_eq!(pi1.lines("effects"), ["2"]);
}

#[test]
#[ignore = "needs faketime"]
fn a_boot_with_a_clock_that_is_years_ahead_deletes_no_job() {
    let mut lab = Lab::start();
    let _pi1 = lab.agent("pi1", ACTIONS);
    lab.ctl("send pi1 once n=1 --id done").ok();
    let clock = FakeClock::ahead_by(5 * YEAR);
    reboot_with(&mut lab, &clock);
    let_pass(7);
    assert_eq!(lab.ctl("job done").ok().stdout, "did-1\n");
}
