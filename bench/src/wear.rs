//! What an ordinary house makes the broker write to its disk.

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use roost_rig::{
    Lab,
    mqtt::{Mqtt, Packet, Publish, QoS, message},
};

use crate::stats::{self, megabytes, row};

const TOPICS: u32 = 300;
const PAUSE: Duration = Duration::from_millis(50);
const LENGTH: Duration = Duration::from_secs(600);
const DAY: Duration = Duration::from_secs(86_400);

fn bytes_a_day(qos: QoS) -> f64 {
    let lab = Lab::start();
    let mut house = Mqtt::connect(&lab.login("house", "device"));
    let mut change = |topic: u32, value: u32| {
        let state = message(
            &format!("zigbee2mqtt/device{topic}"),
            format!("{value:200}"),
        );
        let state = Publish {
            qos,
            retain: true,
            ..state
        };
        match qos {
            QoS::AtMostOnce => house.send(&Packet::Publish(state)),
            _ => _ = house.publish(state),
        }
    };
    (0..TOPICS).for_each(|topic| change(topic, 0));
    sleep(Duration::from_secs(3));
    let before = lab.broker.written_bytes();
    let started = Instant::now();
    for tick in 1..=(LENGTH.as_millis() / PAUSE.as_millis()) as u32 {
        // A prime stride, so that one change after another does not fall on the same page.
        change(tick * 97 % TOPICS, tick);
        sleep((tick * PAUSE).saturating_sub(started.elapsed()));
    }
    (lab.broker.written_bytes() - before) as f64 * DAY.div_duration_f64(started.elapsed())
}

pub(crate) fn run() {
    stats::heading(&[
        "300 retained topics of 200 bytes, 20 changes a second",
        "Written a day",
    ]);
    let runs = [QoS::AtMostOnce, QoS::AtLeastOnce]
        .map(|qos| (qos, thread::spawn(move || bytes_a_day(qos))));
    for (qos, run) in runs {
        let kib = run.join().unwrap() / 1_024.0;
        row(&[&format!("QoS {}", qos as u8), &megabytes(kib as u64)]);
    }
}
