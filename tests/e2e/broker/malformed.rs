//! Packets that break the protocol.

use super::*;

/// A packet of less than 128 bytes.
fn packet(first: u8, body: &[u8]) -> Vec<u8> {
    [&[first, body.len() as u8], body].concat()
}

#[test]
fn a_bad_v5_packet_ends_its_own_connection_with_the_right_reason_code() {
    let (_lab, lamp) = house();
    let mut bystander = subscriber(&lamp, "house/#");
    for (what, bytes, code) in [
        ("packet type 0", packet(0x00, b""), 0x81),
        (
            "a length of five bytes",
            vec![0x30, 0xff, 0xff, 0xff, 0xff, 1],
            0x81,
        ),
        ("QoS 3", packet(0x36, b"\0\x01a\0\x01\0"), 0x81),
        (
            "a topic longer than its packet",
            packet(0x30, b"\0\x09a\0"),
            0x81,
        ),
        (
            "a topic that is not UTF-8",
            packet(0x30, b"\0\x01\xff\0"),
            0x81,
        ),
        ("U+0000 in a topic", packet(0x30, b"\0\x02a\0\0"), 0x81),
        (
            "an unknown property",
            packet(0x30, b"\0\x01a\x02\x7f\0"),
            0x81,
        ),
        (
            "properties longer than their packet",
            packet(0x30, b"\0\x01a\x09\x01"),
            0x81,
        ),
        ("packet id 0", packet(0x32, b"\0\x01a\0\0\0"), 0x81),
        ("PINGREQ with a body", packet(0xc0, b"\0"), 0x81),
        ("PUBREL with the wrong flags", packet(0x60, b"\0\x01"), 0x81),
        (
            "SUBSCRIBE with the wrong flags",
            packet(0x80, b"\0\x01\0\0\x01a\0"),
            0x81,
        ),
        (
            "reserved subscription options",
            packet(0x82, b"\0\x01\0\0\x01a\xc0"),
            0x81,
        ),
        (
            "# in the middle of a filter",
            packet(0x82, b"\0\x01\0\0\x03#/a\0"),
            0x81,
        ),
        ("DUP at QoS 0", packet(0x38, b"\0\x01a\0"), 0x82),
        ("no topic and no alias", packet(0x30, b"\0\0\0"), 0x82),
        (
            "a subscription identifier in PUBLISH",
            packet(0x30, b"\0\x01a\x02\x0b\x01"),
            0x82,
        ),
        (
            "a wildcard in a Response Topic",
            packet(0x30, b"\0\x01a\x04\x08\0\x01#"),
            0x82,
        ),
        (
            "SUBSCRIBE without a filter",
            packet(0x82, b"\0\x01\0"),
            0x82,
        ),
        (
            "UNSUBSCRIBE without a filter",
            packet(0xa2, b"\0\x01\0"),
            0x82,
        ),
        (
            "subscription identifier 0",
            packet(0x82, b"\0\x01\x02\x0b\0\0\x01a\0"),
            0x82,
        ),
        (
            "No Local on a shared subscription",
            packet(0x82, b"\0\x01\0\0\x0a$share/g/a\x04"),
            0x82,
        ),
        (
            "a second CONNECT",
            packet(0x10, b"\0\x04MQTT\x05\x02\0\0\0\0\x01a"),
            0x82,
        ),
        ("PINGRESP from a client", packet(0xd0, b""), 0x82),
        ("AUTH", packet(0xf0, b""), 0x82),
        (
            "a session expiry first named in DISCONNECT",
            packet(0xe0, b"\0\x05\x11\0\0\0\x01"),
            0x82,
        ),
        ("a wildcard in a topic", packet(0x30, b"\0\x01#\0"), 0x90),
        (
            "the header of a packet of 256 MiB",
            vec![0x30, 0xff, 0xff, 0xff, 0x7f],
            0x95,
        ),
    ] {
        let mut client = Mqtt::connect(&lamp);
        client.send_bytes(&bytes);
        assert_eq!(client.ended_with(), Some(code), "{what}");
    }
    assert_eq!(rest(&mut bystander, &lamp), [""; 0]);
}

#[test]
fn a_bad_3_1_1_packet_is_answered_by_closing() {
    let (_lab, lamp) = house();
    for bytes in [
        packet(0x36, b"\0\x01a\0\x01"),
        packet(0x30, b"\0\x01+"),
        packet(0x82, b"\0\x01\0\x01a\x04"),
        packet(0x82, b"\0\x01"),
        packet(0xa2, b"\0\x01"),
        packet(0xf0, b""),
    ] {
        let (mut client, _) = Mqtt::connect_v4(&lamp, v4::Connect::new("old"));
        client.send_bytes(&bytes);
        assert_eq!(client.frame(), None, "{bytes:?}");
    }
}

#[test]
fn a_bad_connect_gets_the_connack_that_its_version_allows() {
    let (_lab, lamp) = house();
    for (what, bytes, code) in [
        ("not CONNECT", packet(0xc0, b""), None),
        (
            "version 6",
            packet(0x10, b"\0\x04MQTT\x06\x02\0\0\0\0\x01a"),
            Some(1),
        ),
        (
            "the reserved flag in 3.1.1",
            packet(0x10, b"\0\x04MQTT\x04\x03\0\0\0\x01a"),
            None,
        ),
        (
            "the reserved flag",
            packet(0x10, b"\0\x04MQTT\x05\x03\0\0\0\0\x01a"),
            Some(0x81),
        ),
        (
            "the same with an empty client id",
            packet(0x10, b"\0\x04MQTT\x05\x01\0\0\0\0\0"),
            Some(0x81),
        ),
        (
            "a will's QoS without a will",
            packet(0x10, b"\0\x04MQTT\x05\x0a\0\0\0\0\x01a"),
            Some(0x81),
        ),
        (
            "Receive Maximum 0",
            packet(0x10, b"\0\x04MQTT\x05\x02\0\0\x03\x21\0\0\0\x01a"),
            Some(0x82),
        ),
        (
            "Maximum Packet Size 0",
            packet(0x10, b"\0\x04MQTT\x05\x02\0\0\x05\x27\0\0\0\0\0\x01a"),
            Some(0x82),
        ),
        (
            "a byte left over",
            packet(0x10, b"\0\x04MQTT\x05\xc2\0\0\0\0\x01a\0\x01u\0\x01p!"),
            Some(0x81),
        ),
        (
            "no login",
            packet(0x10, b"\0\x04MQTT\x05\x02\0\0\0\0\x01a"),
            Some(0x87),
        ),
        (
            "no login in 3.1.1",
            packet(0x10, b"\0\x04MQTT\x04\x02\0\0\0\x01a"),
            Some(5),
        ),
    ] {
        let mut client = Mqtt::open(&lamp);
        client.send_bytes(&bytes);
        assert_eq!(
            (client.frame().map(|ack| ack[3]), client.frame()),
            (code, None),
            "{what}"
        );
    }
}

#[test]
fn packets_may_come_a_byte_at_a_time_or_all_at_once_before_connack() {
    let (_lab, lamp) = house();
    let mut reader = subscriber(&lamp, "house/#");
    let mut bytes = bytes::BytesMut::new();
    let expiring = having(message("house/a", "1"), |it| {
        it.message_expiry_interval = Some(0)
    });
    let connect = Packet::Connect(resume(""), None, Some(Login::new("lamp", &lamp.password.0)));
    for packet in [
        connect,
        unanswered(expiring),
        unanswered(message("house/a", "2")),
    ] {
        packet.write(&mut bytes, None).unwrap();
    }
    for size in [1, bytes.len()] {
        let mut client = Mqtt::open(&lamp);
        bytes
            .chunks(size)
            .for_each(|chunk| client.send_bytes(chunk));
        assert_eq!([reader.take().payload, reader.take().payload], ["1", "2"]);
    }
}
