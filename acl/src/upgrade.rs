//! What the shipped rules have gained since a user copied them.

use crate::{Finding, Operation, Rules, pattern::ID, rules::shipped_section};

/// The shipped rules of each earlier release, the oldest first.
const RELEASED: [&str; 1] = [include_str!("../released/0.1.0.toml")];

/// Whether this is an earlier release's file that nobody has edited.
pub fn is_outdated_copy(text: &str) -> bool {
    RELEASED.contains(&text)
}

impl Rules {
    /// The lines that newer features need and that these rules lack. All else works without them.
    pub fn missed_upgrades(&self) -> Vec<Finding> {
        let oldest: Self = RELEASED[0].parse().expect("released rules parse");
        let mut missed = Vec::new();
        for shipped in Self::shipped().roles() {
            let mut note = |problem, fix| {
                missed.push(Finding {
                    role: shipped.name.clone(),
                    problem,
                    fix,
                })
            };
            match (oldest.role(&shipped.name), self.role(&shipped.name)) {
                (Err(_), Err(_)) => {
                    let lines = shipped_section(&shipped.name).unwrap_or_default();
                    note(
                        "is new in the shipped rules".into(),
                        format!("add\n{lines}"),
                    );
                }
                (Ok(old), Ok(own)) => {
                    for operation in Operation::ALL {
                        let is_new = |grant: &&_| !old.grants(operation).contains(grant);
                        for grant in shipped.grants(operation).iter().filter(is_new) {
                            if !own.allows(operation, ID, &grant.topic.filter(ID)) {
                                let problem =
                                    format!("may now {operation} to {grant} in the shipped rules");
                                note(problem, own.addition(operation, grant));
                            }
                        }
                    }
                }
                _ => {}
            }
        }
        missed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SHIPPED;

    #[test]
    fn released_rules_stay_clean_and_are_told_each_line_that_they_lack() {
        assert!(!is_outdated_copy(SHIPPED));
        assert_eq!(Rules::shipped().missed_upgrades(), []);
        let old: Rules = RELEASED[0].parse().unwrap();
        assert_eq!(old.check(), []);
        let fixes: Vec<_> = old.missed_upgrades().into_iter().map(|it| it.fix).collect();
        assert_eq!(fixes[1], r#"add "$SYS/#" to roles.dashboard.subscribe"#);
        let added: Rules = fixes[0].replacen("add", RELEASED[0], 1).parse().unwrap();
        assert_eq!(added.role("bridge"), Rules::shipped().role("bridge"));
    }
}
