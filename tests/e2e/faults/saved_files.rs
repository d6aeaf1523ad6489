//! Rules, configs, plans and the join file, in the forms in which editors save them.

use roost_rig::{
    Agent, Lab, Signal, eventually,
    mqtt::{Mqtt, PubAckReason, hello, message},
    run,
};

use super::ACTIONS;

/// Notepad's UTF-8, PowerShell's `>`, and a paste that leaves blanks and no final newline.
fn forms(text: &str) -> [Vec<u8>; 3] {
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    [
        windows.into(),
        utf16,
        format!("\n  {}", text.trim_end().replace('\n', " \t\n")).into(),
    ]
}

#[test]
fn the_brokers_rules_config_and_profile_read_the_same_in_each_form() {
    let mut lab = Lab::start();
    let rules = format!("{}\n[roles.extra]\npublish = ['été']\n", roost_acl::SHIPPED);
    let profile = lab.admin().file_text();
    for form in 0..3 {
        lab.write("broker/rules.toml", &forms(&rules)[form]);
        lab.write(
            "broker/broker.toml",
            &forms("[limits]\npacket_bytes = 654321\n")[form],
        );
        lab.write("profile.toml", &forms(&profile)[form]);
        lab.restart_broker(Signal::TERM);
        run(&mut lab.command("ctl", "--profile profile.toml acl check broker/rules.toml")).ok();
        run(&mut lab.command("ctl", "--profile profile.toml agents")).ok();
        let login = lab.login(&format!("extra{form}"), "extra");
        let (mut client, ack) = Mqtt::try_connect(&login, hello("a"), None);
        assert_eq!(ack.properties.unwrap().max_packet_size, Some(654_321));
        assert_eq!(
            client.publish(message("été", "")).reason,
            PubAckReason::NoMatchingSubscribers
        );
    }
}

#[test]
fn a_box_joins_and_runs_a_plan_from_files_in_each_form() {
    let lab = Lab::start();
    // A carriage return in this script would end up in the file's name.
    let script = "[actions.script]\nrun = ['sh', '-c', '''\necho 8 >> $DIR/effects\n''']\n";
    for form in 0..3 {
        let name = format!("pi{form}");
        let mut agent = Agent::new(lab.path(&name), None, "");
        let config = format!("{ACTIONS}{script}").replace("$DIR", agent.dir.to_str().unwrap());
        let token = lab
            .ctl(&format!("--json enroll {name}"))
            .ok()
            .json()
            .remove(0);
        let plan = format!(
            "[[steps]]\ntarget = '{name}'\naction = 'once'\nargs.n = 7\n\n[[steps]]\ntarget = '{name}'\naction = 'script'\n"
        );
        lab.write(&format!("{name}/agent.toml"), &forms(&config)[form]);
        lab.write(
            &format!("{name}/roost-join.txt"),
            &forms(&format!("{}\n", token["token"].as_str().unwrap()))[form],
        );
        lab.write("plan.toml", &forms(&plan)[form]);
        agent.start();
        eventually("it has told its actions", || {
            (lab.ctl(&format!("actions {name}")).code == Some(0)).then_some(())
        });
        lab.ctl("run plan.toml").ok();
        assert_eq!(agent.lines("effects"), ["7", "8"], "form {form}");
    }
}

#[test]
fn a_file_in_a_legacy_code_page_is_refused_with_its_line() {
    let lab = Lab::start();
    lab.write("latin.toml", b"[roles.a]\npublish = ['\xe9t\xe9']\n");
    lab.ctl("acl check latin.toml")
        .exits(2)
        .says("line 2 is not UTF-8")
        .says("save the file as UTF-8");
}
