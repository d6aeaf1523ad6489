//! Copying the retained messages of a running broker.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU16,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytestring::ByteString;
use futures_util::{SinkExt, StreamExt};
use rmqtt_codec::{
    types::{Publish, QoS},
    v5::{self, Packet},
};
use roost_client::Url;
use roost_host::report::Hinted;
use roost_proto::{filter, topic};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;
use tokio_util::{codec::Framed, either::Either};

use super::report::{Report, counted};
use crate::mqtt::Limits;

/// For each step.
const PATIENCE: Duration = Duration::from_secs(15);
const COUNT_TOPIC: &str = "$SYS/broker/retained messages/count";

pub(super) async fn fetch(url: &Url, report: &mut Report) -> Result<Vec<Publish>> {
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
    let mut source = Source(Framed::new(stream, v5::Codec::default()));
    source.log_in(url).await?;

    // Only QoS 0 is sure to bring all of them, and only a higher one tells the QoS that each has.
    let mut all = source.retained_under("#", QoS::AtMostOnce).await?;
    all.extend(source.retained_under("#", QoS::ExactlyOnce).await?);
    let figures = source
        .retained_under("$SYS/#", QoS::AtMostOnce)
        .await
        .unwrap_or_default();
    let counted = figures
        .get(COUNT_TOPIC)
        .and_then(|it| str::from_utf8(&it.payload).ok()?.parse::<usize>().ok());
    match counted.map(|counted| counted.saturating_sub(all.len() + figures.len())) {
        Some(0) => {}
        Some(missing) => report.warn(format_args!(
            "up to {missing} retained messages that Mosquitto counts and did not send: the login may not read them, they are under another $ topic, or its max_queued_messages is too low"
        )),
        None => report.warn("any retained message that the login of --retained-from may not read; it could not read $SYS to check their number"),
    }
    source.send(Packet::Disconnect(Default::default())).await?;
    Ok(all.into_values().collect())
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
    async fn retained_under(
        &mut self,
        filter: &str,
        qos: QoS,
    ) -> Result<BTreeMap<ByteString, Publish>> {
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
        self.send(Packet::Unsubscribe(v5::Unsubscribe {
            packet_id: NonZeroU16::MAX,
            user_properties: Vec::new(),
            topic_filters: vec![filter.into()],
        }))
        .await?;
        let mut found = BTreeMap::new();
        loop {
            match self.receive().await? {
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

/// Those to keep. What a client has retained here since is newer, and stays.
pub(super) fn select(
    mut all: Vec<Publish>,
    owned: &BTreeSet<String>,
    limits: &Limits,
    report: &mut Report,
) -> Result<Vec<Publish>> {
    let mut leave_out = |why: &str, test: &dyn Fn(&Publish) -> bool| {
        let left: Vec<_> = all.extract_if(.., |publish| test(publish)).collect();
        if let Some(first) = left.first() {
            let example = roost_text::quoted(&first.topic);
            report.warn(format_args!(
                "{}, such as {example}: {why}",
                counted(left.len(), "retained message")
            ));
        }
    };
    let is_roosts = |it: &Publish| {
        [topic::ROOST, topic::DISCOVERY]
            .iter()
            .any(|own| filter::covers(own, &it.topic))
    };
    leave_out("those topics are Roost's own", &is_roosts);
    leave_out("Roost has newer ones", &|it| owned.contains(&*it.topic));
    let size = |it: &Publish| it.topic.len() + it.payload.len();
    leave_out(
        "they are past limits.topic_bytes, topic_depth or packet_bytes",
        &|it| limits.topic_excess(&it.topic).is_some() || size(it) > limits.packet_bytes as usize,
    );
    let bytes: usize = all.iter().map(size).sum();
    if all.len() + owned.len() > limits.retained_messages || bytes > limits.retained_bytes {
        let error = anyhow!(
            "{} retained messages of {bytes} bytes are more than the broker keeps",
            all.len()
        );
        return Err(
            error.hint("raise limits.retained_messages or limits.retained_bytes in broker.toml")
        );
    }
    if !all.is_empty() {
        report.did(counted(all.len(), "retained message"));
    }
    Ok(all)
}
