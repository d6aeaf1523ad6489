//! One stream of an action's output, kept in constant memory.

use std::collections::VecDeque;

use roost_proto::{HEAD_BYTES, TAIL_BYTES};

/// Past this, a reader loses output. Only an action that is being killed, or has left a pipe of over 1 MiB, gets here.
const MAX_UNREAD_BYTES: usize = 2 << 20;

#[derive(Debug, Default)]
pub(super) struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    /// How much is gone between the two.
    dropped: u64,
}

impl Output {
    pub(super) fn len(&self) -> u64 {
        self.tail_start() + self.tail.len() as u64
    }

    fn tail_start(&self) -> u64 {
        self.head.len() as u64 + self.dropped
    }

    /// What comes after the offset `needed_from` stays too.
    pub(super) fn push(&mut self, bytes: &[u8], needed_from: u64) {
        let (head, rest) = bytes.split_at(bytes.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        let needed = (self.len() + rest.len() as u64).saturating_sub(needed_from);
        let wanted = needed.clamp(TAIL_BYTES as u64, MAX_UNREAD_BYTES as u64) as usize;
        let excess = (self.tail.len() + rest.len()).saturating_sub(wanted);
        let of_tail = excess.min(self.tail.len());
        self.tail.drain(..of_tail);
        self.tail.extend(&rest[excess - of_tail..]);
        self.dropped += excess as u64;
    }

    /// The first bytes that it has from this offset on, with where they start.
    pub(super) fn read(&self, offset: u64, max_bytes: usize) -> (u64, Vec<u8>) {
        if offset < self.head.len() as u64 {
            let news = &self.head[offset as usize..];
            return (offset, news[..news.len().min(max_bytes)].into());
        }
        let start = offset.clamp(self.tail_start(), self.len());
        let from = (start - self.tail_start()) as usize;
        let to = self.tail.len().min(from + max_bytes);
        let (older, newer) = self.tail.as_slices();
        let in_older = |at: usize| at.min(older.len());
        let in_newer = |at: usize| at.saturating_sub(older.len());
        let parts = [
            &older[in_older(from)..in_older(to)],
            &newer[in_newer(from)..in_newer(to)],
        ];
        (start, parts.concat())
    }

    /// It ends at a whole character, so that it reads well as text.
    pub(super) fn head_from(&self, offset: usize) -> &[u8] {
        roost_text::whole_characters(self.head.get(offset..).unwrap_or_default())
    }

    /// What a final reply lacks of its middle.
    pub(super) fn left_out(&self) -> u64 {
        self.len().saturating_sub((HEAD_BYTES + TAIL_BYTES) as u64)
    }

    /// What a final reply has of it.
    pub(super) fn excerpt(&self) -> Vec<u8> {
        let (_, tail) = self.read(self.head.len() as u64 + self.left_out(), TAIL_BYTES);
        [&self.head[..], &tail].concat()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn head_and_tail_are_kept_and_progress_is_a_prefix_however_the_bytes_are_cut() {
        let mut rng = fastrand::Rng::with_seed(7);
        let kept = HEAD_BYTES + TAIL_BYTES;
        for total in [0, 10, HEAD_BYTES, kept, kept + 1, 1_000_000] {
            let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(total).collect();
            let mut output = Output::default();
            let mut streamed = Vec::new();
            let mut rest = &bytes[..];
            while let Some(piece) = rest
                .split_off(..rng.usize(1..70_000).min(rest.len()))
                .filter(|piece| !piece.is_empty())
            {
                output.push(piece, rng.u64(..2_000_000));
                streamed.extend(output.head_from(streamed.len()));
            }
            let missing = total.saturating_sub(kept);
            let cut = total.min(HEAD_BYTES);
            assert!(bytes.starts_with(&streamed) && streamed.len() + 3 >= cut);
            assert!(output.excerpt() == [&bytes[..cut], &bytes[cut + missing..]].concat());
            assert_eq!(output.left_out(), missing as u64);
        }
    }
}
