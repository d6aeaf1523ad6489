//! Showing other people's text without letting it act on a terminal or a log.

pub mod time;

use std::borrow::Cow;

/// Escapes control characters, and those that reorder the text around them.
pub fn printable(text: &str) -> Cow<'_, str> {
    escape(text, |_| false)
}

/// Like [`printable`], but line ends and tabs stay.
pub fn printable_lines(text: &str) -> Cow<'_, str> {
    escape(text, |c| matches!(c, '\n' | '\t'))
}

fn escape(text: &str, keep: fn(char) -> bool) -> Cow<'_, str> {
    let acts = |c: char| {
        !keep(c)
            && (c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'))
    };
    if !text.contains(acts) {
        return text.into();
    }
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if acts(c) {
            escaped.extend(c.escape_default())
        } else {
            escaped.push(c)
        }
    }
    escaped.into()
}

/// The first `limit` characters of the text, with an ellipsis if there were more.
pub fn clipped(text: &str, limit: usize) -> Cow<'_, str> {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]).into(),
        None => text.into(),
    }
}

/// The bytes without a character that has begun at their end, and is not complete.
pub fn whole_characters(bytes: &[u8]) -> &[u8] {
    let end = &bytes[bytes.len().saturating_sub(3)..];
    let unfinished = end
        .utf8_chunks()
        .last()
        .map(|chunk| chunk.invalid())
        .filter(|end| str::from_utf8(end).is_err_and(|error| error.error_len().is_none()));
    &bytes[..bytes.len() - unfinished.map_or(0, <[u8]>::len)]
}

/// The text in backticks, printable and short enough for a message.
pub fn quoted(text: &str) -> String {
    format!("`{}`", printable(&clipped(text, 80)))
}

/// Such as `512 B` or `3.4 GiB`.
pub fn size(bytes: u64) -> String {
    let power = bytes.max(1).ilog(1_024).min(4);
    match power {
        0 => format!("{bytes} B"),
        _ => {
            let unit = ["KiB", "MiB", "GiB", "TiB"][power as usize - 1];
            format!("{:.1} {unit}", bytes as f64 / 1_024_f64.powi(power as i32))
        }
    }
}

/// The items with commas between them, or "none".
pub fn listed<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<_> = items
        .into_iter()
        .map(|item| item.as_ref().to_owned())
        .collect();
    if items.is_empty() {
        "none".into()
    } else {
        items.join(", ")
    }
}

/// The known word that a typist most likely meant.
pub fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let slips = (typed.len() / 3).clamp(2, 4);
    let near = known
        .into_iter()
        .filter(|word| word.len().abs_diff(typed.len()) <= slips);
    let (distance, word) = near
        .map(|word| (strsim::osa_distance(typed, word), word))
        .min()?;
    (distance <= slips).then_some(word)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_sequences_and_bidi_overrides_become_plain_text() {
        assert_eq!(
            printable("a\x1b[2J\u{202e}\u{9b}é\n"),
            r"a\u{1b}[2J\u{202e}\u{9b}é\n"
        );
        assert_eq!(printable_lines("a\tb\r\n"), "a\tb\\r\n");
    }

    #[test]
    fn only_a_near_miss_gets_a_suggestion() {
        assert_eq!(closest("garaeg", ["pi1", "garage"]), Some("garage"));
        assert_eq!(closest("firewall", ["pi1", "garage"]), None);
    }
}
