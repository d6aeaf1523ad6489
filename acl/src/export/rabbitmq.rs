//! RabbitMQ's definitions.
//!
//! Its MQTT plugin turns `/` into `.` and `+` into `*`, and holds the result against a regular expression: a topic
//! for `write`, and the filter itself for `read`.

use roost_proto::{Invalid, LoginName};
use serde_json::json;

use crate::{Grant, Operation, Role, pattern::Pattern};

pub(super) const SETTINGS: &str = "\
mqtt.allow_anonymous = false
mqtt.durable_queue_type = quorum
# The default ends a session, and its queue, after one day.
mqtt.max_session_expiry_interval_seconds = infinity
# The default closes the socket without saying why.
mqtt.disconnect_on_unauthorized = false
mqtt.prefetch = 64
# ctl takes its replies at QoS 0 here, and the default drops those for a client that is slow to read.
mqtt.mailbox_soft_limit = 0
";

/// Any one level, but not the `#` of a filter.
const ONE_LEVEL: &str = r"(|[^.#]|[^.][^.]+)";

pub(super) fn export(logins: &[(&LoginName, &Role)]) -> Result<String, Invalid> {
    let mut permissions = Vec::new();
    let mut topic_permissions = Vec::new();
    for &(id, role) in logins {
        // A session is a pair of queues named after its client id. Nobody but an agent may use that agent's name, and
        // `ctl` puts its login before a dot, which no name has.
        let queues = format!(r"mqtt-(subscription-{id}(\..*)?qos[01]|will-{id}(\..*)?)");
        let resources = format!(r"\A(amq\.topic|{queues})\z");
        let configure = format!(r"\A{queues}\z");
        permissions.push(json!({ "user": id, "vhost": "/", "configure": configure, "write": resources, "read": resources }));
        let [write, read] = [Operation::Publish, Operation::Subscribe].map(|operation| {
            let grants: Result<Vec<_>, _> = role
                .grants(operation)
                .iter()
                .map(|grant| expression(grant, id))
                .collect();
            let cannot = |why| {
                Invalid(format!(
                    "RabbitMQ cannot express role `{}`: {why}",
                    role.name
                ))
            };
            // A user with no entry could use every topic, so an empty list becomes an expression that never matches.
            grants
                .map(|grants| {
                    if grants.is_empty() {
                        "(?!)".into()
                    } else {
                        format!(r"(?s)\A({})\z", grants.join("|"))
                    }
                })
                .map_err(cannot)
        });
        topic_permissions.push(
            json!({ "user": id, "vhost": "/", "exchange": "amq.topic", "write": write?, "read": read? }),
        );
    }
    // By default a quorum queue drops a message in silence after 20 redeliveries.
    let policy = json!({
        "name": "roost", "vhost": "/", "pattern": "^mqtt-subscription-", "apply-to": "quorum_queues", "priority": 0,
        "definition": { "delivery-limit": -1 },
    });
    let definitions = json!({ "permissions": permissions, "topic_permissions": topic_permissions, "policies": [policy] });
    Ok(format!("{definitions:#}\n"))
}

fn expression(grant: &Grant, id: &str) -> Result<String, String> {
    let excepts = grant
        .except
        .iter()
        .map(|except| Ok(format!(r"(?!{}\z)", overlapping(&levels(except, id)?))));
    Ok(excepts.collect::<Result<String, String>>()? + &inside(&levels(&grant.topic, id)?))
}

fn levels<'a>(pattern: &'a Pattern, id: &'a str) -> Result<Vec<&'a str>, String> {
    match pattern.levels(id).find(|level| level.contains(['.', '*'])) {
        Some(level) => Err(format!(
            "it reads the . or * in `{level}` as a separator or a wildcard"
        )),
        None => Ok(pattern.levels(id).collect()),
    }
}

fn escaped(level: &str) -> String {
    level
        .chars()
        .flat_map(|c| {
            r"\^$|?()[]{}"
                .contains(c)
                .then_some('\\')
                .into_iter()
                .chain([c])
        })
        .collect()
}

/// Matches the keys of topics and filters that lie wholly inside the pattern.
fn inside(levels: &[&str]) -> String {
    let step = |(index, &level): (usize, &&str)| match (index, level) {
        (0, "#") => ".*".into(),
        (_, "#") => r"(\..*)?".into(),
        (0, "+") => ONE_LEVEL.into(),
        (_, "+") => format!(r"\.{ONE_LEVEL}"),
        (0, _) => escaped(level),
        _ => format!(r"\.{}", escaped(level)),
    };
    levels.iter().enumerate().map(step).collect()
}

/// Matches the keys of topics and filters that share a topic with the pattern.
fn overlapping(levels: &[&str]) -> String {
    let [level, rest @ ..] = levels else {
        return String::new();
    };
    let here = match *level {
        "#" => return ".*".into(),
        "+" => "[^.]*".into(),
        literal => format!(r"({}|\*)", escaped(literal)),
    };
    let after = match rest {
        [] => r"(\.#)?".into(),
        ["#"] => r"(\..*)?".into(),
        _ => format!(r"\.{}", overlapping(rest)),
    };
    format!("(#.*|{here}{after})")
}

#[cfg(test)]
mod tests {
    use regex_lite::Regex;

    use super::*;
    use crate::rules::tests::{random_filter, random_rules};

    #[test]
    fn the_expressions_allow_exactly_what_the_grants_do() {
        let mut rng = fastrand::Rng::with_seed(2);
        let regex = |expression: String| Regex::new(&format!(r"\A({expression})\z")).unwrap();
        for _ in 0..200 {
            let rules = random_rules(&mut rng, &["a", "{id}", "+", "b(c"]);
            let grant = &rules.role("r").unwrap().grants(Operation::Publish)[0];
            let inside = regex(inside(&levels(&grant.topic, "me").unwrap()));
            let excepts: Vec<_> = grant
                .except
                .iter()
                .map(|except| regex(overlapping(&levels(except, "me").unwrap())))
                .collect();
            for filter in (0..60).map(|_| random_filter(&mut rng, &["a", "me", "+", "b(c", "aa"])) {
                let key = filter.replace('/', ".").replace('+', "*");
                let allowed =
                    inside.is_match(&key) && !excepts.iter().any(|except| except.is_match(&key));
                assert_eq!(allowed, grant.covers("me", &filter), "{grant} {filter}");
            }
        }
    }
}
