//! Strict TOML config files.

use std::path::Path;

use anyhow::{Context, Result};
use config::{Config, File, FileFormat};
use serde::de::DeserializeOwned;

use crate::{files, report::Hinted};

/// For an error of [`parse`].
pub const HINT: &str = "correct that key or line; a key below a [heading] belongs to that heading";

/// Reads a config file. With no file, every key has its default.
pub fn load<T: DeserializeOwned>(path: Option<&Path>) -> Result<T> {
    let text = path.map(files::read_text).transpose()?.unwrap_or_default();
    parse(&text)
        .with_context(|| {
            format!(
                "cannot use the config file {}",
                path.unwrap_or(Path::new("")).display()
            )
        })
        .hint(HINT)
}

/// Reads a config's text.
pub fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    let source = Config::builder()
        .add_source(File::from_str(text, FileFormat::Toml))
        .build();
    let read = source.and_then(Config::try_deserialize);
    read.map_err(|error| anyhow::anyhow!(without_source_line(&error.to_string())))
}

/// A syntax error quotes its line, which may hold a password. The line's number is enough.
fn without_source_line(error: &str) -> String {
    let quoted = |line: &&str| {
        line.trim_start_matches(|c: char| c == ' ' || c.is_ascii_digit())
            .starts_with('|')
    };
    error
        .lines()
        .filter(|line| !quoted(line))
        .collect::<Vec<_>>()
        .join(": ")
}
