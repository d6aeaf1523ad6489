//! Commands, replies, heartbeats and topics. What decodes must survive being encoded again.
#![no_main]

use roost_proto::{Command, Encoding, Heartbeat, Info, Name, Reply, Request, Topic};

libfuzzer_sys::fuzz_target!(|payload: &[u8]| {
    let action = Name::known("restart");
    for encoding in [Encoding::Json, Encoding::Cbor] {
        let request = Request::read(&action, encoding, payload);
        if let Ok(command) = Command::decode(encoding, payload) {
            for other in [Encoding::Json, Encoding::Cbor] {
                let again = Request::read(&action, other, &other.encode(&command));
                assert_eq!((&again.id, &again.digest), (&request.id, &request.digest));
            }
        }
        if let Ok(reply) = encoding.decode::<Reply>(payload) {
            assert_eq!(
                Encoding::Cbor.decode(&Encoding::Cbor.encode(&reply)),
                Ok(reply)
            );
        }
        _ = encoding.decode::<Info>(payload);
    }
    if let Some(beat) = Heartbeat::decode(payload) {
        assert!(beat.patience().as_secs() <= 3 * 3_600);
    }
    if let Some(topic) = str::from_utf8(payload).ok().and_then(Topic::parse) {
        assert_eq!(Topic::parse(&topic.to_string()), Some(topic));
    }
});
