//! Moving a file in pieces, so that it arrives whole or not at all. `ctl`, the agent and the fleet service share this.
//!
//! A file goes by way of the fleet service's spool. Whoever has or wants it asks for each step, and asks again if no
//! answer comes. All that is kept of a transfer is the receiver's partial file, so it resumes after any restart.

mod flow;
mod landing;
mod pace;
mod partial;

pub use self::{
    flow::{Spool, download, upload},
    landing::{Landing, check_room, free_bytes},
    pace::Pace,
    partial::{Damaged, Partial, content_of},
};

/// Runs file I/O off the runtime's thread.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}
