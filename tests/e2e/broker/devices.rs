//! What the devices and tools of a house ask of a broker.

use std::collections::HashMap;

use roost_rig::Signal;

use super::*;

/// From each one's source or manual, with its defaults: its will, its topics and its filters.
const DEVICES: [(&str, &[&str], &[&str]); 7] = [
    (
        "shellies/shelly1-AB12CD/online",
        &["shellies/announce", "shellies/shelly1-AB12CD/relay/0"],
        &[
            "shellies/command",
            "shellies/shelly1-AB12CD/relay/0/command",
        ],
    ),
    (
        "shellyplus1pm-fc/online",
        &[
            "shellyplus1pm-fc/events/rpc",
            "shellyplus1pm-fc/status/switch:0",
            "asker/rpc",
        ],
        &["shellyplus1pm-fc/rpc", "shellyplus1pm-fc/command/switch:0"],
    ),
    (
        "tele/tasmota_AB12CD/LWT",
        &[
            "tasmota/discovery/AB12CD/config",
            "stat/tasmota_AB12CD/RESULT",
            "cmnd/tasmota_AB12CD/POWER",
        ],
        &["cmnd/tasmota_AB12CD/#", "cmnd/tasmotas/#"],
    ),
    (
        "wled/ab12cd/status",
        &["wled/ab12cd/g", "wled/ab12cd/button/0"],
        &["wled/ab12cd", "wled/all/api"],
    ),
    (
        "valetudo/Robot/$state",
        &[
            "valetudo/Robot/MapData/$name",
            "homeassistant/vacuum/Robot/x/config",
        ],
        &["valetudo/Robot/BasicControlCapability/operation/set"],
    ),
    (
        "home/OpenMQTTGateway/LWT",
        &["home/OpenMQTTGateway/BTtoMQTT/A4"],
        &["home/OpenMQTTGateway/commands/#", "+/+/433toMQTT"],
    ),
    (
        "telegraf/web01/$state",
        &["telegraf/web01/cpu", "/web01/cpu"],
        &["telegraf/+/mem", "#", "$SYS/#"],
    ),
];

#[test]
fn shelly_tasmota_wled_valetudo_a_gateway_and_telegraf_need_nothing_but_the_role_device() {
    let (lab, lamp) = house();
    for (will_topic, topics, filters) in DEVICES {
        let mut connect = v4::Connect::new(will_topic);
        connect.clean_session = false;
        connect.last_will = Some(v4::LastWill::new(
            will_topic,
            "lost",
            rumqttc::QoS::AtLeastOnce,
            true,
        ));
        let (_, ack) = Mqtt::connect_v4(&lamp, connect);
        assert_eq!(ack.code, v4::ConnectReturnCode::Success, "{will_topic}");
        Mqtt::connect(&lamp).put_all(topics.iter().map(|topic| retained(topic, "1")));
        for filter in filters {
            subscriber(&lamp, filter);
        }
    }
    assert_eq!(lab.ctl("--json acl denials").ok().stdout, "");
}

#[test]
fn the_figures_under_sys_come_at_once_and_again_and_are_never_stored() {
    let (mut lab, lamp) = house();
    Mqtt::connect(&lamp).put(retained("house/lamp", "on"));
    lab.restart_broker(Signal::TERM);
    let mut explorer = subscriber(&lamp, "$SYS/#");
    let first = std::iter::repeat_with(|| explorer.take()).take_while(|it| it.retain);
    let figures: HashMap<_, _> = first
        .map(|it| (text(&it.topic), text(&it.payload)))
        .collect();
    let figure = |name: &str| &figures[&format!("$SYS/broker/{name}")];
    assert_eq!(figure("retained messages/count"), "1");
    assert!(
        figure("version").starts_with("roost version ") && figure("uptime").ends_with(" seconds")
    );
    assert!(figure("load/messages/received/5min").parse::<f64>().is_ok());
    let mut later = std::iter::repeat_with(|| explorer.take());
    let mut number = |name: &str| {
        text(
            &later
                .find(|it| it.topic.ends_with(name.as_bytes()))
                .unwrap()
                .payload,
        )
        .parse::<u64>()
        .unwrap()
    };
    // The fleet service is the other.
    assert_eq!(number("clients/connected"), 2);
    assert!(number("bytes/sent") > 500);
    let store = rusqlite::Connection::open(lab.path("broker/retained.db")).unwrap();
    assert_eq!(
        store.query_row("SELECT count(*) FROM retained", [], |row| row.get(0)),
        Ok(1)
    );
}

#[test]
fn a_client_that_asks_for_aliases_gets_each_message_under_its_own_topic_however_they_overtake() {
    let (_lab, lamp) = house();
    for connect in [hello("clean"), resume("stored")] {
        let mut reader =
            Mqtt::connect_with(&lamp, with(connect, |it| it.topic_alias_max = Some(3)));
        reader.subscribe("house/#");
        let mut writer = Mqtt::connect(&lamp);
        let mut rng = fastrand::Rng::with_seed(15);
        let mut aliases = HashMap::new();
        let mut shortened = 0;
        for _ in 0..10 {
            for pkid in 1..=20 {
                let topic = format!("house/{}", rng.u8(..5));
                let publish = message(&topic, &topic);
                writer.send(&if rng.bool() {
                    unanswered(publish)
                } else {
                    Packet::Publish(Publish { pkid, ..publish })
                });
            }
            for _ in 0..20 {
                let Publish {
                    mut topic,
                    payload,
                    properties,
                    ..
                } = reader.take();
                match properties.and_then(|it| it.topic_alias) {
                    Some(alias) if topic.is_empty() => {
                        topic.clone_from(&aliases[&alias]);
                        shortened += 1;
                    }
                    Some(alias) => _ = aliases.insert(alias, topic.clone()),
                    None => {}
                }
                assert_eq!(topic, payload);
            }
        }
        assert!(
            shortened > 80 && aliases.keys().all(|alias| (1..=3).contains(alias)),
            "{shortened} {aliases:?}"
        );
    }
}

#[test]
fn a_capped_keep_alive_is_told_and_enforced_and_one_that_cannot_be_told_is_not() {
    let (_lab, lamp) = house_with("device", "keep_alive = '2s'");
    let (mut old, _) = Mqtt::connect_v4(
        &lamp,
        v4::Connect {
            keep_alive: 0,
            ..v4::Connect::new("old")
        },
    );
    let connect = |keep_alive| {
        let (client, ack) = Mqtt::try_connect(
            &lamp,
            Connect {
                keep_alive,
                ..hello(&format!("{keep_alive}"))
            },
            None,
        );
        (client, ack.properties.unwrap().server_keep_alive)
    };
    assert_eq!(
        [1, 2, 600].map(|seconds| connect(seconds).1),
        [None, None, Some(2)]
    );
    let (mut endless, told) = connect(0);
    assert_eq!((told, endless.ended_with()), (Some(2), Some(0x8d)));
    old.ping();
}
