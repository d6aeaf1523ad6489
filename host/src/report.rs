//! The one way in which an error reaches a person: what failed, why, and what to try.

use std::{fmt, process::ExitCode};

use roost_text::{clipped, printable, printable_lines};

/// What to try. It rides along as a layer of `anyhow` context.
#[derive(Debug)]
struct Hint(String);

const HINT_MARK: &str = "hint: ";
/// A parser quotes the line that it cannot read, however long that is.
const MAX_LINE_CHARS: usize = 600;

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{HINT_MARK}{}", self.0)
    }
}

pub trait Hinted {
    /// Says what to try. The hint nearest to the cause is the one that is shown.
    fn hint(self, hint: impl Into<String>) -> Self;
}

impl Hinted for anyhow::Error {
    fn hint(self, hint: impl Into<String>) -> Self {
        if self.is::<Hint>() {
            self
        } else {
            self.context(Hint(hint.into()))
        }
    }
}

impl<T> Hinted for anyhow::Result<T> {
    fn hint(self, hint: impl Into<String>) -> Self {
        self.map_err(|error| error.hint(hint))
    }
}

pub fn hint_of(error: &anyhow::Error) -> Option<&str> {
    error.downcast_ref::<Hint>().map(|hint| hint.0.as_str())
}

/// The layers of an error from the outside in, without its hint.
pub fn layers(error: &anyhow::Error) -> Vec<String> {
    let hint = error.downcast_ref::<Hint>().map(Hint::to_string);
    let mut layers: Vec<String> = Vec::new();
    let shorten = |text: &str| {
        text.lines()
            .map(|line| clipped(line, MAX_LINE_CHARS))
            .collect::<Vec<_>>()
            .join("\n")
    };
    for layer in error
        .chain()
        .map(|layer| layer.to_string().trim_end().to_owned())
    {
        // Some libraries repeat their source's text in their own.
        if Some(&layer) != hint.as_ref()
            && !layers.last().is_some_and(|outer| outer.ends_with(&layer))
        {
            layers.push(layer);
        }
    }
    layers.iter().map(|layer| shorten(layer)).collect()
}

/// The error as `error:`, `cause:` and `hint:` lines.
pub fn render(error: &anyhow::Error) -> String {
    let layers = layers(error);
    let cause = (layers.len() > 1).then(|| layers[1..].join(": "));
    let lines = [
        ("error:", layers.first().map(String::as_str)),
        ("cause:", cause.as_deref()),
        ("hint: ", hint_of(error)),
    ];
    let line = |(label, text): (_, Option<&str>)| {
        Some(format!(
            "{label} {}\n",
            printable_lines(text?).replace('\n', "\n       ")
        ))
    };
    lines.into_iter().filter_map(line).collect()
}

/// The error on one line, for a log.
pub fn line(error: &anyhow::Error) -> String {
    let hint = hint_of(error)
        .map(|hint| format!(" ({HINT_MARK}{hint})"))
        .unwrap_or_default();
    printable(&(layers(error).join(": ") + &hint)).into_owned()
}

/// Ends a service's `main`.
pub fn exit(outcome: anyhow::Result<()>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprint!("{}", render(&error));
            ExitCode::FAILURE
        }
    }
}
