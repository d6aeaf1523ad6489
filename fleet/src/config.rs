//! What the fleet service is started with.

use std::{path::PathBuf, sync::Arc, time::Duration};

use roost_acl::Directory;
use roost_auth::password::Verifier;
use roost_client::Profile;
use roost_text::time::Span;
use serde::Deserialize;
use tokio::{net::TcpListener, sync::watch};

use crate::broker::Broker;

#[derive(Debug)]
pub struct Config {
    pub data: PathBuf,
    /// The login `fleet`.
    pub profile: Profile,
    pub directory: watch::Receiver<Directory>,
    pub broker: Option<Arc<dyn Broker>>,
    pub web: Vec<TcpListener>,
    pub verifier: Arc<Verifier>,
    pub retention: Retention,
    pub files: FileLimits,
    /// The data directory has never been used where it is now, so a store in it comes from a backup.
    pub was_copied: bool,
}

/// How much job history is kept. The oldest finished jobs go first.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Retention {
    pub max_age: Span,
    pub max_bytes: u64,
}

impl Default for Retention {
    fn default() -> Self {
        // Room for more than a million jobs with short output.
        Self {
            max_age: Span(Duration::from_secs(90 * 86_400)),
            max_bytes: 1 << 30,
        }
    }
}

/// For files on their way to and from boxes.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileLimits {
    /// Of one file.
    pub max_bytes: u64,
    /// Of all together. Each login has a share.
    pub spool_bytes: u64,
}

impl Default for FileLimits {
    fn default() -> Self {
        Self {
            max_bytes: 4 << 30,
            spool_bytes: 16 << 30,
        }
    }
}
