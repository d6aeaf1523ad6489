//! Changing a password, a role, a box's name or the rules.

use roost_proto::{Name, Secret};
use roost_rig::{Agent, Process, Signal, eventually, run};
use serde_json::Value;

use super::{import::log_in, *};

const HELLO: &str = "[actions.hello]\nrun = ['echo', 'hi']";

#[test]
fn a_new_password_locks_out_the_old_one_and_keeps_the_queue() {
    let (mut lab, lamp) = house();
    away(&lamp, "lamp", "house/#");
    let mut writer = Mqtt::connect(&lamp);
    writer.put(message("house/a", "queued"));
    let changed = lab.ctl("--json user passwd LAMP").ok().json().remove(0);
    assert_eq!(writer.ended_with(), Some(0x87));
    lab.restart_broker(Signal::KILL);
    assert!(log_in(&lamp, Some(("lamp", &lamp.password.0)), "a").is_none());
    let lamp: Profile = changed["url"].as_str().unwrap().parse().unwrap();
    assert_eq!(
        Mqtt::connect_with(&lamp, resume("lamp")).take().payload,
        "queued"
    );
    lab.ctl("user passwd nobody")
        .exits(3)
        .says("there is no login");
    lab.ctl("user passwd fleet").exits(3).says("reserved");
}

#[test]
fn the_admin_can_change_its_own_password_and_its_profile_follows() {
    let mut lab = Lab::start();
    let old = lab.admin();
    let mut other = Mqtt::connect(&old);
    run(&mut lab.command("ctl", "--profile broker/admin.toml user passwd admin"))
        .ok()
        .says("admin.toml has it");
    assert_eq!(other.ended_with(), Some(0x87));
    lab.restart_broker(Signal::TERM);
    lab.ctl("user list").ok();
    lab.ctl_as(&old, "user list").exits(3);
    lab.ctl("user role admin device")
        .exits(3)
        .says("its own role");
}

#[test]
fn a_new_role_holds_at_once_and_a_boxs_commands_outlast_a_wrong_one() {
    let (mut lab, lamp) = house();
    away(&lamp, "lamp", "house/#");
    let mut client = Mqtt::connect(&lamp);
    client.put(message("house/a", "queued"));
    lab.ctl("user role lamp homeassistant").ok();
    client.subscribe("roost/control/heartbeat/nobody");
    let mut pi1 = lab.agent("pi1", HELLO);
    pi1.stop();
    lab.ctl("send pi1 hello --id kept --detach").ok();
    lab.ctl("user role pi1 device").ok();
    lab.ctl("user role pi1 agent").ok();
    lab.restart_broker(Signal::KILL);
    assert_eq!(
        Mqtt::connect_with(&lamp, resume("lamp")).take().payload,
        "queued"
    );
    lab.ctl("acl explain lamp subscribe roost/status/#").ok();
    pi1.start();
    assert_eq!(lab.ctl("job kept --wait").ok().stdout, "hi\n");
    lab.ctl("user role lamp dashboard")
        .ok()
        .says("1 of its subscriptions have ended");
    lab.ctl("user role lamp nonsense")
        .exits(3)
        .says("no role `nonsense`");
}

#[test]
fn any_name_can_be_a_devices_login_but_not_a_boxs() {
    let lab = Lab::start();
    for name in ["mqtt.user", "ana@home", "K\u{fc}che\"/+"] {
        let added = lab
            .ctl(&format!("--json user add {name} --role device"))
            .ok()
            .json()
            .remove(0);
        let mut client = log_in(
            &lab.admin(),
            Some((name, added["password"].as_str().unwrap())),
            "a",
        )
        .unwrap();
        client.put(retained("house/a", name));
        lab.ctl(&format!("clients {name}"))
            .ok()
            .says("retained_messages");
        lab.ctl(&format!("user role {name} agent"))
            .exits(3)
            .says("its name must be");
        lab.ctl(&format!("user remove {name} --clear-retained"))
            .ok()
            .says("cleared its 1");
    }
}

#[test]
fn a_reload_from_ctl_says_how_it_went() {
    let lab = Lab::start();
    let with = |more: &str| {
        lab.write(
            "broker/rules.toml",
            format!("{}\n{more}", roost_acl::SHIPPED),
        )
    };
    with("[roles.guest]\npublsh = []");
    lab.ctl("acl reload")
        .exits(3)
        .says("the old rules stay in force")
        .says("publsh");
    with("[roles.guest]\npublish = ['#']");
    lab.ctl("acl reload")
        .ok()
        .says("reloaded: 12 roles")
        .says("can speak as another");
    let ana = lab.login("ana", "operator");
    lab.ctl_as(&ana, "acl reload").exits(3);
    lab.login("gus", "guest");
}

fn config_of(ha: &Profile, is_wanted: impl Fn(&Value) -> bool) -> Value {
    let mut client = subscriber(ha, "homeassistant/device/roost/+/config");
    eventually("the config is there", || {
        serde_json::from_slice(&client.take().payload)
            .ok()
            .filter(&is_wanted)
    })
}

#[test]
fn a_renamed_box_follows_by_itself_with_its_tags_history_and_entities() {
    let mut lab = Lab::with(Setup {
        roles: "[roles.opener]\npublish = ['roost/cmd/pi1/hello/{id}']",
        config: "",
    });
    let ha = lab.login("ha", "homeassistant");
    let mut agent = lab.agent(
        "pi1",
        "[actions.once]\nrun = ['sh', '-c', 'echo ran >> $DIR/effects']",
    );
    lab.wait_for_actions("pi1");
    lab.ctl("tag add pi1 shed").ok();
    lab.ctl("send pi1 once --id before").ok();
    lab.ctl("rename pi1 admin").exits(3).says("exists");
    lab.ctl("rename pi1 garage")
        .ok()
        .says("role `opener` still name `pi1`");
    lab.ctl("send garage once --id before --wait 60s").ok();
    lab.ctl("send garage once --id after --wait 60s").ok();
    assert_eq!(agent.lines("effects").len(), 2);
    lab.ctl("send pi1 ping").exits(3);

    // Away for a second rename and a crash, while another box takes its first name.
    agent.stop();
    lab.ctl("send garage once --id open --detach").ok();
    lab.ctl("rename garage loft").exits(3).says("still open");
    lab.ctl("cancel open").ok();
    lab.ctl("rename garage loft").ok();
    let newcomer = lab.login("pi1", "agent");
    lab.restart_broker(Signal::KILL);
    agent.start();
    lab.wait_until("loft", "up");
    Mqtt::connect(&newcomer);
    lab.ctl("send loft once --id open --wait 60s").exits(1);
    assert_eq!(agent.lines("effects").len(), 2);
    assert_eq!(lab.describe("loft")["tags"][0], "shed");
    assert_eq!(lab.ctl("--json agents").ok().json().len(), 2);
    assert_eq!(lab.ctl("--json jobs --agent loft").ok().json().len(), 3);
    assert_eq!(lab.ctl("--json jobs --agent pi1").ok().json().len(), 0);

    let loft = config_of(&ha, |config| config["device"]["name"] == "loft");
    assert_eq!(loft["device"]["identifiers"][0], "roost:pi1");
    assert_eq!(
        loft["components"]["online"]["unique_id"],
        "roost:pi1:online"
    );
    assert_eq!(
        loft["components"]["online"]["state_topic"],
        "roost/status/loft/online"
    );
    let pi1 = config_of(&ha, |config| config["device"]["name"] == "pi1");
    assert_ne!(pi1["device"]["identifiers"][0], "roost:pi1");
}

#[test]
fn a_box_whose_agent_could_not_follow_is_not_renamed() {
    let lab = Lab::start();
    let mut old = Mqtt::connect(&lab.login("pi1", "agent"));
    old.put(message(
        "roost/control/heartbeat/pi1",
        r#"{"status":"up","version":"0.1.0"}"#,
    ));
    lab.wait_until("pi1", "up");
    lab.ctl("rename pi1 garage")
        .exits(3)
        .says("lacks the feature `rename`");
}
fn add_with_password(lab: &Lab, name: &str, password: &str) -> Profile {
    let arguments = format!("user add {name} --role agent --password-stdin");
    let typed = std::fs::File::open(lab.write("password", password)).unwrap();
    let mut add = lab.ctl_command(&lab.admin(), &arguments);
    Process::spawn_with_input(&mut add, typed.into())
        .wait()
        .ok();
    Profile {
        name: name.parse::<Name>().unwrap(),
        password: Secret(password.into()),
        ..lab.admin()
    }
}

#[test]
fn a_box_is_never_taken_for_another_with_its_former_name_and_its_password() {
    let lab = Lab::start();
    let first = add_with_password(&lab, "pi1", "shared");
    lab.ctl("rename pi1 garage").ok();
    add_with_password(&lab, "pi1", "shared");
    lab.ctl_as(&first, "agents")
        .exits(3)
        .says("`pi1`, or `garage`");
    lab.ctl("user passwd pi1").ok();
    lab.ctl_as(&first, "agents")
        .exits(3)
        .says("renamed to `garage`");

    assert!(log_in(&first, Some(("pi1", "wrong")), "new").is_none());
    lab.ctl("acl denials").ok().says("pi1 (agent): connect");
}

#[test]
fn a_name_that_is_written_into_a_boxs_url_outranks_an_earlier_rename() {
    let lab = Lab::start();
    let login = add_with_password(&lab, "pi1", "shared");
    let mut agent = Agent::new(lab.path("box"), Some(login), HELLO);
    agent.start();
    lab.wait_for_actions("pi1");
    lab.ctl("rename pi1 garage").ok();
    lab.ctl("send garage hello --wait 60s").ok();
    agent.stop();
    lab.ctl("user remove garage").ok();
    agent.login = Some(add_with_password(&lab, "loft", "shared"));
    agent.start();
    lab.ctl("send loft hello").ok();
}
