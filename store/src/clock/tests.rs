use std::time::Duration;

use super::*;

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;
const YEAR: i64 = 8_760 * HOUR;
const TODAY: i64 = 57 * YEAR;

fn reading(uptime: i64, date: i64) -> Reading {
    Reading {
        uptime,
        wall: date + uptime,
        is_set: false,
    }
}

fn hours(count: u64) -> Duration {
    Duration::from_secs(3_600 * count)
}

fn format_1() -> Vec<Boot> {
    vec![Boot {
        number: 0,
        id: String::new(),
        date: Some(0),
        began: 0,
        lasted: 0,
    }]
}

/// A deadline five hours into a first boot that lasted one, and the clock of the next boot.
fn rebooted(first: Reading) -> (Stamp, Clock) {
    let mut before = Clock::resume(format_1(), "a", reading(0, TODAY));
    before.tend(reading(HOUR, TODAY));
    let boots = [format_1(), vec![before.now().boot().clone()]].concat();
    (
        before.now().after(hours(4)),
        Clock::resume(boots, "b", first),
    )
}

#[test]
fn within_a_boot_no_wall_clock_moves_a_deadline_even_across_restarts() {
    let mut random = fastrand::Rng::with_seed(12);
    for _ in 0..200 {
        let dates = [0, TODAY, TODAY + YEAR, TODAY - YEAR];
        let mut clock = Clock::resume(format_1(), "a", reading(0, dates[random.usize(..4)]));
        let deadline = clock.now().after(hours(2));
        for uptime in (0..3 * HOUR).step_by(2 * MINUTE as usize) {
            let reading = Reading {
                is_set: random.bool(),
                ..reading(uptime, dates[random.usize(..4)])
            };
            if random.bool() {
                clock = Clock::resume(
                    [format_1(), vec![clock.now().boot().clone()]].concat(),
                    "a",
                    reading,
                );
            }
            clock.tend(reading);
            assert_eq!(clock.now().until(deadline), 2 * HOUR - uptime);
            assert!(!clock.now().is_unsure_of(deadline));
        }
    }
}

#[test]
fn after_a_boot_in_1970_a_deadline_is_in_doubt_until_the_clock_is_set() {
    let (deadline, mut clock) = rebooted(reading(MINUTE, 0));
    assert!(!clock.tend(reading(30 * MINUTE, 0)));
    assert!(clock.now().is_unsure_of(deadline) && clock.now().until(deadline) > 0);
    assert!(clock.tend(reading(HOUR, TODAY + 3 * HOUR)));
    assert!(!clock.now().is_unsure_of(deadline));
    assert_eq!(clock.now().until(deadline), HOUR);
}

#[test]
fn a_clock_that_a_boot_has_restored_from_a_file_is_given_time_to_be_corrected() {
    let (deadline, mut clock) = rebooted(reading(MINUTE, TODAY + HOUR));
    assert!(clock.now().is_unsure_of(deadline));
    clock.tend(Reading {
        is_set: true,
        ..reading(2 * MINUTE, TODAY + 9 * HOUR)
    });
    assert!(clock.now().until(deadline) < 0);
}

#[test]
fn a_clock_that_is_behind_the_last_boot_is_not_believed_for_a_day() {
    let (deadline, mut clock) = rebooted(reading(HOUR, TODAY - HOUR));
    assert!(clock.now().is_unsure_of(deadline));
    clock.tend(reading(25 * HOUR, TODAY - HOUR));
    assert!(!clock.now().is_unsure_of(deadline));
}

#[test]
fn a_store_that_moves_to_a_machine_with_a_long_uptime_has_not_aged() {
    let (deadline, clock) = rebooted(reading(YEAR, TODAY + 2 * HOUR - YEAR));
    assert_eq!(clock.now().until(deadline), 3 * HOUR);
    assert_eq!(clock.now().certainly_ago(hours(2)), Stamp(0));
}

#[test]
fn a_store_of_format_1_has_not_aged_by_the_uptime_at_its_upgrade() {
    let last_used = Boot {
        lasted: TODAY,
        ..format_1().remove(0)
    };
    let mut clock = Clock::resume(vec![last_used], "a", reading(YEAR, TODAY - YEAR));
    clock.tend(reading(YEAR + HOUR, TODAY - YEAR));
    assert_eq!(clock.now().until(Stamp(TODAY + 3 * HOUR)), 2 * HOUR);
    assert_eq!(clock.now().certainly_ago(hours(3)), Stamp(TODAY - 2 * HOUR));
}

#[test]
fn a_jump_is_believed_only_once_it_has_lasted() {
    let (deadline, mut clock) = rebooted(reading(SETTLE_MS, TODAY + 2 * HOUR));
    for (uptime, date) in [
        (10, TODAY + YEAR),
        (14, TODAY + YEAR),
        (15, TODAY + 2 * HOUR),
        (20, TODAY + YEAR),
    ] {
        assert!(!clock.tend(reading(uptime * MINUTE, date)));
        assert_eq!(clock.now().until(deadline), 3 * HOUR - uptime * MINUTE);
    }
    assert!(clock.tend(reading(25 * MINUTE, TODAY + YEAR)));
}

#[test]
fn only_running_time_makes_something_old_enough_to_delete() {
    let first_boot = |ms| {
        Clock::resume(format_1(), "a", reading(ms, TODAY))
            .now()
            .stamp()
    };
    let (_, mut clock) = rebooted(reading(0, TODAY + YEAR));
    clock.tend(reading(HOUR / 2, TODAY + YEAR));
    assert_eq!(clock.now().certainly_ago(hours(1)), first_boot(HOUR / 2));
    assert_eq!(clock.now().certainly_ago(hours(2)), Stamp(0));
}

#[test]
fn what_was_stamped_in_1970_shows_its_true_time_after_the_correction() {
    let mut clock = Clock::resume(format_1(), "a", reading(MINUTE, 0));
    let stamp = clock.now().stamp();
    clock.tend(reading(2 * MINUTE, TODAY));
    assert_eq!(clock.now().show(stamp).as_millisecond(), TODAY + MINUTE);
}

#[test]
fn a_time_of_format_1_goes_by_the_wall_clock() {
    let clock = Clock::resume(format_1(), "a", reading(MINUTE, TODAY));
    assert_eq!(clock.now().until(Stamp(TODAY + HOUR)), HOUR - MINUTE);
    assert!(
        Clock::resume(format_1(), "a", reading(MINUTE, 0))
            .now()
            .is_unsure_of(Stamp(TODAY))
    );
}
