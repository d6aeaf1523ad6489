//! One file for each group of `ctl`'s commands.

pub(crate) mod acl;
pub(crate) mod actions;
pub(crate) mod boxes;
pub(crate) mod clients;
pub(crate) mod courier;
pub(crate) mod jobs;
pub(crate) mod owner;
mod plan;
pub(crate) mod run;
pub(crate) mod send;
pub(crate) mod sensors;
pub(crate) mod tokens;
pub(crate) mod users;
pub(crate) mod watch;
