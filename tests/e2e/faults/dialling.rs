//! Agents only dial out.

use std::fs;

use roost_rig::{Lab, Process, eventually};

use super::ACTIONS;

const ESTABLISHED: &str = "01";
const LISTENING: &str = "0A";

/// The state of each of a process's TCP and UDP sockets, as the kernel numbers them.
fn socket_states(process: &Process) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", process.pid())).unwrap();
    let open: Vec<_> = descriptors
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .collect();
    let tables = ["tcp", "tcp6", "udp", "udp6"]
        .map(|it| fs::read_to_string(format!("/proc/net/{it}")).unwrap_or_default());
    let rows = tables
        .iter()
        .flat_map(|table| table.lines())
        .map(|row| row.split_whitespace().collect::<Vec<_>>());
    rows.filter(|row| open.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[3].into())
        .collect()
}

#[test]
fn an_agent_has_its_connection_to_the_broker_and_no_other_network_socket() {
    let lab = Lab::start();
    let mut pi1 = lab.agent("pi1", ACTIONS);
    lab.ctl("send pi1 once n=1 --wait 60s").ok();
    // A table that changes while it is read can skip a row.
    eventually("the broker's listeners show", || {
        socket_states(&lab.broker)
            .contains(&LISTENING.into())
            .then_some(())
    });
    let states = eventually("the agent's socket shows", || {
        Some(socket_states(pi1.process())).filter(|it| !it.is_empty())
    });
    assert!(
        states.iter().all(|state| state == ESTABLISHED),
        "{states:?}"
    );
}
