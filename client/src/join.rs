//! Trading a join token for a login of one's own.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted};
use roost_proto::{Blob, Name, Secret, Token, needs::Component, verbs};

use crate::{Caller, Failure, Profile};

const NEW_TOKEN: &str = "make a new one with `ctl enroll`";
/// Far more tokens than one machine ever tries.
const MAX_TRIES_KEPT: usize = 32;

/// Joins, and saves the new login in `file`. `agree` is given the fleet service's half of the courier key before that.
///
/// The secret is made here and saved before its hash is sent. So a join that was cut short anywhere can be repeated,
/// and gives the same name.
pub async fn join(
    token: &Token,
    file: &Path,
    courier: Option<Blob>,
    agree: impl FnOnce(Option<Blob>) -> Result<()>,
) -> Result<Profile> {
    let mut tries = Tries::beside(file)?;
    let since = tries.since(token);
    if let Ok(saved) = Profile::load(file)
        && let Some(tokens_since) = since
            .iter()
            .position(|(_, secret)| *secret == saved.password)
    {
        // An old token that lingers on a read-only partition must not undo a later join.
        return match tokens_since {
            0 => Ok(saved),
            _ => Err(anyhow!(
                "this machine has joined as `{}` with a later token",
                saved.name
            )
            .hint(NEW_TOKEN)),
        };
    }
    let guest = Profile::of_token(token)?;
    let connected = Caller::connect(Component::Joiner, &guest).await;
    let mut caller = connected
        .map_err(|error| explain(error, &guest))
        .context("cannot join")?;
    // Not before the broker has answered: an image that was once booted offline must carry no secret to its clones.
    let password = tries.secret_for(token)?;
    let request = verbs::Join {
        host_name: own_name(),
        hash: password.hash(),
        courier,
    };
    let joined = caller.ask(&request).await.context("cannot join")?;
    caller.client.disconnect().await;
    agree(joined.courier)?;
    let profile = Profile {
        name: joined.name,
        password,
        ..guest
    };
    profile.save(file).map(|()| profile)
}

/// Whether [`join`] has reached the broker with this token and file before.
pub fn has_tried(token: &Token, file: &Path) -> bool {
    Tries::beside(file).is_ok_and(|tries| !tries.since(token).is_empty())
}

/// The usual hints speak of a URL, which somebody with a token has never seen.
fn explain(error: anyhow::Error, guest: &Profile) -> anyhow::Error {
    let Some(failure) = error.downcast_ref::<Failure>().cloned() else {
        return error;
    };
    let hint = match failure {
        _ if failure.is_refusal() => {
            return anyhow!("the token has expired or been revoked").hint(NEW_TOKEN);
        }
        Failure::Tls(_) => {
            "what answers there is not the broker that made the token, and was told no secret"
        }
        _ => {
            "check that the broker is running and can be reached; `advertise` in its config sets a token's addresses"
        }
    };
    anyhow!(failure)
        .context(format!("no connection to the broker at {}", guest.hosts()))
        .hint(hint)
}

/// Each token that has been used here, oldest first, with the secret that was made for it.
struct Tries {
    path: PathBuf,
    all: Vec<(String, Secret)>,
}

impl Tries {
    fn beside(login_file: &Path) -> Result<Self> {
        let path = login_file.with_extension("join");
        let text = path
            .exists()
            .then(|| files::read_text(&path))
            .transpose()?
            .unwrap_or_default();
        let pairs = text.lines().filter_map(|line| line.split_once(' '));
        Ok(Self {
            all: pairs
                .map(|(token, secret)| (token.into(), Secret(secret.into())))
                .collect(),
            path,
        })
    }

    /// This token's try and all later ones.
    fn since(&self, token: &Token) -> &[(String, Secret)] {
        let own = self
            .all
            .iter()
            .position(|(tried, _)| *tried == *token.login);
        &self.all[own.unwrap_or(self.all.len())..]
    }

    /// The secret of an earlier try, or else a new one that is on disk.
    fn secret_for(&mut self, token: &Token) -> Result<Secret> {
        if let Some((_, secret)) = self.since(token).first() {
            return Ok(secret.clone());
        }
        let secret = Secret::generate();
        self.all.push((token.login.to_string(), secret.clone()));
        let kept = &self.all[self.all.len().saturating_sub(MAX_TRIES_KEPT)..];
        let text: String = kept
            .iter()
            .map(|(token, secret)| format!("{token} {}\n", secret.0))
            .collect();
        files::write(&self.path, text).map(|()| secret)
    }
}

/// The first label of the host name, as far as it is a name.
fn own_name() -> Name {
    let host = roost_host::host_name();
    let label: String = host
        .chars()
        .take_while(|c| *c != '.')
        .filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c))
        .take(Name::MAX_LEN)
        .collect();
    label.parse().unwrap_or(Name::known("box"))
}
