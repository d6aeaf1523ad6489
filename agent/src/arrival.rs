//! A command as it arrives, before the journal has judged it.

use roost_client::Message;
use roost_proto::{
    Blob, DEFAULT_TTL, DecodeError, Encoding, MAX_TTL, Name, Reply, Request, Route, Topic, text::quoted,
};
use serde::{Deserialize, Serialize};

/// Where and how one sender of a command wants its replies.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub(crate) topic: String,
    pub(crate) cbor: bool,
    pub(crate) correlation: Option<Blob>,
    pub(crate) progress: bool,
}

impl Caller {
    /// One that takes the defaults.
    pub(crate) fn plain(sender: &Name, agent: &Name) -> Self {
        Self {
            topic: Topic::reply(sender, agent).to_string(),
            cbor: false,
            correlation: None,
            progress: false,
        }
    }

    pub(crate) fn message(&self, reply: &Reply) -> Message {
        let encoding = if self.cbor { Encoding::Cbor } else { Encoding::Json };
        Message {
            correlation: self.correlation.clone().map(|data| data.0.into()),
            ..Message::encoded(&self.topic, encoding, reply)
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) route: Route,
    /// Its `args` are an error if the message itself must be refused.
    pub(crate) request: Request,
    /// The box's uptime at its deadline. It counts from the arrival, however long the journal cannot take it.
    pub(crate) expires: i64,
    /// `None` for a command that came by drive.
    pub(crate) caller: Option<Caller>,
}

impl Arrival {
    pub(crate) fn read(route: Route, message: &Message) -> Self {
        let mut request = Request::read(&route.action, message.encoding(), &message.payload);
        request.args =
            request.args.map_err(|error| DecodeError(format!("the command cannot be read: {error}")));
        let mut caller = Caller {
            cbor: message.encoding() == Encoding::Cbor,
            correlation: message.correlation.as_ref().map(|data| Blob(data.to_vec())),
            progress: request.progress,
            ..Caller::plain(&route.sender, &route.agent)
        };
        match &message.response_topic {
            Some(topic) if route.reply_topic().is_branch_of(topic) => caller.topic.clone_from(topic),
            Some(topic) => {
                request.args = Err(DecodeError(format!(
                    "the Response Topic {} is not at or below {}",
                    quoted(topic),
                    caller.topic
                )))
            }
            None => {}
        }
        if message.retain {
            request.args =
                Err(DecodeError("a retained command never runs: it would come back for ever".into()));
        }
        Self {
            route,
            request,
            expires: crate::system::uptime_ms()
                + message.expiry.unwrap_or(DEFAULT_TTL).min(MAX_TTL).as_millis() as i64,
            caller: Some(caller),
        }
    }
}
