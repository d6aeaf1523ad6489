//! Which retained messages an import writes. No I/O.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use rmqtt_codec::types::Publish;
use roost_host::report::Hinted;
use roost_proto::{filter, topic};

use super::report::{Report, counted};
use crate::mqtt::{Imported, Limits};

/// `kept` are the topics that have one here.
pub(super) fn select(
    mut all: Vec<Publish>,
    imported: &Imported,
    kept: &BTreeSet<String>,
    limits: &Limits,
    report: &mut Report,
) -> Result<Vec<Publish>> {
    // Whatever has become of these here is newer.
    let unchanged = all.extract_if(.., |it| imported.has_retained(it)).count();
    if unchanged > 0 {
        report.did(format_args!(
            "nothing new for {} imported before",
            counted(unchanged, "retained message")
        ));
    }
    let mut leave_out = |why: &str, test: &dyn Fn(&Publish) -> bool| {
        let left: Vec<_> = all.extract_if(.., |publish| test(publish)).collect();
        if let Some(first) = left.first() {
            let example = roost_text::quoted(&first.topic);
            report.warn(format_args!(
                "{}, such as {example}: {why}",
                counted(left.len(), "retained message")
            ));
        }
    };
    let is_roosts = |it: &Publish| {
        [topic::ROOST, topic::DISCOVERY]
            .iter()
            .any(|own| filter::covers(own, &it.topic))
    };
    leave_out("those topics are Roost's own", &is_roosts);
    let size = |it: &Publish| it.topic.len() + it.payload.len();
    leave_out(
        "they are past limits.topic_bytes, topic_depth or packet_bytes",
        &|it| limits.topic_excess(&it.topic).is_some() || size(it) > limits.packet_bytes as usize,
    );
    let bytes: usize = all.iter().map(size).sum();
    let added = all.iter().filter(|it| !kept.contains(&*it.topic)).count();
    if kept.len() + added > limits.retained_messages || bytes > limits.retained_bytes {
        let error = anyhow!(
            "{} retained messages of {bytes} bytes are more than the broker keeps",
            all.len()
        );
        return Err(
            error.hint("raise limits.retained_messages or limits.retained_bytes in broker.toml")
        );
    }
    if !all.is_empty() {
        report.did(counted(all.len(), "retained message"));
    }
    Ok(all)
}
