//! How logins come and go. A join token is a login that may only ask to join, and that lasts until the token expires.

mod desk;
mod join;
mod names;
mod rename;
mod tokens;

pub(crate) use self::{desk::Enrolment, names::is_token};
