//! Slips in `rules.toml` and `agent.toml`.

use roost_rig::{Signal, run};

use super::*;

fn with_a_queued_command() -> (Lab, Agent) {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    take_away(&lab, &mut pi1);
    lab.ctl("send pi1 note n=kept --id kept").exits(4);
    (lab, pi1)
}

fn problem(lab: &Lab) -> String {
    lab.describe("pi1")["warning"]
        .as_str()
        .unwrap_or_default()
        .into()
}

#[test]
fn a_misspelt_role_fails_the_check_and_the_reload_and_at_a_start_its_logins_wait() {
    let (mut lab, mut pi1) = with_a_queued_command();
    lab.write(
        "broker/rules.toml",
        roost_acl::SHIPPED.replace("[roles.agent]", "[roles.agnet]"),
    );
    lab.ctl("acl check broker/rules.toml")
        .exits(1)
        .says("`agent`");
    run(&mut lab.command("roost-broker", "--data broker check"))
        .exits(1)
        .says("held by pi1");
    lab.broker.signal(Signal::HUP);
    lab.broker.wait_for("the old rules stay in force");

    lab.restart_broker(Signal::TERM);
    lab.ctl("acl check").exits(1).says("`agent`");
    pi1.spawn(pi1.command()).wait_for("role");
    assert_eq!(
        (effects(&pi1), &job(&lab, "kept")["status"]),
        ("".into(), &"queued".into())
    );
    lab.edit_rules(|_| roost_acl::SHIPPED.into());
    lab.ctl("job kept --wait").ok();
}

#[test]
fn no_slip_in_a_role_destroys_a_queue_and_a_lost_grant_stops_delivery_at_once() {
    let own_commands = r#"subscribe = ["roost/cmd/{id}/#", "roost/control/clock"]"#;
    let persistent = format!("{own_commands}\npersistent = true");
    let any_command = r#"publish = ["roost/cmd/+/+/{id}", "roost/fleet/+/{id}"]"#;
    for (right, slip, stops_delivery) in [
        (own_commands, own_commands.replace("cmd", "cdm"), true),
        (any_command, any_command.replace("cmd", "cdm"), true),
        (&persistent, own_commands.into(), false),
    ] {
        let (mut lab, mut pi1) = with_a_queued_command();
        lab.edit_rules(|rules| rules.replace(right, &slip));
        lab.restart_broker(Signal::KILL);
        pi1.spawn(pi1.command());
        if stops_delivery {
            roost_rig::let_pass(1);
            assert_eq!(
                (effects(&pi1), &job(&lab, "kept")["status"]),
                ("".into(), &"queued".into()),
                "{slip}"
            );
        }
        lab.edit_rules(|_| roost_acl::SHIPPED.into());
        lab.ctl("job kept --wait").ok();
        assert_eq!(effects(&pi1), "kept", "{slip}");
    }
}

#[test]
fn a_mistake_in_the_agents_config_shows_at_the_server_and_after_a_restart_the_box_still_answers() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    pi1.configure(&format!("{ACTIONS}\ntimeuot = '1s'"));
    pi1.process().signal(Signal::HUP);
    eventually("the server shows it", || {
        problem(&lab).contains("timeuot").then_some(())
    });
    lab.ctl("agents").ok().says("timeuot");

    pi1.stop();
    pi1.start();
    lab.ctl("send pi1 ping").ok();
    lab.ctl("send pi1 note n=a").exits(3).says("timeuot");
    pi1.configure(ACTIONS);
    pi1.process().signal(Signal::HUP);
    eventually("it is mended", || problem(&lab).is_empty().then_some(()));
    lab.ctl("send pi1 note n=b").ok();
    assert_eq!(effects(&pi1), "b");
}

#[test]
fn a_mistake_is_reported_without_its_value() {
    let lab = Lab::start();
    let mut pi1 = box_with(&lab, "pi1", "");
    for (slip, kind) in [(r#"'curl -u "me:4711" x'"#, "string"), ("4711", "integer")] {
        pi1.configure(&format!("[actions.fetch]\nrun = {slip}"));
        pi1.process().signal(Signal::HUP);
        let shown = eventually("the server shows it", || {
            Some(problem(&lab)).filter(|it| it.contains(kind))
        });
        assert!(
            shown.contains("fetch") && !shown.contains("4711"),
            "{shown}"
        );
    }
}

#[test]
fn a_config_that_has_lost_or_spoilt_its_url_leaves_the_box_on_the_one_that_last_worked() {
    let lab = Lab::start();
    let url = lab.login("pi1", "agent").url();
    let mut pi1 = Agent::new(lab.path("pi1"), None, &format!("url = '{url}'"));
    pi1.start();
    for slip in [
        format!("url = '{url}"),
        format!("ulr = '{url}'"),
        format!("url = '{}'", url.replace("pi1:", "pi1:x")),
    ] {
        lab.ctl("send pi1 ping").ok();
        pi1.stop();
        pi1.configure(&slip);
        pi1.start();
        eventually("the server shows it", || {
            (!problem(&lab).is_empty()).then_some(())
        });
        let password = &url[url.find("pi1:").unwrap() + 4..url.find('@').unwrap()];
        assert!(!problem(&lab).contains(password), "{}", problem(&lab));
    }
}
