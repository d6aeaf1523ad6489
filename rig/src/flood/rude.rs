//! A client that takes no refusal to heart.

use std::{
    io::Write,
    net::{Shutdown, TcpStream},
    sync::{
        Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::BytesMut;
use roost_client::Profile;

use crate::mqtt::{Connect, ConnectReturnCode, Mqtt, Packet, PubAckReason, Publish, QoS, hello};

/// No flood lasts longer, whatever becomes of its test.
const LONGEST: Duration = Duration::from_secs(600);
/// One write has no more than this. Several are unanswered at a time.
const BATCH_MESSAGES: usize = 100;
const BATCH_BYTES: usize = 256 << 10;
const BATCHES_AHEAD: usize = 4;

/// What a flood shares with its owner.
#[derive(Debug, Default)]
pub(super) struct Switch {
    is_off: AtomicBool,
    sockets: Mutex<Vec<TcpStream>>,
    pub(super) sent: AtomicU64,
    pub(super) refused: AtomicU64,
}

impl Switch {
    /// Holds its socket open until the flood ends.
    pub(super) fn keep(&self, client: &Rude) {
        self.sockets
            .lock()
            .unwrap()
            .push(client.0.socket.try_clone().unwrap());
    }

    pub(super) fn turn_off(&self) {
        self.is_off.store(true, Ordering::SeqCst);
        for socket in self.sockets.lock().unwrap().drain(..) {
            _ = socket.shutdown(Shutdown::Both);
        }
    }
}

pub(super) struct Rude(Mqtt);

fn encoded(packet: &Packet) -> BytesMut {
    let mut bytes = BytesMut::new();
    packet.write(&mut bytes, None).unwrap();
    bytes
}

impl Rude {
    /// The broker must answer, but may refuse.
    pub(super) fn connect(login: &Profile, connect: Connect) -> Option<Self> {
        let (client, ack) = Mqtt::try_connect(login, connect, None);
        (ack.code == ConnectReturnCode::Success).then_some(Self(client))
    }

    /// Waits for any answer.
    pub(super) fn ask(&mut self, packet: &Packet) -> Option<()> {
        self.0.socket.write_all(&encoded(packet)).ok()?;
        self.0.frame().map(drop)
    }

    /// Sends all but the last byte, or as much as the broker takes at once.
    pub(super) fn begin(mut self, packet: &Packet) -> Self {
        let bytes = encoded(packet);
        self.0
            .socket
            .set_write_timeout(Some(Duration::from_millis(5)))
            .unwrap();
        _ = self.0.socket.write_all(&bytes[..bytes.len() - 1]);
        self
    }

    /// Until the connection ends.
    fn publish(
        &mut self,
        switch: &Switch,
        source: &dyn Fn(u64) -> Publish,
        ends: Instant,
    ) -> Option<()> {
        let mut unanswered = 0;
        while !switch.is_off.load(Ordering::SeqCst) && Instant::now() < ends {
            let mut bytes = BytesMut::new();
            let mut count = 0;
            while count < BATCH_MESSAGES && bytes.len() < BATCH_BYTES {
                let mut publish = source(switch.sent.fetch_add(1, Ordering::Relaxed));
                if publish.qos != QoS::AtMostOnce {
                    publish.pkid = self.0.next_id();
                    unanswered += 1;
                }
                Packet::Publish(publish).write(&mut bytes, None).unwrap();
                count += 1;
            }
            self.0.socket.write_all(&bytes).ok()?;
            while unanswered > BATCHES_AHEAD * count {
                let Packet::PubAck(ack) = self.0.receive()? else {
                    return None;
                };
                let is_taken = matches!(
                    ack.reason,
                    PubAckReason::Success | PubAckReason::NoMatchingSubscribers
                );
                switch
                    .refused
                    .fetch_add((!is_taken).into(), Ordering::Relaxed);
                unanswered -= 1;
            }
        }
        Some(())
    }
}

/// It connects again whenever it has been thrown out.
pub(super) fn publish_flat_out(login: &Profile, switch: &Switch, source: impl Fn(u64) -> Publish) {
    let ends = Instant::now() + LONGEST;
    while let Some(mut client) = Rude::connect(login, hello("publisher")) {
        // The owner's shutdown ends a write that the broker is holding up.
        let kept = switch.sockets.lock().unwrap().len();
        switch.keep(&client);
        if client.publish(switch, &source, ends).is_some() || switch.is_off.load(Ordering::SeqCst) {
            return;
        }
        switch.sockets.lock().unwrap().truncate(kept);
    }
}
