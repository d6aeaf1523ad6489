//! MQTT.js and Node-RED, under the shipped roles.

use std::{process::Command, sync::LazyLock};

use roost_rig::{Process, Signal, run};
use serde_json::json;

use super::*;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/node");

static MODULES: LazyLock<String> = LazyLock::new(|| {
    let installed = Command::new(format!("{HERE}/install")).output().unwrap();
    assert!(installed.status.success(), "{}", text(&installed.stderr));
    text(&installed.stdout).trim().into()
});

#[test]
#[ignore = "needs Node.js"]
fn mqtt_js_subscribes_to_everything_over_tcp_and_websocket() {
    let (lab, lamp) = house();
    for (scheme, version) in [("mqtt", "4"), ("mqtt", "5"), ("ws", "5")] {
        let url = lamp.url().replacen("mqtt", scheme, 1);
        let got = run(Command::new("node")
            .arg(format!("{HERE}/client.mjs"))
            .args([MODULES.as_str(), &url, version]))
        .ok();
        assert_eq!(
            got.stdout, "house/lamp 0\nhouse/lamp 1\nhouse/lamp 2\nhouse/end \n",
            "{scheme} {version}"
        );
    }
    assert_eq!(lab.ctl("--json acl denials").ok().stdout, "");
}

#[test]
#[ignore = "needs Node.js"]
fn a_flow_of_node_red_reads_through_a_leading_wildcard_and_has_its_birth_and_its_will() {
    for version in ["4", "5"] {
        let (lab, lamp) = house();
        let login = lab.login("nodered", "device");
        let flows = json!([
            { "id": "tab", "type": "tab" },
            { "id": "broker", "type": "mqtt-broker", "broker": lab.plain.ip(), "port": lab.plain.port(), "protocolVersion": version,
              "autoConnect": true, "cleansession": true, "keepalive": "60",
              "birthTopic": "house/red", "birthPayload": "online", "birthQos": "1", "birthRetain": "true",
              "willTopic": "house/red", "willPayload": "offline", "willQos": "1", "willRetain": "true" },
            { "id": "in", "z": "tab", "type": "mqtt in", "broker": "broker", "topic": "+/+/state", "qos": "2", "datatype": "utf8", "wires": [["out"]] },
            { "id": "out", "z": "tab", "type": "mqtt out", "broker": "broker", "topic": "house/copy", "qos": "1", "wires": [] },
        ]);
        lab.write("red/flows.json", flows.to_string());
        lab.write(
            "red/flows_cred.json",
            json!({ "broker": { "user": "nodered", "password": login.password.0 } }).to_string(),
        );
        // Without an editor and HTTP nodes, it does not listen.
        let settings = json!({
            "httpAdminRoot": false, "httpNodeRoot": false, "credentialSecret": false, "flowFile": "flows.json",
            "telemetry": { "enabled": false },
        });
        lab.write("red/settings.js", format!("module.exports = {settings}"));
        Mqtt::connect(&lamp).put(retained("zigbee/door/state", "open"));
        let mut copies = subscriber(&lamp, "house/copy");
        let mut state = subscriber(&lamp, "house/red");
        let mut red = Process::spawn(
            Command::new("node")
                .arg(format!("{}/node-red/red.js", *MODULES))
                .arg("--userDir")
                .arg(lab.path("red")),
        );
        assert_eq!(state.take().payload, "online");
        assert_eq!(copies.take().payload, "open");
        red.end(Signal::KILL);
        assert_eq!(state.take().payload, "offline");
        assert_eq!(lab.ctl("--json acl denials").ok().stdout, "");
    }
}
