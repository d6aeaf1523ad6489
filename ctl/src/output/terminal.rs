//! Writing to a terminal or a pipe. Colour goes only to a terminal, and not under NO_COLOR.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    time::Duration,
};

use anstyle::{AnsiColor, Style};
use console::Term;
use jiff::Timestamp;
use roost_proto::Encoding;
use roost_text::{printable_lines, time::Span};
use serde::Serialize;

pub(crate) const GOOD: Style = AnsiColor::Green.on_default();
pub(crate) const BAD: Style = AnsiColor::Red.on_default();
pub(crate) const OPEN: Style = AnsiColor::Yellow.on_default();
pub(crate) const DIM: Style = Style::new().dimmed();

/// As a shell reports a process that SIGPIPE has ended.
const BROKEN_PIPE_EXIT: i32 = 141;

fn write(mut stream: impl Write, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes)?;
    stream.flush()
}

/// Ends the program, since its output cannot be written. Only the functions named `try_…` leave that to their caller.
pub(super) fn give_up(error: &io::Error) -> ! {
    if error.kind() == io::ErrorKind::BrokenPipe {
        std::process::exit(BROKEN_PIPE_EXIT);
    }
    _ = writeln!(
        io::stderr(),
        "error: cannot write the output\ncause: {error}"
    );
    std::process::exit(crate::exit::Exit::Failed as i32);
}

fn or_give_up(written: io::Result<()>) {
    if let Err(error) = written {
        give_up(&error);
    }
}

/// A line of the result.
pub(crate) fn say(line: impl Display) {
    or_give_up(write(anstream::stdout(), format!("{line}\n").as_bytes()));
}

/// A line beside the result.
pub(crate) fn note(line: impl Display) {
    or_give_up(try_note(line));
}

pub(super) fn try_note(line: impl Display) -> io::Result<()> {
    write(anstream::stderr(), format!("{line}\n").as_bytes())
}

/// Text that goes out as it is, whatever it holds.
pub(crate) fn verbatim(text: &str) {
    or_give_up(write(io::stdout(), text.as_bytes()));
}

pub(crate) fn json_lines(values: impl IntoIterator<Item = impl Serialize>) {
    or_give_up(try_json_lines(values));
}

pub(super) fn try_json_lines(values: impl IntoIterator<Item = impl Serialize>) -> io::Result<()> {
    let lines = values
        .into_iter()
        .flat_map(|value| [Encoding::Json.encode(&value), b"\n".into()]);
    write(io::stdout(), &lines.collect::<Vec<_>>().concat())
}

/// An action's output as text that cannot act on a terminal.
pub(crate) fn harmless(output: &[u8]) -> String {
    printable_lines(
        &String::from_utf8_lossy(output)
            .replace("\r\n", "\n")
            .replace('\r', "\n"),
    )
    .into_owned()
}

/// An action's stdout and stderr: byte for byte into a pipe, and made harmless for a terminal.
pub(crate) fn relay(stdout: &[u8], stderr: &[u8]) {
    or_give_up(try_relay(stdout, stderr));
}

/// The same for a file's content.
pub(crate) fn copy_out(file: std::fs::File) {
    let mut lines = io::BufReader::with_capacity(256 * 1024, file);
    loop {
        let piece = io::BufRead::fill_buf(&mut lines).unwrap_or_else(|error| give_up(&error));
        let length = piece.len();
        if length == 0 {
            return;
        }
        relay(piece, &[]);
        io::BufRead::consume(&mut lines, length);
    }
}

pub(super) fn try_relay(stdout: &[u8], stderr: &[u8]) -> io::Result<()> {
    fn relay(stream: impl Write + IsTerminal, output: &[u8]) -> io::Result<()> {
        if stream.is_terminal() {
            write(stream, harmless(output).as_bytes())
        } else {
            write(stream, output)
        }
    }
    relay(io::stdout(), stdout)?;
    relay(io::stderr(), stderr)
}

/// Of the terminal on stdout. `COLUMNS` sets a width for a pipe too.
pub(crate) fn width() -> Option<usize> {
    let asked = std::env::var("COLUMNS")
        .ok()
        .and_then(|columns| columns.parse().ok());
    asked.or_else(|| {
        Term::stdout()
            .size_checked()
            .map(|(_, columns)| columns.into())
    })
}

pub(crate) fn height() -> Option<usize> {
    Term::stdout().size_checked().map(|(rows, _)| rows.into())
}

pub(crate) fn ago(time: Timestamp) -> String {
    match Timestamp::now().duration_since(time).as_secs() {
        ..=0 => "just now".into(),
        seconds => format!("{} ago", Span(Duration::from_secs(seconds as u64))),
    }
}

/// A word as it must be typed in a shell.
pub(crate) fn shell_word(word: &str) -> String {
    // No shell can be given a NUL.
    shlex::try_quote(&word.replace('\0', r"\0"))
        .expect("no NUL")
        .into_owned()
}

/// One argument of a command, with a space before it. Of an errand's, only what tells a person something.
pub(crate) fn argument(key: &str, value: &str) -> Option<String> {
    let Some(own) = key.strip_prefix('@') else {
        return Some(format!(" {key}={}", shell_word(value)));
    };
    match value.parse::<roost_proto::Content>() {
        Ok(_) if key == roost_proto::errand::STDIN => Some(" --stdin".into()),
        Ok(content) => Some(format!(" ({})", roost_text::size(content.bytes))),
        Err(_) => (own == "path").then(|| format!(" {}", shell_word(value))),
    }
}
