//! What goes into `broker.toml`. A value that the owner has chosen stays.
//!
//! Each imported one has a comment with its digest. A later import replaces or removes it while it still matches that.

use std::path::Path;

use anyhow::{Context, Result};
use roost_proto::{Digest, Name};
use toml_edit::{DocumentMut, Item, Table, Value};

use super::{
    conf::{Conf, Listener, Security},
    report::Report,
};
use crate::mqtt::AnonymousOn;

/// What the package's file says in any release, and so is nobody's choice.
const SHIPPED_VALUES: [(&str, &str); 6] = [
    ("listen", r#""127.0.0.1:1883""#),
    ("listen", r#""localhost:1883""#),
    ("listen_tls", r#""0.0.0.0:8883""#),
    ("listen_tls", r#""[::]:8883""#),
    ("anonymous_on", r#""all""#),
    ("anonymous_any_name", "false"),
];

const DEFAULT_TLS_PORT: u16 = 8_883;

fn written(value: &Value) -> String {
    value.clone().decorated("", "").to_string()
}

fn mark(value: &Value) -> String {
    let Digest(digest) = Digest::of(&written(value));
    format!(" # from Mosquitto ({digest:.8})")
}

fn is_imported(value: &Value) -> bool {
    let comment = value.decor().suffix().and_then(|suffix| suffix.as_str());
    comment == Some(&mark(value))
}

struct Editor<'a> {
    document: DocumentMut,
    /// The keys that this import has a value for.
    wanted: Vec<&'static str>,
    file: &'a Path,
    report: &'a mut Report,
}

impl Editor<'_> {
    /// `key` may have a table's name and a dot before it.
    fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.wanted.push(key);
        let value = value.into();
        let item = match key.split_once('.') {
            Some((table, key)) => {
                &mut self.document[table].or_insert(Item::Table(Table::new()))[key]
            }
            None => &mut self.document[key],
        };
        let new = written(&value);
        let file = self.file.display();
        let chosen = item.as_value().filter(|old| !is_imported(old)).map(written);
        match chosen.filter(|old| !SHIPPED_VALUES.contains(&(key, old))) {
            Some(old) if old == new => {}
            Some(old) => self
                .report
                .warn(format_args!("{key} = {new}: {file} has {old}, which stays")),
            None => {
                let mark = mark(&value);
                *item = Item::Value(value.decorated(" ", mark));
                self.report.did(format_args!("{key} = {new} in {file}"));
            }
        }
    }

    /// Those that an earlier import has set, for something that Mosquitto no longer has.
    fn remove_outdated(&mut self) {
        let mut is_kept = |key: &str, item: &Item| {
            let is_outdated =
                item.as_value().is_some_and(is_imported) && !self.wanted.contains(&key);
            if is_outdated {
                self.report
                    .did(format_args!("no more {key} in {}", self.file.display()));
            }
            !is_outdated
        };
        self.document
            .retain(|name, item| match item.as_table_mut() {
                Some(table) if !table.is_empty() => {
                    table.retain(|key, item| is_kept(&format!("{name}.{key}"), item));
                    !table.is_empty()
                }
                _ => is_kept(name, item),
            });
    }

    /// Boxes need one, and it must not be on a port that Mosquitto has had for something else.
    fn set_own_tls_listener(&mut self, taken: &[u16]) {
        if let Some(port) = (DEFAULT_TLS_PORT..)
            .find(|port| !taken.contains(port))
            .filter(|&port| port != DEFAULT_TLS_PORT)
        {
            self.set("listen_tls", format!("[::]:{port}"));
        }
        self.report.did("a TLS port for boxes (listen_tls), which Mosquitto did not have. Every login works there, from any machine that can reach it");
    }

    fn set_listeners(&mut self, key: &'static str, listeners: &[&Listener]) {
        let mut addresses: Vec<_> = listeners
            .iter()
            .map(|listener| listener.address())
            .collect();
        // Mosquitto can have one listener for each family where Roost's `[::]` has both.
        let both = |address: &String| address.replace("0.0.0.0:", "[::]:");
        let all = addresses.clone();
        addresses.retain(|address| both(address) == *address || !all.contains(&both(address)));
        if !addresses.is_empty() {
            self.set(key, addresses.join(", "));
        }
    }

    fn set_certificate(&mut self, secured: &[&Listener]) {
        let Some(Listener {
            chain: Some(chain),
            key: Some(key),
            ..
        }) = secured.first()
        else {
            return;
        };
        self.set("certificate.chain", chain.display().to_string());
        self.set("certificate.key", key.display().to_string());
        let others = secured.iter().filter(|it| it.chain.as_ref() != Some(chain));
        for line in others.filter_map(|it| it.line.as_ref()) {
            self.report.leave_out(
                line,
                "this listener's certificate: all ports have the first one's",
            );
        }
    }
}

pub(super) fn plan(
    old: &str,
    file: &Path,
    conf: &Conf,
    anonymous: Option<((Security, AnonymousOn), Name)>,
    report: &mut Report,
) -> Result<String> {
    let document = old
        .parse()
        .ok()
        .with_context(|| format!("{} is not TOML", file.display()))?;
    let mut editor = Editor {
        document,
        wanted: Vec::new(),
        file,
        report,
    };
    let (secured, plain): (Vec<_>, Vec<_>) = conf.listeners.iter().partition(|it| it.is_tls());
    editor.set_listeners("listen", &plain);
    editor.set_listeners("listen_tls", &secured);
    editor.set_certificate(&secured);
    if secured.is_empty() {
        editor.set_own_tls_listener(&conf.ports);
    }
    if let Some(((security, on), role)) = anonymous {
        editor.set("anonymous", &*role);
        editor.set("anonymous_on", format!("{on:?}").to_lowercase());
        // Without a password file Mosquitto takes any name, and Tasmota always sends one.
        if security.password_file.is_none() {
            editor.set("anonymous_any_name", true);
            if let Some(acl) = security.acl_file {
                editor.report.warn(format_args!(
                    "the `user` sections of {}: those names have no password",
                    acl.display()
                ));
            }
        }
    }
    if let Some(seconds) = conf.max_keep_alive_s {
        editor.set("limits.keep_alive", format!("{seconds}s"));
    }
    editor.remove_outdated();
    Ok(editor.document.to_string())
}
