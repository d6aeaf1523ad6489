//! Why there is no connection.

use anyhow::anyhow;
use roost_host::report::Hinted;
use rumqttc::v5::{
    ConnectionError, StateError, TlsError,
    mqttbytes::{
        Error as CodecError,
        v5::{ConnectReturnCode, DisconnectReasonCode},
    },
};

use crate::Profile;

/// Ordered from the least telling to the most.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Lost(String),
    /// The broker let the client in, and the connection ended before the subscriptions were answered.
    #[error("{0}")]
    CutShort(String),
    #[error("the broker closed the connection: {0}")]
    Dismissed(String),
    #[error("TLS failed: {0}")]
    Tls(String),
    #[error("another client has connected under the same login and client id")]
    TakenOver,
    #[error("the broker does not let this login in: its password is wrong, or its role is gone")]
    NotAuthorized,
    #[error("the name or the password is wrong")]
    BadLogin,
}

impl Failure {
    pub(crate) fn of(error: ConnectionError) -> Self {
        use ConnectionError::{ConnectionRefused, Io, MqttState, Timeout, Tls};
        match error {
            ConnectionRefused(ConnectReturnCode::BadUserNamePassword) => Self::BadLogin,
            ConnectionRefused(ConnectReturnCode::NotAuthorized | ConnectReturnCode::Banned) => {
                Self::NotAuthorized
            }
            ConnectionRefused(code) => {
                Self::Lost(format!("the broker turned the connection away ({code:?})"))
            }
            Io(error) => Self::Unreachable(error.to_string()),
            Timeout(_) => Self::Unreachable("it did not answer in time".into()),
            Tls(TlsError::Io(error)) => Self::Tls(error.to_string()),
            Tls(error) => Self::Tls(error.to_string()),
            MqttState(StateError::ServerDisconnect {
                reason_code: DisconnectReasonCode::SessionTakenOver,
                ..
            }) => Self::TakenOver,
            MqttState(StateError::ServerDisconnect { reason_code, reason_string }) => {
                Self::Dismissed(reason_string.unwrap_or(format!("{reason_code:?}")))
            }
            MqttState(StateError::ConnectionAborted | StateError::Deserialization(CodecError::Io(_))) => {
                Self::Lost("the other end closed the connection".into())
            }
            MqttState(StateError::AwaitPingResp) => Self::Lost("the broker has stopped answering".into()),
            other => Self::Lost(other.to_string()),
        }
    }

    pub(crate) fn before_subscribing(self) -> Self {
        match self {
            Self::Lost(_) | Self::Unreachable(_) | Self::Dismissed(_) => Self::CutShort(self.to_string()),
            other => other,
        }
    }

    /// Whether the broker answered, and will give the same answer until somebody changes the login.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::BadLogin | Self::NotAuthorized)
    }

    /// The failure with what was tried and what to do about it.
    pub fn explain(self, profile: &Profile) -> anyhow::Error {
        let (name, hosts) = (&profile.name, profile.hosts());
        let hint = match self {
            Self::Unreachable(_) => {
                "check that the broker is running, and that the URL has its address and port"
            }
            Self::Lost(_) => {
                "see the broker's log, and check that the URL has mqtts:// for a TLS port and mqtt:// for a plain one"
            }
            Self::CutShort(_) | Self::Dismissed(_) => "see the broker's log",
            Self::Tls(_) => {
                "check that this is the broker's TLS port, and that the URL has the right ?pin= or ?ca="
            }
            Self::TakenOver => "each box needs a login of its own; enrol a cloned card anew",
            Self::NotAuthorized | Self::BadLogin => {
                "check the name and password in the URL; `ctl user list` shows the logins"
            }
        };
        let what = match self {
            _ if self.is_refusal() => format!("the broker at {hosts} refused the login `{name}`"),
            _ => format!("no connection to the broker at {hosts}"),
        };
        anyhow!(self).context(what).hint(hint)
    }
}
