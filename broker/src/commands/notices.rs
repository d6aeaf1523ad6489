//! What the fleet service is told under `roost/dropped/`: the command itself, and why it will never run.

use roost_proto::{Dropped, Name, Route, Topic, property};

use crate::mqtt::{Deadline, Loss, Message, RowId};

/// The key of a command's row tells one queued copy of it from another.
pub(super) fn with_copy(command: &Message, row: RowId) -> Message {
    command.with_user_properties(&[(property::COPY, &row.to_string())])
}

pub(super) fn of_loss(route: Route, command: &Message, row: RowId, why: Loss) -> Message {
    let why = match why {
        Loss::Expired => Dropped::Expired,
        Loss::Withdrawn => Dropped::Withdrawn,
        Loss::Revoked => Dropped::Revoked,
        Loss::Unfit => Dropped::Refused,
        Loss::Damaged => Dropped::Damaged,
    };
    notice(why, route, with_copy(command, row))
}

/// Nothing of the command can be trusted, so only its copy tells which job it was.
pub(super) fn of_damage(agent: &Name, row: RowId) -> Message {
    let unknown = Name::known("unknown");
    let route = Route {
        agent: agent.clone(),
        action: unknown.clone(),
        sender: unknown,
    };
    of_loss(
        route,
        &Message::from_parts("", b"", b"", Deadline::NEVER),
        row,
        Loss::Damaged,
    )
}

pub(super) fn of_refusal(
    route: Route,
    command: &Message,
    incarnation: &str,
    reason: &str,
) -> Message {
    let explained =
        command.with_user_properties(&[(property::LOGIN, incarnation), (property::REASON, reason)]);
    notice(Dropped::Refused, route, explained)
}

fn notice(why: Dropped, route: Route, command: Message) -> Message {
    Message {
        topic: Topic::Dropped(why, route).to_string().into(),
        expires: Deadline::NEVER,
        ..command
    }
}
