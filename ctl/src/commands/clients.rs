//! `ctl clients`: who is connected, from where, at what rate, and using how much of its share.

use anyhow::Result;
use indicatif::{BinaryBytes, HumanCount};
use roost_proto::{
    LoginName,
    usage::{Client, Share, Usage},
    verbs,
};

use crate::{
    output::{
        table::{self, Cell},
        terminal::{self, BAD},
    },
    session::{Session, all_pages},
};

pub(crate) async fn clients(session: &Session, login: Option<LoginName>) -> Result<()> {
    let mut all = all_pages(&mut session.connect().await?, |after| verbs::Clients {
        login: login.clone(),
        after,
    })
    .await?;
    // Trouble first, and otherwise by name.
    all.sort_by_key(|usage| usage.over.is_empty());
    match &all[..] {
        [usage] if login.is_some() && !session.json => show(usage),
        _ => list(session, &all),
    }
    Ok(())
}

fn list(session: &Session, all: &[Usage]) {
    let heads = [
        "LOGIN",
        "ROLE",
        "OVER",
        "CONNECTED",
        "FROM",
        "IN/S",
        "OUT/S",
        "FULLEST SHARE",
    ];
    table::print(session.json, all, "nobody is connected", heads, |usage| {
        let over: Vec<_> = usage.over.iter().map(|it| &*it.resource).collect();
        let fullest = usage
            .shares
            .iter()
            .max_by(|one, other| one.ratio().total_cmp(&other.ratio()));
        let fullest = fullest.filter(|share| share.ratio() >= 0.01);
        [
            (&usage.login).into(),
            role_of(usage).into(),
            Cell::styled(over.join(","), BAD),
            usage.used("connections").into(),
            Cell::or_empty(origin(usage)),
            rate(usage.rates.published_per_s),
            rate(usage.rates.delivered_per_s),
            Cell::or_empty(
                fullest.map(|share| format!("{} of {}", percent(share), share.resource)),
            ),
        ]
    });
}

fn role_of(usage: &Usage) -> &str {
    usage.role.as_deref().unwrap_or("(removed)")
}

/// The address of its busiest connection.
fn origin(usage: &Usage) -> Option<String> {
    let busiest = usage.clients.first()?.address.ip();
    let has_others = usage
        .clients
        .iter()
        .any(|client| client.address.ip() != busiest);
    Some(format!(
        "{busiest}{}",
        if has_others { " and others" } else { "" }
    ))
}

fn rate(per_second: f32) -> Cell {
    if per_second < 10.0 {
        per_second.into()
    } else {
        HumanCount(per_second as u64).into()
    }
}

fn percent(share: &Share) -> String {
    format!("{:.0}%", 100.0 * share.ratio())
}

fn show(usage: &Usage) {
    let connections = usage.used("connections");
    terminal::say(format!(
        "{}, role {}, has {connections} connected",
        usage.login,
        role_of(usage)
    ));
    for excess in &usage.over {
        terminal::say(roost_text::printable(&format!(
            "over its share of {}, last at {:.0}: {}",
            excess.resource, excess.last, excess.effect
        )));
    }
    let shares = usage.shares.iter().filter(|share| share.used > 0);
    print_table(
        ["RESOURCE", "USED", "SHARE", "FULL"],
        shares.map(share_row).collect(),
    );
    let heads = ["CLIENT", "FROM", "SINCE", "IN/S", "OUT/S", "QUEUED"];
    print_table(heads, usage.clients.iter().map(client_row).collect());
    if connections > usage.clients.len() as u64 {
        terminal::note(format!("these are the busiest {}", usage.clients.len()));
    }
}

fn print_table<const N: usize>(heads: [&str; N], rows: Vec<[Cell; N]>) {
    if !rows.is_empty() {
        terminal::say(format!("\n{}", table::render(heads, rows).join("\n")));
    }
}

fn share_row(share: &Share) -> [Cell; 4] {
    let amount = |amount: u64| {
        if share.resource.ends_with("_bytes") {
            BinaryBytes(amount).to_string()
        } else {
            HumanCount(amount).to_string()
        }
    };
    [
        (&share.resource).into(),
        amount(share.used).into(),
        Cell::or_empty(share.share.map(amount)),
        Cell::or_empty(share.share.map(|_| percent(share))),
    ]
}

fn client_row(client: &Client) -> [Cell; 6] {
    [
        (&client.client_id).into(),
        client.address.into(),
        format!("{:.0}", client.since).into(),
        rate(client.rates.published_per_s),
        rate(client.rates.delivered_per_s),
        HumanCount(client.queued).into(),
    ]
}
