//! The broker inside your own program: start it, add logins, use it, and stop it.
//!
//!     cargo run --example embed

use anyhow::Result;
use roost_broker::{Broker, Config};
use roost_client::{Client, Event, Message, Options};
use roost_proto::needs::Interest;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let data = tempfile::tempdir()?;
    let broker = Broker::start(Config::on_loopback(data.path())).await?;
    println!("the broker listens on {}", broker.addresses().plain);

    let subscriptions = vec![Interest::confirmed("roost/telemetry/#")];
    let (wall, mut events) = Client::start(Options {
        subscriptions,
        ..Options::new(broker.add_login("wall", "dashboard").await?)
    })?;
    let (porch, _events) = Client::start(Options::new(broker.add_login("porch", "sensor").await?))?;
    wall.connected().await;

    porch
        .deliver(Message::new("roost/telemetry/porch/temperature", "21.5"))
        .await?;
    while let Some(event) = events.next().await {
        if let Event::Message(incoming) = event {
            let message = incoming.acknowledged();
            println!(
                "{}: {}",
                message.topic,
                String::from_utf8_lossy(&message.payload)
            );
            break;
        }
    }
    // The shipped rules apply here as they do in `roost-broker`.
    if let Err(refusal) = porch
        .deliver(Message::new("roost/telemetry/attic/temperature", "99"))
        .await
    {
        println!("refused: {refusal}");
    }
    broker.stop().await
}
