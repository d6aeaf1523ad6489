//! Whether a busy login has company that it could hold up. No I/O.
//!
//! Long turns and large commits are far more efficient, so they are cut short only while another login, and one that
//! asks for little, is at work.

use std::cell::Cell;

/// Longer than the pauses within one `ctl send`.
const STAYS_MS: i64 = 300;

/// Tells accounts apart. A client that has not logged in yet is nobody's.
pub(super) type Guest = Option<usize>;

/// The last two guests, latest first, each with the uptime until which it counts. One of them is not the asker.
#[derive(Default)]
pub(super) struct Company(Cell<[(Guest, i64); 2]>);

impl Company {
    pub(super) fn note(&self, guest: Guest, uptime: i64) {
        let [latest, before] = self.0.get();
        let other = if latest.0 == guest { before } else { latest };
        self.0.set([(guest, uptime + STAYS_MS), other]);
    }

    #[inline]
    pub(super) fn has_other_than(&self, asker: Guest, uptime: i64) -> bool {
        let guests = self.0.get();
        guests
            .iter()
            .any(|&(guest, until)| guest != asker && uptime < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_is_not_its_own_company_and_cannot_push_anothers_out() {
        let company = Company::default();
        company.note(Some(1), 0);
        assert!(!company.has_other_than(Some(1), 0));
        for uptime in 1..STAYS_MS {
            company.note(Some(2), uptime);
            assert!(company.has_other_than(Some(2), uptime));
        }
        assert!(!company.has_other_than(Some(2), STAYS_MS));
    }
}
