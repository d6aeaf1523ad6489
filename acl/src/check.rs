//! Finds what is wrong in a rules file that parses.

use roost_proto::{Name, Topic, needs::Component, topic};

use crate::{Grant, Operation, Role, Rules, WhenFull, grant::ID};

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
                Err(_) if matches!(component, Component::Fleet | Component::Admin) => {
                    findings.push(Finding {
                        role: name.to_string(),
                        problem: "is missing, and `ctl` cannot manage the broker without it".into(),
                        fix: format!("copy [roles.{name}] from the shipped rules"),
                    })
                }
                Err(_) => {}
            }
        }
        for role in self.roles() {
            if role.takes_commands() && role.name != *Component::Agent.role() {
                missing_grants(role, Component::Agent, &mut findings);
            }
            impersonation(role, &mut findings);
            pointless_grants(role, &mut findings);
            full_queue(role, &mut findings);
        }
        findings
    }
}

impl Role {
    fn finding(&self, problem: String, fix: String) -> Finding {
        Finding { role: self.name.clone(), problem, fix }
    }

    /// A login to try the role with.
    fn example_login(&self) -> Name {
        if self.name == *Component::Fleet.role() { Name::fleet() } else { Name::known("example-login") }
    }
}

fn missing_grants(role: &Role, component: Component, findings: &mut Vec<Finding>) {
    let id = role.example_login();
    let subscriptions =
        component.subscriptions(&id).into_iter().map(|interest| (Operation::Subscribe, interest.filter));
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
            if !role.grants(Operation::Publish).iter().any(|grant| grant.topic.overlaps(&id, topic::COMMANDS))
            {
                needs.push((Operation::Publish, filter));
            }
            continue;
        }
        needs.extend(retained.then(|| (Operation::Retain, filter.clone())));
        needs.push((Operation::Publish, filter));
    }
    for (operation, topic) in
        needs.into_iter().filter(|(operation, topic)| !role.allows(*operation, &id, topic))
    {
        let shown = if id.is_fleet() { topic.clone() } else { topic.replace(&*id, ID) };
        let problem = format!("has no {operation} grant for {shown}, which every {} needs", component.role());
        findings.push(role.finding(problem, Role::fix(&role.name, operation, &id, &topic)));
    }
    if component.is_persistent() && !role.persistent {
        let problem = "may not keep a session, so nothing queues for it while it is away".into();
        findings.push(role.finding(problem, format!("set roles.{}.persistent = true", role.name)));
    }
}

fn impersonation(role: &Role, findings: &mut Vec<Finding>) {
    let id = role.example_login();
    for grant in role.grants(Operation::Publish) {
        let forged = topic::SPOKEN_FOR.into_iter().filter_map(|(what, family, speaker)| {
            let topic = witness(grant, &id, family)?;
            let own = match speaker {
                Some(level) => topic.split('/').nth(level) == Some(&id),
                None => id.is_fleet() && family != topic::DROPPED,
            };
            (!own).then_some(what)
        });
        let forged: Vec<_> = forged.collect();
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
    let (mut ours, mut theirs) = (grant.topic.levels(id).peekable(), family.split('/').peekable());
    let mut levels = Vec::new();
    loop {
        let pair = [ours.next_if(|level| *level != "#"), theirs.next_if(|level| *level != "#")];
        if pair == [None, None] {
            break;
        }
        levels.push(pair.into_iter().flatten().find(|level| *level != "+").unwrap_or(STRANGER));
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
            let holds =
                |other: &Grant, grant: &Grant| other == grant || other.covers(ID, &grant.topic.filter(ID));
            // Of two grants that hold each other, only the later one is reported.
            let wider = grants.iter().enumerate().find(|&(at, other)| {
                at != index && holds(other, grant) && (at < index || !holds(grant, other))
            });
            let publishable = |other: &Grant| other.topic.overlaps("+", &grant.topic.filter("+"));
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
            findings.push(role.finding(problem, format!("remove it from roles.{}.{operation}", role.name)));
        }
    }
}

fn full_queue(role: &Role, findings: &mut Vec<Finding>) {
    let id = role.example_login();
    // A full queue of one's own commands refuses only those, and the clock is never queued.
    let harmless = [topic::commands_for(&id), Topic::Clock.to_string()];
    let shared = |grant: &&Grant| {
        !harmless.iter().any(|filter| roost_proto::filter::covers(filter, &grant.topic.filter(&id)))
    };
    let (problem, wanted) = match (role.when_full, role.grants(Operation::Subscribe).iter().find(shared)) {
        (WhenFull::Refuse, Some(grant)) if !id.is_fleet() => (
            format!(
                "can block others: while its queue is full, messages in {grant} are refused for everybody"
            ),
            "drop-oldest",
        ),
        (WhenFull::DropOldest, _) if role.takes_commands() || id.is_fleet() => {
            ("drops accepted commands when its queue is full".into(), "refuse")
        }
        _ => return,
    };
    findings.push(role.finding(problem, format!("set roles.{}.when_full = \"{wanted}\"", role.name)));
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
            (r#"{ topic = "roost/reply/#", except = ["roost/reply/+/+"] }"#, "reply"),
            (r#"{ topic = "roost/cmd/#", except = ["roost/cmd/+/+/admin"] }"#, "command"),
        ] {
            let found = problems_of_role(&format!("publish = [{grant}]"));
            assert!(
                found.len() == 1 && found[0].contains(&format!("forge a {forged}")),
                "{grant}: {found:?}"
            );
        }
        assert_eq!(problems_of_role(r#"publish = ["roost/cmd/+/reboot/{id}", "house/#"]"#), [""; 0]);
    }

    #[test]
    fn pointless_grants_and_blocking_queues_are_reported_once() {
        for (body, expected) in [
            (r#"publish = ["a/{id}", "a/+"]"#, r#""a/{id}": "a/+" already allows it"#),
            (r#"publish = ["a", "a"]"#, "already allows it"),
            (r#"retain = ["a"]"#, "it may not publish there"),
            (r#"subscribe = ["a/#"]"#, "can block others"),
        ] {
            let found = problems_of_role(body);
            assert!(found.len() == 1 && found[0].contains(expected), "{body}: {found:?}");
        }
    }
}
