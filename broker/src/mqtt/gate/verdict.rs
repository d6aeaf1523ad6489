//! What the rules in force mean for a message that is queued already.

use roost_acl::{Directory, Operation};
use roost_proto::LoginName;

use crate::mqtt::policy::Envelope;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Deliver,
    /// It stays, unsent, until its grant is back. A slip in the rules must not destroy an addressed message.
    Withhold,
    Remove,
}

/// `depends_on_author` is for a message that its author has published, and that has never been sent.
pub(crate) fn verdict(
    directory: &Directory,
    (receiver, client_id): (&LoginName, &str),
    topic: &str,
    envelope: Option<Envelope>,
    depends_on_author: bool,
) -> Verdict {
    if !directory.logins.contains_key(receiver) {
        return Verdict::Remove;
    }
    // A login whose role is missing cannot connect, so its queue can stay as it is.
    let is_readable = directory.role_of(receiver).is_none_or(|role| {
        role.for_client(client_id)
            .allows(Operation::Subscribe, receiver, topic)
    });
    let Some(Envelope { author, .. }) = envelope.filter(|envelope| envelope.addressee == *receiver)
    else {
        return if is_readable {
            Verdict::Deliver
        } else {
            Verdict::Remove
        };
    };
    if depends_on_author && !directory.logins.contains_key(&author) {
        return Verdict::Remove;
    }
    let may_publish = directory
        .role_of(&author)
        .is_some_and(|role| role.allows(Operation::Publish, &author, topic));
    if is_readable && (may_publish || !depends_on_author) {
        Verdict::Deliver
    } else {
        Verdict::Withhold
    }
}

#[cfg(test)]
mod tests {
    use roost_acl::Login;

    use super::*;

    const RULES: &str =
        "[roles.reader]\nsubscribe = ['to/#']\n[roles.writer]\npublish = ['to/#']\n[roles.nothing]";

    fn judged(
        receivers_role: &'static str,
        authors_role: Option<&'static str>,
        is_addressed: bool,
    ) -> Verdict {
        let [bob, ana] = ["bob", "ana"].map(|name| name.parse::<LoginName>().unwrap());
        let mut directory = Directory::new(RULES.parse().unwrap(), Default::default());
        for (login, role) in [(&bob, Some(receivers_role)), (&ana, authors_role)] {
            directory
                .logins
                .extend(role.map(|role| (login.clone(), Login::of_role(role.parse().unwrap()))));
        }
        let envelope = is_addressed.then(|| Envelope {
            addressee: bob.clone(),
            author: ana,
        });
        verdict(&directory, (&bob, "phone"), "to/bob", envelope, true)
    }

    #[test]
    fn a_lost_grant_removes_a_plain_message_and_only_withholds_an_addressed_one() {
        assert_eq!(judged("reader", Some("writer"), true), Verdict::Deliver);
        assert_eq!(judged("nothing", Some("writer"), false), Verdict::Remove);
        assert_eq!(judged("nothing", Some("writer"), true), Verdict::Withhold);
        assert_eq!(judged("reader", Some("nothing"), true), Verdict::Withhold);
        assert_eq!(judged("reader", Some("misspelt"), true), Verdict::Withhold);
    }

    #[test]
    fn an_addressed_message_goes_with_its_authors_login_and_a_missing_role_loses_nothing() {
        assert_eq!(judged("reader", None, true), Verdict::Remove);
        assert_eq!(judged("misspelt", None, false), Verdict::Deliver);
    }
}
