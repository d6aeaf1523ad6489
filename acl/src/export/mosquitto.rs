//! Mosquitto 2's `acl_file`.

use std::collections::BTreeSet;

use roost_proto::{Invalid, LoginName};

use crate::{Operation, Role};

pub(super) const SETTINGS: &str = "\
allow_anonymous false
# Put this after every `listener` line. Without it, any login can take an agent's client id, and so its queue.
use_username_as_clientid true
# Mosquitto acknowledges before it saves. This keeps what a crash can lose to about a second.
persistence true
autosave_interval 1
# Past either limit it drops a command that it has acknowledged. 0 would mean no limit, but with
# `max_queued_messages 0` Debian's 2.0.11 closes the connection after every refusal.
max_queued_messages 1000000
max_queued_bytes 0
max_inflight_messages 100
set_tcp_nodelay true
";

pub(super) fn export(logins: &[(&LoginName, &Role)]) -> Result<String, Invalid> {
    let mut file =
        String::from("# Made by `ctl acl export` from Roost's rules. Edit those, not this.\n");
    for &(id, role) in logins {
        let grants = || {
            let of = |operation, access| {
                role.grants(operation)
                    .iter()
                    .map(move |grant| (access, grant))
            };
            of(Operation::Publish, "write").chain(of(Operation::Subscribe, "read"))
        };
        let denied: BTreeSet<String> = grants()
            .flat_map(|(_, grant)| &grant.except)
            .map(|except| except.filter(id))
            .collect();
        file += &format!("\n# role {}\nuser {id}\n", role.name);
        for filter in &denied {
            // A `deny` line overrides all of the user's grants, for reading and writing alike.
            let hurt = grants().find(|(_, grant)| {
                grant.topic.overlaps(id, filter)
                    && !grant.except.iter().any(|except| except.covers(id, filter))
            });
            if let Some((_, grant)) = hurt {
                return Err(Invalid(format!(
                    "Mosquitto cannot express role `{}`: leaving out {filter} there would also cut into {grant}. \
                     List the trees that the role needs, in place of `except`",
                    role.name
                )));
            }
            file += &format!("topic deny {filter}\n");
        }
        file.extend(
            grants().map(|(access, grant)| format!("topic {access} {}\n", grant.topic.filter(id))),
        );
    }
    Ok(file)
}

#[cfg(test)]
mod tests {
    use crate::{Directory, Rules, export::Format};

    fn export(list: &str, topics_only: bool) -> Result<String, String> {
        let directory = Directory::from_list(Rules::shipped(), list).unwrap();
        directory
            .export(Format::Mosquitto, topics_only)
            .map_err(|error| error.0)
    }

    #[test]
    fn an_agent_gets_its_own_topics_and_no_others() {
        let file = export("pi1.role = 'agent'", true).unwrap();
        let expected = "user pi1\ntopic write roost/control/heartbeat/pi1\ntopic write roost/reply/+/pi1/#\n\
                        topic read roost/cmd/pi1/#\ntopic read roost/control/clock\n";
        assert!(file.ends_with(expected), "{file}");
    }

    #[test]
    fn what_mosquitto_cannot_express_is_an_error() {
        assert!(
            export("pi1.role = 'agent'", false)
                .unwrap_err()
                .contains("cannot enforce `retain`")
        );
        assert!(
            export("ha.role = 'homeassistant'", true)
                .unwrap_err()
                .contains("cannot express role `homeassistant`")
        );
    }
}
