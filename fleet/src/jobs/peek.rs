//! Asking a box what a running job has printed. The history has output only once a job is over.

use std::time::Duration;

use roost_client::{Awaited, Message};
use roost_proto::{
    CommandId, Encoding, Incarnation, Name, Reply,
    live::{Answer, Ask},
    property,
};

use crate::link::live_topic;

/// Well within the time that `ctl` waits for the fleet service.
const PATIENCE: Duration = Duration::from_secs(5);

/// `None` if no answer comes in time.
pub(crate) async fn peek(
    awaited: &Awaited,
    agent: &Name,
    (sender, incarnation): (&Name, Option<Incarnation>),
    id: CommandId,
) -> Option<Reply> {
    // Empty for a job from before logins had one.
    let incarnation = incarnation.as_deref().unwrap_or_default();
    let ask = Message::encoded(live_topic(agent), Encoding::Cbor, &Ask::Peek { id })
        .with_property(property::SENDER, Some(sender))
        .with_property(property::SENDERS_LOGIN, Some(incarnation));
    let answer = awaited.ask(ask, PATIENCE).await?;
    match Encoding::Cbor.decode(&answer.payload) {
        Ok(Answer::Printed(printed)) => Some(*printed),
        _ => None,
    }
}
