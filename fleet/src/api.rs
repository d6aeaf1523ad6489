//! Answering `ctl`. The broker's ACL has already decided that the sender may ask.
//!
//! `roost_proto::verbs` declares each verb. The table in [`dispatch`] names the function that answers it.

mod boxes;
mod clients;
mod courier;
mod files;
mod jobs;
mod lanes;
mod logins;
mod paging;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use roost_client::{Message, PublishError};
use roost_host::report::{self, Hinted};
use roost_proto::{
    Encoding, Name, Topic,
    verbs::{self, Answer, Verb},
};

pub(crate) use self::lanes::{Entry, Lanes, REQUESTS};
use crate::{
    link::{Unavailable, live_topic},
    parts::Parts,
};

fn too_busy() -> anyhow::Error {
    anyhow!(Unavailable(
        "this login has too many requests to the fleet service at once"
    ))
    .hint("try again")
}

/// A box can only ask for files, and does so by live messages. One that is too busy gets no answer, and asks again.
pub(crate) async fn answer_box(
    parts: &Parts,
    agent: &Name,
    asked: verbs::Files,
    correlation: Option<Bytes>,
) {
    let _room = parts.room_for_pieces.acquire().await;
    let payload = match files::for_box(parts, agent, asked).await {
        Ok(stepped) => Encoding::Cbor.encode(&Answer::Ok(stepped)),
        Err(error) => failure(&error, Encoding::Cbor),
    };
    send_live(
        parts,
        answer_on(live_topic(agent), Encoding::Cbor, correlation, payload),
    )
    .await;
}

fn answer_on(
    topic: impl ToString,
    encoding: Encoding,
    correlation: Option<Bytes>,
    payload: Vec<u8>,
) -> Message {
    Message {
        content_type: Some(encoding.content_type().into()),
        correlation,
        ..Message::new(topic, payload)
    }
}

/// Returns once it has left this process.
async fn send_live(parts: &Parts, answer: Message) {
    parts.link.client().announce(answer.live());
    parts.link.client().flush().await;
}

pub(crate) async fn answer(
    parts: &Arc<Parts>,
    verb: &Name,
    sender: &Name,
    request: Message,
    is_busy: bool,
) {
    let encoding = request.encoding();
    let is_for_files = &**verb == verbs::Files::NAME;
    let _room = if is_for_files && !is_busy {
        Some(parts.room_for_pieces.acquire().await)
    } else {
        None
    };
    let answer = if is_busy {
        Err(too_busy())
    } else {
        dispatch(parts, verb, sender, encoding, &request.payload).await
    };
    let branch = Topic::reply(sender, &Name::fleet());
    let topic = request
        .response_topic
        .filter(|topic| branch.is_branch_of(topic))
        .unwrap_or(branch.to_string());
    let message = |payload| Message {
        expiry: request.expiry,
        ..answer_on(&topic, encoding, request.correlation.clone(), payload)
    };
    let reply = |payload| parts.link.client().publish(message(payload));
    let payload = answer.unwrap_or_else(|error| failure(&error, encoding));
    if is_for_files {
        return send_live(parts, message(payload)).await;
    }
    if let Err(refusal @ PublishError::Refused { .. }) = reply(payload).await {
        let error = refusal
            .explain()
            .context(Unavailable("the answer cannot be sent"));
        _ = reply(failure(&error, encoding)).await;
    }
}

async fn dispatch(
    parts: &Arc<Parts>,
    verb: &Name,
    sender: &Name,
    encoding: Encoding,
    payload: &[u8],
) -> Result<Vec<u8>> {
    macro_rules! table {
        ($($verb:ident => $handler:path,)*) => {
            match &**verb {
                $(verbs::$verb::NAME => {
                    let asked: verbs::$verb = encoding.decode(payload)?;
                    let answer: <verbs::$verb as Verb>::Answer = $handler(parts, sender, asked).await?;
                    Ok(encoding.encode(&Answer::Ok(answer)))
                })*
                _ => Err(anyhow!("the fleet service has no verb `{verb}`").hint("is it older than this ctl?")),
            }
        };
    }
    table! {
        Agents => boxes::agents,
        Resolve => boxes::resolve,
        Actions => boxes::actions,
        Tag => boxes::tag,
        Jobs => jobs::list,
        Cancel => jobs::cancel,
        Run => jobs::run,
        Files => files::for_sender,
        Rules => logins::rules,
        Denials => logins::denials,
        Users => logins::users,
        UserAdd => logins::add_user,
        UserPasswd => logins::set_password,
        UserRole => logins::set_role,
        Rename => logins::rename,
        Reload => logins::reload,
        UserRemove => logins::remove_user,
        ClearRetained => logins::clear_retained,
        Clients => clients::list,
        Enroll => logins::enroll,
        Tokens => logins::tokens,
        Revoke => logins::revoke,
        Join => logins::join,
        CourierPack => courier::pack,
        CourierUnpack => courier::unpack,
    }
}

fn failure(error: &anyhow::Error, encoding: Encoding) -> Vec<u8> {
    encoding.encode(&Answer::<()>::Error {
        cause: report::layers(error).join(": "),
        hint: report::hint_of(error).map(Into::into),
        failed: error.is::<Unavailable>() || error.is::<rusqlite::Error>(),
    })
}
