//! What `ctl` prints, and how it exits. `INSTA_UPDATE=always` writes the snapshots anew.

use roost_rig::run;

use super::*;

const CONFIG: &str = r#"
[actions.fail]
description = "Fails \u001b[2Jloudly"
run = ["sh", "-c", "echo trying; echo 'no such unit' >&2; exit 5"]

[actions.rude]
run = ["printf", '\033[2J\033]0;title\007one\rtwo\n']
repeatable = true
"#;

/// Each command with its exit code, its stdout and, behind `!`, its stderr.
fn transcript(lab: &Lab, lines: &[&str]) -> String {
    let show = |line: &&str| {
        let ran = lab.ctl(line);
        let stderr: String = ran
            .stderr
            .lines()
            .map(|line| format!("! {line}\n"))
            .collect();
        format!(
            "$ ctl {line}\n{}{stderr}exit {}\n",
            ran.stdout,
            ran.code.unwrap()
        )
    };
    lines.iter().map(show).collect::<Vec<_>>().join("\n")
}

/// Times vary, and with them the widths of columns.
fn snapshot(name: &str, text: &str) {
    let filters = vec![
        (r"\d{4}-\d\d-\d\dT[\d:.]+Z", "[date]"),
        (r"just now|\d+m?s ago", "[ago]"),
        (r"\b\d+(ms|s)\b", "[time]"),
        (r#""duration_ms":\d+"#, r#""duration_ms":0"#),
        (r"(\S)  +", "$1  "),
    ];
    insta::with_settings!({ filters => filters, prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, text);
    });
}

#[test]
fn each_outcome_of_a_send_has_its_text_and_exit_code() {
    let lab = Lab::start();
    let _pi1 = box_with(
        &lab,
        "pi1",
        &format!("{CONFIG}[actions.slow]\nrun = ['sleep', '60']\ntimeout = '100ms'"),
    );
    lab.login("pi2", "agent");
    let lines = [
        "send pi1 ping --id a",
        "--json send pi1 ping --id a",
        "send pi1 fail --id b",
        "send pi1 slow --id c",
        "send pi1 note --id d",
        "send pi2 ping --id e",
        "send pi2 ping --id f --detach",
        "send pi3 ping",
        "send pi1 note n",
        "cancel e",
        "job b",
        "jobs",
        "actions pi1",
    ];
    snapshot("one_box", &transcript(&lab, &lines));
}

#[test]
fn several_boxes_get_a_line_each_and_a_summary() {
    let lab = Lab::start();
    let _pi1 = box_with(&lab, "pi1", CONFIG);
    lab.login("pi2", "agent");
    let lines = [
        "send pi* ping --id a",
        "send pi* fail --id b --batch 1",
        "send pi* rude --id c",
        "job a",
        "tag add pi2 attic",
    ];
    snapshot("several_boxes", &transcript(&lab, &lines));
}

#[test]
fn a_plan_tells_each_step_and_each_undo() {
    let lab = Lab::start();
    let _pi1 = box_with(&lab, "pi1", CONFIG);
    lab.write(
        "plan.toml",
        "[[steps]]\ntarget = 'pi1'\naction = 'note'\nargs.n = 'new'\nundo = { action = 'note', args.n = 'old' }\n\
         [[steps]]\ntarget = 'pi1'\naction = 'fail'",
    );
    snapshot(
        "plan",
        &transcript(
            &lab,
            &[
                "run plan.toml --dry-run",
                "run plan.toml --id r",
                "run plan.toml --id r",
            ],
        ),
    );
}

#[test]
fn tables_fit_the_width_and_have_colour_only_where_it_is_wanted() {
    let lab = Lab::start();
    let mut sensor = Mqtt::connect(&lab.login("porch", "sensor"));
    let beat = r#"{"status":"up","interval_s":600,"problem":"\u001b[2J温度計が壊れています\r\nand more of it"}"#;
    sensor.publish(message("roost/control/heartbeat/porch", beat));
    lab.wait_until("porch", "up");
    let table = |env: &[(&str, &str)]| {
        run(lab
            .ctl_command(&lab.admin(), "agents")
            .envs(env.iter().copied()))
        .ok()
        .stdout
    };
    assert!(table(&[]).contains(r"\u{1b}[2J温度計") && !table(&[]).contains(['\x1b', '\r']));
    assert!(table(&[("CLICOLOR_FORCE", "1")]).contains("\x1b[32mup"));
    assert!(!table(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]).contains('\x1b'));
    for columns in [1, 5, 20, 41, 42] {
        let table = table(&[("COLUMNS", &columns.to_string())]);
        let width = |line: &str| {
            line.chars()
                .map(|c| if c >= '\u{3000}' { 2 } else { 1 })
                .sum::<usize>()
        };
        assert!(
            table.lines().count() == 2 && table.lines().all(|line| width(line) <= columns),
            "{table}"
        );
    }
}

#[test]
fn completions_know_the_commands() {
    let lab = Lab::start();
    ["bash", "zsh", "fish"].iter().for_each(|shell| {
        _ = lab
            .ctl(&format!("completions {shell}"))
            .ok()
            .says("courier")
    });
}
