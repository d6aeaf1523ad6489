//! The verb about who uses how much.

use std::ops::{Bound, RangeBounds};

use anyhow::{Result, anyhow};
use roost_host::report::Hinted;
use roost_proto::{
    LoginName, Name,
    usage::{Rates, Usage},
    verbs::{self, Page},
};

use crate::parts::Parts;

/// With their connections they take under 4 KiB each, so a page fits a packet.
const PAGE_LOGINS: usize = 250;
/// How many connections a list has of each login, and how many one login is shown with.
const LISTED_CLIENTS: usize = 5;
const SHOWN_CLIENTS: usize = 1_000;

pub(super) async fn list(
    parts: &Parts,
    _sender: &Name,
    verbs::Clients { login, after }: verbs::Clients,
) -> Result<Page<Usage, LoginName>> {
    let broker = parts.link.own_broker_for("the list of clients")?;
    let excesses = parts.link.excesses(&parts.store.now()).await;
    let mut next = None;
    let mut items = match login {
        Some(typed) => {
            let login = parts.link.directory().resolve(&typed);
            let found = broker
                .usage(Bound::Included(login.clone()), 1, SHOWN_CLIENTS)
                .await?;
            let found = found.into_iter().find(|usage| usage.login == login);
            vec![found.map_or_else(|| idle(parts, login), Ok)?]
        }
        None => {
            let from = after.map_or(Bound::Unbounded, Bound::Excluded);
            let mut items = broker
                .usage(from.clone(), PAGE_LOGINS, LISTED_CLIENTS)
                .await?;
            next = items.get(PAGE_LOGINS - 1).map(|last| last.login.clone());
            // A script that has just ended holds nothing, and is still the one to be named.
            let page = (from, next.clone().map_or(Bound::Unbounded, Bound::Included));
            for login in excesses
                .iter()
                .map(|it| &it.login)
                .filter(|login| page.contains(*login))
            {
                if let Err(place) = items.binary_search_by(|it| it.login.cmp(login))
                    && let Ok(usage) = idle(parts, login.clone())
                {
                    items.insert(place, usage);
                }
            }
            items
        }
    };
    for usage in &mut items {
        usage.over = excesses
            .iter()
            .filter(|it| it.login == usage.login)
            .cloned()
            .collect();
    }
    Ok(Page { items, next })
}

/// A login that holds nothing.
fn idle(parts: &Parts, login: LoginName) -> Result<Usage> {
    let Some(role) = parts
        .link
        .directory()
        .login(&login)
        .map(|it| it.role.clone())
    else {
        return Err(anyhow!("there is no login `{login}`").hint("`ctl user list` shows the logins"));
    };
    Ok(Usage {
        login,
        role: Some(role),
        rates: Rates::default(),
        shares: Vec::new(),
        over: Vec::new(),
        clients: Vec::new(),
    })
}
