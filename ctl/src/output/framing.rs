//! How a box's output is cut and written as it comes.

use std::io::{self, IsTerminal};

use roost_proto::{Blob, Name, Reply, Status};
use roost_text::whole_characters;

use super::terminal;

/// A longer line is broken, since it would have to be kept until its end.
const MAX_LINE_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Framing {
    /// As it is.
    Raw,
    /// Each line behind its box's name, which is padded to this width.
    Named(usize),
    /// As `running` replies.
    Json,
}

impl Framing {
    /// Of what has come from a stream, how much can be written before more has.
    pub(super) fn ready_bytes(self, stream: usize, output: &[u8]) -> usize {
        let text = whole_characters(output);
        match self {
            Self::Raw if !is_terminal(stream) => output.len(),
            // It may be half of a line end.
            Self::Raw => text.strip_suffix(b"\r").unwrap_or(text).len(),
            Self::Named(_) => {
                // On a terminal a carriage return ends a line too, unless it is half of a line end.
                let ends: &[u8] = if is_terminal(stream) { b"\r\n" } else { b"\n" };
                let sure = text.strip_suffix(b"\r").unwrap_or(text);
                let lines = sure
                    .iter()
                    .rposition(|byte| ends.contains(byte))
                    .map_or(0, |at| at + 1);
                if text.len() - lines > MAX_LINE_BYTES {
                    text.len()
                } else {
                    lines
                }
            }
            Self::Json => text.len(),
        }
    }

    pub(super) fn write(self, agent: &Name, [stdout, stderr]: [Vec<u8>; 2]) -> io::Result<()> {
        match self {
            Self::Raw => terminal::try_relay(&stdout, &stderr),
            Self::Named(width) => {
                let prefix = format!("{agent:width$} | ");
                let [stdout, stderr] = [(0, stdout), (1, stderr)].map(|(stream, output)| {
                    if is_terminal(stream) {
                        prefixed(&prefix, terminal::harmless(&output).as_bytes())
                    } else {
                        prefixed(&prefix, &output)
                    }
                });
                terminal::try_relay(&stdout, &stderr)
            }
            Self::Json => terminal::try_json_lines([Reply {
                agent: Some(agent.clone()),
                stdout: Blob(stdout),
                stderr: Blob(stderr),
                ..Reply::new(Status::Running)
            }]),
        }
    }
}

fn is_terminal(stream: usize) -> bool {
    match stream {
        0 => io::stdout().is_terminal(),
        _ => io::stderr().is_terminal(),
    }
}

fn prefixed(prefix: &str, output: &[u8]) -> Vec<u8> {
    let mut lines = Vec::new();
    for line in output.split_inclusive(|&byte| byte == b'\n') {
        lines.extend(prefix.as_bytes());
        lines.extend(line.strip_suffix(b"\n").unwrap_or(line));
        lines.push(b'\n');
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_line_or_half_a_character_waits_for_the_rest_but_not_without_end() {
        let named = Framing::Named(3);
        assert_eq!(named.ready_bytes(0, b"one\ntw"), 4);
        let endless = ["é".repeat(MAX_LINE_BYTES).as_bytes(), b"\xc3"].concat();
        assert_eq!(named.ready_bytes(0, &endless), 2 * MAX_LINE_BYTES);
        assert_eq!(Framing::Json.ready_bytes(0, b"a\xf0\x9f\x98"), 1);
        assert_eq!(Framing::Json.ready_bytes(0, "a😀".as_bytes()), 5);
        assert_eq!(prefixed("a | ", b"one\n\ntwo"), b"a | one\na | \na | two\n");
    }
}
