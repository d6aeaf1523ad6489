//! Trading a join token for a login of one's own.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use roost_host::{files, report::Hinted, service};
use roost_proto::{Blob, Name, Secret, Token, needs::Component, verbs};

use crate::{Caller, Failure, Profile};

/// Joins, and saves the new login in `file`. `agree` is given the fleet service's half of the courier key before that.
///
/// The secret is made here and saved before anything is sent, and only its hash travels. So a join that was cut short
/// anywhere can be repeated, and gives the same name.
pub async fn join(
    token: &Token,
    file: &Path,
    courier: Option<Blob>,
    agree: impl FnOnce(Option<Blob>) -> Result<()>,
) -> Result<Profile> {
    let secret = earlier_secret(token, file)?;
    if let Some(joined) = Profile::load(file).ok().filter(|saved| Some(&saved.password) == secret.as_ref()) {
        return Ok(joined);
    }
    let password = secret.unwrap_or_else(Secret::generate);
    files::write(&file.with_extension("join"), format!("{} {}\n", token.login, password.0))?;

    let guest = Profile::of_token(token)?;
    let mut caller = Caller::connect(Component::Joiner, &guest)
        .await
        .map_err(|error| match error.downcast_ref::<Failure>() {
            Some(failure) if failure.is_refusal() => {
                anyhow!("the token has expired or been revoked").hint("make a new one with `ctl enroll`")
            }
            _ => error,
        })
        .context("cannot join")?;
    let joined = caller
        .ask(&verbs::Join { host_name: own_name(), hash: password.hash(), courier })
        .await
        .context("cannot join")?;
    caller.client.disconnect().await;
    agree(joined.courier)?;
    let profile = Profile { name: joined.name, password, ..guest };
    profile.save(file).map(|()| profile)
}

/// The secret that an earlier try with the same token made.
fn earlier_secret(token: &Token, file: &Path) -> Result<Option<Secret>> {
    let draft = file.with_extension("join");
    let earlier = draft.exists().then(|| files::read_text(&draft)).transpose()?.unwrap_or_default();
    Ok(earlier.trim().strip_prefix(&format!("{} ", token.login)).map(|secret| Secret(secret.into())))
}

/// Whether [`join`] has been called with this token and file before.
pub fn has_tried(token: &Token, file: &Path) -> bool {
    matches!(earlier_secret(token, file), Ok(Some(_)))
}

/// The first label of the host name, as far as it is a name.
fn own_name() -> Name {
    let host = service::host_name();
    let label: String = host
        .chars()
        .take_while(|c| *c != '.')
        .filter(|c| c.is_ascii_alphanumeric() || "-_".contains(*c))
        .take(Name::MAX_LEN)
        .collect();
    label.parse().unwrap_or(Name::known("box"))
}
