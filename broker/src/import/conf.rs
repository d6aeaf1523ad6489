//! `mosquitto.conf` and its include directory.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use roost_host::report::Hinted;
use roost_text::quoted;

use super::{
    report::Report,
    source::{self, Line, first_word},
};
use crate::{listeners::Listen, mqtt::AnonymousOn};

const DEFAULT_PORT: u16 = 1_883;

/// Who may connect, and do what.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Security {
    pub(super) password_file: Option<PathBuf>,
    pub(super) acl_file: Option<PathBuf>,
    allows_anonymous: Option<(bool, Line)>,
    /// One that may have decided about access.
    pub(super) has_plugin: bool,
}

#[derive(Debug, Default)]
pub(super) struct Listener {
    /// `None` for the one that `port` and `bind_address` describe.
    pub(super) line: Option<Line>,
    port: Option<u16>,
    host: Option<String>,
    is_ipv4_only: bool,
    pub(super) chain: Option<PathBuf>,
    pub(super) key: Option<PathBuf>,
    /// A setting of its own that Roost lacks, and without which it would let in more.
    is_left_out: bool,
    /// The line that has it take a client's name for its id, and so refuse one without a name.
    client_id_is_name: Option<Line>,
    security: Security,
}

impl Listener {
    pub(super) fn is_tls(&self) -> bool {
        self.chain.is_some()
    }

    /// As `listen` takes it.
    pub(super) fn address(&self) -> String {
        let port = self.port.unwrap_or(DEFAULT_PORT);
        match &self.host {
            Some(host) if host.contains(':') => format!("[{host}]:{port}"),
            Some(host) => format!("{host}:{port}"),
            None if self.is_ipv4_only => format!("{}:{port}", Ipv4Addr::UNSPECIFIED),
            None => format!("[{}]:{port}", Ipv6Addr::UNSPECIFIED),
        }
    }

    fn is_local(&self) -> bool {
        let resolved = self.address().parse::<Listen>();
        resolved.is_ok_and(|Listen(addresses)| addresses.iter().all(|it| it.ip().is_loopback()))
    }
}

#[derive(Debug, Default)]
pub(super) struct Conf {
    dir: PathBuf,
    /// Those that carry over, each with the security that holds for it.
    pub(super) listeners: Vec<Listener>,
    /// Of all listeners, also those that are left out.
    pub(super) ports: Vec<u16>,
    /// Mosquitto 2 then serves its own machine only, and lets clients without a login in unless it is told not to.
    has_no_listener: bool,
    is_per_listener: bool,
    shared: Security,
    pub(super) max_keep_alive_s: Option<u16>,
}

impl Conf {
    pub(super) fn read(file: &Path, report: &mut Report) -> Result<Self> {
        let dir = std::path::absolute(file)?
            .parent()
            .map(Path::to_owned)
            .unwrap_or_default();
        let mut conf = Self {
            dir,
            listeners: vec![Listener::default()],
            ..Self::default()
        };
        for line in source::read(file)? {
            let lines = match line.split() {
                ("include_dir", dir) => conf
                    .included(dir, report)
                    .with_context(|| line.to_string())?,
                _ => vec![line],
            };
            for line in lines {
                conf.take(&line, report)
                    .with_context(|| format!("cannot use {line}"))?;
            }
        }
        conf.settle_listeners();
        conf.report_mixed_client_ids(report);
        Ok(conf)
    }

    fn included(&self, dir: &str, report: &mut Report) -> Result<Vec<Line>> {
        let mut files = Vec::new();
        for entry in self.locate(dir, report)?.read_dir()? {
            files.push(entry?.path());
        }
        files.retain(|file| file.extension().is_some_and(|it| it == "conf"));
        files.sort_by_key(|file| (file.as_os_str().to_ascii_uppercase(), file.clone()));
        let lines: Vec<_> = files
            .iter()
            .map(|file| source::read(file))
            .collect::<Result<_>>()?;
        Ok(lines.concat())
    }

    /// A container has its files elsewhere than its host, and a relative path counts from where Mosquitto was started.
    fn locate(&self, written: &str, report: &mut Report) -> Result<PathBuf> {
        let path = Path::new(written);
        let meant = self.dir.join(path);
        if meant.try_exists().unwrap_or(true) {
            return Ok(meant);
        }
        let levels: Vec<_> = path.iter().collect();
        let tails = (1..levels.len()).map(|from| levels[from..].iter().collect::<PathBuf>());
        let mut places = tails.flat_map(|tail| {
            // As `data/passwd` is beside `config/`. A bare name up there could be /etc/passwd.
            let above = self.dir.parent().filter(|_| tail.iter().count() > 1);
            let dirs = [self.dir.as_path()].into_iter().chain(above);
            dirs.map(move |dir| dir.join(&tail))
        });
        let Some(found) = places.find(|place| place.exists()) else {
            let error = anyhow!("there is no {}", meant.display());
            return Err(error.hint("put a copy of it beside mosquitto.conf"));
        };
        report.did(format_args!(
            "{} in place of {written}, which is not there",
            found.display()
        ));
        Ok(found)
    }

    fn listener(&mut self) -> &mut Listener {
        self.listeners.last_mut().expect("the default one")
    }

    fn security(&mut self) -> &mut Security {
        if self.is_per_listener {
            &mut self.listener().security
        } else {
            &mut self.shared
        }
    }

    fn take(&mut self, line: &Line, report: &mut Report) -> Result<()> {
        let (key, value) = line.split();
        let (word, rest) = first_word(value);
        let number = || {
            word.parse::<u16>()
                .with_context(|| format!("{} is not a number up to 65535", quoted(word)))
        };
        match key {
            "listener" => {
                let mut listener = Listener {
                    line: Some(line.clone()),
                    port: Some(number()?),
                    host: Some(first_word(rest).0.into())
                        .filter(|host: &String| !host.is_empty() && !host.starts_with('#')),
                    ..Listener::default()
                };
                if listener.port == Some(0) || listener.address().parse::<Listen>().is_err() {
                    report.leave_out(
                        line,
                        "this listener: it is a Unix socket, or its host is not known here",
                    );
                    listener.is_left_out = true;
                }
                self.listeners.push(listener);
            }
            "port" => self.listeners[0].port = Some(number()?),
            "bind_address" => self.listeners[0].host = Some(word.into()),
            "socket_domain" => self.listener().is_ipv4_only = word == "ipv4",
            "certfile" => self.listener().chain = Some(self.locate(value, report)?),
            "keyfile" => self.listener().key = Some(self.locate(value, report)?),
            "require_certificate" | "use_identity_as_username" | "use_subject_as_username"
                if !flag(word)? => {}
            "require_certificate"
            | "psk_hint"
            | "mount_point"
            | "bind_interface"
            | "enable_proxy_protocol" => {
                report.leave_out(
                    line,
                    format_args!("{key}, and so its listener: without that, it would let in more"),
                );
                self.listener().is_left_out = true;
            }
            "protocol" if !matches!(word, "mqtt" | "websockets") => {
                report.leave_out(line, "this protocol, and so its listener");
                self.listener().is_left_out = true;
            }
            "per_listener_settings" => {
                self.is_per_listener = flag(word)?;
                if self.is_per_listener {
                    report.leave_out(line, "per_listener_settings: each login keeps its rights, but can use every port");
                }
            }
            "use_username_as_clientid" => {
                self.listener().client_id_is_name = flag(word)?.then(|| line.clone())
            }
            "allow_anonymous" => {
                self.security().allows_anonymous = Some((flag(word)?, line.clone()))
            }
            "listener_allow_anonymous" => {
                self.listener().security.allows_anonymous = Some((flag(word)?, line.clone()))
            }
            "password_file" | "plugin_opt_password_file" => {
                self.security().password_file = Some(self.locate(value, report)?)
            }
            "acl_file" | "plugin_opt_acl_file" => {
                self.security().acl_file = Some(self.locate(value, report)?)
            }
            "plugin" | "auth_plugin" | "global_plugin" | "plugin_load" => {
                let is_known = ["password_file", "acl_file", "persist_sqlite"]
                    .iter()
                    .any(|name| value.contains(name));
                if !is_known {
                    report.leave_out(line, format_args!("{key}: Roost loads none. Its logins are missing, and only an acl_file grants anything"));
                    self.shared.has_plugin = true;
                }
            }
            "max_keepalive" => {
                self.max_keep_alive_s =
                    Some(number()?).filter(|seconds| (1..u16::MAX).contains(seconds))
            }
            _ => report_other(line, key, report),
        }
        Ok(())
    }

    fn settle_listeners(&mut self) {
        let Listener { port, host, .. } = &self.listeners[0];
        if port.is_none() && host.is_none() {
            self.has_no_listener = self.listeners.len() == 1;
            match self.has_no_listener {
                true => self.listeners[0].host = Some("localhost".into()),
                false => _ = self.listeners.remove(0),
            }
        }
        let ports = self
            .listeners
            .iter()
            .map(|it| it.port.unwrap_or(DEFAULT_PORT));
        self.ports = ports.collect();
        self.listeners.retain(|listener| !listener.is_left_out);
        for Listener {
            security,
            client_id_is_name,
            ..
        } in &mut self.listeners
        {
            let needs_name = client_id_is_name.clone().map(|line| (false, line));
            let own = std::mem::take(security);
            let shared = self.shared.clone();
            *security = Security {
                password_file: own.password_file.or(shared.password_file),
                acl_file: own.acl_file.or(shared.acl_file),
                allows_anonymous: needs_name
                    .or(own.allows_anonymous)
                    .or(shared.allows_anonymous),
                has_plugin: shared.has_plugin,
            };
        }
    }

    /// Whether `%c` stands for the login's name. A client cannot choose that, so one listener is enough.
    pub(super) fn client_id_is_name(&self) -> bool {
        self.listeners
            .iter()
            .any(|it| it.client_id_is_name.is_some())
    }

    fn report_mixed_client_ids(&self, report: &mut Report) {
        if self
            .listeners
            .iter()
            .all(|it| it.client_id_is_name.is_some())
        {
            return;
        }
        for line in self
            .listeners
            .iter()
            .filter_map(|it| it.client_id_is_name.as_ref())
        {
            report.leave_out(line, "use_username_as_clientid for this listener alone: %c is the login's name on every port");
        }
    }

    /// Those that differ in their files. A login gets the rights of the first that has it, so the strict ones lead.
    pub(super) fn securities(&self) -> Vec<&Security> {
        let mut listeners: Vec<_> = self.listeners.iter().collect();
        listeners.sort_by_key(|it| (it.security.acl_file.is_none(), it.is_local()));
        let own = listeners.into_iter().map(|listener| &listener.security);
        let mut distinct: Vec<&Security> = Vec::new();
        for security in own.chain(
            [&self.shared]
                .into_iter()
                .filter(|_| self.listeners.is_empty()),
        ) {
            if !distinct.iter().any(|known| known.has_same_files(security)) {
                distinct.push(security);
            }
        }
        distinct
    }

    /// What holds for clients without a login, and where: nowhere that Mosquitto would not have had them so.
    pub(super) fn anonymous(&self, report: &mut Report) -> Option<(Security, AnonymousOn)> {
        let allows = |it: &&Listener| {
            it.security
                .allows_anonymous
                .as_ref()
                .map_or(self.has_no_listener, |(allows, _)| *allows)
        };
        let open: Vec<_> = self.listeners.iter().filter(allows).collect();
        let security = &open
            .iter()
            .min_by_key(|listener| listener.is_local())?
            .security;
        let is_alike = |it: &Listener| allows(&it) && it.security.has_same_files(security);
        let remote = || self.listeners.iter().filter(|it| !it.is_local());
        let all_alike = |is_tls: bool| {
            let mut of_kind = remote().filter(|it| it.is_tls() == is_tls).peekable();
            of_kind.peek().is_some() && of_kind.all(is_alike)
        };
        let on = if self
            .listeners
            .iter()
            .any(|it| it.is_local() && !is_alike(it))
        {
            // Each of Roost's choices takes in this machine, and so whatever a proxy on it passes on.
            None
        } else if all_alike(true) && remote().all(is_alike) {
            Some(AnonymousOn::All)
        } else if all_alike(false) {
            Some(AnonymousOn::Plain)
        } else {
            Some(AnonymousOn::Localhost)
        };
        let is_served = |it: &Listener| match on {
            None => false,
            Some(AnonymousOn::All) => true,
            Some(AnonymousOn::Plain) => it.is_local() || !it.is_tls(),
            Some(AnonymousOn::Localhost) => it.is_local(),
        };
        for listener in open.iter().filter(|it| !is_served(it) || !is_alike(it)) {
            if let Some((_, line)) = &listener.security.allows_anonymous {
                report.leave_out(
                    line,
                    "allow_anonymous for this listener alone: give its clients logins",
                );
            }
        }
        Some((security.clone(), on?))
    }
}

impl Security {
    pub(super) fn describe_rights(&self) -> String {
        match &self.acl_file {
            Some(file) => format!("the rights of {}", file.display()),
            None => "no acl_file".into(),
        }
    }
    fn has_same_files(&self, other: &Self) -> bool {
        self.password_file == other.password_file && self.acl_file == other.acl_file
    }
}

fn flag(word: &str) -> Result<bool> {
    match word {
        "true" | "1" => Ok(true),
        "false" | "0" => Ok(false),
        _ => bail!("{} is neither true nor false", quoted(word)),
    }
}

/// Its value is not shown, since it may be a password.
fn report_other(line: &Line, key: &str, report: &mut Report) {
    let starts = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
    let needless = match key {
        "protocol" => Some("each port takes MQTT and WebSocket"),
        "cafile" | "capath" => Some("Mosquitto needs it only for clients' certificates"),
        "pid_file" | "user" => Some("that is systemd's business"),
        "set_tcp_nodelay" | "sys_interval" => Some("Roost has its own way"),
        _ if starts(&["persistence", "autosave_"]) => Some("Roost stores before it acknowledges"),
        _ if starts(&["log_", "connection_messages", "websockets_log_level"]) => {
            Some("Roost logs to standard error")
        }
        _ => None,
    };
    let is_of_bridge = starts(&[
        "address",
        "bridge_",
        "remote_",
        "local_",
        "notification",
        "topic",
        "try_private",
        "cleansession",
        "start_type",
        "restart_timeout",
        "round_robin",
        "idle_timeout",
        "threshold",
        "keepalive_interval",
    ]) || matches!(key, "username" | "password" | "clientid");
    let why = match key {
        "connection" => {
            "Roost does not dial other brokers. Have the other one bridge to Roost, as docs/mosquitto.md shows"
        }
        "include_dir" => "Mosquitto too ignores it in an included file",
        _ if is_of_bridge => "it is part of a bridge",
        _ if starts(&["max_", "message_size_limit", "memory_limit", "global_max_"]) => {
            "see [limits] in docs/shares.md"
        }
        _ => "Roost has no such setting",
    };
    let key = roost_text::clipped(key, 60);
    match needless {
        Some(why) => report.do_without(line, format_args!("{key}: {why}")),
        None => report.leave_out(line, format_args!("{key}: {why}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> (Conf, Report) {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in [("mosquitto.conf", text), ("cert", ""), ("acl", "")] {
            std::fs::write(dir.path().join(name), text).unwrap();
        }
        let mut report = Report::new(true);
        (
            Conf::read(&dir.path().join("mosquitto.conf"), &mut report).unwrap(),
            report,
        )
    }

    #[test]
    fn clients_without_a_login_get_in_nowhere_that_they_did_not() {
        let per_listener = "per_listener_settings true";
        for (lines, expected) in [
            (&[""][..], Some(AnonymousOn::Localhost)),
            (&["allow_anonymous false"], None),
            (&["listener 1883"], None),
            (&["use_username_as_clientid true"], None),
            (
                &[
                    per_listener,
                    "listener 1883 ::1",
                    "allow_anonymous true",
                    "listener 9001 127.0.0.1",
                ],
                None,
            ),
            (
                &["listener 1883", "allow_anonymous true"],
                Some(AnonymousOn::Plain),
            ),
            (
                &[
                    "allow_anonymous true",
                    "listener 1883",
                    "listener 8883",
                    "certfile cert",
                ],
                Some(AnonymousOn::All),
            ),
            (
                &[
                    "allow_anonymous true",
                    "listener 8883",
                    "require_certificate true",
                ],
                None,
            ),
            (
                &[
                    per_listener,
                    "listener 1883 ::1",
                    "allow_anonymous true",
                    "listener 1884",
                ],
                Some(AnonymousOn::Localhost),
            ),
            (
                &[
                    per_listener,
                    "listener 1883",
                    "allow_anonymous true",
                    "listener 8883",
                    "certfile cert",
                ],
                Some(AnonymousOn::Plain),
            ),
            (
                &[
                    per_listener,
                    "listener 1883",
                    "allow_anonymous true",
                    "listener 9001",
                ],
                Some(AnonymousOn::Localhost),
            ),
        ] {
            let (conf, mut report) = read(&lines.join("\n"));
            assert_eq!(
                conf.anonymous(&mut report).map(|(_, on)| on),
                expected,
                "{lines:?}"
            );
        }
    }

    #[test]
    fn a_listener_with_an_acl_decides_before_one_without() {
        let (conf, _) =
            read("per_listener_settings true\nlistener 1883\nlistener 8883\nacl_file acl");
        assert!(conf.securities()[0].acl_file.is_some());
    }

    #[test]
    fn a_containers_path_is_found_beside_the_config_and_no_value_is_shown() {
        let (conf, report) =
            read("acl_file /mosquitto/config/acl\nconnection up\nremote_password hunter2");
        assert_eq!(conf.securities()[0].acl_file, Some(conf.dir.join("acl")));
        let report = report.to_string();
        assert!(
            report.contains("mosquitto.conf:3: remote_password") && !report.contains("hunter2"),
            "{report}"
        );
    }
}
