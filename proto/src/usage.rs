//! What each login uses of the broker.

use std::net::SocketAddr;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{LoginName, Name};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Usage {
    pub login: LoginName,
    /// `None` for a login that has been removed, and whose retained messages are still there.
    pub role: Option<Name>,
    #[serde(flatten)]
    pub rates: Rates,
    pub shares: Vec<Share>,
    /// The shares that it has been over in the last ten minutes.
    pub over: Vec<Excess>,
    /// The busiest of its connections. The share `connections` counts them all.
    pub clients: Vec<Client>,
}

impl Usage {
    pub fn used(&self, resource: &str) -> u64 {
        let share = self.shares.iter().find(|share| share.resource == resource);
        share.map_or(0, |share| share.used)
    }
}

/// Messages a second, over the last few seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rates {
    pub published_per_s: f32,
    pub delivered_per_s: f32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Share {
    /// It ends in its unit, unless it is a count.
    pub resource: String,
    pub used: u64,
    /// `None` for no limit.
    pub share: Option<u64>,
}

impl Share {
    /// 1 at the limit.
    pub fn ratio(&self) -> f64 {
        self.share
            .map_or(0.0, |share| self.used as f64 / share.max(1) as f64)
    }
}

/// A share that a login has been over.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Excess {
    pub login: LoginName,
    pub resource: String,
    pub effect: String,
    pub since: Timestamp,
    pub last: Timestamp,
}

/// One connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Client {
    pub client_id: String,
    pub address: SocketAddr,
    pub since: Timestamp,
    #[serde(flatten)]
    pub rates: Rates,
    /// Messages that it has still to get, or to acknowledge.
    pub queued: u64,
}
