//! Who sees which jobs, and for how long.

use roost_rig::Setup;

use super::*;

fn ids(lab: &Lab, login: &Profile, filter: &str) -> String {
    column(
        &lab.ctl_as(login, &format!("--json jobs {filter}"))
            .ok()
            .json(),
        "id",
    )
}

#[test]
fn an_operator_sees_and_cancels_only_its_own_jobs_and_an_admin_everybodys() {
    let lab = Lab::start();
    let [ana, bob] = ["ana", "bob"].map(|name| lab.login(name, "operator"));
    let pi1 = box_with(&lab, "pi1", "");
    lab.ctl_as(&ana, "send pi1 hold n=a --id anas --detach")
        .ok();
    lab.ctl_as(&bob, "send pi1 hold n=b --id bobs --detach")
        .ok();
    wait_for_effects(&pi1, "a");
    assert_eq!(
        [&ana, &bob, &lab.admin()].map(|login| ids(&lab, login, "")),
        ["anas", "bobs", "bobs anas"]
    );
    lab.ctl_as(&bob, "job anas")
        .exits(3)
        .says("no job that this login can see");
    lab.ctl_as(&bob, "cancel anas").exits(3);
    lab.ctl_as(&bob, "send pi1 cancel id=anas").exits(1);
    lab.ctl_as(&bob, "send pi1 cancel id=anas sender=ana")
        .exits(3);
    assert_eq!(job(&lab, "anas")["status"], "running");
    lab.ctl_as(&bob, "cancel bobs");
    lab.ctl("cancel anas");
    ["anas", "bobs"]
        .iter()
        .for_each(|id| wait_for_status(&lab, id, "cancelled"));
    assert_eq!(effects(&pi1), "a");
}

#[test]
fn a_new_login_with_an_old_name_inherits_no_job() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    let ana = lab.login("ana", "operator");
    lab.ctl_as(&ana, "send pi1 note n=a --id done").ok();
    lab.ctl("send pi1 note n=b --id old").ok();
    take_away(&lab, &mut pi1);
    lab.ctl_as(&ana, "send pi1 note n=c --id from-ana").exits(4);
    lab.ctl("send pi1 note n=d --id to-pi1").exits(4);
    lab.ctl("user remove ana").ok();
    assert_eq!(ids(&lab, &lab.login("ana", "operator"), ""), "");
    lab.ctl("user remove pi1").ok();
    assert_eq!(
        ids(&lab, &lab.admin(), "--status cancelled"),
        "to-pi1 from-ana"
    );

    let mut successor = Agent::new(
        lab.path("successor"),
        Some(lab.login("pi1", "agent")),
        ACTIONS,
    );
    lab.ctl("send pi1 note n=b --id old").exits(4);
    successor.start();
    lab.ctl("send pi1 note n=last").ok();
    assert_eq!(effects(&successor), "b last");
}

#[test]
fn jobs_of_any_sender_are_found_by_box_status_age_and_prefix() {
    let lab = Lab::start();
    let _pi1 = box_with(&lab, "pi1", "");
    let admin = lab.admin();
    lab.login("pi2", "agent");
    Sender::new(&lab.login("ana", "operator")).ask("note", r#"{"id":"abc","args":{"n":7}}"#);
    lab.ctl("send pi1 nothing --id abd").exits(3);
    lab.ctl("send pi2 ping --id x").exits(4);
    for (filter, found) in [
        ("--agent pi1", "abd abc"),
        ("--status queued", "x"),
        ("--status ok --since 1h", "abc"),
        ("--limit 2", "x abd"),
    ] {
        assert_eq!(ids(&lab, &admin, filter), found);
    }
    eventually("they are over a second old", || {
        ids(&lab, &admin, "--since 1s").is_empty().then_some(())
    });
    let abc = job(&lab, "abc");
    assert_eq!(
        [&abc["sender"], &abc["args"]["n"], &abc["stdout"]],
        ["ana", "7", "7\n"]
    );
    lab.ctl("job ab").exits(3).says("abc, abd");
}

#[test]
fn finished_jobs_are_pruned_by_age_and_open_ones_stay() {
    let lab = Lab::with(Setup {
        config: "[history]\nmax_age = '1s'",
        ..Setup::default()
    });
    let _pi1 = box_with(&lab, "pi1", "");
    lab.login("pi2", "agent");
    lab.ctl("send pi2 ping --id open").exits(4);
    lab.ctl("send pi1 ping --id done").ok();
    eventually("only the open job is left", || {
        (ids(&lab, &lab.admin(), "") == "open").then_some(())
    });
}

#[test]
fn a_history_past_its_size_loses_its_oldest_jobs_and_no_more() {
    let lab = Lab::with(Setup {
        config: "[history]\nmax_bytes = 800000",
        ..Setup::default()
    });
    let _pi1 = lab.agent(
        "pi1",
        "[actions.big]\nrun = ['head', '-c', '120000', '/dev/zero']",
    );
    (0..8).for_each(|n| _ = lab.ctl(&format!("send pi1 big --id job{n}")).ok());
    eventually("the oldest have gone", || {
        (!ids(&lab, &lab.admin(), "").contains("job1")).then_some(())
    });
    assert_eq!(lab.ctl("job job5").ok().stdout.len(), 120_000);
}

#[test]
fn one_long_argument_pads_no_other_row_in_a_pipe() {
    let lab = Lab::start();
    lab.login("pi1", "agent");
    lab.ctl(&format!("send pi1 note n={}", "x".repeat(100_000)))
        .exits(4);
    lab.ctl("send pi1 note n=short").exits(4);
    let long_rows = lab
        .ctl("jobs")
        .ok()
        .stdout
        .lines()
        .filter(|row| row.len() > 300)
        .count();
    assert_eq!(long_rows, 1);
}
