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
        match candidates {
            None if takes_anonymous => Ok(Identity::Anonymous),
            None => {
                let fault = Fault::new(Code::NotAuthorized, "nobody connects without a login");
                Err(fault.hint("make one with `ctl user add`"))
            }
            Some(none) if none.is_empty() && takes_anonymous && self.ignores_unknown_names => {
                Ok(Identity::Anonymous)
            }
            Some(candidates) => {
                let proved = self.verifier.verify(way.from, candidates, password).await;
                let wrong = Fault::new(Code::BadLogin, "the name or the password is wrong");
                proved.map(Identity::Proved).ok_or(wrong)
            }
        }
    }
}
