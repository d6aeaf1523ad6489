//! Topic aliases towards a client. No I/O.
//!
//! A message that waits for a commit can be overtaken or taken back. So an alias stands alone only once a packet that
//! defines it is certain to be ahead, and it never changes its topic.

use foldhash::HashMap;

use crate::mqtt::wire::TopicForm;

const MAX_ALIASES: u16 = 256;
/// A shorter topic takes no more than its alias. A longer one is not worth the memory.
const TOPIC_BYTES: std::ops::RangeInclusive<usize> = 4..=256;

struct Alias {
    number: u16,
    /// The client knows it once so many held pieces have left the outbox.
    known_after: u64,
}

pub(super) struct Aliases {
    maximum: u16,
    by_topic: HashMap<Box<str>, Alias>,
}

impl Aliases {
    /// `None` for a client that takes none.
    pub(super) fn new(maximum: u16) -> Option<Box<Self>> {
        (maximum > 0).then(|| {
            Box::new(Self {
                maximum: maximum.min(MAX_ALIASES),
                by_topic: HashMap::default(),
            })
        })
    }

    pub(super) fn could_add(&self, topic: &str) -> bool {
        self.by_topic.len() < self.maximum.into()
            && TOPIC_BYTES.contains(&topic.len())
            && !self.by_topic.contains_key(topic)
    }

    pub(super) fn add(&mut self, topic: &str) {
        let number = self.by_topic.len() as u16 + 1;
        self.by_topic.insert(
            topic.into(),
            Alias {
                number,
                known_after: u64::MAX,
            },
        );
    }

    /// For a packet that will have left once `leaves_with` held pieces have, of which `released` have so far.
    pub(super) fn form(&mut self, topic: &str, released: u64, leaves_with: u64) -> TopicForm {
        let Some(alias) = self.by_topic.get_mut(topic) else {
            return TopicForm::Whole;
        };
        if alias.known_after <= released {
            return TopicForm::Alias(alias.number);
        }
        alias.known_after = alias.known_after.min(leaves_with);
        TopicForm::Both(alias.number)
    }

    /// Held packets have been taken back, so each is defined again.
    pub(super) fn doubt_all(&mut self) {
        for alias in self.by_topic.values_mut() {
            alias.known_after = u64::MAX;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_alias_stands_alone_only_behind_a_definition_that_cannot_be_overtaken_or_lost() {
        let mut aliases = Aliases::new(1).unwrap();
        aliases.add("held");
        assert!(!aliases.could_add("other"));
        assert_eq!(aliases.form("other", 0, 0), TopicForm::Whole);
        assert_eq!(aliases.form("held", 0, 1), TopicForm::Both(1));
        assert_eq!(aliases.form("held", 0, 2), TopicForm::Both(1));
        assert_eq!(aliases.form("held", 1, 3), TopicForm::Alias(1));
        aliases.doubt_all();
        assert_eq!(aliases.form("held", 3, 3), TopicForm::Both(1));
        assert_eq!(aliases.form("held", 3, 3), TopicForm::Alias(1));
    }
}
