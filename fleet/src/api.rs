//! Answering `ctl`. The broker's ACL has already decided that the sender may ask.
//!
//! `roost_proto::verbs` declares each verb. The table in [`dispatch`] names the function that answers it.

mod boxes;
mod clients;
mod courier;
mod jobs;
mod lanes;
mod logins;
mod paging;

use std::sync::Arc;

use anyhow::{Result, anyhow};
use roost_client::{Message, PublishError};
use roost_host::report::{self, Hinted};
use roost_proto::{
    Encoding, Name, Topic,
    verbs::{self, Answer, Verb},
};

pub(crate) use self::lanes::{Entry, Lanes, REQUESTS};
use crate::{link::Unavailable, parts::Parts};

pub(crate) async fn answer(
    parts: &Arc<Parts>,
    verb: &Name,
    sender: &Name,
    request: Message,
    is_busy: bool,
) {
    let encoding = request.encoding();
    let answer = if is_busy {
        Err(anyhow!(Unavailable(
            "this login has too many requests to the fleet service at once"
        ))
        .hint("try again"))
    } else {
        dispatch(parts, verb, sender, encoding, &request.payload).await
    };
    let branch = Topic::reply(sender, &Name::fleet());
    let topic = request
        .response_topic
        .filter(|topic| branch.is_branch_of(topic))
        .unwrap_or(branch.to_string());
    let reply = |payload: Vec<u8>| {
        parts.link.client().publish(Message {
            content_type: Some(encoding.content_type().into()),
            correlation: request.correlation.clone(),
            expiry: request.expiry,
            ..Message::new(&topic, payload)
        })
    };
    let payload = answer.unwrap_or_else(|error| failure(&error, encoding));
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
