//! What each login uses, for its owner to see.

use std::ops::Bound;

use foldhash::HashMap;
use roost_proto::{
    LoginName,
    usage::{Client, Rates, Share, Usage},
};

use super::parts::Parts;
use crate::mqtt::shares::{Account, Resource};

/// Of the logins from a bound on, each with so many of its connections.
pub(super) fn usage(
    parts: &Parts,
    from: Bound<&LoginName>,
    logins: usize,
    clients: usize,
) -> Vec<Usage> {
    let is_present =
        |account: &&Account| account.used(Resource::State) + account.used(Resource::Store) > 0;
    let accounts = parts.shares.accounts(from).filter(is_present);
    let accounts: Vec<_> = accounts.take(logins).collect();
    let mut by_login: HashMap<_, _> = accounts.iter().map(|it| (it.login(), Vec::new())).collect();
    for (_, session) in parts.sessions.iter() {
        if let Some((list, connection)) =
            by_login.get_mut(session.login()).zip(session.connection())
        {
            let connection = &parts.connections[connection];
            list.push(Client {
                client_id: roost_text::clipped(session.client_id(), 100).into(),
                address: connection.address(),
                since: parts.clock.now().show(connection.since()),
                rates: connection.rates(),
                queued: session.queue().len_with_live() as u64,
            });
        }
    }
    let directory = parts.gate.directory();
    let describe = |account: &Account| {
        let login = account.login();
        let mut connected = by_login.remove(login).unwrap_or_default();
        let rates = Rates {
            published_per_s: connected
                .iter()
                .fold(0.0, |sum, it| sum + it.rates.published_per_s),
            delivered_per_s: connected
                .iter()
                .fold(0.0, |sum, it| sum + it.rates.delivered_per_s),
        };
        let load =
            |it: &Client| it.rates.published_per_s + it.rates.delivered_per_s + it.queued as f32;
        connected.sort_by(|one, other| load(other).total_cmp(&load(one)));
        connected.truncate(clients);
        Usage {
            login: login.clone(),
            role: directory.logins.get(login).map(|it| it.role.clone()),
            rates,
            shares: account.describe().collect(),
            over: Vec::new(),
            clients: connected,
        }
    };
    accounts.iter().copied().map(describe).collect()
}

/// Each share of which its login uses a hundredth or more.
pub(super) fn notable_shares(parts: &Parts) -> Vec<(LoginName, Share)> {
    let mut notable = Vec::new();
    for account in parts.shares.accounts(Bound::Unbounded) {
        let is_notable = |&it: &Resource| account.used(it) > account.share(it) / 100;
        let resources = Resource::ALL.into_iter().filter(is_notable);
        notable.extend(resources.map(|it| (account.login().clone(), account.describe_one(it))));
    }
    notable
}
