//! The broker that the connection targets share.

use std::cell::RefCell;

use roost_broker::Harness;
use tempfile::TempDir;

/// A store for each input would cost most of the time. Only retained messages outlast an input.
pub fn with_broker(play: impl FnOnce(&mut Harness)) {
    thread_local!(static BROKER: RefCell<(Harness, TempDir)> = {
        let data = TempDir::new().unwrap();
        RefCell::new((roost_broker::fuzzing_harness(data.path()), data))
    });
    BROKER.with_borrow_mut(|(broker, _)| {
        play(broker);
        broker.reset();
    });
}
