//! Commands and results that travel in a directory.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use roost_rig::{Ran, run};

use super::*;

/// A box that has joined with a token, and is down.
fn joined(lab: &Lab, name: &str) -> Agent {
    lab.write("hold.sh", HOLD);
    fs::create_dir_all(lab.path("stick")).unwrap();
    let token = column(
        &lab.ctl(&format!("--json enroll {name}")).ok().json(),
        "token",
    );
    // Its addresses are left out, so that it dials nothing but this lab.
    let mut token: roost_proto::Token = token.parse().unwrap();
    token.addresses = vec![lab.tls.to_string()];
    let mut agent = Agent::new(lab.path(name), None, ACTIONS);
    let mut join = agent.command();
    join.args(["--join", &token.encode()]);
    agent.spawn(join).wait_for("up as");
    lab.wait_for_actions(name);
    take_away(lab, &mut agent);
    agent
}

fn queue(lab: &Lab, name: &str, notes: &[&str]) {
    notes.iter().for_each(|n| {
        _ = lab
            .ctl(&format!("send {name} note n={n} --id {n}"))
            .exits(4)
    });
}

fn plug_in(lab: &Lab, agent: &Agent) -> Ran {
    run(agent.command().arg("--courier").arg(lab.path("stick")))
}

fn files(lab: &Lab, dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(lab.path("stick").join(dir))
        .into_iter()
        .flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.sort();
    files
}

fn alter(file: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(file).unwrap();
    change(&mut bytes);
    fs::write(file, bytes).unwrap();
}

#[test]
fn commands_go_out_and_results_come_back_by_a_directory_alone() {
    let lab = Lab::start();
    let wall = joined(&lab, "wall");
    let con = joined(&lab, "con");
    queue(&lab, "wall", &["secret-one", "secret-two"]);
    queue(&lab, "con", &["other"]);
    lab.ctl("courier pack stick")
        .ok()
        .says("next: carry it to wall");
    let packed = files(&lab, "wall/commands");
    plug_in(&lab, &wall).ok();
    lab.ctl("courier route stick")
        .ok()
        .says("next: carry it to con");
    assert_eq!((packed.len(), files(&lab, "wall/commands").len()), (2, 0));
    for file in [files(&lab, "wall/results"), files(&lab, "_con/commands")].concat() {
        let bytes = fs::read(file).unwrap();
        assert!(
            !["secret", "other", "note", "admin"]
                .iter()
                .any(|word| has(&bytes, word))
        );
    }
    plug_in(&lab, &con).ok();
    lab.ctl("courier route stick").ok().says("carry it home");
    assert_eq!(
        column(&lab.ctl("--json courier unpack stick").ok().json(), "id"),
        "other secret-one secret-two"
    );
    assert_eq!(lab.ctl("job secret-two").ok().stdout, "secret-two\n");
    assert_eq!(
        [effects(&wall), effects(&con)],
        ["secret-one secret-two", "other"]
    );
    assert_eq!(
        (
            lab.ctl("--json courier route stick").ok().stdout,
            &lab.describe("wall")["queued"]
        ),
        (String::new(), &0.into())
    );
}

#[test]
fn a_command_that_comes_by_both_routes_or_on_an_old_stick_runs_once() {
    let lab = Lab::start();
    let mut wall = joined(&lab, "wall");
    queue(&lab, "wall", &["drive-first"]);
    lab.ctl("courier pack stick").ok();
    let old = files(&lab, "wall/commands").remove(0);
    let copy = fs::read(&old).unwrap();
    plug_in(&lab, &wall).ok();
    fs::write(&old, copy).unwrap();
    plug_in(&lab, &wall).ok();
    queue(&lab, "wall", &["network-first"]);
    lab.ctl("courier pack stick").ok();
    wall.start();
    lab.ctl("job network-first --wait").ok();
    plug_in(&lab, &wall).ok();
    assert_eq!(
        column(
            &lab.ctl("--json courier unpack stick").ok().json(),
            "status"
        ),
        "ok ok"
    );
    assert_eq!(effects(&wall), "drive-first network-first");
}

#[test]
fn a_running_agent_without_a_network_notices_a_drive_where_its_config_says() {
    let mut lab = Lab::start();
    let mut wall = joined(&lab, "wall");
    queue(&lab, "wall", &["a"]);
    lab.ctl("courier pack stick").ok();
    lab.broker.end(roost_rig::Signal::TERM);
    wall.configure(&format!("courier = ['$DIR/media']\n{ACTIONS}"));
    wall.spawn(wall.command()).wait_for("trying again");
    fs::create_dir_all(wall.dir.join("media/ana")).unwrap();
    fs::rename(lab.path("stick"), wall.dir.join("media/ana/STICK")).unwrap();
    wall.process().wait_for("can be removed");
    wall.stop();
    lab.start_broker();
    lab.ctl("courier unpack wall/media/ana/STICK").ok();
    assert_eq!(lab.ctl("job a").ok().stdout, "a\n");
}

#[test]
fn altered_truncated_and_other_boxes_files_are_rejected_and_nothing_is_lost() {
    let lab = Lab::start();
    let wall = joined(&lab, "wall");
    let _other = joined(&lab, "other");
    queue(&lab, "wall", &["a", "b", "c", "d"]);
    queue(&lab, "other", &["theirs"]);
    lab.ctl("courier pack stick").ok();
    let theirs = files(&lab, "other/commands").remove(0);
    let damage = |files: Vec<PathBuf>| {
        alter(&files[1], |bytes| bytes[30] ^= 1);
        alter(&files[2], |bytes| bytes.truncate(bytes.len() / 2));
        fs::copy(&theirs, &files[3]).unwrap();
        // What a desktop leaves behind.
        fs::write(files[0].with_file_name("._00000001.msg"), "").unwrap();
    };
    damage(files(&lab, "wall/commands"));
    plug_in(&lab, &wall)
        .exits(1)
        .says("3 of the 4 files on the drive were rejected");
    assert_eq!(effects(&wall), "a");
    lab.ctl("courier pack stick").ok();
    plug_in(&lab, &wall).ok();

    damage(files(&lab, "wall/results"));
    assert_eq!(
        column(
            &lab.ctl("--json courier unpack stick")
                .exits(1)
                .says("was rejected")
                .json(),
            "id"
        ),
        "a"
    );
    assert_eq!(job(&lab, "b")["status"], "queued");
    lab.ctl("courier pack stick").ok();
    plug_in(&lab, &wall).ok();
    assert_eq!(
        column(&lab.ctl("--json courier unpack stick").ok().json(), "id"),
        "b c d"
    );
    assert_eq!(effects(&wall), "a b c d");
}

#[test]
fn a_packed_command_is_cancelled_or_expired_only_on_its_boxs_word() {
    let lab = Lab::start();
    let wall = joined(&lab, "wall");
    queue(&lab, "wall", &["ran"]);
    lab.ctl("courier pack stick").ok();
    plug_in(&lab, &wall).ok();
    queue(&lab, "wall", &["regret"]);
    // A busy machine may not get to pack it in time, and then the broker knows that it never left.
    let late = eventually("a command is packed before its deadline", || {
        let id = format!("late{}", fastrand::u32(..));
        lab.ctl(&format!("send wall note n=late --id {id} --ttl 3s"));
        lab.ctl("courier pack stick").ok();
        (job(&lab, &id)["status"] == "queued" && files(&lab, "wall/commands").len() == 3)
            .then_some(id)
    });
    let cancels = ["ran", "regret"].map(|id| lab.spawn_ctl(&format!("cancel {id}")));
    cancels
        .into_iter()
        .for_each(|mut cancel| _ = cancel.wait().exits(4).says("may have reached its box"));
    lab.ctl(&format!("job {late}"))
        .exits(4)
        .says("its deadline has passed");
    lab.ctl("courier pack stick").ok();
    plug_in(&lab, &wall).ok();
    assert_eq!(
        column(
            &lab.ctl("--json courier unpack stick").ok().json(),
            "status"
        ),
        "ok cancelled expired"
    );
    assert_eq!(effects(&wall), "ran");
}

#[test]
fn packing_needs_a_grant_a_key_and_a_drive_that_can_be_written() {
    let lab = Lab::start();
    let wall = joined(&lab, "wall");
    queue(&lab, "wall", &["a"]);
    lab.ctl_as(&lab.login("ana", "operator"), "courier pack stick")
        .exits(3)
        .says("courier-pack");
    ["pack", "route", "unpack"].iter().for_each(|task| {
        _ = lab
            .ctl(&format!("courier {task} gone"))
            .exits(1)
            .says("no drive at")
    });
    run(wall.command().args(["--courier", "gone"]))
        .exits(1)
        .says("no drive at");
    // A file in a directory's place fails a write for root too.
    lab.write("blocked/wall/commands", "");
    lab.ctl("courier pack blocked")
        .exits(1)
        .says("writable and not full");

    lab.login("keyless", "agent");
    queue(&lab, "keyless", &["b"]);
    lab.ctl("courier pack stick")
        .exits(1)
        .says("`keyless` has no courier key");
    fs::remove_dir(lab.path("stick/wall/results")).unwrap();
    let obstacle = lab.write("stick/wall/results", "");
    plug_in(&lab, &wall).exits(1).says("the next pass writes");
    fs::remove_file(obstacle).unwrap();
    plug_in(&lab, &wall).ok();
    lab.ctl("courier unpack stick").ok();
    assert_eq!(
        (effects(&wall), &job(&lab, "a")["status"]),
        ("a".into(), &"ok".into())
    );
}

#[test]
fn a_stick_with_unix_permissions_is_open_to_the_next_machines_user_whatever_the_umask() {
    let lab = Lab::start();
    let wall = joined(&lab, "wall");
    queue(&lab, "wall", &["a"]);
    let mut pack = std::process::Command::new("sh");
    pack.args(["-c", r#"umask 077; exec "$0" courier pack "$1""#]);
    run(pack
        .arg(roost_rig::binary("ctl"))
        .arg(lab.path("stick"))
        .env("ROOST_URL", lab.admin().url()))
    .ok();
    let mode = |path: &Path| path.metadata().unwrap().permissions().mode() & 0o777;
    for dir in ["stick/wall", "stick/wall/commands", "stick/wall/results"] {
        assert_eq!(mode(&lab.path(dir)), 0o777, "{dir}");
    }
    assert_eq!(mode(&files(&lab, "wall/commands")[0]), 0o644);
    plug_in(&lab, &wall).ok();
    assert_eq!(mode(&files(&lab, "wall/results")[0]), 0o644);
}

#[test]
fn a_drive_that_fills_up_in_mid_write_is_an_error_and_keeps_no_half_file() {
    let lab = Lab::start();
    let wall = joined(&lab, "wall");
    queue(&lab, "wall", &["small"]);
    lab.ctl(&format!(
        "send wall note n={} --id large",
        "x".repeat(20_000)
    ))
    .exits(4);
    // Past this limit a write fails as it does on a full drive.
    let mut pack = std::process::Command::new("sh");
    pack.args([
        "-c",
        r#"trap '' XFSZ; ulimit -f 8; exec "$0" courier pack "$1""#,
    ]);
    pack.arg(roost_rig::binary("ctl"))
        .arg(lab.path("stick"))
        .env("ROOST_URL", lab.admin().url());
    run(&mut pack).exits(1).says("writable and not full");
    plug_in(&lab, &wall).ok();
    assert_eq!(effects(&wall), "small");
    lab.ctl("courier pack stick").ok();
    plug_in(&lab, &wall).ok();
    assert_eq!(
        column(&lab.ctl("--json courier unpack stick").ok().json(), "id"),
        "small large"
    );
}
#[test]
fn a_box_that_is_renamed_while_away_is_still_reached_by_the_courier() {
    let lab = Lab::start();
    let mut wall = joined(&lab, "wall");
    lab.ctl("rename wall firewall").ok();
    lab.ctl("enroll wall").ok();
    let carry = |wall: &Agent, note: &str| {
        queue(&lab, "firewall", &[note]);
        lab.ctl("courier pack stick").ok();
        plug_in(&lab, wall).ok();
        let results = lab.ctl("--json courier unpack stick").ok().json();
        assert_eq!(column(&results, "agent"), "firewall");
        assert_eq!(column(&results, "stdout").trim(), note);
    };
    carry(&wall, "under-the-old-name");
    wall.start();
    wall.stop();
    lab.wait_until("firewall", "down");
    carry(&wall, "under-the-new-name");
}
