//! A stock Mosquitto that bridges to Roost.

use roost_client::Address;

use super::{mosquitto, *};

pub(super) fn at(address: std::net::SocketAddr, login: &Profile) -> Profile {
    Profile {
        addresses: vec![Address {
            host: address.ip().to_string(),
            port: address.port(),
        }],
        ..login.clone()
    }
}

/// The payloads that a client gets up to this one.
pub(super) fn up_to(client: &mut Mqtt, last: &str) -> Vec<String> {
    let payloads = std::iter::repeat_with(|| text(&client.take().payload));
    payloads.take_while(|payload| payload != last).collect()
}

#[test]
#[ignore = "needs mosquitto"]
fn a_stock_bridge_connects_at_once_and_each_message_arrives_once_on_both_sides() {
    for version in ["mqttv31", "mqttv311", "mqttv50"] {
        let (lab, lamp) = house();
        let shed = lab.login("shed", "bridge");
        let mut state = subscriber(&lamp, "$SYS/broker/connection/+/state");
        let mut in_house = Mqtt::connect(&lamp);
        in_house.put(retained("shed/first", "from before"));

        let address = mosquitto::vacant();
        let settings = mosquitto::bridge(lab.plain, "shed", &shed.password.0);
        let mut bridge = mosquitto::start(
            &lab,
            "shed",
            address,
            &format!("{settings}bridge_protocol_version {version}"),
        );
        assert_eq!(state.take().payload, "1", "{version}");
        let there = at(address, &lamp);
        let mut shed_reader = subscriber(&there, "shed/#");
        assert_eq!(shed_reader.take().payload, "from before");
        let mut house_reader = subscriber(&lamp, "shed/+/+");

        let mut in_shed = Mqtt::connect(&there);
        in_shed.put(retained("shed/a/1", "up"));
        assert_eq!(house_reader.take().payload, "up");
        in_house.put(retained("shed/a/2", "down"));
        assert_eq!(up_to(&mut shed_reader, "down"), ["up"], "{version}");
        // An echo of either would be ahead of these.
        in_shed.put(message("shed/a/3", "last up"));
        assert_eq!(up_to(&mut house_reader, "last up"), ["down"], "{version}");
        in_house.put(message("shed/a/4", "last down"));
        assert_eq!(
            up_to(&mut shed_reader, "last down"),
            ["last up"],
            "{version}"
        );
        assert_eq!(subscriber(&lamp, "shed/a/1").take().payload, "up");
        assert_eq!(subscriber(&there, "shed/a/2").take().payload, "down");

        assert!(
            !lab.broker.log().contains("refused login"),
            "{}",
            lab.broker.log()
        );
        assert_eq!(lab.ctl("--json acl denials").ok().stdout, "");
        bridge.end(roost_rig::Signal::KILL);
        assert_eq!(state.take().payload, "0");
    }
}
