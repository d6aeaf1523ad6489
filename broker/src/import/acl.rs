//! Mosquitto's ACL file, and the grants that give one login the same outside Roost's own topics.
//!
//! Mosquitto asks a login's own `topic` lines first and the `pattern` lines after them, and of each the denials first.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, bail, ensure};
use roost_proto::{filter, topic};

use super::{
    report::Report,
    source::{self, Line, first_word},
};

/// Under `$SYS`, Mosquitto lets a client publish nowhere else.
const BRIDGE_STATE: &str = "$SYS/broker/connection/+/state";
const CLIENT_ID: &str = "%c";
const USER_NAME: &str = "%u";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Access {
    Read,
    Write,
    Both,
    Deny,
}

#[derive(Clone, Debug)]
struct Rule {
    access: Access,
    topic: String,
}

#[derive(Debug, Default)]
pub(super) struct Acl {
    /// Those before the first `user` line are for clients without a login.
    by_user: BTreeMap<Option<String>, Vec<Rule>>,
    patterns: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Grant {
    /// With `+` for the client id.
    filter: String,
    /// As the rules spell them.
    pub(super) topic: String,
    pub(super) except: Vec<String>,
    left_out: Vec<String>,
}

impl Acl {
    pub(super) fn read(file: &Path, client_id_is_name: bool, report: &mut Report) -> Result<Self> {
        let mut lines = source::read(file)?;
        for line in &mut lines {
            if client_id_is_name && line.split().0 == "pattern" {
                line.text = line.text.replace(CLIENT_ID, USER_NAME);
            }
        }
        Self::parse(lines, report)
    }

    /// What Mosquitto allows without an ACL file.
    pub(super) fn open_to_all() -> Self {
        let rule = |topic: &str| Rule {
            access: Access::Both,
            topic: topic.into(),
        };
        Self {
            patterns: vec![rule("#"), rule("$SYS/#")],
            ..Self::default()
        }
    }

    /// A line that Mosquitto would refuse is an error: it may have been meant to deny something.
    fn parse(lines: Vec<Line>, report: &mut Report) -> Result<Self> {
        let mut acl = Self::default();
        let mut user = None;
        for line in lines {
            let rule = |text| Rule::parse(text).with_context(|| format!("cannot use {line}"));
            match line.split() {
                ("user", name) if !name.is_empty() => user = Some(name.to_owned()),
                ("topic", text) => acl
                    .by_user
                    .entry(user.clone())
                    .or_default()
                    .extend(rule(text)?.vetted(false, &line, report)),
                ("pattern", text) => acl.patterns.extend(rule(text)?.vetted(true, &line, report)),
                _ => bail!(
                    "cannot use {line}: a line of an ACL file starts with `user`, `topic` or `pattern`"
                ),
            }
        }
        Ok(acl)
    }

    /// `wanted` is to read or to write.
    pub(super) fn grants(&self, user: Option<&str>, wanted: Access) -> Vec<Grant> {
        let own = self
            .by_user
            .get(&user.map(Into::into))
            .into_iter()
            .flatten();
        let own = own.map(|rule| (rule.access, Grant::new(&rule.topic, None)));
        let is_dangerous = user.is_some_and(|user| user.contains(['+', '#']));
        let patterns = self
            .patterns
            .iter()
            .filter(|rule| !is_dangerous && (user.is_some() || !rule.topic.contains(USER_NAME)));
        let patterns = patterns.map(|rule| {
            (
                rule.access,
                Grant::new(&rule.topic, Some(user.unwrap_or_default())),
            )
        });

        let mut denied = vec![topic::ROOST.to_owned()];
        denied.extend((wanted == Access::Write).then(|| topic::DISCOVERY.into()));
        let mut grants = Vec::new();
        for rules in [own.collect::<Vec<_>>(), patterns.collect()] {
            let denials = rules.iter().filter(|(access, _)| *access == Access::Deny);
            denied.extend(denials.map(|(_, denial)| denial.filter.clone()));
            let allowed = rules
                .into_iter()
                .filter(|(access, _)| [wanted, Access::Both].contains(access));
            let allowed =
                allowed.filter_map(|(_, grant)| grant.within_reach(wanted)?.without(&denied));
            for grant in allowed {
                if !grants.iter().any(|known: &Grant| known.holds(&grant)) {
                    grants.retain(|known| !grant.holds(known));
                    grants.push(grant);
                }
            }
        }
        grants
    }
}

impl Rule {
    fn parse(text: &str) -> Result<Self> {
        let (access, topic) = match first_word(text) {
            (topic, "") => (Access::Both, topic),
            ("read", topic) => (Access::Read, topic),
            ("write", topic) => (Access::Write, topic),
            ("readwrite", topic) => (Access::Both, topic),
            ("deny", topic) => (Access::Deny, topic),
            _ => bail!("the access is none of read, write, readwrite and deny"),
        };
        ensure!(
            filter::is_filter(topic) && filter::is_clean_text(topic),
            "it has no valid topic filter"
        );
        Ok(Self {
            access,
            topic: topic.into(),
        })
    }

    /// Reports what cannot be had as it is. That errs towards less access.
    fn vetted(mut self, is_pattern: bool, line: &Line, report: &mut Report) -> Option<Self> {
        let names_client = |level: &str| is_pattern && level.contains(CLIENT_ID);
        let why = if self.access == Access::Deny {
            if names_client(&self.topic) {
                report.leave_out(line, "%c in a denial: it now holds for every client id");
                let levels = self
                    .topic
                    .split('/')
                    .map(|level| if names_client(level) { "+" } else { level });
                self.topic = levels.collect::<Vec<_>>().join("/");
            }
            return Some(self);
        } else if self
            .topic
            .split('/')
            .any(|level| names_client(level) && level != CLIENT_ID)
        {
            "this grant: Roost takes a client id only as a whole level"
        } else if filter::covers(topic::ROOST, &self.topic) {
            "this grant: the topics under roost/ are Roost's own"
        } else if self.topic.starts_with("$share/") {
            "this grant: a shared subscription is judged by the filter inside it"
        } else {
            return Some(self);
        };
        report.leave_out(line, why);
        None
    }
}

fn spelt(filter: &str) -> String {
    roost_acl::escaped(filter)
}

impl Grant {
    /// `user` is given for a pattern.
    fn new(written: &str, user: Option<&str>) -> Self {
        let level = |level: &str| match user {
            Some(_) if level == CLIENT_ID => ("+".into(), "{client}".into()),
            _ => {
                let text = user.map_or(level.into(), |user| level.replace(USER_NAME, user));
                (text.clone(), spelt(&text))
            }
        };
        let (filter, topic): (Vec<String>, Vec<String>) = written.split('/').map(level).unzip();
        Self {
            filter: filter.join("/"),
            topic: topic.join("/"),
            except: Vec::new(),
            left_out: Vec::new(),
        }
    }

    fn within_reach(self, wanted: Access) -> Option<Self> {
        let is_wider =
            self.filter.starts_with("$SYS") && !filter::covers(BRIDGE_STATE, &self.filter);
        if wanted == Access::Write && is_wider {
            return Some(Self::new(
                &filter::intersection(&self.filter, BRIDGE_STATE)?,
                None,
            ));
        }
        Some(self).filter(|grant| !grant.filter.starts_with("$share/"))
    }

    fn without(mut self, denied: &[String]) -> Option<Self> {
        if denied
            .iter()
            .any(|denial| filter::covers(denial, &self.filter))
        {
            return None;
        }
        let overlapping = denied
            .iter()
            .filter(|denial| filter::intersection(denial, &self.filter).is_some());
        self.left_out = overlapping.cloned().collect();
        self.except = self.left_out.iter().map(|denial| spelt(denial)).collect();
        Some(self)
    }

    fn holds(&self, other: &Self) -> bool {
        let is_as_wide = self.topic == other.topic
            || (self.topic == spelt(&self.filter) && filter::covers(&self.filter, &other.filter));
        let spares = |denial: &String| {
            other.left_out.contains(denial) || filter::intersection(denial, &other.filter).is_none()
        };
        is_as_wide && self.left_out.iter().all(spares)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORDS: [&str; 4] = ["a", "ana", "phone", "roost"];

    /// As mosquitto.conf(5) words it, for the login `ana` with the client id `phone`.
    fn mosquitto_allows(lines: &[(&str, &str, String)], wanted: &str, topic: &str) -> bool {
        let decide = |kind: &str| {
            let matches = |filter: &str| {
                filter::covers(&filter.replace("%u", "ana").replace("%c", "phone"), topic)
            };
            let hits: Vec<_> = lines
                .iter()
                .filter(|it| it.0 == kind && matches(&it.2))
                .map(|it| it.1)
                .collect();
            if hits.contains(&"deny") {
                return Some(false);
            }
            hits.iter()
                .any(|access| access.contains(wanted))
                .then_some(true)
        };
        decide("topic").or(decide("pattern")).unwrap_or(false)
    }

    #[test]
    fn the_grants_allow_just_what_mosquitto_did_outside_roost_and_nothing_inside() {
        let mut rng = fastrand::Rng::with_seed(15);
        let topics: Vec<_> = (0..200)
            .map(|_| {
                (0..rng.usize(1..4))
                    .map(|_| WORDS[rng.usize(..4)])
                    .collect::<Vec<_>>()
                    .join("/")
            })
            .collect();
        for _ in 0..300 {
            let line = |_| {
                let kind = ["topic", "pattern"][rng.usize(..2)];
                let access = ["read", "write", "readwrite", "deny"][rng.usize(..4)];
                let choices = if kind == "topic" {
                    4
                } else {
                    6 - usize::from(access == "deny")
                };
                let level = |_| ["a", "+", "roost", "ana", "%u", "%c"][rng.usize(..choices)];
                let mut levels: Vec<_> = (0..2).map(level).collect();
                levels.truncate(rng.usize(..3));
                levels.extend((levels.is_empty() || rng.bool()).then_some("#"));
                (kind, access, levels.join("/"))
            };
            let lines: Vec<_> = (0..6).map(line).collect();
            let text = lines.iter().fold("user ana".to_owned(), |text, it| {
                format!("{text}\n{} {} {}", it.0, it.1, it.2)
            });
            let acl = Acl::parse(
                source::lines(Path::new("acl"), &text),
                &mut Report::new(true),
            )
            .unwrap();
            for (wanted, word) in [(Access::Read, "read"), (Access::Write, "write")] {
                let grants = acl.grants(Some("ana"), wanted);
                for topic in &topics {
                    let covers = |filter: &String| {
                        filter::covers(&filter.replace("{client}", "phone"), topic)
                    };
                    assert_eq!(
                        grants
                            .iter()
                            .any(|grant| covers(&grant.topic) && !grant.except.iter().any(covers)),
                        mosquitto_allows(&lines, word, topic)
                            && !filter::covers(topic::ROOST, topic),
                        "{word} {topic}\n{text}\n{grants:?}"
                    );
                }
            }
        }
    }
}
