//! What a sensor's exit code and output mean: a number, a text, or a Nagios plugin's status and performance data. No I/O.

use roost_proto::{
    Name,
    sensor::{Reading, State},
};
use roost_text::{printable, quoted};

use super::{name_of, program::Sensor};

/// A longer line is no status.
const MAX_LINE_CHARS: usize = 1_000;
const MAX_FURTHER_VALUES: usize = 7;

/// Its main value, and further ones.
pub(super) fn read(
    name: &Name,
    sensor: &Sensor,
    code: i32,
    stdout: &[u8],
) -> (Reading, Vec<(Name, Reading)>) {
    let unknown = |reason: &str| (Reading::unknown(reason), Vec::new());
    let text = String::from_utf8_lossy(stdout).replace('\t', " ");
    let (first, rest) = text.trim().split_once('\n').unwrap_or((text.trim(), ""));
    let (status, performance) = first.split_once('|').unwrap_or((first, ""));
    let status = status.trim();
    let state = usize::try_from(code)
        .ok()
        .and_then(|code| State::ALL.get(code).copied());
    let Some(state) = state.filter(|_| !first.is_empty()) else {
        return match code {
            0 => unknown("it has printed nothing"),
            _ => unknown(&format!("exit code {code}; the agent's log has its stderr")),
        };
    };
    if printable(status) != status
        || status.contains(char::REPLACEMENT_CHARACTER)
        || status.chars().count() > MAX_LINE_CHARS
    {
        return unknown("what it has printed is no line of text");
    }
    let later_performance = rest.split_once('|').map_or("", |(_, it)| it);
    let mut values = [performance, later_performance]
        .into_iter()
        .flat_map(performance_data);
    let unit = sensor.unit.as_deref();
    let wants_number = unit.is_some() || sensor.above.is_some() || sensor.below.is_some();
    let reason = if state == State::Ok { "" } else { status };
    let main = if let Some((_, value)) = values.next() {
        match value {
            Some((number, "")) => Reading::of_number(number, unit).judged(state, reason),
            Some((number, own)) if unit.is_none_or(|unit| unit == own) => {
                Reading::of_number(number, Some(own)).judged(state, reason)
            }
            Some((_, own)) => Reading::unknown(&format!(
                "its number is in {}, which is not its `unit`",
                quoted(own)
            )),
            None if state == State::Ok => Reading::unknown("its first value is no number"),
            None => Reading::default().judged(state, status),
        }
    } else if let Some(number) = number(
        status
            .strip_suffix(unit.unwrap_or_default())
            .unwrap_or(status),
    ) {
        let reason = (code != 0).then(|| format!("exit code {code}"));
        Reading::of_number(number, unit).judged(state, &reason.unwrap_or_default())
    } else if state != State::Ok {
        Reading::default().judged(state, status)
    } else if wants_number || status.parse::<f64>().is_ok() {
        Reading::unknown(&format!(
            "it has printed {}, which is no number",
            quoted(status)
        ))
    } else {
        Reading::of_text(first)
    };
    let further = values.take(MAX_FURTHER_VALUES);
    let further = further.filter_map(|(label, value)| {
        let (number, unit) = value?;
        Some((name_of(name, label), Reading::of_number(number, Some(unit))))
    });
    (against_limits(main, sensor), further.collect())
}

fn number(text: &str) -> Option<f64> {
    text.trim()
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
}

/// The label of each `'label'=value[unit];warn;crit;min;max`, with its number and unit if it has a number.
fn performance_data(mut text: &str) -> impl Iterator<Item = (&str, Option<(f64, &str)>)> {
    std::iter::from_fn(move || {
        let (label, rest) = text.split_once('=')?;
        let (fields, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        text = rest;
        let value = fields.split(';').next().unwrap_or_default();
        let digits = value.trim_end_matches(|c: char| !c.is_ascii_digit());
        Some((
            label,
            number(digits).map(|number| (number, &value[digits.len()..])),
        ))
    })
}

fn against_limits(reading: Reading, sensor: &Sensor) -> Reading {
    let Some(number) = reading
        .number()
        .filter(|_| matches!(reading.state, State::Ok | State::Warning))
    else {
        return reading;
    };
    match (sensor.above, sensor.below) {
        (Some(above), _) if number > above => {
            reading.judged(State::Critical, &format!("it is above {above}"))
        }
        (_, Some(below)) if number < below => {
            reading.judged(State::Critical, &format!("it is below {below}"))
        }
        _ => reading,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn told(config: &str, code: i32, stdout: &[u8]) -> String {
        let sensor = roost_host::settings::parse(config).unwrap();
        let (main, further) = read(&Name::known("s"), &sensor, code, stdout);
        let show = |it: &Reading| {
            let parts = [
                it.value.as_ref().map(ToString::to_string),
                it.unit.clone(),
                Some(it.state.as_str().into()),
                it.reason.clone(),
            ];
            parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
        };
        further.iter().fold(show(&main), |all, (name, it)| {
            format!("{all}; {name} {}", show(it))
        })
    }

    #[test]
    fn a_number_a_text_and_a_plugins_line_are_read_and_all_else_is_unknown() {
        let hours = "unit = 'h'\nabove = 26\nbelow = -1";
        for (config, code, stdout, expected) in [
            (hours, 0, &b" 3.5\r\n"[..], "3.5 h ok"),
            (hours, 0, b"26 h", "26 h ok"),
            (hours, 0, b"26.1", "26.1 h critical it is above 26"),
            (hours, 0, b"-2", "-2 h critical it is below -1"),
            (
                hours,
                0,
                b"3,5",
                "unknown it has printed `3,5`, which is no number",
            ),
            (
                "",
                0,
                b"nan",
                "unknown it has printed `nan`, which is no number",
            ),
            ("", 0, b"open | shut\nmore", "open | shut ok"),
            ("", 0, b"\n", "unknown it has printed nothing"),
            (
                "",
                0,
                b"\xff\xfe1",
                "unknown what it has printed is no line of text",
            ),
            (
                "",
                0,
                b"a\x1b[2J",
                "unknown what it has printed is no line of text",
            ),
            (
                "",
                1,
                b"",
                "unknown exit code 1; the agent's log has its stderr",
            ),
            ("", 1, b"0", "0 warning exit code 1"),
            (
                "",
                0,
                b"OK | rta=U pl=100%",
                "unknown its first value is no number; s_pl 100 % ok",
            ),
            (
                hours,
                0,
                b"OK | free=41B",
                "unknown its number is in `B`, which is not its `unit`",
            ),
            (hours, 3, b"puzzled | x=99", "99 h unknown puzzled"),
            (
                "",
                127,
                b"5",
                "unknown exit code 127; the agent's log has its stderr",
            ),
            (
                "",
                2,
                b"Connection refused\n",
                "critical Connection refused",
            ),
            ("", 3, b"Usage: check_x", "unknown Usage: check_x"),
            (
                "",
                0,
                b"HTTP OK |time=0.002s;;;0.0 size=612B;;;0",
                "0.002 s ok; s_size 612 B ok",
            ),
            (
                "",
                1,
                b"WARN|'free on /'=7%;10 u=U\nlong\ntext | late=1.5e3KB\nlast=2",
                "7 % warning WARN; s_late 1500 KB ok; s_last 2 ok",
            ),
        ] {
            assert_eq!(told(config, code, stdout), expected);
        }
    }

    #[test]
    fn no_output_gives_a_reading_that_a_heartbeat_cannot_carry() {
        let mut rng = fastrand::Rng::with_seed(18);
        let pieces = [
            "|", "=", "'", " ", "\n", "1", ".", "e999", "é", ";", "-", "a", "\0",
        ];
        for _ in 0..5_000 {
            let stdout: String = (0..rng.usize(..30))
                .map(|_| pieces[rng.usize(..pieces.len())])
                .collect();
            let (main, further) = read(
                &Name::known("s"),
                &Sensor::default(),
                rng.i32(0..5),
                stdout.as_bytes(),
            );
            let readings = roost_proto::sensor::Readings(
                further
                    .into_iter()
                    .chain([(Name::known("s"), main)])
                    .collect(),
            );
            let json = serde_json::to_value(&readings).unwrap();
            assert_eq!(
                serde_json::from_value(json).ok(),
                Some(readings),
                "{stdout:?}"
            );
        }
    }
}
