//! A live message about a running command, as it arrives.

use roost_client::Message;
use roost_proto::{
    Encoding, Incarnation, Name, Reply, Route,
    errand::{PUT, Put},
    live::{Ask, MAX_ASK_BYTES},
    property,
};

use super::arrival::login_meant;
use crate::reply::address::ReplyTo;

#[derive(Debug)]
pub(crate) struct Question {
    pub(crate) ask: Ask,
    pub(crate) answer_to: ReplyTo,
    /// Of the command that it is about.
    sender: Name,
    incarnation: Option<Incarnation>,
    /// The one that the asker's topic names. The fleet service may ask about any.
    action: Option<Name>,
}

impl Question {
    pub(crate) fn read(route: Route, message: &Message) -> Option<Self> {
        let (answer_to, objection) = ReplyTo::of(&route, message);
        let size = message.payload.len() + message.correlation.as_ref().map_or(0, |it| it.len());
        if objection.is_some() || message.retain || size > MAX_ASK_BYTES {
            return None;
        }
        let incarnation = login_meant(&route, message);
        let (sender, action) = match message.user_property(property::SENDER) {
            Some(sender) if route.sender.is_fleet() => (sender.parse().ok()?, None),
            _ => (route.sender, Some(route.action)),
        };
        Some(Self {
            ask: Encoding::Cbor.decode(&message.payload).ok()?,
            answer_to,
            sender,
            incarnation,
            action,
        })
    }

    /// The `put` that it asks about, if it does so on the topic of one.
    pub(crate) fn put(&self) -> Option<&Put> {
        match &self.ask {
            Ask::Compare(put) if self.action.as_deref() == Some(PUT) => Some(put),
            _ => None,
        }
    }

    /// `notice` names the command.
    pub(crate) fn is_about(
        &self,
        notice: &Reply,
        (sender, incarnation): &(Name, Option<Incarnation>),
    ) -> bool {
        let is_same_login = match (&self.incarnation, incarnation) {
            (Some(asked), Some(known)) => asked == known,
            _ => true,
        };
        self.sender == *sender
            && is_same_login
            && self
                .ask
                .id()
                .is_some_and(|id| notice.id.as_ref() == Some(id))
            && (self.action.is_none() || self.action == notice.action)
    }
}
