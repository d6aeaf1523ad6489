//! A rules file, through `check`, the decisions and both exports.
#![no_main]

use roost_acl::{Directory, Login, Operation, Rules, export::Format};
use roost_proto::Name;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(rules) = text.parse::<Rules>() else {
        return;
    };
    rules.check();
    for role in rules.roles() {
        for topic in ["roost/cmd/pi1/ping/ana", "#", "+/ana/#", "$SYS/x", "é//"] {
            for operation in [Operation::Publish, Operation::Subscribe, Operation::Retain] {
                role.refusal(operation, &Name::known("ana"), topic);
            }
        }
    }
    let names = rules.roles().map(|role| role.name.parse::<Name>().unwrap());
    let logins = names
        .map(|role| (role.clone().into(), Login::of_role(role)))
        .collect();
    let directory = Directory::new(rules, logins);
    for format in [Format::Mosquitto, Format::Rabbitmq] {
        _ = directory.export(format, true);
    }
});
