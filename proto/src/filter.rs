//! MQTT topic names and filters (MQTT 5.0, section 4.7).
//!
//! A topic is a filter without wildcards, so one relation, [`covers`], answers both "does this filter match that
//! topic" and "does this filter match all that the other does".

/// Whether a message may be published on this name.
pub fn is_topic(text: &str) -> bool {
    !text.is_empty() && !text.bytes().any(|byte| matches!(byte, b'+' | b'#' | 0))
}

/// MQTT forbids U+0000, and lets a receiver close the connection over the other control characters and non-characters.
/// Mosquitto's clients do, so passing one on would lock a subscriber out of its own queue.
pub fn is_clean_text(text: &str) -> bool {
    let is_noncharacter =
        |c: char| matches!(c, '\u{fdd0}'..='\u{fdef}') || u32::from(c) & 0xfffe == 0xfffe;
    text.bytes()
        .fold(true, |plain, byte| plain & (0x20..0x7f).contains(&byte))
        || !text.chars().any(|c| c.is_control() || is_noncharacter(c))
}

/// Whether each wildcard fills a whole level, and `#` comes last.
pub fn is_filter(text: &str) -> bool {
    let mut levels = text.rsplit('/');
    let plain = |level: &str| level.is_empty() || level == "+" || is_topic(level);
    !text.is_empty()
        && levels.next().is_some_and(|last| last == "#" || plain(last))
        && levels.all(plain)
}

/// A filter's levels before its first wildcard, without a slash at the end. Every topic that it matches starts so.
pub fn stem(filter: &str) -> &str {
    filter
        .find(['+', '#'])
        .map_or(filter, |wildcard| &filter[..wildcard.saturating_sub(1)])
}

/// Splits `$share/<group>/<filter>` into its group and inner filter. `None` if either is malformed.
pub fn split_shared(text: &str) -> Option<(Option<&str>, &str)> {
    let Some(shared) = text.strip_prefix("$share/") else {
        return is_filter(text).then_some((None, text));
    };
    let (group, inner) = shared.split_once('/')?;
    (is_topic(group) && is_filter(inner)).then_some((Some(group), inner))
}

/// Whether `outer` matches every topic that `inner` does.
pub fn covers(outer: &str, inner: &str) -> bool {
    levels_cover(outer.split('/'), inner)
}

/// [`covers`] for an outer filter that is already split.
pub fn levels_cover<'a>(outer: impl Iterator<Item = &'a str>, inner: &str) -> bool {
    // A wildcard in the first level does not reach topics that start with `$`.
    let mut hidden = inner.starts_with('$');
    let mut inner = inner.as_bytes().split(|&byte| byte == b'/');
    for level in outer {
        match (level, inner.next()) {
            ("#", _) => return !hidden,
            (_, None | Some(b"#")) => return false,
            ("+", _) if !hidden => {}
            (_, Some(other)) if level.as_bytes() == other => {}
            _ => return false,
        }
        hidden = false;
    }
    inner.next().is_none()
}

/// Whether some topic matches both filters.
pub fn levels_overlap<'a>(one: impl Iterator<Item = &'a str>, other: &str) -> bool {
    let wild = |level: &str| level == "+" || level == "#";
    let mut one = one;
    let mut other = other.split('/');
    let mut first = true;
    loop {
        match (one.next(), other.next()) {
            (Some(a), Some(b)) if first && a.starts_with('$') != b.starts_with('$') => {
                return false;
            }
            (Some("#"), _) | (_, Some("#")) | (None, None) => return true,
            (Some(a), Some(b)) if a == b || wild(a) || wild(b) => first = false,
            _ => return false,
        }
    }
}

/// The filter that matches just the topics that both of these do, if there are any.
pub fn intersection(one: &str, other: &str) -> Option<String> {
    if !levels_overlap(one.split('/'), other) {
        return None;
    }
    let mut one = one.split('/');
    let mut other = other.split('/');
    let mut levels = Vec::new();
    loop {
        match (one.next(), other.next()) {
            (Some("#"), Some(level)) => levels.extend([level].into_iter().chain(other.by_ref())),
            (Some(level), Some("#")) => levels.extend([level].into_iter().chain(one.by_ref())),
            (Some("+"), Some(level)) | (Some(level), Some(_)) => levels.push(level),
            _ => return Some(levels.join("/")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_match_as_the_specification_describes() {
        for (filter, topic, expected) in [
            ("a/#", "a", true),
            ("a/#", "a/b/c", true),
            ("a/+", "a", false),
            ("a/+", "a/", true),
            ("+/+", "/b", true),
            ("+", "/b", false),
            ("#", "$SYS/up", false),
            ("+/up", "$SYS/up", false),
            ("$SYS/#", "$SYS/up", true),
            ("a/+", "a/$b", true),
            ("A", "a", false),
        ] {
            assert_eq!(covers(filter, topic), expected, "{filter} {topic}");
            assert_eq!(
                levels_overlap(filter.split('/'), topic),
                expected,
                "{filter} {topic}"
            );
        }
    }

    #[test]
    fn a_wildcard_must_fill_its_level() {
        for good in ["#", "+", "a/+/b/#", "/", "a//b", "$share/g/#"] {
            assert!(split_shared(good).is_some(), "{good}");
        }
        for bad in [
            "",
            "a#",
            "#/a",
            "a/b+",
            "a\0",
            "$share/g",
            "$share//a",
            "$share/+/a",
            "$share/g/",
        ] {
            assert!(split_shared(bad).is_none(), "{bad}");
        }
    }
}
