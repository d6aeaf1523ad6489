//! `ctl sensors`.

use anyhow::Result;
use roost_proto::{
    Name,
    sensor::{Reading, State},
    verbs,
};
use serde::Serialize;

use crate::{
    output::{
        table::{self, Cell},
        terminal::{BAD, GOOD, OPEN},
    },
    session::{Session, all_pages},
};

#[derive(Serialize)]
struct Line {
    agent: Name,
    sensor: Name,
    #[serde(flatten)]
    reading: Reading,
}

fn row(
    Line {
        agent,
        sensor,
        reading,
    }: &Line,
) -> [Cell; 5] {
    let style = match reading.state {
        State::Ok => GOOD,
        State::Critical => BAD,
        State::Warning | State::Unknown => OPEN,
    };
    let value = reading.value.as_ref().map(|value| match &reading.unit {
        Some(unit) => format!("{value} {unit}"),
        None => value.to_string(),
    });
    [
        Cell::from(agent),
        Cell::from(sensor),
        Cell::styled(reading.state.as_str(), style),
        Cell::or_empty(value),
        Cell::or_empty(reading.reason.as_ref()),
    ]
}

pub(crate) async fn list(session: &Session, target: Option<String>) -> Result<()> {
    let request = |after| verbs::Agents {
        target: target.clone(),
        after,
    };
    let mut lines = Vec::new();
    for agent in all_pages(&mut session.connect().await?, request).await? {
        lines.extend(
            agent
                .heartbeat
                .unwrap_or_default()
                .sensors
                .0
                .into_iter()
                .map(|(sensor, reading)| Line {
                    agent: agent.name.clone(),
                    sensor,
                    reading,
                }),
        );
    }
    table::print(
        session.json,
        &lines,
        "no box that is up has sent a value",
        ["BOX", "SENSOR", "STATE", "VALUE", "WHY"],
        row,
    );
    Ok(())
}
