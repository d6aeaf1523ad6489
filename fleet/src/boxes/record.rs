//! What is stored of a box, as CBOR. It changes when the box comes or goes, never with a mere heartbeat.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use roost_courier::{Key, KeyOffer};
use roost_proto::{Blob, Digest, Heartbeat, Incarnation, Info, Name};
use roost_store::clock::Stamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Record {
    pub(crate) tags: BTreeSet<Name>,
    pub(super) seen: bool,
    /// Whether it was up when this was written.
    pub(super) was_up: bool,
    /// `None` while it is up.
    pub(super) last_heard: Option<Stamp>,
    /// In milliseconds since 1970.
    pub(crate) boot: Option<i64>,
    pub(crate) patience_s: Option<u64>,
    /// Those that it has ever sent.
    pub(crate) measures: BTreeSet<Measure>,
    pub(crate) sensors: BTreeMap<Name, super::sensors::Kind>,
    /// Its last answer to `info` as it came, and the digest of its actions at the time.
    pub(crate) info: Option<Info>,
    pub(super) actions: Option<Digest>,
    pub(crate) courier: Option<CourierLink>,
    /// The keys of its entities in Home Assistant, and of former ones that may be there still.
    pub(crate) entities: BTreeSet<String>,
    pub(crate) retired: BTreeSet<String>,
    /// When its login was removed. The record stays until Home Assistant has been told.
    pub(crate) removed: Option<Stamp>,
    /// Whether its retained messages have been cleared since then.
    pub(crate) cleared: bool,
    /// Its agent has been heard, and lacks [`Heartbeat::RENAME`]. So has any that a record of an earlier release is of.
    #[serde(default = "always")]
    pub(crate) cannot_be_renamed: bool,
    /// What Home Assistant knows it by, if that is not its name.
    pub(super) device_id: Option<Name>,
    /// What the box still calls itself, if it has not been heard since it was renamed.
    pub(crate) known_as: Option<Name>,
    /// Of its login, once it is to be renamed. The record follows that login, whichever store was written first.
    pub(crate) incarnation: Option<Incarnation>,
}

fn always() -> bool {
    true
}

impl Record {
    pub(crate) fn device_id<'a>(&'a self, name: &'a Name) -> &'a Name {
        self.device_id.as_ref().unwrap_or(name)
    }
}

/// A number in a heartbeat that dashboards show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Measure {
    Load1,
    MemUsedPct,
    DiskUsedPct,
    TempC,
}

impl Measure {
    pub(crate) const ALL: [Self; 4] = [
        Self::Load1,
        Self::MemUsedPct,
        Self::DiskUsedPct,
        Self::TempC,
    ];

    /// Its key in a heartbeat.
    pub(crate) fn key(self) -> &'static str {
        match self {
            Self::Load1 => "load1",
            Self::MemUsedPct => "mem_used_pct",
            Self::DiskUsedPct => "disk_used_pct",
            Self::TempC => "temp_c",
        }
    }

    pub(crate) fn of(self, beat: &Heartbeat) -> Option<f64> {
        match self {
            Self::Load1 => beat.load1,
            Self::MemUsedPct => beat.mem_used_pct,
            Self::DiskUsedPct => beat.disk_used_pct,
            Self::TempC => beat.temp_c,
        }
    }
}

/// The key that a box and this service share.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct CourierLink {
    pub(crate) key: Key,
    /// The box's public half and this service's, for a join that is repeated.
    offers: (Blob, Blob),
    /// Set by the box's first heartbeat. From then on no repeated join changes the key.
    pub(super) settled: bool,
}

impl CourierLink {
    /// Agrees on a key, and gives this side's half. The same offer gets the same answer.
    pub(crate) fn agree(known: &mut Option<Self>, theirs: &Blob) -> Result<Option<Blob>> {
        match known {
            Some(Self {
                offers: (offered, ours),
                ..
            }) if offered == theirs => Ok(Some(ours.clone())),
            Some(Self { settled: true, .. }) => Ok(None),
            _ => {
                let offer = KeyOffer::generate();
                let ours = offer.public();
                *known = Some(Self {
                    key: offer.agree(theirs)?,
                    offers: (theirs.clone(), ours.clone()),
                    settled: false,
                });
                Ok(Some(ours))
            }
        }
    }
}
