//! Copying the retained messages of a running broker.

use std::{collections::BTreeMap, num::NonZeroU16, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytestring::ByteString;
use futures_util::{SinkExt, StreamExt};
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{self, Packet},
};
use roost_client::Url;
use roost_host::report::Hinted;
use roost_proto::filter;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tokio_util::{codec::Framed, either::Either};

use super::report::{Report, counted};

/// For each step.
const PATIENCE: Duration = Duration::from_secs(15);
/// After so long, the answer that ends a reading is taken to have been dropped.
const SILENCE: Duration = Duration::from_secs(1);
const MAX_READINGS: usize = 8;
const READ_BYTES: usize = 1 << 20;
const COUNT_TOPIC: &str = "$SYS/broker/retained messages/count";

type ByTopic = BTreeMap<ByteString, Publish>;

/// Mosquitto sends them all at once, and silently drops what a reader is too slow for.
pub(super) async fn retained(url: &Url, report: &mut Report) -> Result<Vec<Publish>> {
    let (mut all, is_settled) = read_until_settled(url, QoS::AtMostOnce).await?;
    let missing = count_missing(url, all.len()).await;
    if !is_settled && missing != Some(0) {
        let error = anyhow!(
            "Mosquitto drops some of them each time, and has sent only {}",
            all.len()
        );
        return Err(error.hint(
            "add `max_queued_messages 0` to mosquitto.conf, restart Mosquitto, and import again",
        ));
    }
    match missing {
        Some(0) => {}
        Some(missing) => report.warn(format_args!(
            "up to {missing} retained messages that Mosquitto counts and did not send: the login may not read them, they are under another $ topic, or its max_queued_messages is too low"
        )),
        None => report.warn("any retained message that the login of --retained-from may not read; it could not read $SYS to check their number"),
    }

    // Only this tells the QoS that each has, but no more than 65,535 can be in flight.
    let (with_qos, _) = read_until_settled(url, QoS::ExactlyOnce).await?;
    all.retain(|topic, _| !with_qos.contains_key(topic));
    if !all.is_empty() {
        let untold = counted(all.len(), "retained message");
        report.warn(format_args!(
            "the QoS of {untold}, which Mosquitto did not tell: they get 1"
        ));
    }
    let at_least_once = |publish| Publish {
        qos: QoS::AtLeastOnce,
        ..publish
    };
    Ok(all
        .into_values()
        .map(at_least_once)
        .chain(with_qos.into_values())
        .collect())
}

/// All that any reading has brought, and whether one has brought all of that twice in a row.
async fn read_until_settled(url: &Url, qos: QoS) -> Result<(ByTopic, bool)> {
    let mut all = read(url, "#", qos).await?;
    let mut was_whole = true;
    for _ in 1..MAX_READINGS {
        let reading = read(url, "#", qos).await?;
        let (known, brought) = (all.len(), reading.len());
        all.extend(reading);
        let is_whole = brought == all.len();
        if was_whole && is_whole && known == all.len() {
            return Ok((all, true));
        }
        was_whole = is_whole;
    }
    Ok((all, false))
}

/// `None` if the login may not read Mosquitto's count.
async fn count_missing(url: &Url, found: usize) -> Option<usize> {
    let figures = read(url, "$SYS/#", QoS::AtMostOnce).await.ok()?;
    let count = str::from_utf8(&figures.get(COUNT_TOPIC)?.payload).ok()?;
    Some(
        count
            .parse::<usize>()
            .ok()?
            .saturating_sub(found + figures.len()),
    )
}

/// On a connection of its own, so that nothing is in flight from the last reading.
async fn read(url: &Url, filter: &str, qos: QoS) -> Result<ByTopic> {
    let address = &url.addresses[0];
    let dial = async {
        let socket = TcpStream::connect((&*address.host, address.port)).await?;
        let Some(tls) = roost_client::tls::client_config(&url.security)? else {
            return anyhow::Ok(Either::Left(socket));
        };
        let name = ServerName::try_from(address.host.clone())?;
        Ok(Either::Right(
            TlsConnector::from(tls).connect(name, socket).await?,
        ))
    };
    let stream = timeout(PATIENCE, dial)
        .await
        .unwrap_or_else(|_| Err(anyhow!("it did not answer in time")));
    let stream = stream
        .with_context(|| format!("no connection to {address}"))
        .hint("Mosquitto must be running for this")?;
    let mut source = Source(Framed::with_capacity(
        stream,
        v5::Codec::default(),
        READ_BYTES,
    ));
    source.log_in(url).await?;
    let found = source.retained_under(filter, qos).await?;
    source.send(Packet::Disconnect(Default::default())).await?;
    Ok(found)
}

struct Source<S>(Framed<S, v5::Codec>);

impl<S: AsyncRead + AsyncWrite + Unpin> Source<S> {
    async fn send(&mut self, packet: Packet) -> Result<()> {
        Ok(self.0.send(packet).await?)
    }

    async fn receive(&mut self) -> Result<Packet> {
        let next = timeout(PATIENCE, self.0.next())
            .await
            .context("it did not answer in time")?;
        let (packet, _) = next
            .context("it closed the connection")?
            .context("it does not speak MQTT 5")?;
        Ok(packet)
    }

    async fn log_in(&mut self, url: &Url) -> Result<()> {
        let connect = v5::Connect {
            clean_start: true,
            keep_alive: 60,
            client_id: format!("roost-{}", roost_proto::random_id()).into(),
            receive_max: Some(NonZeroU16::MAX),
            username: url.login.as_ref().map(|(name, _)| name.as_str().into()),
            password: url
                .login
                .as_ref()
                .map(|(_, password)| password.0.clone().into()),
            ..Default::default()
        };
        self.send(Packet::Connect(connect.into())).await?;
        match self.receive().await? {
            Packet::ConnectAck(ack) if ack.reason_code == v5::ConnectAckReason::Success => Ok(()),
            Packet::ConnectAck(ack) => {
                let error = anyhow!("it refused the login: {}", ack.reason_code.reason());
                Err(error.hint("name a login of Mosquitto's that may read every topic: mqtt://NAME:PASSWORD@localhost"))
            }
            _ => bail!("it sent no CONNACK"),
        }
    }

    /// A broker works through a connection in order, so they all come before the answer to an UNSUBSCRIBE.
    async fn retained_under(&mut self, filter: &str, qos: QoS) -> Result<ByTopic> {
        self.send(Packet::Subscribe(v5::Subscribe {
            packet_id: NonZeroU16::MIN,
            id: None,
            user_properties: Vec::new(),
            topic_filters: vec![(
                filter.into(),
                v5::SubscriptionOptions {
                    qos,
                    ..Default::default()
                },
            )],
        }))
        .await?;
        let end = Packet::Unsubscribe(v5::Unsubscribe {
            packet_id: NonZeroU16::MAX,
            user_properties: Vec::new(),
            topic_filters: vec![filter.into()],
        });
        self.send(end.clone()).await?;
        let mut found = BTreeMap::new();
        loop {
            let packet = match timeout(SILENCE, self.receive()).await {
                Ok(packet) => packet?,
                Err(_) => {
                    self.send(end.clone()).await?;
                    self.receive().await?
                }
            };
            match packet {
                Packet::Publish(publish)
                    if publish.retain && filter::covers(filter, &publish.topic) =>
                {
                    found.insert(publish.topic.clone(), *publish);
                }
                Packet::SubscribeAck(ack) => {
                    ensure!(
                        ack.status.iter().all(|&code| u8::from(code) < 0x80),
                        "it refused the subscription to {filter}"
                    );
                }
                Packet::UnsubscribeAck(_) => return Ok(found),
                _ => {}
            }
        }
    }
}
