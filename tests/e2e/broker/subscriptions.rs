//! Filters and subscription options.

use super::*;

fn identified(client: &mut Mqtt, filter: Filter, id: usize) {
    client.subscribe_with(
        vec![filter],
        Some(SubscribeProperties {
            id: Some(id),
            user_properties: Vec::new(),
        }),
    );
}

#[test]
fn overlapping_subscriptions_give_one_message_at_the_highest_qos_with_every_identifier() {
    let (mut lab, lamp) = house();
    let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
    identified(&mut reader, Filter::new("house/#", QoS::AtMostOnce), 1);
    identified(&mut reader, Filter::new("house/+", QoS::AtLeastOnce), 5);
    identified(
        &mut reader,
        Filter::new("house/+", QoS::AtLeastOnce),
        268_435_455,
    );
    reader.leave();
    Mqtt::connect(&lamp).put(retained("house/a", "on"));
    lab.restart_broker(roost_rig::Signal::KILL);

    // As bytes: rumqttc miscounts the length of subscription identifiers.
    let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
    let frame = reader.frame().unwrap();
    let small = &[0x0b, 1][..];
    let large = &[0x0b, 0xff, 0xff, 0xff, 0x7f][..];
    let ends = [[small, large], [large, small]].map(|ids| [&[7], ids[0], ids[1], b"on"].concat());
    assert!(
        frame[0] == 0x32 && ends.iter().any(|end| frame.ends_with(end)),
        "{frame:?}"
    );
    identified(&mut reader, Filter::new("house/a", QoS::AtMostOnce), 9);
    assert!(reader.frame().unwrap().ends_with(b"\x02\x0b\x09on"));
}

#[test]
fn no_local_leaves_out_only_the_clients_own_messages() {
    let (_lab, lamp) = house();
    let mut client = Mqtt::connect(&lamp);
    client.subscribe_with(
        vec![Filter {
            nolocal: true,
            ..Filter::new("house/#", QoS::AtLeastOnce)
        }],
        None,
    );
    client.put(message("house/a", "own"));
    Mqtt::connect(&lamp).put(message("house/a", "other"));
    assert_eq!(rest(&mut client, &lamp), ["other"]);
}

#[test]
fn a_shared_subscription_gives_each_message_to_one_connected_member_and_none_that_is_retained() {
    let (_lab, lamp) = house();
    let mut publisher = Mqtt::connect(&lamp);
    publisher.put(retained("work/a", "retained"));
    away(&lamp, "absent", "$share/one/work/#");
    let mut members = ["one", "one", "two"].map(|group| {
        let mut member = subscriber(&lamp, END);
        member.subscribe(&format!("$share/{group}/work/#"));
        member
    });
    publisher.put_all(numbers(0..4).iter().map(|n| message("work/a", n)));
    publisher.put(message(END, ""));
    let got = members.each_mut().map(|it| {
        it.until_end()
            .iter()
            .map(|it| text(&it.payload))
            .collect::<String>()
    });
    assert_eq!(got, ["02", "13", "0123"]);

    members.into_iter().for_each(Mqtt::leave);
    publisher.put(message("work/a", "queued"));
    assert_eq!(
        Mqtt::connect_with(&lamp, resume("absent")).take().payload,
        "queued"
    );
}

#[test]
fn a_leading_wildcard_does_not_reach_dollar_topics() {
    let (_lab, lamp) = house_with("strict", "");
    let [mut wild, mut named] = ["+/up", "$house/#"].map(|filter| subscriber(&lamp, filter));
    Mqtt::connect(&lamp).put_all([message("$house/up", "hidden"), message("house/up", "plain")]);
    assert_eq!(
        [wild.take().payload, named.take().payload],
        ["plain", "hidden"]
    );
}

#[test]
fn unsubscribing_500_filters_on_a_resumed_session_gives_one_unsuback_with_500_codes() {
    let (_lab, lamp) = house();
    let filters: Vec<_> = (0..500).map(|n| format!("house/{n}")).collect();
    let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
    reader.subscribe(END);
    reader.subscribe_with(
        filters
            .iter()
            .step_by(2)
            .map(|it| Filter::new(it, QoS::AtLeastOnce))
            .collect(),
        None,
    );
    reader.leave();

    let mut reader = Mqtt::connect_with(&lamp, resume("reader"));
    reader.send(&Packet::Unsubscribe(Unsubscribe {
        pkid: 9,
        filters,
        properties: None,
    }));
    let reasons = [
        UnsubAckReason::Success,
        UnsubAckReason::NoSubscriptionExisted,
    ]
    .repeat(250);
    assert_eq!(
        reader.receive(),
        Some(Packet::UnsubAck(UnsubAck {
            pkid: 9,
            reasons,
            properties: None
        }))
    );
    Mqtt::connect(&lamp).put(message("house/0", "unwanted"));
    assert_eq!(rest(&mut reader, &lamp), [""; 0]);
}
