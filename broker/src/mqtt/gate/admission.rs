//! Whether there is room for one more connection, session or subscription.

use roost_proto::filter::is_clean_text;

use crate::mqtt::{
    limits::Limits,
    wire::{Code, Fault},
};

const MAX_CLIENT_ID_BYTES: usize = 1_024;

/// The present size of each count that a CONNECT would raise.
#[derive(Debug, Default)]
pub(crate) struct Growth {
    pub(crate) connections: Option<usize>,
    pub(crate) connections_of_login: Option<usize>,
    pub(crate) sessions_of_login: Option<usize>,
}

pub(crate) fn check_client_id(client_id: &str) -> Result<(), Fault> {
    if client_id.len() > MAX_CLIENT_ID_BYTES || !is_clean_text(client_id) {
        let reason = "the client id has control characters, or is longer than 1024 bytes";
        return Err(Fault::new(Code::BadClientId, reason));
    }
    Ok(())
}

pub(crate) fn check_connection(growth: Growth, limits: &Limits) -> Result<(), Fault> {
    for (count, limit, key) in [
        (growth.connections, limits.connections, "connections"),
        (
            growth.connections_of_login,
            limits.connections_per_login,
            "connections_per_login",
        ),
        (
            growth.sessions_of_login,
            limits.sessions_per_login,
            "sessions_per_login",
        ),
    ] {
        if count.is_some_and(|count| count >= limit) {
            let reason = format!("the limit of {limit} is reached (limits.{key})");
            return Err(Fault::new(Code::QuotaExceeded, reason));
        }
    }
    Ok(())
}

/// For a new subscription, given how many there are.
pub(crate) fn check_subscription(
    of_session: usize,
    in_all: usize,
    limits: &Limits,
) -> Result<(), Fault> {
    let reason = if of_session >= limits.subscriptions_per_session {
        "the session has too many subscriptions (limits.subscriptions_per_session)"
    } else if in_all >= limits.subscriptions {
        "the broker has too many subscriptions (limits.subscriptions)"
    } else {
        return Ok(());
    };
    Err(Fault::new(Code::QuotaExceeded, reason))
}
