//! One login's share of what all logins use, and who has been over it.

mod excesses;

pub use excesses::{Excesses, Limit};

/// Half of the whole, and no more than two thirds of what the others have left.
///
/// So whatever one login takes, another can have a third of the whole, and there is something left for a third.
#[inline]
pub fn share_of(whole: u64, held_by_others: u64) -> u64 {
    let left = whole.saturating_sub(held_by_others);
    whole.div_ceil(2).min(left - left / 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_greedy_login_leaves_a_third_for_the_next_and_many_never_exceed_the_whole() {
        let mut rng = fastrand::Rng::with_seed(14);
        for _ in 0..1_000 {
            let whole = rng.u64(100..1 << 40) >> rng.u8(..30) | 128;
            let greedy = share_of(whole, 0);
            assert!(share_of(whole, greedy) >= whole / 3 - 1);
            let mut held = [0; 8];
            for _ in 0..50 {
                let login = rng.usize(..held.len());
                let others = held.iter().sum::<u64>() - held[login];
                held[login] = rng.u64(0..=share_of(whole, others));
                assert!(held.iter().sum::<u64>() <= whole);
            }
        }
    }
}
