//! Four clients that have logged in. The input is a list of moves: who and what, a packet's first byte, a length, its body.
#![no_main]

/// Sessions that last, on MQTT 5 and 3.1.1.
const CONNECTS: [&[u8]; 4] = [
    b"\x10\x16\0\x04MQTT\x05\0\0\0\x08\x11\0\0\x01\0\x21\0\x02\0\x01d",
    b"\x10\x13\0\x04MQTT\x04\x2c\0\0\0\x01e\0\x01t\0\x01w",
    b"\x10\x13\0\x04MQTT\x05\0\0\0\x05\x11\xff\xff\xff\xff\0\x01p",
    b"\x10\x0e\0\x04MQTT\x05\x02\0\0\0\0\x01a",
];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    roost_fuzz::with_broker(|broker| {
        let mut rest = input;
        CONNECTS
            .iter()
            .enumerate()
            .for_each(|(client, connect)| broker.feed(client, connect));
        while let [what, kind, length, tail @ ..] = rest {
            let (client, body);
            client = usize::from(what % 4);
            (body, rest) = tail.split_at(tail.len().min(usize::from(length % 128)));
            if what & 0x04 != 0 {
                broker.hang_up(client);
            }
            if what & 0x08 != 0 {
                broker.feed(client, CONNECTS[client]);
            }
            broker.feed(client, &[&[*kind, body.len() as u8], body].concat());
            if what & 0x10 != 0 {
                broker.settle();
            }
        }
    });
});
