//! The box's own login, and whether the broker has taken it.

use roost_proto::{Digest, Incarnation};

/// What the broker has said to the box's login in this run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    /// Its answer is about to come.
    Awaited,
    Unreachable,
    Refused,
    Admitted(Option<Incarnation>),
}

#[derive(Clone, Debug)]
pub(crate) struct Login {
    /// Of its name and password.
    pub(crate) credential: Digest,
    pub(crate) admission: Admission,
}
