//! Reading the output of running commands from their boxes, a piece at a time. No I/O.
//!
//! Any message may be lost. So each reader also asks for an empty piece at intervals, which keeps its output held. If the
//! answer to that comes first, nothing else is on its way, and it asks anew.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use roost_proto::{
    CommandId, Name,
    live::{Ask, Piece, Read},
};

const RENEWAL: Duration = Duration::from_secs(2);
/// For the pieces of all boxes together.
const UNDER_WAY_BYTES: usize = 4 << 20;
const SMALLEST_PIECE_BYTES: usize = 1_024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// It asks for the next piece once there is room for that.
    Idle,
    Asking,
    Done,
}

struct Reading {
    /// The last request for a piece, or where the next will start.
    read: Read,
    state: State,
    spoke: Instant,
}

impl Reading {
    fn renewal(&mut self, now: Instant) -> Ask {
        self.spoke = now;
        match self.state {
            State::Done => self.farewell(),
            _ => Ask::Read(Read {
                max_bytes: 0,
                ..self.read.clone()
            }),
        }
    }

    fn farewell(&self) -> Ask {
        Ask::Leave {
            id: self.read.id.clone(),
            reader: self.read.reader,
        }
    }
}

#[derive(Default)]
pub(super) struct Readings {
    by_box: HashMap<Name, Reading>,
    idle: Vec<Name>,
    asks: Vec<(Name, Ask)>,
}

impl Readings {
    pub(super) fn take_asks(&mut self) -> Vec<(Name, Ask)> {
        std::mem::take(&mut self.asks)
    }

    /// A box says so again after its agent or its link has been away, when a request may have been lost.
    pub(super) fn on_running(&mut self, agent: &Name, id: &CommandId, reader: u64, now: Instant) {
        if let Some(reading) = self.by_box.get_mut(agent) {
            return self.asks.push((agent.clone(), reading.renewal(now)));
        }
        let read = Read {
            id: id.clone(),
            reader,
            turn: 0,
            run: None,
            from: [0; 2],
            max_bytes: 0,
        };
        let reading = Reading {
            read,
            state: State::Idle,
            spoke: now,
        };
        self.by_box.insert(agent.clone(), reading);
        self.idle.push(agent.clone());
    }

    /// True if it is the piece that was asked for.
    pub(super) fn on_piece(&mut self, agent: &Name, piece: &Piece, now: Instant) -> bool {
        let Some(reading) = self
            .by_box
            .get_mut(agent)
            .filter(|it| it.read.reader == piece.reader)
        else {
            return false;
        };

        if reading.state != State::Asking || piece.turn != reading.read.turn {
            return false;
        }
        reading.read.run = Some(piece.run);
        reading.read.from = piece.ends();
        if piece.is_last {
            reading.state = State::Done;
            self.asks.push((agent.clone(), reading.renewal(now)));
        } else {
            reading.state = State::Idle;
            self.idle.push(agent.clone());
        }
        true
    }

    /// There is room for a piece from each box.
    pub(super) fn ask_for_more(&mut self, now: Instant) {
        let max_bytes = SMALLEST_PIECE_BYTES.max(UNDER_WAY_BYTES / self.by_box.len().max(1));
        for agent in self.idle.drain(..) {
            if let Some(reading) = self.by_box.get_mut(&agent) {
                reading.state = State::Asking;
                reading.spoke = now;
                reading.read.turn += 1;
                reading.read.max_bytes = max_bytes;
                self.asks.push((agent, Ask::Read(reading.read.clone())));
            }
        }
    }

    pub(super) fn on_tick(&mut self, now: Instant) {
        for (agent, reading) in &mut self.by_box {
            if now - reading.spoke >= RENEWAL {
                self.asks.push((agent.clone(), reading.renewal(now)));
            }
        }
    }

    pub(super) fn on_finished(&mut self, agent: &Name) {
        self.by_box.remove(agent);
    }

    /// So that no action waits for this reader.
    pub(super) fn leave_all(&mut self) {
        let farewells = self
            .by_box
            .drain()
            .map(|(agent, reading)| (agent, reading.farewell()));
        self.asks.extend(farewells);
        self.idle.clear();
    }
}

#[cfg(test)]
mod tests {
    use roost_proto::Blob;

    use super::*;

    /// The turn, the offset in stdout and whether it asks for bytes, of each request.
    fn reads(readings: &mut Readings) -> Vec<(u64, u64, bool)> {
        let read = |(_, ask)| match ask {
            Ask::Read(it) => (it.turn, it.from[0], it.max_bytes > 0),
            other => panic!("{other:?}"),
        };
        readings.take_asks().into_iter().map(read).collect()
    }

    #[test]
    fn a_lost_piece_is_asked_for_again_and_a_slow_one_is_not() {
        let (pi1, start) = (Name::known("pi1"), Instant::now());
        let piece = |turn, text: &str| Piece {
            turn,
            output: [Blob(text.into()), Blob::default()],
            ..Piece::default()
        };
        let mut readings = Readings::default();
        readings.on_running(&pi1, &"7".parse().unwrap(), 0, start);
        readings.ask_for_more(start);
        readings.on_tick(start + RENEWAL);
        assert_eq!(reads(&mut readings), [(1, 0, true), (1, 0, false)]);
        let now = start + RENEWAL;
        assert!(readings.on_piece(&pi1, &piece(1, ""), now));
        readings.ask_for_more(now);
        readings.on_tick(now + RENEWAL);
        assert_eq!(reads(&mut readings), [(2, 0, true), (2, 0, false)]);

        let now = now + RENEWAL;
        assert!(readings.on_piece(&pi1, &piece(2, "slow"), now));
        readings.ask_for_more(now);
        assert!(!readings.on_piece(&pi1, &piece(2, ""), now));
        readings.ask_for_more(now);
        assert_eq!(reads(&mut readings), [(3, 4, true)]);
    }
}
