//! Exit codes.

use roost_client::{AskError, Failure};
use roost_proto::Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    Ok = 0,
    Failed = 1,
    Usage = 2,
    NeverRan = 3,
    NoResultYet = 4,
    Interrupted = 5,
    Unreached = 6,
    /// It has succeeded, and its output has not been shown whole.
    Incomplete = 7,
}

impl Exit {
    pub(crate) fn of_status(status: Status) -> Self {
        match status {
            Status::Ok => Self::Ok,
            Status::Failed | Status::Timeout | Status::Cancelled => Self::Failed,
            Status::Refused | Status::Expired => Self::NeverRan,
            Status::Queued | Status::Running => Self::NoResultYet,
            Status::Interrupted => Self::Interrupted,
        }
    }

    pub(crate) fn of_error(error: &anyhow::Error) -> Self {
        match (
            error.downcast_ref::<Failure>(),
            error.downcast_ref::<AskError>(),
        ) {
            (Some(failure), _) if failure.is_refusal() => Self::NeverRan,
            (Some(_), _) | (_, Some(AskError::NoAnswer | AskError::Failed(_))) => Self::Unreached,
            (_, Some(_)) => Self::NeverRan,
            (None, None) => Self::Usage,
        }
    }

    /// The one that most needs a person's attention.
    pub(crate) fn worst(exits: impl IntoIterator<Item = Self>) -> Self {
        let order = [
            Self::Interrupted,
            Self::Unreached,
            Self::Failed,
            Self::NeverRan,
            Self::NoResultYet,
            Self::Incomplete,
        ];
        exits
            .into_iter()
            .filter_map(|exit| order.iter().position(|&known| known == exit))
            .min()
            .map_or(Self::Ok, |rank| order[rank])
    }
}
