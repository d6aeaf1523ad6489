//! Cancelling what a send has left open.

use std::time::Duration;

use anyhow::{Context, Result};
use roost_client::{Caller, Message};
use roost_proto::{
    Args, Command, CommandId, Encoding, Name, Route, Topic,
    builtin::{self, cancel_arg},
    verbs,
};

/// A box that is up ends a process group, and passes on the last of its output, within this.
pub(crate) const PATIENCE: Duration = Duration::from_secs(5);

/// The fleet service also withdraws what waits in the broker. Where it cannot be asked, the boxes are.
///
/// `is_fresh`: no other send has used the id, so one request does for all.
pub(super) async fn cancel(
    caller: &mut Caller,
    boxes: &[&Name],
    id: &CommandId,
    is_fresh: bool,
) -> Result<()> {
    // After one failure, the fleet service is not waited for again.
    let mut has_fleet = true;
    let mut missed = Vec::new();
    let mut outcome = Ok(());
    for group in boxes.chunks(if is_fresh { usize::MAX } else { 1 }) {
        let request = verbs::Cancel {
            id: id.to_string(),
            agent: (!is_fresh).then(|| group[0].clone()),
            own: true,
        };
        has_fleet = has_fleet && caller.ask(&request).await.is_ok();
        for &agent in group.iter().filter(|_| !has_fleet) {
            if let Err(error) = ask_box(caller, agent, id).await {
                missed.push(&**agent);
                outcome = Err(error);
            }
        }
    }
    outcome.with_context(|| {
        format!(
            "the job could not be cancelled on {}",
            roost_text::listed(missed)
        )
    })
}

async fn ask_box(caller: &Caller, agent: &Name, id: &CommandId) -> Result<()> {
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
