//! The library inside another program. CI runs this with and without the feature `fleet`.

use std::{net::TcpListener, time::Duration};

use roost_broker::{Broker, Config, Listeners};
use roost_client::{Client, Event, Message, Options};
use roost_host::files::Lock;
use roost_proto::needs::Interest;

#[tokio::test]
async fn on_a_given_listener_it_enforces_the_acl_and_keeps_a_queue_across_a_restart() {
    let data = tempfile::tempdir().unwrap();
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let start = async || {
        let listeners = Listeners {
            plain: vec![socket.try_clone().unwrap()],
            tls: Vec::new(),
            web: Vec::new(),
        };
        Broker::start_on(Config::on_loopback(data.path()), listeners)
            .await
            .unwrap()
    };
    let broker = start().await;
    assert_eq!(broker.addresses().plain, socket.local_addr().unwrap());
    let lamp = broker.add_login("lamp", "device").await.unwrap();
    let reader = || {
        let subscriptions = vec![Interest::confirmed("house/#")];
        Client::start(Options {
            subscriptions,
            persistent: true,
            ..Options::new(lamp.clone())
        })
        .unwrap()
    };
    let (away, _events) = reader();
    away.connected().await;
    away.disconnect().await;

    let (writer, _events) = Client::start(Options::new(lamp.clone())).unwrap();
    writer
        .deliver(Message::new("house/door", "open"))
        .await
        .unwrap();
    writer
        .deliver(Message::new("roost/telemetry/x/y", "1"))
        .await
        .unwrap_err();
    broker.stop().await.unwrap();

    let broker = start().await;
    let (_back, mut events) = reader();
    let message = loop {
        if let Event::Message(incoming) = events.next().await.unwrap() {
            break incoming.acknowledged();
        }
    };
    assert_eq!(message.payload, "open");
    assert_eq!(
        data.path().join("fleet.db").exists(),
        cfg!(feature = "fleet")
    );
    broker.stop().await.unwrap();
}

/// The lock is freed by a timer of the same thread, which a start that blocks would never let run.
#[tokio::test(flavor = "current_thread")]
async fn a_start_that_has_to_wait_leaves_the_callers_runtime_free() {
    let data = tempfile::tempdir().unwrap();
    let lock = Lock::take(data.path(), "test").unwrap();
    let free_it = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        drop(lock);
    };
    let (started, ()) = tokio::join!(Broker::start(Config::on_loopback(data.path())), free_it);
    started.unwrap().stop().await.unwrap();
}
