//! Oversized and deeply nested input, with each program under a cap on its memory.

use std::{io::Write, process::Command};

use roost_rig::{
    Lab,
    mqtt::{DisconnectReasonCode, Mqtt, Publish, PublishProperties, message},
    run,
};

use super::{ACTIONS, replace_broker, under};

/// 128 MiB for the heap and all stacks. MQTT's largest packet is twice that.
fn capped(inner: &Command) -> Command {
    under(
        &["sh", "-c", r#"ulimit -d 131072 && exec "$0" "$@""#],
        inner,
    )
}

fn capped_lab() -> Lab {
    let mut lab = Lab::start();
    let command = capped(&lab.broker_command());
    replace_broker(&mut lab, command);
    lab
}

#[test]
fn a_packet_that_claims_256_mib_is_refused_from_its_header_before_and_after_login() {
    let lab = capped_lab();
    let mut stranger = Mqtt::open(&lab.admin());
    stranger.socket.write_all(b"\x10\xff\xff\xff\x7f").unwrap();
    while stranger.frame().is_some() {}
    lab.broker.wait_for("a packet is larger than the limit");

    let mut client = Mqtt::connect(&lab.admin());
    client.socket.write_all(b"\x30\xff\xff\xff\x7f").unwrap();
    assert_eq!(
        client.closed().unwrap().reason_code,
        DisconnectReasonCode::PacketTooLarge
    );
    lab.ctl("agents").ok();
}

/// Each with its Content Type.
fn hostile_payloads() -> Vec<(&'static str, Vec<u8>)> {
    let mut payloads = Vec::new();
    // Under and over the limit on a command's size.
    for size in [3_000, 1_000_000] {
        payloads.extend([
            (
                "application/json",
                [br#"{"status":"up","time":"#.into(), b"[".repeat(size)].concat(),
            ),
            ("application/json", br#"{"args":"#.repeat(size / 8)),
            (
                "application/cbor",
                [b"\xa1\x64args".into(), b"\x81".repeat(size)].concat(),
            ),
            (
                "application/cbor",
                [b"\xa1\x62id".into(), b"\xc6".repeat(size)].concat(),
            ),
            ("application/cbor", b"\xc6".repeat(size)),
        ]);
    }
    // A map, a text and a byte string that claim 2^63 entries.
    for kind in [0xbb, 0x7b, 0x5b] {
        for key in [&b"\xa1\x64args"[..], b"\xa1\x62id", b"\xa1\x66stdout"] {
            payloads.push((
                "application/cbor",
                [key, &[kind, 0x7f], &[0xff; 7]].concat(),
            ));
        }
    }
    payloads
}

#[test]
fn nested_and_oversized_payloads_are_refused_and_stop_neither_broker_nor_agent() {
    let lab = capped_lab();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    let rogue = lab.login("rogue", "agent");
    pi1.stop();
    pi1.spawn(capped(&pi1.command())).wait_for("up as");
    let [mut admin, mut replies, mut rogue] =
        [&lab.admin(), &lab.admin(), &rogue].map(Mqtt::connect);
    replies.subscribe("roost/reply/admin/pi1");
    for (content_type, payload) in hostile_payloads() {
        let properties = PublishProperties {
            content_type: Some(content_type.into()),
            ..Default::default()
        };
        let on = |topic| Publish {
            properties: Some(properties.clone()),
            ..message(topic, &payload)
        };
        rogue.publish(on("roost/control/heartbeat/rogue"));
        rogue.publish(on("roost/reply/admin/rogue"));
        admin.publish(on("roost/fleet/jobs/admin"));
        let accepted = admin.publish(on("roost/cmd/pi1/again/admin")).reason
            == roost_rig::mqtt::PubAckReason::Success;
        assert!(!accepted || String::from_utf8_lossy(&replies.take().payload).contains("refused"));
    }
    lab.ctl("send pi1 once n=1 --wait 60s").ok();
    assert_eq!(pi1.lines("effects"), ["1"]);
    assert_eq!(lab.describe("rogue")["state"], "never");
}

#[test]
fn nested_and_endless_files_are_refused_by_name() {
    let lab = Lab::start();
    lab.write("arrays.toml", format!("a = {}", "[".repeat(100_000)));
    lab.write("tables.toml", format!("a = {}", "{a=".repeat(100_000)));
    lab.write("keys.toml", format!("{}a = 1", "a.".repeat(100_000)));
    lab.write("huge.toml", format!("a = [{}]", "1,".repeat(4_000_000)));
    for file in [
        "arrays.toml",
        "tables.toml",
        "keys.toml",
        "huge.toml",
        "/dev/zero",
    ] {
        for (program, arguments, exit) in [
            ("roost-broker", "--data other check --rules", 1),
            ("roost-broker", "--data other check --config", 1),
            ("roost-agent", "--check --config", 1),
            ("ctl", "run", 2),
        ] {
            let mut command = capped(&lab.command(program, &format!("{arguments} {file}")));
            let ran = run(command.env("ROOST_URL", lab.admin().url()))
                .exits(exit)
                .says(file);
            assert!(
                ran.stderr.len() < 2_000,
                "{program} {arguments} {file} says too much"
            );
        }
    }
}
