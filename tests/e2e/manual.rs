//! The manual and the examples say what the programs do.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use roost_rig::{Lab, Process, Signal, binary, mqtt::Mqtt, run};

fn in_repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn example(name: &str) -> Command {
    let mut command = Command::new(binary(&format!("examples/{name}")));
    command.env("ROOST_BIN_DIR", binary(""));
    command
}

#[test]
fn the_homelab_demo_plays_through_and_the_lines_that_it_suggests_work() {
    let mut demo = Process::spawn(&mut example("homelab"));
    demo.wait_for("The status page is at");
    let said = demo.stdout();
    assert_eq!(
        said.matches("watered the tomatoes: 1 time(s) so far")
            .count(),
        2,
        "{said}"
    );
    let (_, suggestions) = said.split_once("alias ctl='").unwrap();
    let (ctl, lines) = suggestions.split_once("'\n").unwrap();
    let lines: Vec<_> = lines
        .lines()
        .filter_map(|line| line.strip_prefix("ctl "))
        .filter(|line| *line != "watch")
        .collect();
    assert!(lines.len() >= 4);
    lines
        .into_iter()
        .for_each(|line| _ = run(Command::new("sh").args(["-c", &format!("{ctl} {line}")])).ok());
    demo.end(Signal::INT).ok();
}

#[test]
fn the_embedded_broker_delivers_and_refuses() {
    run(&mut example("embed"))
        .ok()
        .says("roost/telemetry/porch/temperature: 21.5")
        .says("refused: role `sensor` has no publish grant");
}

#[test]
fn the_sensor_is_up_measures_and_reads_the_clock() {
    let lab = Lab::start();
    let porch = lab.login("porch", "sensor");
    let mut wall = Mqtt::connect(&lab.login("wall", "dashboard"));
    wall.subscribe("roost/telemetry/#");
    let sensor = Process::spawn(example("sensor").args([
        &lab.plain.to_string(),
        "porch",
        &porch.password.0,
    ]));
    assert_eq!(wall.take().topic, "roost/telemetry/porch/load");
    lab.wait_until("porch", "up");
    sensor.wait_for(r#"the broker's clock: {"time":"#);
}

/// `UPDATE_DOCS=1` writes the page.
#[test]
fn the_cli_reference_is_what_the_programs_print() {
    let mut page = "# Command line\n\nMade from the programs' own help, by `UPDATE_DOCS=1 cargo test --workspace cli_reference`.\n\n".to_owned();
    for (program, flag) in [
        ("ctl", "completions"),
        ("roost-broker", "--generate"),
        ("roost-agent", "--generate"),
    ] {
        page += &run(Command::new(binary(program)).args([flag, "markdown"]))
            .ok()
            .stdout;
    }
    let page = page.trim_end().to_owned() + "\n";
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(in_repo("docs/cli.md"), &page).unwrap();
    }
    assert!(
        fs::read_to_string(in_repo("docs/cli.md")).unwrap() == page,
        "docs/cli.md is out of date; its first lines say how to make it"
    );
}

#[test]
fn every_link_leads_to_a_file_and_the_readme_lists_every_page() {
    let pages: Vec<_> = fs::read_dir(in_repo("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let readme = fs::read_to_string(in_repo("README.md")).unwrap();
    for page in pages
        .into_iter()
        .filter(|page| page.extension().is_some_and(|it| it == "md"))
        .chain([in_repo("README.md")])
    {
        let name = page.file_name().unwrap().to_str().unwrap();
        assert!(
            name == "README.md" || readme.contains(&format!("](docs/{name})")),
            "the README does not list {name}"
        );
        let text = fs::read_to_string(&page).unwrap();
        let targets = text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split([')', '#']).next());
        for target in targets.filter(|target| !target.contains("://")) {
            assert!(
                page.parent().unwrap().join(target).exists(),
                "{name} links to {target}"
            );
        }
    }
}

#[test]
fn every_example_config_loads() {
    let lab = Lab::start();
    for (program, arguments, file) in [
        ("roost-agent", "--check --config", "agent.toml"),
        ("roost-broker", "check --config", "broker.toml"),
    ] {
        run(lab
            .command(program, arguments)
            .arg(in_repo("examples").join(file)))
        .ok();
    }
}
