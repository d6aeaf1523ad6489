//! What to do about a refusal. A suggested grant loads, allows the attempt, and gives away nothing of Roost's.

use std::fmt;

use roost_proto::{
    LoginName, Name, Topic, filter,
    needs::OPERATOR_VERBS,
    topic,
    verbs::{Files, Join, Verb},
};

use crate::{
    Grant, Operation, Role, WhenFull,
    check::{blocks_others, forgeable, overheard},
    grant::narrowest_grant,
    pattern::ID,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fix {
    /// Changes to the rules.
    Edit(Vec<String>),
    /// No grant is both possible and safe.
    Advice(&'static str),
}

impl fmt::Display for Fix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Edit(changes) => f.write_str(&changes.join(", and ")),
            Self::Advice(advice) => f.write_str(advice),
        }
    }
}

impl Fix {
    /// With the step that puts it in force.
    pub fn hint(&self) -> String {
        match self {
            Self::Edit(_) => format!("{self}, then reload the broker"),
            Self::Advice(_) => self.to_string(),
        }
    }
}

impl Role {
    /// How to let the login do this, where it lacks each of these grants.
    pub(crate) fn fix(&self, lacking: &[Operation], id: &str, topic: &str) -> Fix {
        let Some(grant) = narrowest_grant(id, topic) else {
            return Fix::Advice("no grant can spell this topic; have the client use another");
        };
        if let Some(advice) = lacking
            .iter()
            .find_map(|&operation| self.danger(operation, id, topic, &grant))
        {
            return Fix::Advice(advice);
        }
        let mut changes: Vec<_> = lacking
            .iter()
            .map(|&operation| self.addition(operation, &grant))
            .collect();
        let blocks = |grant| blocks_others(self, grant);
        if lacking == [Operation::Subscribe]
            && blocks(&grant)
            && !self.grants(Operation::Subscribe).iter().any(blocks)
        {
            if self.takes_commands() {
                return Fix::Advice(
                    "give this client a login of its own: a box's full queue would hold up the publishers",
                );
            }
            changes.push(self.setting(WhenFull::DropOldest));
        }
        Fix::Edit(changes)
    }

    pub(crate) fn addition(&self, operation: Operation, grant: &Grant) -> String {
        format!("add {grant} to roles.{}.{operation}", self.name)
    }

    pub(crate) fn setting(&self, when_full: WhenFull) -> String {
        let value = match when_full {
            WhenFull::Refuse => "refuse",
            WhenFull::DropOldest => "drop-oldest",
        };
        format!("set roles.{}.when_full = \"{value}\"", self.name)
    }

    /// What to do instead, if the grant would give away something of Roost's.
    fn danger(
        &self,
        operation: Operation,
        id: &str,
        topic: &str,
        grant: &Grant,
    ) -> Option<&'static str> {
        let publishes = operation != Operation::Subscribe;
        let is_fleet = *id == *Name::fleet();
        if publishes && !is_fleet && filter::covers(topic::DISCOVERY, topic) {
            return Some(
                "have the client use another topic: these are Roost's own discovery configs",
            );
        } else if !grant.topic.overlaps(id, topic::ROOST) {
            return None;
        } else if *id == *LoginName::anonymous() {
            return Some(
                "give this client a login: nothing of Roost's is open to those without one",
            );
        } else if !filter::covers(topic::ROOST, &grant.topic.filter(id)) {
            return Some(
                "have the client name the trees that it needs: a grant for this would open Roost's own topics. \
                 To look at everything, use a login with the role `observer`",
            );
        } else if publishes && !forgeable(self, grant).is_empty() {
            return Some(
                "have the client use its own login's name in the topic: a grant for this would let it speak as another",
            );
        } else if !publishes && !overheard(self, grant).is_empty() {
            return Some(
                "use a login with the role `observer`: a grant for this would show it the commands or output of others",
            );
        }
        let is_telemetry = filter::covers(&topic::telemetry_of(id), topic);
        match Topic::parse(topic) {
            _ if is_telemetry || is_fleet => None,
            _ if operation == Operation::Retain => {
                Some("have the client publish this without the retain flag")
            }
            Some(Topic::Request { verb, .. }) if publishes && !self.may_be_granted(&verb) => Some(
                "use a login with the role `admin`: a grant for this would give the whole role an admin's power",
            ),
            _ if self.is_kept_out_of_roost() => Some(
                "give this client a login with one of Roost's own roles, such as `sensor`, `dashboard` or `operator`",
            ),
            _ => None,
        }
    }

    fn may_be_granted(&self, verb: &Name) -> bool {
        OPERATOR_VERBS.contains(&&**verb)
            || [Files::NAME, Join::NAME].contains(&&**verb)
            || self.name == "admin"
    }

    /// Whether it is a role for the house: it leaves Roost's topics out, and has none of them back.
    fn is_kept_out_of_roost(&self) -> bool {
        let grants = || self.all_grants();
        let leaves_out = grants()
            .flat_map(|grant| &grant.except)
            .any(|except| except.covers(ID, topic::ROOST));
        let is_inside = |filter: String| {
            filter::covers(topic::ROOST, &filter)
                && !filter::covers(&topic::telemetry_of(ID), &filter)
        };
        leaves_out && !grants().any(|grant| is_inside(grant.topic.filter(ID)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Rules, SHIPPED};

    /// The shipped rules with the changes made as a person would make them.
    fn followed(changes: &[String]) -> Rules {
        let mut file: toml::Table = SHIPPED.parse().unwrap();
        for change in changes {
            let (value, key) = match change.strip_prefix("add ") {
                Some(addition) => addition.rsplit_once(" to ").unwrap(),
                None => change[4..]
                    .split_once(" = ")
                    .map(|(key, value)| (value, key))
                    .unwrap(),
            };
            let value: toml::Value = value.parse().unwrap();
            let [_, role, key] = key.split('.').collect::<Vec<_>>()[..] else {
                panic!("{change}")
            };
            let role = file["roles"][role].as_table_mut().unwrap();
            match role.entry(key).or_insert(toml::Value::Array(Vec::new())) {
                toml::Value::Array(grants) if key != "when_full" => grants.push(value),
                setting => *setting = value,
            }
        }
        file.to_string().parse().unwrap()
    }

    #[test]
    fn each_suggested_edit_loads_allows_the_attempt_and_leaves_the_rules_safe() {
        let long = "x".repeat(300);
        let words = [
            "roost",
            "cmd",
            "reply",
            "fleet",
            "ana",
            "pi1",
            "Küche ❤️",
            "{name}",
            "{id}",
            "${x}",
            " a\"\\ ",
            "",
            &long,
        ];
        let mut random = fastrand::Rng::with_seed(12);
        let ana = Name::known("ana");
        let rules = Rules::shipped();
        let roles: Vec<_> = rules.roles().filter(|role| role.name != "fleet").collect();
        let mut edits = 0;
        for _ in 0..1_500 {
            let role = roles[random.usize(..roles.len())];
            let operation = Operation::ALL[random.usize(..3)];
            let mut levels: Vec<_> = (0..random.usize(2..6))
                .map(|_| words[random.usize(..words.len())])
                .collect();
            if random.bool() {
                levels.splice(..2, ["roost", words[random.usize(1..4)]]);
            }
            if operation == Operation::Subscribe && random.bool() {
                let at = random.usize(..levels.len());
                levels[at] = if at + 1 == levels.len() { "#" } else { "+" };
            }
            let topic = levels.join("/");
            let Some(Fix::Edit(changes)) = role.refusal(operation, &ana, &topic).map(|it| it.fix)
            else {
                continue;
            };
            let edited = followed(&changes);
            assert_eq!(
                edited
                    .role(&role.name)
                    .unwrap()
                    .refusal(operation, &ana, &topic),
                None,
                "{changes:?}"
            );
            let findings: Vec<_> = edited
                .check()
                .into_iter()
                .filter(|it| !it.problem.contains("pointless"))
                .collect();
            assert_eq!(findings, [], "{changes:?}");
            assert!(
                role.name != "device" || topic.starts_with('$'),
                "{changes:?}"
            );
            edits += 1;
        }
        assert!(edits > 300, "only {edits} edits were tried");
    }

    #[test]
    fn no_fix_hands_out_an_admins_power_or_opens_roost_to_the_house() {
        let rules = Rules::shipped();
        let ana = Name::known("ana");
        let fix = |role, operation, topic| {
            rules
                .role(role)
                .unwrap()
                .refusal(operation, &ana, topic)
                .unwrap()
                .fix
        };
        for (role, operation, topic) in [
            ("sensor", Operation::Subscribe, "#"),
            ("device", Operation::Subscribe, "roost/status/#"),
            ("device", Operation::Publish, "roost/cmd/pi1/reboot/ana"),
            (
                "device",
                Operation::Publish,
                "homeassistant/device/roost/pi1/config",
            ),
            ("homeassistant", Operation::Subscribe, "roost/+/BTtoMQTT/A4"),
            ("operator", Operation::Publish, "roost/fleet/user-add/ana"),
            ("dashboard", Operation::Subscribe, "roost/reply/#"),
        ] {
            assert!(
                matches!(fix(role, operation, topic), Fix::Advice(_)),
                "{role} {topic}"
            );
        }
        let button = fix(
            "homeassistant",
            Operation::Publish,
            "roost/cmd/garage/open/ana",
        );
        assert_eq!(
            button.to_string(),
            r#"add "roost/cmd/garage/open/{id}" to roles.homeassistant.publish"#
        );
    }
}
