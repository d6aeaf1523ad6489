//! Who a client is, from its CONNECT.

use std::{net::IpAddr, sync::Arc};

use roost_acl::Credentials;
use roost_auth::password::Verifier;
use serde::Deserialize;

use crate::mqtt::{
    gate::Identity,
    wire::{Code, Fault},
};

/// Where clients without a login are let in, if they have a role.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum AnonymousOn {
    #[default]
    All,
    /// Not over TLS, whose port may be open to the internet for the sake of others.
    Plain,
    /// Only from this machine.
    Localhost,
}

/// How a client has come.
#[derive(Clone, Copy)]
pub(super) struct Way {
    pub(super) from: IpAddr,
    pub(super) is_tls: bool,
}

pub(crate) struct Door {
    pub(crate) verifier: Arc<Verifier>,
    /// `None` if nowhere.
    pub(crate) anonymous_on: Option<AnonymousOn>,
    /// A name that is no login counts as none.
    pub(crate) ignores_unknown_names: bool,
}

impl Door {
    /// `candidates` are the logins that its name may mean, or `None` if it has given none.
    pub(super) async fn identify(
        &self,
        way: Way,
        candidates: Option<Vec<Credentials>>,
        password: &[u8],
    ) -> Result<Identity, Fault> {
        let takes_anonymous = self.anonymous_on.is_some_and(|on| match on {
            AnonymousOn::All => true,
            AnonymousOn::Plain => !way.is_tls,
            AnonymousOn::Localhost => way.from.is_loopback(),
        });
        let takes_any_name = takes_anonymous && self.ignores_unknown_names;
        match candidates {
            None if takes_anonymous => Ok(Identity::Anonymous),
            None => {
                let fault = Fault::new(Code::NotAuthorized, "nobody connects without a login");
                Err(fault.hint("make one with `ctl user add`"))
            }
            Some(none) if none.is_empty() && takes_any_name => Ok(Identity::Anonymous),
            Some(candidates) => {
                // A device that has always sent `admin` does not mean Roost's.
                let is_unknown = candidates.iter().all(|(name, _)| name.is_roosts_own());
                let proved = self.verifier.verify(way.from, candidates, password).await;
                if proved.is_none() && is_unknown && takes_any_name {
                    return Ok(Identity::Anonymous);
                }
                let wrong = Fault::new(Code::BadLogin, "the name or the password is wrong");
                proved.map(Identity::Proved).ok_or(wrong)
            }
        }
    }

    /// Only its password tells a renamed box from another that has, or has had, its former name.
    pub(super) async fn check_is_unambiguous(
        &self,
        identity: &Identity,
        former_holders: Vec<Credentials>,
        password: &[u8],
    ) -> Result<(), Fault> {
        let login = identity.login();
        for rival in former_holders.iter().filter(|(name, _)| *name != login) {
            if self.verifier.also_proves(rival, password).await {
                let (renamed, _) = rival;
                let reason = format!(
                    "it may be `{login}`, or `{renamed}`, which had this name and has the same password; give one of them another with `ctl user passwd`"
                );
                return Err(Fault::new(Code::BadLogin, reason));
            }
        }
        Ok(())
    }
}
