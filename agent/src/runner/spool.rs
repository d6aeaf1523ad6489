//! An action's output and those who read it. No I/O.
//!
//! It is in memory only. When a reader falls behind, the action has to wait, as it would for a pipe.

use std::time::{Duration, Instant};

use roost_proto::{
    Blob,
    live::{HOLD, Piece, Read},
};

use super::{output::Output, record::Record};

/// One piece on its way, and half of the next. With two reads of a pipe on top, a stream takes 512 KiB.
const MAX_AHEAD_BYTES: u64 = 384 * 1024;
const MAX_READERS: usize = 16;

#[derive(Debug)]
struct Reader {
    /// `None` for the command's sender, until a first reader is heard.
    id: Option<u64>,
    at: [u64; 2],
    heard: Instant,
}

#[derive(Debug)]
pub(super) struct Spool {
    run: u64,
    streams: [Output; 2],
    readers: Vec<Reader>,
    last_push: Instant,
    has_ended: bool,
    /// How long the action has waited for a reader that never came back. Only the first such counts.
    waited_in_vain: Option<Duration>,
}

impl Spool {
    pub(super) fn new(run: u64, awaits_reader: bool, now: Instant) -> Self {
        let awaited = Reader {
            id: None,
            at: [0; 2],
            heard: now,
        };
        Self {
            run,
            streams: Default::default(),
            readers: awaits_reader.then_some(awaited).into_iter().collect(),
            last_push: now,
            has_ended: false,
            waited_in_vain: None,
        }
    }

    fn needed_from(&self, stream: usize) -> u64 {
        let positions = self.readers.iter().map(|reader| reader.at[stream]);
        positions.min().unwrap_or(u64::MAX)
    }

    pub(super) fn has_room(&self, stream: usize) -> bool {
        self.streams[stream]
            .len()
            .saturating_sub(self.needed_from(stream))
            < MAX_AHEAD_BYTES
    }

    fn is_held(&self) -> bool {
        !self.has_room(0) || !self.has_room(1)
    }

    pub(super) fn push(&mut self, stream: usize, bytes: &[u8], now: Instant) {
        let needed_from = self.needed_from(stream);
        self.streams[stream].push(bytes, needed_from);
        self.last_push = now;
    }

    pub(super) fn end(&mut self) {
        self.has_ended = true;
    }

    fn position_of(&self, read: &Read) -> [u64; 2] {
        if read.run == Some(self.run) {
            read.from
        } else {
            [0; 2]
        }
    }

    /// One reader too many gets no answer.
    pub(super) fn hear(&mut self, read: &Read, now: Instant) {
        self.leave(read.reader);
        if self.readers.len() < MAX_READERS {
            self.readers.push(Reader {
                id: Some(read.reader),
                at: self.position_of(read),
                heard: now,
            });
        }
    }

    pub(super) fn has_reader(&self, reader: u64) -> bool {
        self.readers.iter().any(|it| it.id == Some(reader))
    }

    pub(super) fn leave(&mut self, reader: u64) {
        self.readers
            .retain(|it| it.id.is_some_and(|id| id != reader));
    }

    pub(super) fn forget_silent(&mut self, now: Instant) {
        let was_held = self.is_held();
        self.readers.retain(|reader| now - reader.heard < HOLD);
        if was_held && !self.is_held() {
            self.waited_in_vain
                .get_or_insert(HOLD.min(now - self.last_push));
        }
    }

    /// An action is not killed for the time that it has waited for a reader who is gone. So while it waits for one who
    /// has not been heard since its limit, that is still open.
    pub(super) fn is_overdue(&self, limit: Instant, now: Instant) -> bool {
        match self.waited_in_vain {
            Some(waited) => now >= limit + waited,
            None => {
                let is_in_doubt = self.is_held() && self.readers.iter().all(|it| it.heard < limit);
                now >= limit && !is_in_doubt
            }
        }
    }

    /// Whether [`Spool::piece`] has an answer yet.
    pub(super) fn can_answer(&self, read: &Read) -> bool {
        read.max_bytes == 0 || self.has_ended || self.position_of(read) != self.lengths()
    }

    fn lengths(&self) -> [u64; 2] {
        self.streams.each_ref().map(Output::len)
    }

    pub(super) fn piece(&self, read: &Read) -> Piece {
        let [stdout_from, stderr_from] = self.position_of(read);
        let stdout_has_news = stdout_from < self.streams[0].len();
        let stderr_room = if stdout_has_news {
            read.max_bytes / 2
        } else {
            read.max_bytes
        };
        let (stderr_at, stderr) = self.streams[1].read(stderr_from, stderr_room);
        let (stdout_at, stdout) = self.streams[0].read(stdout_from, read.max_bytes - stderr.len());
        let mut piece = Piece {
            reader: read.reader,
            turn: read.turn,
            run: self.run,
            offsets: [stdout_at, stderr_at],
            output: [Blob(stdout), Blob(stderr)],
            is_last: false,
        };
        piece.is_last = self.has_ended && piece.ends() == self.lengths();
        piece
    }

    fn left_out(&self) -> u64 {
        self.streams.iter().map(Output::left_out).sum()
    }

    /// Whether a reader may still need what the final reply will not have.
    pub(super) fn is_awaited(&self) -> bool {
        !self.readers.is_empty() && self.left_out() > 0
    }

    pub(super) fn heads_from(&self, offsets: [usize; 2]) -> [Blob; 2] {
        [0, 1].map(|stream| Blob(self.streams[stream].head_from(offsets[stream]).into()))
    }

    /// True if that has changed it.
    pub(super) fn copy_excerpts_to(&self, record: &mut Record) -> bool {
        let before = (record.stdout.0.len() + record.stderr.0.len()) as u64 + record.bytes_left_out;
        record.stdout = Blob(self.streams[0].excerpt());
        record.stderr = Blob(self.streams[1].excerpt());
        record.bytes_left_out = self.left_out();
        before != self.lengths().iter().sum::<u64>()
    }
}

#[cfg(test)]
mod tests {
    use roost_proto::HEAD_BYTES;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn read(from: [u64; 2], max_bytes: usize) -> Read {
        Read {
            id: "7".parse().unwrap(),
            reader: 1,
            turn: 0,
            run: Some(5),
            from,
            max_bytes,
        }
    }

    fn held(now: Instant) -> Spool {
        let mut spool = Spool::new(5, true, now);
        while spool.has_room(0) {
            spool.push(0, &[b'x'; 65_536], now);
        }
        spool
    }

    #[test]
    fn a_reader_gets_every_byte_however_it_and_the_action_take_turns_and_pieces_are_lost() {
        let now = Instant::now();
        for seed in 0..8 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let printed = [(); 2].map(|()| {
                let mut bytes = vec![0; rng.usize(..3_000_000)];
                rng.fill(&mut bytes);
                bytes
            });
            let mut unprinted = printed.each_ref().map(|bytes| &bytes[..]);
            let mut spool = Spool::new(5, true, now);
            let mut got = [Vec::new(), Vec::new()];
            loop {
                for stream in (0..rng.u8(..12)).map(|turn| usize::from(turn % 2)) {
                    let length = rng.usize(..65_536).min(unprinted[stream].len());
                    if spool.has_room(stream) {
                        spool.push(stream, unprinted[stream].split_off(..length).unwrap(), now);
                    }
                }
                if unprinted.iter().all(|rest| rest.is_empty()) {
                    spool.end();
                }
                let read = read(
                    got.each_ref().map(|it| it.len() as u64),
                    rng.usize(..200_000),
                );
                spool.hear(&read, now);
                let piece = spool.piece(&read);
                assert!(piece.offsets == read.from && piece.bytes() <= read.max_bytes);
                if rng.bool() {
                    continue;
                }
                for (got, part) in got.iter_mut().zip(piece.output) {
                    got.extend(part.0);
                }
                if piece.is_last {
                    break;
                }
            }
            assert!(got == printed);
        }
    }

    #[test]
    fn a_late_reader_gets_the_head_and_then_what_is_left_and_one_of_another_run_starts_over() {
        let mut spool = Spool::new(5, false, Instant::now());
        spool.push(0, &vec![0; 1_000_000], Instant::now());
        assert!(spool.has_room(0) && !spool.is_awaited());
        let after_head = read([HEAD_BYTES as u64, 0], 1 << 20);
        assert_eq!(spool.piece(&after_head).offsets, [1_000_000 - 32_768, 0]);
        let of_another = Read {
            run: Some(4),
            ..after_head
        };
        assert_eq!(spool.piece(&of_another).ends(), [HEAD_BYTES as u64, 0]);
    }

    #[test]
    fn only_the_wait_for_a_reader_that_never_comes_back_is_taken_off_the_time_limit() {
        let start = Instant::now();
        let limit = start + 2 * SECOND;
        let mut deserted = held(start);
        assert!(!deserted.is_overdue(limit, start + 29 * SECOND));
        deserted.forget_silent(start + HOLD);
        assert!(deserted.has_room(0));
        assert!(!deserted.is_overdue(limit, start + HOLD + SECOND));
        assert!(deserted.is_overdue(limit, limit + HOLD));

        let mut slow = held(start);
        slow.hear(&read([0; 2], 0), limit + SECOND);
        assert!(!slow.has_room(0) && slow.is_overdue(limit, limit + SECOND));
    }
}
