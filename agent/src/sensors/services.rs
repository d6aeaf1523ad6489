//! Whether a listed systemd unit is active.

use std::process::Stdio;

use roost_proto::sensor::{Reading, State};
use tokio::{process::Command, time::timeout};

use super::PATIENCE;

pub(super) async fn measure(unit: &str) -> Reading {
    let mut command = Command::new("systemctl");
    command.args([
        "show",
        "--property=LoadState,ActiveState,SubState",
        "--",
        unit,
    ]);
    command.env_clear().envs(crate::runner::inherited_env());
    match timeout(
        PATIENCE,
        command.stdin(Stdio::null()).kill_on_drop(true).output(),
    )
    .await
    {
        Ok(Ok(said)) if said.status.success() => judge(&String::from_utf8_lossy(&said.stdout)),
        Ok(Ok(said)) => Reading::unknown(
            String::from_utf8_lossy(&said.stderr)
                .lines()
                .next()
                .unwrap_or_default(),
        ),
        Ok(Err(error)) => Reading::unknown(&format!("cannot start systemctl: {error}")),
        Err(_) => Reading::unknown("systemd does not answer"),
    }
}

fn judge(shown: &str) -> Reading {
    let property = |name| {
        shown
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
    };
    let Some(active) =
        property("ActiveState").filter(|_| property("LoadState") != Some("not-found"))
    else {
        return Reading::unknown("there is no such unit");
    };
    let reading = Reading::of_text(active);
    match (active, property("SubState").unwrap_or_default()) {
        ("active" | "reloading" | "refreshing", _) => reading,
        (_, "auto-restart") => reading.judged(
            State::Critical,
            "it has ended, and waits to be started again",
        ),
        ("activating" | "deactivating", _) => reading.judged(State::Warning, ""),
        _ => reading.judged(State::Critical, ""),
    }
}
