//! What goes into `broker.toml`. A value that the owner has chosen stays.

use std::path::Path;

use anyhow::{Context, Result};
use roost_proto::Name;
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

struct Editor<'a> {
    document: DocumentMut,
    file: &'a Path,
    report: &'a mut Report,
}

impl Editor<'_> {
    /// `key` may have a table's name and a dot before it.
    fn set(&mut self, key: &str, value: impl Into<Value>) {
        let value = value.into();
        let item = match key.split_once('.') {
            Some((table, key)) => {
                &mut self.document[table].or_insert(Item::Table(Table::new()))[key]
            }
            None => &mut self.document[key],
        };
        let written = |value: &Value| value.clone().decorated("", "").to_string();
        let new = written(&value);
        let file = self.file.display();
        match item.as_value().map(written) {
            Some(old) if old != new && !SHIPPED_VALUES.contains(&(key, &old)) => {
                self.report
                    .warn(format_args!("{key} = {new}: {file} has {old}, which stays"));
            }
            _ => {
                *item = Item::Value(value);
                self.report.did(format_args!("{key} = {new} in {file}"));
            }
        }
    }

    fn set_listeners(&mut self, key: &str, listeners: &[&Listener]) {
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
        file,
        report,
    };
    let (secured, plain): (Vec<_>, Vec<_>) = conf.listeners.iter().partition(|it| it.is_tls());
    editor.set_listeners("listen", &plain);
    editor.set_listeners("listen_tls", &secured);
    editor.set_certificate(&secured);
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
    Ok(editor.document.to_string())
}
