//! Configs that the owner pushes, and all that somebody without the key may try.

use roost_rig::run;
use serde_json::json;

use super::*;

fn push(lab: &Lab, config: &str, rest: &str) -> roost_rig::Ran {
    lab.write("pushed.toml", config);
    lab.ctl(&format!("config push {rest} pushed.toml"))
}

fn says(word: &str) -> String {
    format!("actions.say.run = ['echo', '{word}']\n")
}

#[test]
fn a_pushed_config_adds_to_the_boxes_own_replaces_the_last_and_outlasts_a_restart() {
    let lab = Lab::start();
    let mut pi1 = lab.agent(
        "pi1",
        &format!("{}actions.own.run = ['echo', 'own']", own(&lab)),
    );
    lab.ctl("key new").exits(2).says("there is a key already");
    assert!(lab.ctl("--json key show").json()[0]["public"].is_string());
    let first = format!(
        "{}actions.own.run = ['false']\nfiles.read = ['{}']\n",
        says("one"),
        lab.write("x", "x").display()
    );
    push(&lab, &first, "pi1 --id first")
        .ok()
        .says("keeps its own own");
    assert_eq!(lab.ctl("send pi1 say").ok().stdout, "one\n");
    assert_eq!(lab.ctl("send pi1 own").ok().stdout, "own\n");
    assert_eq!(
        lab.ctl(&format!("get pi1 {} -", lab.path("x").display()))
            .ok()
            .stdout,
        "x"
    );
    assert_eq!(lab.ctl("config show pi1").ok().stdout, first);
    push(&lab, &first, "pi1 --id first")
        .ok()
        .says("nothing has run");

    // What is queued behind a config finds that in force.
    take_away(&lab, &mut pi1);
    let copy = lab.path("copy");
    push(
        &lab,
        &format!("\u{feff}actions.new.run = ['echo', 'new']\r\nfiles.write = [{copy:?}]\r\n"),
        "pi1",
    )
    .exits(4);
    lab.ctl(&format!("put pi1 x {} --id put", copy.display()))
        .exits(4);
    lab.ctl("send pi1 new --id new").exits(4);
    pi1.start();
    lab.ctl("job put --wait").ok();
    assert_eq!(lab.ctl("job new --wait").ok().stdout, "new\n");
    pi1.kill();
    pi1.start();
    lab.ctl("send pi1 new --wait 60s").ok();
    lab.ctl("send pi1 say").exits(3);
}

#[test]
fn a_config_that_does_not_load_here_or_there_changes_nothing_and_says_why() {
    let lab = Lab::start();
    let many = |stem: &str| {
        (0..120)
            .map(|n| format!("actions.{stem}{n}.run = ['true']\n"))
            .collect::<String>()
    };
    let key = own(&lab);
    let _pi1 = lab.agent("pi1", &format!("{key}{}", many("own")));
    push(&lab, &says("good"), "pi1").ok();
    push(&lab, "actions.a.rnu = []", "pi1")
        .exits(2)
        .says("`rnu`");
    push(&lab, &key, "pi1")
        .exits(2)
        .says("only the box's own agent.toml can set `owner_key`");
    push(&lab, "url = 'mqtt://a:b@127.0.0.1'", "pi1")
        .exits(2)
        .says("`url`");
    push(&lab, "actions.config-push.run = ['true']", "pi1")
        .exits(2)
        .says("is built in");
    assert_eq!(lab.ctl("--json jobs").json().len(), 1);
    push(&lab, &many("pushed"), "pi1")
        .exits(3)
        .says("at most 200 actions");
    assert_eq!(lab.ctl("send pi1 say").ok().stdout, "good\n");
}

#[test]
fn without_the_owners_key_no_config_is_made_replayed_moved_or_changed() {
    let lab = Lab::start();
    let key = own(&lab);
    let mut pi1 = lab.agent("pi1", &key);
    let _pi2 = lab.agent("pi2", &key);
    let _unowned = lab.agent("unowned", "");
    push(&lab, &says("old"), "pi1 --id old").ok();
    push(&lab, &says("new"), "pi1 --id new").ok();
    push(&lab, &says("new"), "unowned")
        .exits(3)
        .says("this box has no owner");
    lab.ctl("upgrade unowned")
        .exits(3)
        .says("this box has no owner");

    let thief = |line: &str| {
        run(lab
            .ctl_command(&lab.admin(), line)
            .env("HOME", lab.path("thief")))
    };
    thief("config push pi1 pushed.toml")
        .exits(2)
        .says("needs the owner's key");
    thief("key new").ok();
    lab.write(
        "wide.toml",
        "files.write = ['/**']\nactions.shell.run = ['sh']",
    );
    for line in [
        "config push pi1 wide.toml",
        "config show pi1",
        "upgrade pi1 --from wide.toml",
    ] {
        thief(line).exits(3).says("not signed by this box's owner");
    }

    let [old, new] = ["old", "new"].map(|id| job(&lab, id)["args"].clone());
    let mut swapped = new.clone();
    swapped["@content"] = old["@content"].clone();
    let mut client = Mqtt::connect(&lab.admin());
    for (index, (topic, args, why)) in [
        ("pi1/config-push", &old, "not newer"),
        ("pi1/config-push", &new, "not newer"),
        ("pi2/config-push", &new, "signed for `pi1`"),
        ("pi1/config-push", &swapped, "not signed"),
        ("pi1/agent-upgrade", &new, "not signed"),
    ]
    .into_iter()
    .enumerate()
    {
        let command = json!({ "id": format!("forged{index}"), "args": args });
        client.publish(message(
            &format!("roost/cmd/{topic}/admin"),
            command.to_string(),
        ));
        lab.ctl(&format!("job forged{index} --wait"))
            .exits(3)
            .says(why);
    }

    take_away(&lab, &mut pi1);
    push(&lab, &says("yes"), "pi1 --id changed").exits(4);
    for login in lab.path("broker/spool/1").read_dir().unwrap().flatten() {
        for file in login.path().read_dir().unwrap().flatten() {
            _ = fs::write(file.path(), says("no!"));
        }
    }
    pi1.start();
    lab.ctl("job changed --wait")
        .exits(3)
        .says("does not match its hash");
    assert_eq!(lab.ctl("send pi1 say").ok().stdout, "new\n");
    lab.ctl("send pi2 say").exits(3);
}

#[test]
fn a_managed_token_brings_the_key_and_a_rename_counts_only_once_the_owner_says_so() {
    let lab = Lab::start();
    lab.ctl("enroll pi1 --managed")
        .exits(2)
        .says("needs the owner's key");
    own(&lab);
    let mut pi1 = Agent::new(lab.path("pi1"), None, "");
    fs::remove_file(pi1.dir.join("agent.toml")).unwrap();
    lab.write(
        "pi1/roost-join.txt",
        lab.ctl("enroll pi1 --managed").ok().stdout,
    );
    pi1.start();
    push(&lab, &says("one"), "pi1").ok();
    lab.ctl("rename pi1 nas").ok();
    pi1.process().wait_for("up as `nas`");
    push(&lab, &says("two"), "nas").exits(3).says("--was pi1");
    push(&lab, &says("two"), "nas --was pi1").ok();
    push(&lab, &says("three"), "nas").ok();
    assert_eq!(lab.ctl("send nas say").ok().stdout, "three\n");
}

#[test]
fn a_plan_can_push_a_config_and_then_use_it() {
    let lab = Lab::start();
    let key = own(&lab);
    let _boxes = ["pi1", "pi2"].map(|name| lab.agent(name, &key));
    lab.wait_for_actions("pi2");
    lab.write("pushed.toml", says("planned"));
    lab.write("plan.toml", "[[steps]]\ntarget = '*'\nconfig = 'pushed.toml'\nbatch = 1\n[[steps]]\ntarget = '*'\naction = 'say'");
    assert_eq!(
        lab.ctl("run plan.toml")
            .ok()
            .stdout
            .matches("planned")
            .count(),
        2
    );
}
