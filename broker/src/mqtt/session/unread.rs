//! What others have published to a witness or an addressee, and it has yet to take. No I/O.
//!
//! Such a session drops nothing, and everybody needs it. So its queue is kept short by slowing those who fill it.

use std::collections::VecDeque;

use crate::mqtt::{
    shares::{Account, Charge, Resource},
    store::RowId,
};

/// The work of taking a message, beside its size, in bytes that take as long.
const MESSAGE_BYTES: u64 = 512;
/// While several publish to an addressee, each message behind the first few counts as this much more, and its size this
/// many times. So one of them leaves about 40 small messages in the others' way, or two large ones.
const CROWDING_BYTES: u64 = 32 << 10;
const CROWDING_WEIGHT: u64 = 4;
const FEW: usize = 8;
/// For how long a change of publisher means that there are several.
const SHARED_MS: i64 = 5_000;
/// How long a message counts if it is not acknowledged, as none at QoS 0 is. A receiver that hangs thus only slows others,
/// to 2 MB or 3,000 messages a second.
const PATIENCE_MS: i64 = 400;
/// For what is stored for a witness, whose queue must not grow even on a slow disk.
const WITNESS_PATIENCE_MS: i64 = 5_000;

struct Entry {
    /// An uptime.
    until: i64,
    _charge: Charge,
}

#[derive(Default)]
pub(crate) struct Unread {
    stored: VecDeque<(RowId, Entry)>,
    live: VecDeque<Entry>,
    last_publisher: Option<Account>,
    shared_until: i64,
}

impl Unread {
    pub(super) fn add(
        &mut self,
        payer: &Account,
        row: Option<RowId>,
        size: usize,
        is_witness: bool,
        uptime: i64,
    ) {
        if self
            .last_publisher
            .replace(payer.clone())
            .is_some_and(|last| last != *payer)
        {
            self.shared_until = uptime + SHARED_MS;
        }
        let size = size as u64;
        let cost = match self.stored.len() {
            _ if is_witness || uptime >= self.shared_until => size + MESSAGE_BYTES,
            ..FEW => CROWDING_WEIGHT * size + MESSAGE_BYTES,
            _ => CROWDING_WEIGHT * size + CROWDING_BYTES,
        };
        let patience = if is_witness && row.is_some() {
            WITNESS_PATIENCE_MS
        } else {
            PATIENCE_MS
        };
        let entry = Entry {
            until: uptime + patience,
            _charge: payer.charge(Resource::Unread, cost),
        };
        match row {
            Some(row) => self.stored.push_back((row, entry)),
            None => self.live.push_back(entry),
        }
    }

    /// It takes its messages in order.
    pub(super) fn note_taken(&mut self, taken: RowId) {
        while self.stored.pop_front_if(|(row, _)| *row <= taken).is_some() {}
    }

    pub(super) fn tick(&mut self, uptime: i64) {
        while self
            .stored
            .pop_front_if(|(_, entry)| entry.until <= uptime)
            .is_some()
        {}
        while self
            .live
            .pop_front_if(|entry| entry.until <= uptime)
            .is_some()
        {}
        if self.stored.is_empty() && self.live.is_empty() {
            self.stored.shrink_to_fit();
            self.live.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mqtt::limits::Limits;

    /// How many small messages a publisher gets in before it is slowed.
    fn fill(unread: &mut Unread, payer: &Account, is_witness: bool) -> usize {
        let rows = (1..).map(RowId::for_test);
        rows.take_while(|_| !payer.is_over(Resource::Unread))
            .map(|row| unread.add(payer, Some(row), 100, is_witness, 0))
            .count()
    }

    #[test]
    fn a_publisher_goes_on_when_the_receiver_has_taken_its_messages_or_has_hung_for_long() {
        let payer = Account::alone(&Limits::default());
        let mut unread = Unread::default();
        assert_eq!(fill(&mut unread, &payer, true), 1_714);
        unread.note_taken(RowId::for_test(1));
        assert!(!payer.is_over(Resource::Unread));
        unread.tick(WITNESS_PATIENCE_MS - 1);
        assert!(payer.used(Resource::Unread) > 0);
        unread.tick(WITNESS_PATIENCE_MS);
        assert_eq!(payer.used(Resource::Unread), 0);
    }

    #[test]
    fn a_second_publisher_keeps_an_addressees_queue_short() {
        let [flooder, other] = [(); 2].map(|()| Account::alone(&Limits::default()));
        let mut unread = Unread::default();
        unread.add(&other, None, 100, false, 0);
        assert_eq!(fill(&mut unread, &flooder, false), 40);
    }
}
