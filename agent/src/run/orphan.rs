//! An action whose runner has died.

use std::time::Duration;

use rustix::{
    io::Errno,
    process::{Pid, Signal, kill_process_group},
};

use crate::system;

/// Ends it, so that it neither outlives its time limit nor overlaps the next command. It must be of this boot.
/// False if the agent may not.
pub(crate) fn end((pid, started): (i32, i64)) -> bool {
    // An id is not given to a new process while a group has it, so with no leader any such group is the action's.
    let is_its_own = system::process_start(pid).is_none_or(|now| now == started);
    let group = Pid::from_raw(pid).filter(|_| is_its_own);
    group.is_none_or(|group| kill_process_group(group, Signal::KILL) != Err(Errno::PERM))
}

/// One of another user's is left to systemd, which gets a while for it.
pub(super) async fn end_or_await(process: (i32, i64)) {
    for _ in 0..100 {
        if end(process) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}
