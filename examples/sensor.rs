//! A third-party sensor, written on plain rumqttc with none of Roost's crates. It publishes a measurement and a
//! heartbeat, and reads the broker's clock.
//!
//!     ctl user add porch --role sensor
//!     cargo run --example sensor -- 127.0.0.1:1883 porch PASSWORD

use std::time::Duration;

use anyhow::{Context, Result, bail};
use rumqttc::v5::{
    AsyncClient, Event, MqttOptions,
    mqttbytes::{
        QoS,
        v5::{LastWill, Packet, PubAckReason},
    },
};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [address, name, password] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: sensor HOST:PORT NAME PASSWORD")
    };
    let (host, port) = address
        .rsplit_once(':')
        .context("the address needs a port")?;
    let heartbeat = format!("roost/control/heartbeat/{name}");
    let telemetry = format!("roost/telemetry/{name}/load");
    let mut options = MqttOptions::new(name, host, port.parse()?);
    options
        .set_credentials(name, password)
        .set_outgoing_inflight_upper_limit(16);
    options.set_last_will(LastWill::new(
        &heartbeat,
        r#"{"status":"lost"}"#,
        QoS::AtLeastOnce,
        false,
        None,
    ));
    let (client, mut connection) = AsyncClient::new(options, 16);

    // rumqttc's `poll` must not be cancelled, so the timer has a task of its own.
    let publisher = client.clone();
    tokio::spawn(async move {
        loop {
            let load = std::fs::read_to_string("/proc/loadavg").unwrap_or_default();
            _ = publisher
                .publish(
                    &telemetry,
                    QoS::AtLeastOnce,
                    false,
                    load.split(' ').next().unwrap_or_default().to_owned(),
                )
                .await;
            // Only `status` is required. Without `interval_s`, the sensor is down after 30 s of silence.
            _ = publisher
                .publish(&heartbeat, QoS::AtLeastOnce, false, r#"{"status":"up"}"#)
                .await;
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    });
    loop {
        match connection.poll().await {
            Ok(Event::Incoming(Packet::ConnAck(_))) => {
                client.try_subscribe("roost/control/clock", QoS::AtMostOnce)?
            }
            Ok(Event::Incoming(Packet::Publish(clock))) => {
                println!(
                    "the broker's clock: {}",
                    String::from_utf8_lossy(&clock.payload)
                )
            }
            // A refusal is an ordinary PUBACK with another code. A client that does not look never learns of it.
            Ok(Event::Incoming(Packet::PubAck(ack)))
                if !matches!(
                    ack.reason,
                    PubAckReason::Success | PubAckReason::NoMatchingSubscribers
                ) =>
            {
                bail!(
                    "the broker refused a message: {:?}",
                    ack.properties.and_then(|it| it.reason_string)
                );
            }
            Ok(_) => {}
            Err(error) => {
                eprintln!("no connection: {error}");
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
        }
    }
}
