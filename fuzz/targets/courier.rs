//! Files on a courier's drive: their names, their envelope, and what a holder of the key can put inside.
#![no_main]

use roost_courier::{Key, PackedCommand, PackedResult, Queue, Slot, agent_of_dir, job_of_file};
use roost_proto::{Encoding, JobNumber, Name};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let key = Key("07".repeat(32));
    let agent = Name::known("pi1");
    let slot = Slot {
        agent: &agent,
        queue: Queue::Commands,
        job: JobNumber(1),
    };
    assert!(
        key.open::<PackedCommand>(slot, file).is_err(),
        "a file opened without the key"
    );
    if let Ok(command) = Encoding::Cbor.decode::<PackedCommand>(file) {
        assert_eq!(
            key.open(slot, &key.seal(slot, &command).unwrap()),
            Ok(command)
        );
    }
    if let Ok(result) = Encoding::Cbor.decode::<PackedResult>(file) {
        assert_eq!(
            key.open(slot, &key.seal(slot, &result).unwrap()),
            Ok(result)
        );
    }
    let name = String::from_utf8_lossy(file);
    _ = (agent_of_dir(&name), job_of_file(&name));
});
