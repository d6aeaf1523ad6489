//! Why something is refused, and what would allow it.

use std::fmt;

use crate::{Fix, Operation, Role, pattern::ID};

/// Long enough for any topic that people write. It keeps reasons and log lines short.
const SHOWN_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub operation: Operation,
    pub cause: String,
    pub fix: Fix,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Role {
    pub fn allows_publish(&self, id: &str, topic: &str, retain: bool) -> bool {
        self.allows(Operation::Publish, id, topic)
            && (!retain || self.allows(Operation::Retain, id, topic))
    }

    /// Why the login may not do this, if it may not. Setting the retain flag takes the grant to publish too.
    pub fn refusal(&self, attempt: Operation, id: &str, topic: &str) -> Option<Refusal> {
        let mut lacking = match attempt {
            Operation::Retain => vec![Operation::Publish, attempt],
            _ => vec![attempt],
        };
        lacking.retain(|&operation| self.grant_for(operation, id, topic).is_none());
        let operation = *lacking.first()?;
        let role = &self.name;
        let mut cause = format!(
            "role `{role}` has no {operation} grant for {}",
            shown(topic)
        );
        if let Some(near) = self
            .grants(operation)
            .iter()
            .find(|grant| grant.topic.covers(id, topic))
        {
            let except = near
                .except
                .iter()
                .find(|except| except.covers(id, topic))
                .map(|except| except.filter(ID));
            cause.extend(
                except.map(|except| format!(": it lies in {except}, which its grant leaves out")),
            );
        }
        Some(Refusal {
            operation,
            cause,
            fix: self.fix(&lacking, id, topic),
        })
    }

    /// What a subscriber is told whose filter is granted, and matches topics that are not.
    pub fn withholding(&self, id: &str, filter: &str) -> Option<String> {
        let grant = self.grant_for(Operation::Subscribe, id, filter);
        let grant = grant.filter(|grant| !grant.covers(id, filter))?;
        let withheld = if grant.topic.covers(id, filter) {
            let excepted = grant
                .except
                .iter()
                .filter(|except| except.overlaps(id, filter));
            let excepted = roost_text::listed(excepted.map(|except| except.filter(ID)));
            format!(
                "what lies in {} is withheld, unless role `{}` has another grant for it",
                shown(&excepted),
                self.name
            )
        } else {
            format!("what role `{}` has no grant for is withheld", self.name)
        };
        Some(format!("of {}, {withheld}", shown(filter)))
    }
}

fn shown(topic: &str) -> String {
    roost_text::printable(&roost_text::clipped(topic, SHOWN_CHARS)).into_owned()
}

#[cfg(test)]
mod tests {
    use roost_proto::Name;

    use super::*;
    use crate::Rules;

    #[test]
    fn a_refusal_names_the_role_the_topic_and_the_line_to_add() {
        let rules = Rules::shipped();
        let ana = Name::known("ana");
        let refusal = rules
            .role("dashboard")
            .unwrap()
            .refusal(Operation::Publish, &ana, "roost/cmd/pi1/reboot/ana")
            .unwrap();
        assert_eq!(
            refusal.cause,
            "role `dashboard` has no publish grant for roost/cmd/pi1/reboot/ana"
        );
        assert_eq!(
            refusal.fix.to_string(),
            r#"add "roost/cmd/pi1/reboot/{id}" to roles.dashboard.publish"#
        );
        let refusal = rules
            .role("device")
            .unwrap()
            .refusal(Operation::Subscribe, &ana, "roost/+/x")
            .unwrap();
        assert!(
            refusal
                .cause
                .ends_with("it lies in roost/#, which its grant leaves out"),
            "{refusal}"
        );
    }
}
