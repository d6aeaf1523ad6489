//! A command as it arrives, before the journal has judged it.

use std::time::Duration;

use crate::reply::address::ReplyTo;
use roost_client::Message;
use roost_proto::{DecodeError, Incarnation, Request, Route, Ttl, property};

#[derive(Clone, Debug)]
pub(crate) struct Arrival {
    pub(crate) route: Route,
    /// Its `args` are an error if the message itself must be refused.
    pub(crate) request: Request,
    /// Of its sender.
    pub(crate) incarnation: Option<Incarnation>,
    /// For `cancel`: of the sender whose command it means.
    pub(crate) cancels_for: Option<Incarnation>,
    /// As of the box's uptime `arrived`. It counts on from there, however long the journal cannot take it.
    pub(crate) ttl: Ttl,
    pub(crate) arrived: i64,
    /// It had been waiting for the box to connect.
    pub(crate) is_backlog: bool,
    /// `None` for a command that came by drive.
    pub(crate) caller: Option<ReplyTo>,
}

impl Arrival {
    /// One that has not come by the network.
    pub(crate) fn unheard(
        route: Route,
        request: Request,
        incarnation: Option<Incarnation>,
        ttl: Ttl,
        arrived: i64,
    ) -> Self {
        Self {
            route,
            request,
            incarnation,
            cancels_for: None,
            ttl,
            arrived,
            is_backlog: true,
            caller: None,
        }
    }

    /// `transit` is how long the message took to come over the link.
    pub(crate) fn read(
        route: Route,
        message: &Message,
        transit: Duration,
        is_backlog: bool,
    ) -> Self {
        let mut request = Request::read(&route.action, message.encoding(), &message.payload);
        request.args = request
            .args
            .map_err(|error| DecodeError(format!("the command cannot be read: {error}")));
        let (mut caller, objection) = ReplyTo::of(&route, message);
        caller.progress = request.progress;
        if let Some(objection) = objection {
            request.args = Err(DecodeError(objection));
        }
        if message.retain {
            request.args = Err(DecodeError(
                "a retained command never runs: it would come back for ever".into(),
            ));
        }
        let cancels_for = login_meant(&route, message);
        Self {
            route,
            request,
            incarnation: message.incarnation(),
            cancels_for,
            ttl: message.ttl().after(transit),
            arrived: roost_store::clock::uptime_ms(),
            is_backlog,
            caller: Some(caller),
        }
    }
}

/// Of the sender whose command a message is about. Only the fleet service may speak of another's.
pub(super) fn login_meant(route: &Route, message: &Message) -> Option<Incarnation> {
    match message.user_property(property::SENDERS_LOGIN) {
        Some(incarnation) if route.sender.is_fleet() => incarnation.parse().ok(),
        _ => message.incarnation(),
    }
}
