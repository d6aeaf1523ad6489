//! Why something is refused, and what would allow it.

use std::fmt;

use roost_proto::{Name, text};

use crate::{Operation, Role, grant::ID};

/// Long enough for any topic that people write. It keeps reasons and log lines short.
const SHOWN_CHARS: usize = 200;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub operation: Operation,
    pub cause: String,
    /// The change to the rules that would allow it.
    pub fix: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)
    }
}

impl Role {
    /// The operation that a publish lacks a grant for, if any.
    pub fn lacks_for_publish(&self, id: &Name, topic: &str, retain: bool) -> Option<Operation> {
        if !self.allows(Operation::Publish, id, topic) {
            Some(Operation::Publish)
        } else {
            (retain && !self.allows(Operation::Retain, id, topic)).then_some(Operation::Retain)
        }
    }

    /// Explains an operation that this role is not granted.
    pub fn refusal(&self, operation: Operation, id: &Name, topic: &str) -> Refusal {
        let role = &self.name;
        let shown = text::printable(&text::clipped(topic, SHOWN_CHARS)).into_owned();
        let mut cause = format!("role `{role}` has no {operation} grant for {shown}");
        if let Some(near) = self.grants(operation).iter().find(|grant| grant.topic.covers(id, topic)) {
            let except =
                near.except.iter().find(|except| except.overlaps(id, topic)).map(|except| except.filter(ID));
            cause.extend(
                except.map(|except| format!(": it reaches into {except}, which its grant leaves out")),
            );
        }
        Refusal { operation, cause, fix: Self::fix(role, operation, id, topic) }
    }

    /// The narrowest entry that allows `topic` to the login, and its like to the role's other logins.
    pub fn fix(role: &str, operation: Operation, id: &Name, topic: &str) -> String {
        let topic = text::clipped(topic, SHOWN_CHARS);
        let entry: Vec<_> = topic.split('/').map(|level| if level == &**id { ID } else { level }).collect();
        format!("add {:?} to roles.{role}.{operation}", entry.join("/"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Rules;

    #[test]
    fn a_refusal_names_the_role_the_topic_and_the_line_to_add() {
        let (rules, ana) = (Rules::shipped(), Name::known("ana"));
        let refusal =
            rules.role("dashboard").unwrap().refusal(Operation::Publish, &ana, "roost/cmd/pi1/reboot/ana");
        assert_eq!(refusal.cause, "role `dashboard` has no publish grant for roost/cmd/pi1/reboot/ana");
        assert_eq!(refusal.fix, r#"add "roost/cmd/pi1/reboot/{id}" to roles.dashboard.publish"#);
        let refusal = rules.role("device").unwrap().refusal(Operation::Subscribe, &ana, "#");
        assert!(refusal.cause.ends_with("it reaches into roost/#, which its grant leaves out"), "{refusal}");
    }
}
