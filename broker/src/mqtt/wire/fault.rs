//! Refusals, and their reason codes.

use std::borrow::Cow;

pub(crate) const NO_MATCHING_SUBSCRIBERS: u8 = 0x10;
pub(crate) const PACKET_ID_NOT_FOUND: u8 = 0x92;

/// The reason codes that the broker refuses with. MQTT 5 gives each the same number in every packet that can carry it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Code {
    Unspecified = 0x80,
    MalformedPacket = 0x81,
    ProtocolError = 0x82,
    UnsupportedVersion = 0x84,
    BadClientId = 0x85,
    BadLogin = 0x86,
    NotAuthorized = 0x87,
    Unavailable = 0x88,
    ShuttingDown = 0x8b,
    BadAuthenticationMethod = 0x8c,
    KeepAliveTimeout = 0x8d,
    TakenOver = 0x8e,
    BadFilter = 0x8f,
    BadTopic = 0x90,
    ReceiveMaximumExceeded = 0x93,
    BadAlias = 0x94,
    PacketTooLarge = 0x95,
    QuotaExceeded = 0x97,
}

/// Why the broker refuses a packet or ends a connection.
#[derive(Clone, Debug)]
pub(crate) struct Fault {
    pub(crate) code: Code,
    pub(crate) reason: Cow<'static, str>,
    /// Travels in the user property `hint`.
    pub(crate) hint: Option<String>,
    /// A user property for the client's program.
    pub(crate) detail: Option<Box<(&'static str, String)>>,
}

impl Fault {
    pub(crate) fn new(code: Code, reason: impl Into<Cow<'static, str>>) -> Self {
        Self {
            code,
            reason: reason.into(),
            hint: None,
            detail: None,
        }
    }

    pub(crate) fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    pub(crate) fn protocol(reason: &'static str) -> Self {
        Self::new(Code::ProtocolError, reason)
    }

    pub(crate) fn malformed(reason: impl Into<Cow<'static, str>>) -> Self {
        Self::new(Code::MalformedPacket, reason)
    }
}
