//! Keeping a heartbeat within its size, since a larger one would light nothing. No I/O.

use std::collections::btree_map::Entry;

use roost_proto::{
    Encoding, Heartbeat, Name,
    sensor::{MAX_READINGS, Reading, State},
};

const NOTICE: &str = "not all of its sensors' values fit a heartbeat";

/// Adds the plugins' `further` values. Those go first if there is no room, then reasons, then the values that are `ok`.
pub(super) fn fit(beat: &mut Heartbeat, further: Vec<(Name, Reading)>) {
    let is_too_large = |beat: &Heartbeat| {
        beat.sensors.0.len() > MAX_READINGS
            || Encoding::Json.encode(beat).len() > Heartbeat::MAX_BYTES
    };
    let mut expendable: Vec<_> = beat.sensors.0.keys().cloned().collect();
    expendable.sort_by_key(|name| beat.sensors.0[name].state == State::Ok);
    let main_values = expendable.len();
    for (name, reading) in further {
        if let Entry::Vacant(place) = beat.sensors.0.entry(name) {
            expendable.push(place.key().clone());
            place.insert(reading);
        }
    }
    while expendable.len() > main_values && is_too_large(beat) {
        expendable
            .pop()
            .and_then(|name| beat.sensors.0.remove(&name));
    }
    if !is_too_large(beat) {
        return;
    }
    let problems: Vec<_> = beat
        .problem
        .take()
        .into_iter()
        .chain([NOTICE.into()])
        .collect();
    beat.problem = Some(problems.join("; "));
    while is_too_large(beat) {
        let reason = beat
            .sensors
            .0
            .values_mut()
            .map(|it| &mut it.reason)
            .find(|it| it.is_some());
        match reason {
            Some(reason) => *reason = None,
            None => {
                let Some(name) = expendable.pop() else { return };
                beat.sensors.0.remove(&name);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heartbeat_that_is_too_full_keeps_its_troubles_and_still_lights_its_box() {
        let name = |stem, number| format!("{stem}{number:050}").parse::<Name>().unwrap();
        let mut beat = Heartbeat::default();
        let long = "é".repeat(100);
        beat.sensors
            .0
            .extend((0..30).map(|number| (name("a", number), Reading::of_text(&long))));
        beat.sensors
            .0
            .extend((0..10).map(|number| (name("z", number), Reading::unknown(&long))));
        fit(
            &mut beat,
            (0..50)
                .map(|number| (name("b", number), Reading::default()))
                .collect(),
        );
        let heard = Heartbeat::decode(&Encoding::Json.encode(&beat)).unwrap();
        assert_eq!(
            (heard.sensors.troubles().count(), heard.problem.as_deref()),
            (10, Some(NOTICE))
        );
        assert!(heard.sensors.0.keys().all(|name| !name.starts_with('b')));
    }
}
