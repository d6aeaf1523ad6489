//! Finds what is wrong in a rules file that parses.

use roost_proto::{Name, Topic, needs::Component, topic};

use crate::{Grant, Operation, Role, Rules, WhenFull, grant::narrowest_grant, pattern::ID};

#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Finding {
    pub role: String,
    pub problem: String,
    pub fix: String,
}

/// A level that no grant spells out, so only a wildcard lets it through.
const STRANGER: &str = "{other}";

impl Rules {
    pub fn check(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for component in Component::ALL {
            let name = component.role();
            match self.role(&name) {
                Ok(role) => missing_grants(role, component, &mut findings),
                // The other roles are a convenience, and may be deleted.
                Err(_) if matches!(component, Component::Fleet | Component::Admin) => findings
                    .push(Finding {
                        role: name.to_string(),
                        problem: "is missing, and `ctl` cannot manage the broker without it".into(),
                        fix: format!("copy [roles.{name}] from the shipped rules"),
                    }),
                Err(_) => {}
            }
        }
        findings.extend(self.misspelt_roles());
        for role in self.roles() {
            if role.takes_commands() && role.name != *Component::Agent.role() {
                missing_grants(role, Component::Agent, &mut findings);
            }
            impersonation(role, &mut findings);
            eavesdropping(role, &mut findings);
            pointless_grants(role, &mut findings);
            full_queue(role, &mut findings);
        }
        findings
    }

    /// A role that is named nearly like a shipped one which is missing.
    fn misspelt_roles(&self) -> Vec<Finding> {
        let shipped = Self::shipped();
        let unknown = || {
            self.roles()
                .map(|role| &*role.name)
                .filter(|name| shipped.role(name).is_err())
        };
        let missing = shipped
            .roles()
            .map(|role| &role.name)
            .filter(|name| self.role(name).is_err());
        let finding = |meant: &String| {
            let typed = roost_text::closest(meant, unknown())?;
            Some(Finding {
                role: typed.into(),
                problem: format!("looks like a misspelling of `{meant}`, which is missing"),
                fix: format!(
                    "rename it to [roles.{meant}]; or, if it is meant, keep the shipped `{meant}` beside it"
                ),
            })
        };
        missing.filter_map(finding).collect()
    }
}

impl Role {
    fn finding(&self, problem: String, fix: String) -> Finding {
        Finding {
            role: self.name.clone(),
            problem,
            fix,
        }
    }

    /// A login to try the role with.
    fn example_login(&self) -> Name {
        if self.name == *Component::Fleet.role() {
            Name::fleet()
        } else {
            Name::known("example-login")
        }
    }
}

fn missing_grants(role: &Role, component: Component, findings: &mut Vec<Finding>) {
    let id = role.example_login();
    let subscriptions = component
        .subscriptions(&id)
        .into_iter()
        .map(|interest| (Operation::Subscribe, interest.filter));
    let mut needs: Vec<_> = subscriptions.collect();
    for (topic, retained) in component.publications(&id) {
        // The example's made-up level stands for every name.
        let filter = topic
            .to_string()
            .split('/')
            .map(|level| if level == "any" { "+" } else { level })
            .collect::<Vec<_>>()
            .join("/");
        // An operator may well be kept to some boxes or actions.
        if matches!(topic, Topic::Command(_)) && component != Component::Fleet {
            if !role
                .grants(Operation::Publish)
                .iter()
                .any(|grant| grant.topic.overlaps(&id, topic::COMMANDS))
            {
                needs.push((Operation::Publish, filter));
            }
            continue;
        }
        needs.extend(retained.then(|| (Operation::Retain, filter.clone())));
        needs.push((Operation::Publish, filter));
    }
    for (operation, topic) in needs
        .into_iter()
        .filter(|(operation, topic)| !role.allows(*operation, &id, topic))
    {
        let shown = if id.is_fleet() {
            topic.clone()
        } else {
            topic.replace(&*id, ID)
        };
        let problem = format!(
            "has no {operation} grant for {shown}, which every {} needs",
            component.role()
        );
        let grant =
            narrowest_grant(&id, &topic).expect("a grant can spell each of Roost's own topics");
        findings.push(role.finding(problem, role.addition(operation, &grant)));
    }
    if component.is_persistent() && !role.persistent {
        let problem = "needs a session for its queue, and lacks `persistent`".into();
        findings.push(role.finding(
            problem,
            format!("set roles.{}.persistent = true", role.name),
        ));
    }
}

/// What a publish grant would let the role send in another login's name.
pub(crate) fn forgeable(role: &Role, grant: &Grant) -> Vec<&'static str> {
    let id = role.example_login();
    let forged = topic::SPOKEN_FOR
        .into_iter()
        .filter_map(|(what, family, speaker)| {
            let topic = witness(grant, &id, family)?;
            let own = match speaker {
                Some(level) => topic.split('/').nth(level) == Some(&id),
                None => id.is_fleet() && family != topic::DROPPED,
            };
            (!own).then_some(what)
        });
    forged.collect()
}

/// What a subscribe grant would let the role read of what passes between two other logins.
pub(crate) fn overheard(role: &Role, grant: &Grant) -> Vec<&'static str> {
    let id = role.example_login();
    let overheard = topic::PRIVATE
        .into_iter()
        .filter_map(|(what, family, parties)| {
            let topic = witness(grant, &id, family)?;
            let is_party = parties
                .into_iter()
                .any(|level| topic.split('/').nth(level) == Some(&id));
            (!is_party).then_some(what)
        });
    overheard
        .filter(|_| !matches!(&*role.name, "observer" | "fleet"))
        .collect()
}

fn eavesdropping(role: &Role, findings: &mut Vec<Finding>) {
    for grant in role.grants(Operation::Subscribe) {
        let overheard = overheard(role, grant);
        if !overheard.is_empty() {
            findings.push(role.finding(
                format!(
                    "can listen in: {grant} lets it read other logins' {}",
                    roost_text::listed(overheard)
                ),
                "put {id} at the level after cmd/ or reply/, or leave roost/# out with `except`".into(),
            ));
        }
    }
}

fn impersonation(role: &Role, findings: &mut Vec<Finding>) {
    for grant in role.grants(Operation::Publish) {
        let forged = forgeable(role, grant);
        if !forged.is_empty() {
            findings.push(role.finding(
                format!("can speak as another login: {grant} lets it forge a {}", forged.join(", a ")),
                "put {id} at the level that names the sender, or leave roost/# out with `except`".into(),
            ));
        }
    }
}

/// The least specific topic that lies in both the grant and the family.
fn witness(grant: &Grant, id: &str, family: &str) -> Option<String> {
    let mut ours = grant.topic.levels(id).peekable();
    let mut theirs = family.split('/').peekable();
    let mut levels = Vec::new();
    loop {
        let pair = [
            ours.next_if(|level| *level != "#"),
            theirs.next_if(|level| *level != "#"),
        ];
        if pair == [None, None] {
            break;
        }
        levels.push(
            pair.into_iter()
                .flatten()
                .find(|level| *level != "+")
                .unwrap_or(STRANGER),
        );
    }
    // An exception may hold the shortest such topic and none of the longer ones.
    (0..8)
        .map(|extra| levels.join("/") + &format!("/{STRANGER}").repeat(extra))
        .find(|topic| grant.covers(id, topic) && roost_proto::filter::covers(family, topic))
}

fn pointless_grants(role: &Role, findings: &mut Vec<Finding>) {
    for operation in Operation::ALL {
        let grants = role.grants(operation);
        for (index, grant) in grants.iter().enumerate() {
            let filter = grant.topic.filter(ID);
            let holds = |other: &Grant, grant: &Grant| {
                other == grant
                    || (!other.topic.names_client() && other.covers(ID, &grant.topic.filter(ID)))
            };
            // Of two grants that hold each other, only the later one is reported.
            let wider = grants.iter().enumerate().find(|&(at, other)| {
                at != index && holds(other, grant) && (at < index || !holds(grant, other))
            });
            let publishable = |other: &Grant| {
                roost_proto::filter::intersection(&other.topic.widest(), &grant.topic.widest())
                    .is_some()
            };
            let why = match wider {
                Some((_, wider)) => format!("{wider} already allows it"),
                None if grant.except.iter().any(|except| except.covers(ID, &filter)) => {
                    "it leaves all of itself out".into()
                }
                None if operation == Operation::Retain
                    && !role.grants(Operation::Publish).iter().any(publishable) =>
                {
                    "it may not publish there".into()
                }
                None => continue,
            };
            let problem = format!("has a pointless {operation} grant, {grant}: {why}");
            findings.push(role.finding(
                problem,
                format!("remove it from roles.{}.{operation}", role.name),
            ));
        }
    }
}

/// Whether the role's full queue would get messages under this subscribe grant refused for everybody.
pub(crate) fn blocks_others(role: &Role, grant: &Grant) -> bool {
    let id = role.example_login();
    // A full queue of one's own commands refuses only those, and the clock is never queued.
    let harmless = [topic::commands_for(&id), Topic::Clock.to_string()];
    let is_shared = !harmless
        .iter()
        .any(|filter| roost_proto::filter::covers(filter, &grant.topic.filter(&id)));
    is_shared && !id.is_fleet() && (role.when_full == WhenFull::Refuse || role.takes_commands())
}

fn full_queue(role: &Role, findings: &mut Vec<Finding>) {
    if let Some(grant) = role
        .grants(Operation::Subscribe)
        .iter()
        .find(|grant| blocks_others(role, grant))
    {
        let problem = format!(
            "can block others: while its queue is full, messages in {grant} are refused for everybody"
        );
        let fix = if role.name == *Component::Agent.role() && !role.takes_commands() {
            format!("correct or remove it in roles.{}.subscribe", role.name)
        } else if role.takes_commands() {
            format!(
                "remove it from roles.{}.subscribe, and read there with another login",
                role.name
            )
        } else {
            role.setting(WhenFull::DropOldest)
        };
        findings.push(role.finding(problem, fix));
    }
    if role.when_full == WhenFull::DropOldest
        && (role.takes_commands() || role.example_login().is_fleet())
    {
        let problem = "would drop accepted commands when its queue is full, so the broker ignores its `when_full`";
        findings.push(role.finding(problem.into(), role.setting(WhenFull::Refuse)));
    }
}

#[cfg(test)]
mod tests {
    use crate::{Rules, SHIPPED};

    fn problems(text: &str) -> Vec<String> {
        let findings = text.parse::<Rules>().unwrap().check();
        findings
            .into_iter()
            .map(|finding| format!("{} {}; {}", finding.role, finding.problem, finding.fix))
            .collect()
    }

    fn problems_of_role(body: &str) -> Vec<String> {
        problems(&format!("{SHIPPED}\n[roles.x]\n{body}"))
    }

    #[test]
    fn the_shipped_rules_are_clean() {
        assert_eq!(problems(SHIPPED), [""; 0]);
    }

    #[test]
    fn a_missing_heartbeat_grant_is_reported_with_its_line() {
        let found = problems(&SHIPPED.replacen(r#""roost/control/heartbeat/{id}", "#, "", 1));
        assert_eq!(found.len(), 1);
        assert!(
            found[0].ends_with(r#"add "roost/control/heartbeat/{id}" to roles.agent.publish"#),
            "{found:?}"
        );
    }

    #[test]
    fn every_way_of_speaking_as_another_login_is_reported() {
        for (grant, forged) in [
            (r##""#""##, "heartbeat, a telemetry, a command, a reply"),
            (r#""roost/control/+/pi1""#, "heartbeat"),
            (r#""roost/cmd/{id}/#""#, "command"),
            (r#""+/reply/{id}/+""#, "reply"),
            (r#""roost/control/clock""#, "clock"),
            (
                r#"{ topic = "roost/reply/#", except = ["roost/reply/+/+"] }"#,
                "reply",
            ),
            (
                r#"{ topic = "roost/cmd/#", except = ["roost/cmd/+/+/admin"] }"#,
                "command",
            ),
        ] {
            let found = problems_of_role(&format!("publish = [{grant}]"));
            assert!(
                found.len() == 1 && found[0].contains(&format!("forge a {forged}")),
                "{grant}: {found:?}"
            );
        }
        assert_eq!(
            problems_of_role(r#"publish = ["roost/cmd/+/reboot/{id}", "house/#"]"#),
            [""; 0]
        );
    }

    #[test]
    fn every_way_of_reading_what_passes_between_others_is_reported() {
        for grant in [
            "#",
            "roost/cmd/+/reboot/#",
            "+/reply/admin/+",
            "roost/dropped/#",
            "roost/cmd/pi1/#",
        ] {
            let found = problems_of_role(&format!(
                "subscribe = ['{grant}']\nwhen_full = 'drop-oldest'"
            ));
            assert!(
                found.len() == 1 && found[0].contains("can listen in"),
                "{grant}: {found:?}"
            );
        }
    }

    #[test]
    fn a_misspelt_shipped_role_is_reported_and_a_deleted_one_is_not() {
        let found = problems(&SHIPPED.replace("[roles.agent]", "[roles.agnet]"));
        assert!(
            found.len() == 1 && found[0].contains("rename it to [roles.agent]"),
            "{found:?}"
        );
        assert_eq!(
            problems(&SHIPPED.replace("[roles.agent]", "[roles.box]")),
            [""; 0]
        );
    }

    #[test]
    fn pointless_grants_and_blocking_queues_are_reported_once() {
        for (body, expected) in [
            (
                r#"publish = ["a/{id}", "a/+"]"#,
                r#""a/{id}": "a/+" already allows it"#,
            ),
            (r#"publish = ["a", "a"]"#, "already allows it"),
            (r#"retain = ["a"]"#, "it may not publish there"),
            (r#"subscribe = ["a/#"]"#, "can block others"),
        ] {
            let found = problems_of_role(body);
            assert!(
                found.len() == 1 && found[0].contains(expected),
                "{body}: {found:?}"
            );
        }
    }
}
