//! Files that the service's user may not read.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, chown},
    path::Path,
    process::Command,
};

use roost_rig::{Lab, Signal, eventually, run};

use super::{replace_broker, under};

const NOBODY: u32 = 65_534;

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

fn set_mode(path: &Path, mode: u32) {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
}

/// The command, bound by the modes of files even if root runs it.
fn unprivileged(command: Command) -> Command {
    if is_root() {
        under(
            &["setpriv", "--bounding-set=-dac_override,-dac_read_search"],
            &command,
        )
    } else {
        command
    }
}

/// A stopped broker whose config names a good certificate, with a key that only root can read.
fn with_a_closed_key() -> Lab {
    let mut lab = Lab::start();
    lab.broker.end(Signal::TERM).ok();
    let own = rcgen::generate_simple_self_signed(["mqtt.example.org".into()]).unwrap();
    lab.write("live/fullchain.pem", own.cert.pem());
    set_mode(
        &lab.write("live/privkey.pem", own.signing_key.serialize_pem()),
        0,
    );
    lab.write(
        "broker/broker.toml",
        "certificate = { chain = '../live/fullchain.pem', key = '../live/privkey.pem' }",
    );
    lab
}

#[test]
fn check_judges_as_the_user_who_owns_the_data() {
    let lab = with_a_closed_key();
    if is_root() {
        set_mode(&lab.path(""), 0o755);
        let files = fs::read_dir(lab.path("broker"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        files
            .chain([lab.path("broker")])
            .for_each(|path| chown(path, Some(NOBODY), None).unwrap());
    }
    let check = || run(&mut lab.command("roost-broker", "--data broker check"));
    check()
        .exits(1)
        .says("privkey.pem")
        .says("Permission denied");
    set_mode(&lab.path("live/privkey.pem"), 0o444);
    check().ok();
}

#[test]
fn a_certificate_that_cannot_be_read_leaves_the_fleet_running() {
    let mut lab = with_a_closed_key();
    let start = unprivileged(lab.broker_command());
    replace_broker(&mut lab, start);
    assert!(
        lab.broker
            .wait_for("privkey.pem")
            .contains("Permission denied")
    );
    let _pi1 = lab.agent("pi1", "");
    lab.ctl("send pi1 ping").ok();
}

#[test]
fn a_mount_point_that_the_agent_may_not_enter_is_reported_until_it_may() {
    let lab = Lab::start();
    let mut pi1 = lab.agent("pi1", "courier = ['$DIR/media']");
    pi1.stop();
    let mount_point = lab.path("pi1/media/stick");
    fs::create_dir_all(&mount_point).unwrap();
    set_mode(&mount_point, 0);
    pi1.spawn(unprivileged(pi1.command()));
    let is_reported = || {
        lab.ctl("agents")
            .ok()
            .stdout
            .contains("may not look for a courier's drive")
    };
    eventually("the server shows it", || is_reported().then_some(()));
    set_mode(&mount_point, 0o755);
    eventually("it is gone", || (!is_reported()).then_some(()));
}
