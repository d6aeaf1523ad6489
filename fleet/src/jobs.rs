//! The history of every command.
//!
//! `recorder` takes in what passes the broker, `standing` decides what that means for a job's status, and `record`
//! stores it. `ledger` is what the rest of the service sees.

mod cancels;
mod catch_up;
mod entry;
mod files;
mod gap;
mod journals;
mod ledger;
mod peek;
mod prune;
mod query;
mod reconcile;
mod record;
mod recorder;
mod rows;
pub(crate) mod runs;
mod standing;

pub(crate) use self::{
    catch_up::{RecorderInbox, recorder_channel},
    entry::Report,
    files::OpenJob,
    gap::Origin,
    journals::ask_for_info,
    ledger::{Jobs, Marked},
    peek::peek,
    prune::Pruner,
    query::Search,
    reconcile::Reconciler,
    recorder::Recorder,
};
