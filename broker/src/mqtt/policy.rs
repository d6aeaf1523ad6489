//! The one way in which an application shapes routing. Each default is plain MQTT.
//!
//! A policy can *address* a message to one login. The server refuses such a message unless a session of that login
//! takes it, never drops it for room, keeps it through any edit of the rules, and tells the policy if it is lost.

use roost_acl::Role;
use roost_proto::LoginName;
use roost_store::clock::Now;

use super::{message::Message, publication::Publication, store::RowId, wire::Fault};

pub(crate) trait Policy: Send {
    fn treatment(&self, _login: &LoginName, _role: &Role) -> Treatment {
        Treatment::Ordinary
    }

    /// Whether a login can remove the cause of trouble, and so must find room however much the others have taken.
    fn is_admin(&self, _login: &LoginName, _role: &Role) -> bool {
        false
    }

    /// A user property for the CONNACK of a login that is no ordinary one.
    fn greeting(&self, _login: &LoginName) -> Option<(&'static str, String)> {
        None
    }

    /// The user property in which a client that uses a former name of its login is told the present one.
    fn renaming_property(&self) -> Option<&'static str> {
        None
    }

    /// Judges a message that the ACL has allowed, and may change it.
    fn admit(&self, _publication: &mut Publication, _now: &Now) -> Result<Routing, Fault> {
        Ok(Routing::Plain)
    }

    /// What [`Policy::admit`] has said of a stored message, told from its topic.
    fn envelope(&self, _topic: &str) -> Option<Envelope> {
        None
    }

    /// What a witness gets in place of a message that waits for its addressee in this row, and nowhere else.
    fn for_witness(&self, message: &Message, _row: RowId) -> Message {
        message.clone()
    }

    /// A notice to publish, since an addressed message has left its queue unsent. It is stored in the commit that
    /// removes that. There is no message if it is damaged.
    fn on_lost(
        &self,
        _addressee: &LoginName,
        _row: RowId,
        _message: Option<&Message>,
        _why: Loss,
    ) -> Option<Message> {
        None
    }

    /// A notice to publish, since a client's message has been refused.
    fn on_refused(
        &mut self,
        _login: &LoginName,
        _message: &Message,
        _reason: &str,
        _now: &Now,
    ) -> Option<Message> {
        None
    }
}

#[cfg(not(feature = "fleet"))]
pub(crate) struct Plain;

#[cfg(not(feature = "fleet"))]
impl Policy for Plain {}

/// How the server treats a login's sessions.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    Ordinary,
    /// It has a stored session with this subscription from the moment that it exists, under its name as the client id.
    Addressee {
        filter: String,
    },
    /// It keeps a record, and so must get all that it has subscribed to: however late, and whatever the rules become.
    /// It is let in before anybody else, and has no share: those who publish to it are slowed instead.
    Witness,
}

#[derive(Debug)]
pub(crate) enum Routing {
    /// To each subscriber.
    Plain,
    /// The same, for a large message at QoS 0 that is little work to take. Its size slows its publisher only if it has to wait.
    Bulk,
    /// To each subscriber but this login.
    HiddenFrom(String),
    /// To each subscriber, if the addressee is among them. If not, the function makes the refusal.
    Addressed(Envelope, fn(&LoginName) -> Fault),
}

#[derive(Debug)]
pub(crate) struct Envelope {
    pub(crate) addressee: LoginName,
    /// If this login has published it, it is delivered only while that login still may.
    pub(crate) author: LoginName,
}

/// Why a message has left a queue unsent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Loss {
    Expired,
    Withdrawn,
    /// Its session, its grant or its author is gone.
    Revoked,
    /// It does not fit the queue, or the client's packet size.
    Unfit,
    Damaged,
}
