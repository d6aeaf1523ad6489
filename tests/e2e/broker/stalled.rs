//! A subscriber that has stopped reading.

use roost_rig::Signal;

use super::*;

/// 100 MiB in all: far more than a queue of 1 MiB and the kernel's socket buffers hold.
const MESSAGES: usize = 1_600;
const PAYLOAD_BYTES: usize = 64 << 10;

fn numbered(n: usize) -> Publish {
    let mut payload = vec![0; PAYLOAD_BYTES];
    payload[..8].copy_from_slice(&(n as u64).to_be_bytes());
    message("house/a", payload)
}

fn number(publish: &Publish) -> usize {
    u64::from_be_bytes(*publish.payload.first_chunk().unwrap()) as usize
}

#[test]
fn it_costs_bounded_memory_holds_up_nobody_and_each_message_that_it_misses_is_counted() {
    for qos in [QoS::AtMostOnce, QoS::AtLeastOnce] {
        let (mut lab, lamp) = house_with("device", "queue_bytes = 1_048_576");
        let mut stalled = Mqtt::connect(&lamp);
        stalled.subscribe_with(vec![Filter::new("house/#", qos)], None);
        let mut healthy = subscriber(&lamp, "house/a");
        let mut publisher = Mqtt::connect(&lamp);
        let before = lab.broker.memory_kib("VmRSS");
        for n in 0..MESSAGES {
            publisher.put(numbered(n));
            assert_eq!(number(&healthy.take()), n);
        }
        let grown = lab.broker.memory_kib("VmHWM").saturating_sub(before);
        assert!(grown < 32 << 10, "the broker grew by {grown} KiB");

        publisher.put(message(END, ""));
        let got: Vec<_> = stalled.until_end().iter().map(number).collect();
        assert!(got.is_sorted() && got.len() < MESSAGES);
        let log = lab.broker.end(Signal::TERM).stderr;
        let counts = log
            .split("dropped its ")
            .skip(1)
            .map(|rest| rest.split(' ').next().unwrap());
        assert_eq!(
            got.len() + counts.map(|n| n.parse::<usize>().unwrap()).sum::<usize>(),
            MESSAGES
        );
    }
}

#[test]
fn in_a_role_that_refuses_it_gets_every_message_that_was_accepted() {
    let (_lab, lamp) = house_with("strict", "queue_bytes = 1_048_576");
    for connect in [hello("passing"), resume("lasting")] {
        let mut stalled = Mqtt::connect_with(&lamp, connect);
        let mut publisher = Mqtt::connect(&lamp);
        stalled.subscribe("house/a");
        let answers = (0..40)
            .map(|n| publisher.publish(numbered(n)).reason)
            .collect::<Vec<_>>();
        // Sixteen payloads with their topics are more than 1 MiB.
        assert_eq!(
            answers,
            [
                [PubAckReason::Success].repeat(15),
                [PubAckReason::QuotaExceeded].repeat(25)
            ]
            .concat()
        );
        assert_eq!(
            publisher.publish(message("house/other", "")).reason,
            PubAckReason::NoMatchingSubscribers
        );
        assert!((0..15).all(|n| number(&stalled.take()) == n));
        stalled.leave();
    }
}

#[test]
fn a_queue_that_stays_full_is_logged_at_first_and_then_only_now_and_then() {
    let (mut lab, lamp) = house_with("device", "queue_messages = 20");
    away(&lamp, "forgotten", "house/#");
    let mut clock = subscriber(&lamp, "clock");
    let mut publisher = Mqtt::connect(&lamp);
    publisher.put_all(vec![message("house/a", ""); 20]);
    publisher.put(message("house/a", ""));
    lab.broker.wait_for("dropped its 1 oldest");
    for _ in 0..2 {
        publisher.put(message("house/a", ""));
        drop(Mqtt::try_connect(&lamp, resume("timer"), will("clock", 1)));
        clock.take();
    }
    lab.broker.end(Signal::TERM).says("dropped its 2 oldest");
}
