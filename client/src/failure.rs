//! Why there is no connection.

use anyhow::anyhow;
use roost_host::report::Hinted;
use roost_proto::{Name, property};
use rumqttc::v5::mqttbytes::v5::{ConnAck, ConnectReturnCode, Disconnect, DisconnectReasonCode};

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
    #[error(
        "the broker does not let this login in: its password is wrong, or its will is not allowed"
    )]
    NotAuthorized,
    #[error("{0}")]
    BadLogin(String),
    #[error("it has been renamed to `{0}`")]
    Renamed(Name),
}

impl Failure {
    pub(crate) fn turned_away(ack: ConnAck) -> Self {
        let mut properties = ack.properties.iter().flat_map(|it| &it.user_properties);
        let renamed = properties.find(|(key, _)| key == property::RENAMED);
        if let Some(name) = renamed.and_then(|(_, name)| Name::exact(name)) {
            return Self::Renamed(name);
        }
        let reason = ack
            .properties
            .and_then(|properties| properties.reason_string);
        match ack.code {
            ConnectReturnCode::BadUserNamePassword => {
                Self::BadLogin(reason.unwrap_or("the name or the password is wrong".into()))
            }
            ConnectReturnCode::NotAuthorized | ConnectReturnCode::Banned => Self::NotAuthorized,
            code => Self::Lost(format!(
                "the broker turned the connection away ({})",
                reason.unwrap_or(format!("{code:?}"))
            )),
        }
    }

    pub(crate) fn dismissed(
        Disconnect {
            reason_code,
            properties,
        }: Disconnect,
    ) -> Self {
        let reason = properties.and_then(|properties| properties.reason_string);
        match reason_code {
            DisconnectReasonCode::SessionTakenOver => Self::TakenOver,
            code => Self::Dismissed(reason.unwrap_or(format!("{code:?}"))),
        }
    }

    /// A log has one line for each kind of failure, so the many ways in which a socket ends are one.
    pub(crate) fn closed(_: std::io::Error) -> Self {
        Self::Lost("the other end closed the connection".into())
    }

    pub(crate) fn before_subscribing(self) -> Self {
        match self {
            Self::Lost(_) | Self::Unreachable(_) | Self::Dismissed(_) => {
                Self::CutShort(self.to_string())
            }
            other => other,
        }
    }

    /// Whether the broker answered, and will give the same answer until somebody changes the login.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::BadLogin(_) | Self::NotAuthorized | Self::Renamed(_)
        )
    }

    /// The failure with what was tried and what to do about it.
    pub fn explain(self, profile: &Profile) -> anyhow::Error {
        let name = &profile.name;
        let hosts = profile.hosts();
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
            Self::Renamed(_) => "put the new name in the URL; roost-agent does so by itself",
            Self::TakenOver => "each box needs a login of its own; enrol a cloned card anew",
            Self::NotAuthorized | Self::BadLogin(_) => {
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
