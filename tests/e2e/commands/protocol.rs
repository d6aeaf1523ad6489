//! Programs that know only what `docs/protocol.md` says.

use roost_rig::mqtt::resume;
use serde_json::json;

use super::*;

/// An agent that is connected, and lit.
fn foreign_agent(lab: &Lab) -> (Mqtt, Profile) {
    let login = lab.login("pi1", "agent");
    Mqtt::connect(&login).publish(message(
        "roost/control/heartbeat/pi1",
        r#"{"status":"up","interval_s":600}"#,
    ));
    let mut agent = Mqtt::connect_with(&login, resume("pi1"));
    agent.subscribe("roost/cmd/pi1/#");
    (agent, login)
}

fn answer(login: &Profile, reply: &Value) {
    Mqtt::connect(login).publish(message(
        &format!("roost/reply/admin/{}", login.name),
        reply.to_string(),
    ));
}

#[test]
fn ctl_and_the_history_take_the_least_reply_from_a_foreign_agent_and_from_no_other_box() {
    let lab = Lab::start();
    let ((mut agent, login), pi2) = (foreign_agent(&lab), lab.login("pi2", "agent"));
    let mut send = lab.spawn_ctl("send pi1 greet who=ana --id one --wait 60s");
    let command = agent.take();
    let payload: Value = ciborium::from_reader(&command.payload[..]).unwrap();
    assert_eq!(
        payload,
        json!({ "id": "one", "args": { "who": "ana" }, "progress": true })
    );
    let correlation_data = command.properties.unwrap().correlation_data;
    for (from, reply) in [
        (
            &pi2,
            json!({ "id": "one", "status": "failed", "agent": "pi1" }),
        ),
        (
            &login,
            json!({ "id": "one", "status": "ok", "stdout": "hello" }),
        ),
    ] {
        let properties = Some(PublishProperties {
            correlation_data: correlation_data.clone(),
            ..Default::default()
        });
        let reply = message(
            &format!("roost/reply/admin/{}", from.name),
            reply.to_string(),
        );
        Mqtt::connect(from).publish(Publish {
            properties,
            ..reply
        });
    }
    assert_eq!(send.wait().ok().stdout, "hello");
    assert_eq!(lab.ctl("job one").ok().stdout, "hello");
}

#[test]
fn a_job_that_was_seen_running_is_never_recorded_as_never_run_and_a_late_result_corrects_it() {
    let lab = Lab::start();
    let (_agent, login) = foreign_agent(&lab);
    lab.ctl("send pi1 work --id one --detach").ok();
    for (said, recorded) in [
        ("running", "running"),
        ("expired", "interrupted"),
        ("ok", "ok"),
        ("failed", "ok"),
    ] {
        answer(&login, &json!({ "id": "one", "status": said }));
        assert_eq!(job(&lab, "one")["status"], recorded);
    }
}

#[test]
fn the_fleet_service_answers_requests_in_json() {
    let lab = Lab::start();
    lab.login("pi1", "agent");
    lab.ctl("send pi1 ping").exits(4);
    let mut asker = Mqtt::connect(&lab.admin());
    let mut answers = Mqtt::connect(&lab.admin());
    answers.subscribe("roost/reply/admin/fleet");
    let mut ask = |verb: &str, request: &str| {
        asker.publish(message(&format!("roost/fleet/{verb}/admin"), request));
        serde_json::from_slice::<Value>(&answers.take().payload).unwrap()
    };
    assert_eq!(ask("agents", "{}")["ok"]["items"][0]["name"], "pi1");
    assert_eq!(
        ask("jobs", r#"{"agent":"pi1"}"#)["ok"]["items"][0]["status"],
        "queued"
    );
    assert_eq!(
        ask("actions", r#"{"agent":"pi2"}"#)["error"]["hint"],
        "did you mean `pi1`?"
    );
}
