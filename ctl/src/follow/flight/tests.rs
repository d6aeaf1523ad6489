use roost_proto::verbs::Addressee;

use super::*;

const ONLY: TrackId = TrackId(0);
const SECOND: Duration = Duration::from_secs(1);

/// Plays a send of `ping` to one box that is up for 30 seconds.
fn play(past: Past, script: impl FnOnce(&mut Flight<'_>, Situation<'_>)) {
    let now = Instant::now();
    let addressee = Addressee {
        name: Name::known("pi1"),
        patience_ms: 30_000,
        ttl_s: Some(60),
        reboot_s: None,
        objection: None,
    };
    let mut presences = Presences::new(now);
    presences.expect(&addressee);
    let order = Order {
        action: &Name::known("ping"),
        patience_if_down: Duration::ZERO,
        ttl: None,
        wait: Wait::WhileUp,
        past,
        printing: None,
        cancels_at_ctrl_c: false,
    };
    let mut flight = Flight::new(
        &order,
        Name::known("ana"),
        &[Part {
            addressee: &addressee,
            id: "7".parse().unwrap(),
            args: Rc::default(),
        }],
        now,
    );
    script(
        &mut flight,
        Situation {
            now,
            presences: &presences,

            is_connected: true,
            can_hear_replies: true,
        },
    );
}

fn published(flight: &mut Flight<'_>) -> Vec<Message> {
    let message = |effect| match effect {
        Effect::Publish { message, .. } => Some(message),
        _ => None,
    };
    flight
        .take_effects()
        .into_iter()
        .filter_map(message)
        .collect()
}

fn later(situation: Situation<'_>, seconds: u32) -> Situation<'_> {
    Situation {
        now: situation.now + seconds * SECOND,
        ..situation
    }
}

#[test]
fn a_refusal_of_the_first_copy_means_that_it_never_ran() {
    play(Past::Fresh, |flight, at| {
        flight.send_all(Past::Fresh, Ok(()), at.now);
        flight.on_answer(ONLY, Ok(Accepted::NobodyListens), at.now);
        assert_eq!(
            (flight.outcome(ONLY).label(), flight.is_over(at)),
            ("refused", true)
        );
    });
}

#[test]
fn after_a_lost_answer_it_is_sent_again_with_less_time_and_no_refusal_says_that_it_never_ran() {
    play(Past::Fresh, |flight, at| {
        flight.send_all(Past::Fresh, Ok(()), at.now);
        flight.on_answer(
            ONLY,
            Err(PublishError::Unknown("cut".into())),
            later(at, 10).now,
        );
        let expiries: Vec<_> = published(flight)
            .iter()
            .map(|copy| copy.expiry.unwrap().as_secs())
            .collect();
        assert_eq!(expiries, [60, 49]);
        flight.on_answer(ONLY, Ok(Accepted::NobodyListens), later(at, 11).now);
        assert_eq!(flight.reason_to_give_up(later(at, 20)), None);
        assert!(flight.reason_to_give_up(later(at, 26)).is_some());
        assert_eq!(flight.outcome(ONLY).label(), "unknown");
    });
}

#[test]
fn a_stored_command_is_waited_for_while_its_box_may_be_up_or_ctl_itself_is_cut_off() {
    play(Past::Fresh, |flight, at| {
        flight.send_all(Past::Fresh, Ok(()), at.now);
        flight.on_answer(ONLY, Ok(Accepted::Taken), at.now);
        assert!(!flight.is_over(later(at, 29)));
        assert!(!flight.is_over(Situation {
            is_connected: false,
            ..later(at, 30)
        }));
        assert!(flight.is_over(later(at, 30)));
        flight.conclude(&Ending::WaitedEnough, later(at, 30));
        assert!(
            flight
                .outcome(ONLY)
                .reply
                .reason
                .as_ref()
                .unwrap()
                .contains("the box is down")
        );
    });
}

#[test]
fn nothing_is_resumed_until_the_history_has_answered() {
    play(Past::Resume, |flight, at| {
        flight.send_all(Past::Resume, Err("it is behind".into()), at.now);
        assert!(published(flight).is_empty());
        assert_eq!(
            [0, 1, 1].map(|seconds| flight.take_due_recall(later(at, seconds).now)),
            [false, true, false]
        );
        flight.send_all(Past::Resume, Ok(()), at.now);
        assert_eq!(published(flight).len(), 1);
    });
}

#[test]
fn only_its_own_box_settles_a_command_and_only_once() {
    play(Past::Fresh, |flight, at| {
        flight.send_all(Past::Fresh, Ok(()), at.now);
        let correlation = published(flight).remove(0).correlation;
        for (from, status) in [
            ("pi2", Status::Failed),
            ("pi1", Status::Ok),
            ("pi1", Status::Failed),
        ] {
            let reply = Reply {
                agent: Some(Name::known("pi1")),
                ..Reply::new(status)
            };
            let message = Message {
                correlation: correlation.clone(),
                ..Message::encoded("t", Encoding::Cbor, &reply)
            };
            flight.on_reply(Name::known(from), &message);
        }
        assert_eq!(
            (flight.outcome(ONLY).label(), flight.take_effects().len()),
            ("ok", 1)
        );
    });
}
