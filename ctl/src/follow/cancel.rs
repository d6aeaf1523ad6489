//! Cancelling what a send has left open.

use std::time::Duration;

use anyhow::Result;
use roost_client::{AskError, Caller, Message};
use roost_proto::{
    Args, Command, CommandId, Encoding, Name, Route, Topic,
    builtin::{self, cancel_arg},
    verbs,
};

/// A box that is up ends a process group, and passes on the last of its output, within this.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// The fleet service also withdraws what waits in the broker. Where it cannot be asked, the box is.
pub(super) async fn cancel(caller: &mut Caller, agent: &Name, id: &CommandId) -> Result<()> {
    let request = verbs::Cancel {
        id: id.to_string(),
        agent: Some(agent.clone()),
        own: true,
    };
    match caller.try_ask(&request).await {
        Err(unanswered) if matches!(unanswered.kind, AskError::NoFleet | AskError::Denied) => {}
        other => return Ok(other.map(drop)?),
    }
    let topic = Topic::Command(Route {
        agent: agent.clone(),
        action: Name::known(builtin::CANCEL),
        sender: caller.name.clone(),
    });
    let command = Command {
        id: Some(CommandId::random()),
        args: Args([(cancel_arg::ID.into(), id.to_string())].into()),
        progress: false,
    };
    let sent = caller
        .client
        .publish(Message::encoded(topic, Encoding::Cbor, &command));
    sent.await.map(drop).map_err(|error| error.explain())
}
