//! The lines of Mosquitto's files.

use std::{fmt, path::Path, sync::Arc};

use anyhow::{Result, anyhow};
use roost_host::{files, report::Hinted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Line {
    file: Arc<Path>,
    number: usize,
    pub(super) text: String,
}

impl Line {
    /// Its first word, and the rest.
    pub(super) fn split(&self) -> (&str, &str) {
        first_word(&self.text)
    }
}

pub(super) fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (word, rest.trim_ascii())
}

/// Only where it is. Its text may hold a password.
impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.file.display(), self.number)
    }
}

/// Without comments and blank lines.
pub(super) fn lines(file: &Path, text: &str) -> Vec<Line> {
    let file: Arc<Path> = file.into();
    let numbered = (1..).zip(text.lines().map(str::trim_ascii));
    let meant = numbered.filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
    meant
        .map(|(number, text)| Line {
            file: file.clone(),
            number,
            text: text.into(),
        })
        .collect()
}

pub(super) fn read(file: &Path) -> Result<Vec<Line>> {
    let bytes = files::read(file, files::MAX_TEXT_BYTES)
        .hint("Mosquitto's files are often for root alone; try sudo")?;
    // As for Mosquitto, a comment may be in any encoding.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let lines = lines(file, &text);
    match lines
        .iter()
        .find(|line| line.text.contains(char::REPLACEMENT_CHARACTER))
    {
        Some(line) => Err(anyhow!("{line} is not UTF-8").hint("save the file as UTF-8")),
        None => Ok(lines),
    }
}
