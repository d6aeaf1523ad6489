//! One box's output, put together from pieces and replies so that each byte is printed once. No I/O.

use roost_proto::{Blob, HEAD_BYTES, Reply, TAIL_BYTES, live::Piece};

const EXCERPT_BYTES: usize = HEAD_BYTES + TAIL_BYTES;

/// Why what was printed is not just the action's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    Gap,
    /// A repeatable action has started again, and printed something else.
    Restart,
    /// `ctl` has ended with some of it unwritten.
    Unprinted,
    /// The file of a `get` is still with the broker.
    Uncollected,
}

/// What to print next.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct News {
    /// Found just before this.
    pub(crate) flaw: Option<Flaw>,
    pub(crate) output: [Vec<u8>; 2],
}

#[derive(Default)]
struct Stream {
    /// The first of what has been printed, to compare a repeat with.
    start: Vec<u8>,
    /// The offset up to which it has been printed.
    printed: u64,
    /// How far the present run has got. Less than `printed` while it repeats an earlier one.
    reached: u64,
}

impl Stream {
    fn is_contradicted_by(&self, offset: u64, bytes: &[u8]) -> bool {
        let known = self.start.get(offset as usize..).unwrap_or_default();
        std::iter::zip(known, bytes).any(|(old, new)| old != new)
    }

    /// What of the bytes is new.
    fn take(&mut self, offset: u64, mut bytes: Vec<u8>) -> Vec<u8> {
        let end = offset.saturating_add(bytes.len() as u64);
        bytes.drain(..self.printed.clamp(offset, end).saturating_sub(offset) as usize);
        if offset <= self.printed && self.start.len() as u64 == self.printed {
            let room = EXCERPT_BYTES - self.start.len();
            self.start.extend(&bytes[..bytes.len().min(room)]);
        }
        self.printed = self.printed.max(end);
        self.reached = end;
        bytes
    }

    /// Gives what the present run has printed before this offset, which was passed over as known.
    fn start_over(&mut self, offset: u64) -> Vec<u8> {
        self.start.truncate(self.reached.min(offset) as usize);
        self.printed = self.start.len() as u64;
        self.start.clone()
    }
}

#[derive(Default)]
pub(crate) struct Transcript {
    streams: [Stream; 2],
    run: Option<u64>,
    has_last_piece: bool,
    flaw: Option<Flaw>,
}

impl Transcript {
    /// The first that it has had.
    pub(crate) fn flaw(&self) -> Option<Flaw> {
        self.flaw
    }

    pub(crate) fn on_piece(&mut self, piece: Piece) -> News {
        let is_new_run = self
            .run
            .replace(piece.run)
            .is_some_and(|run| run != piece.run);
        let cannot_be_compared = self
            .streams
            .iter()
            .any(|it| it.printed > it.start.len() as u64);
        let is_shorter = piece.is_last && self.is_past(piece.ends());
        self.has_last_piece = piece.is_last;
        self.take(
            piece.offsets,
            piece.output,
            (is_new_run && cannot_be_compared) || is_shorter,
        )
    }

    /// After a piece that went missing, nothing is printed until the final reply.
    pub(crate) fn on_progress(&mut self, reply: &Reply) -> News {
        let offsets = reply
            .offsets
            .unwrap_or_default()
            .map(|offset| offset as u64);
        if std::iter::zip(&self.streams, offsets).any(|(stream, offset)| offset > stream.printed) {
            return News::default();
        }
        self.take(offsets, [reply.stdout.clone(), reply.stderr.clone()], false)
    }

    pub(crate) fn on_final(&mut self, reply: &Reply) -> News {
        if self.has_last_piece {
            return News::default();
        }
        let mut heads = [reply.stdout.clone(), reply.stderr.clone()];
        if !reply.truncated {
            let lengths = heads.each_ref().map(|Blob(it)| it.len() as u64);
            // An interrupted job has less than it had printed.
            let is_shorter = reply.exit_code.is_some() && self.is_past(lengths);
            return self.take([0; 2], heads, is_shorter);
        }
        let tails = heads.each_mut().map(|Blob(it)| match it.len() {
            EXCERPT_BYTES => it.split_off(HEAD_BYTES),
            _ => Vec::new(),
        });
        // Such a reply has only the ends of its streams, and does not say where those start.
        if tails.iter().all(Vec::is_empty) && self.is_past([0; 2]) {
            heads = Default::default();
        }
        let mut news = self.take([0; 2], heads, false);
        for (stream, tail) in tails.into_iter().enumerate() {
            // Otherwise some of it may have been printed.
            if self.streams[stream].printed <= HEAD_BYTES as u64 {
                news.output[stream].extend(tail);
            }
        }
        self.flaw.get_or_insert(Flaw::Gap);
        news
    }

    fn is_past(&self, ends: [u64; 2]) -> bool {
        std::iter::zip(&self.streams, ends).any(|(stream, end)| stream.printed > end)
    }

    fn take(&mut self, offsets: [u64; 2], output: [Blob; 2], has_restarted: bool) -> News {
        let mut news = News::default();
        let is_contradicted =
            |at: usize| self.streams[at].is_contradicted_by(offsets[at], &output[at].0);
        if has_restarted || is_contradicted(0) || is_contradicted(1) {
            news.flaw = Some(Flaw::Restart);
            news.output = [0, 1].map(|at| self.streams[at].start_over(offsets[at]));
        }
        for (at, Blob(bytes)) in output.into_iter().enumerate() {
            if offsets[at] > self.streams[at].printed {
                news.flaw.get_or_insert(Flaw::Gap);
            }
            let new = self.streams[at].take(offsets[at], bytes);
            if news.output[at].is_empty() {
                news.output[at] = new;
            } else {
                news.output[at].extend(new);
            }
        }
        self.flaw = self.flaw.or(news.flaw);
        news
    }
}

#[cfg(test)]
mod tests {
    use roost_proto::Status;

    use super::*;

    /// Of stdout: each piece's run, offset and text, then the final reply's.
    fn play(pieces: &[(u64, u64, &str)], last: &str, truncated: bool) -> (String, Option<Flaw>) {
        let mut transcript = Transcript::default();
        let mut printed = Vec::new();
        for &(run, offset, text) in pieces {
            let piece = Piece {
                run,
                offsets: [offset, 0],
                output: [Blob(text.into()), Blob::default()],
                ..Piece::default()
            };
            printed.extend(&transcript.on_piece(piece).output[0]);
        }
        let reply = Reply {
            exit_code: Some(0),
            stdout: Blob(last.into()),
            truncated,
            ..Reply::new(Status::Ok)
        };
        printed.extend(&transcript.on_final(&reply).output[0]);
        (String::from_utf8(printed).unwrap(), transcript.flaw())
    }

    #[test]
    fn a_restart_is_seamless_if_it_prints_the_same_and_else_starts_over() {
        let same = [
            (1, 0, "one "),
            (1, 4, "two "),
            (2, 0, "one t"),
            (2, 5, "wo three"),
        ];
        assert_eq!(
            play(&same, "one two three!", false),
            ("one two three!".into(), None)
        );
        let other = [(1, 0, "one two "), (2, 0, "one "), (2, 4, "2 ")];
        let restarted = Some(Flaw::Restart);
        assert_eq!(
            play(&other, "one 2 3", false),
            ("one two one 2 3".into(), restarted)
        );
        assert_eq!(
            play(&other[..1], "one ", false),
            ("one two one ".into(), restarted)
        );
        let long = "x".repeat(EXCERPT_BYTES + 1);
        assert_eq!(
            play(&[(1, 0, &long), (2, 0, "x")], "x", false),
            (format!("{long}x"), restarted)
        );
    }

    #[test]
    fn a_gap_is_noticed_and_no_byte_is_printed_twice() {
        let (head, tail) = ("h".repeat(HEAD_BYTES), "t".repeat(TAIL_BYTES));
        let excerpt = format!("{head}{tail}");
        let gap = Some(Flaw::Gap);
        assert!(play(&[(1, 0, "hh")], &excerpt, true) == (excerpt.clone(), gap));
        let further = format!("{head}middle");
        assert!(play(&[(1, 0, &further)], &excerpt, true) == (further, gap));
        assert!(
            play(&[(1, 0, &head), (1, 500_000, "tt")], &excerpt, true)
                == (format!("{head}tt"), gap)
        );
        assert_eq!(play(&[(1, 0, "start")], "end", true), ("start".into(), gap));
        assert_eq!(play(&[], "end", true), ("end".into(), gap));
    }
}
