//! An action's output, kept in constant memory.

use std::collections::VecDeque;

/// Head and tail of both streams fit a 2 MiB packet even in JSON, where one byte can become six.
pub(crate) const HEAD_BYTES: usize = 96 * 1024;
const TAIL_BYTES: usize = 32 * 1024;

#[derive(Debug, Default)]
pub(crate) struct Output {
    head: Vec<u8>,
    tail: VecDeque<u8>,
    left_out: u64,
}

impl Output {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        let (head, rest) = bytes.split_at(bytes.len().min(HEAD_BYTES - self.head.len()));
        self.head.extend_from_slice(head);
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(TAIL_BYTES);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
    }

    /// It ends at a whole character, so that it reads well as text.
    pub(crate) fn head_from(&self, offset: usize) -> &[u8] {
        let news = self.head.get(offset..).unwrap_or_default();
        let unfinished = news
            .utf8_chunks()
            .last()
            .map(|chunk| chunk.invalid())
            .filter(|end| str::from_utf8(end).is_err_and(|error| error.error_len().is_none()));
        &news[..news.len() - unfinished.map_or(0, <[u8]>::len)]
    }

    /// With how many bytes are missing from its middle.
    pub(crate) fn kept(&self) -> (Vec<u8>, u64) {
        let (older, newer) = self.tail.as_slices();
        ([&self.head, older, newer].concat(), self.left_out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn head_and_tail_are_kept_and_progress_is_a_prefix_however_the_bytes_are_cut() {
        let mut rng = fastrand::Rng::with_seed(7);
        for total in [
            0,
            10,
            HEAD_BYTES,
            HEAD_BYTES + TAIL_BYTES,
            HEAD_BYTES + TAIL_BYTES + 1,
            1_000_000,
        ] {
            let bytes: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(total).collect();
            let mut output = Output::default();
            let mut streamed = Vec::new();
            let mut rest = &bytes[..];
            while let Some(piece) = rest
                .split_off(..rng.usize(1..70_000).min(rest.len()))
                .filter(|piece| !piece.is_empty())
            {
                output.push(piece);
                streamed.extend(output.head_from(streamed.len()));
            }
            let missing = total.saturating_sub(HEAD_BYTES + TAIL_BYTES);
            let cut = total.min(HEAD_BYTES);
            assert!(bytes.starts_with(&streamed) && streamed.len() + 3 >= cut);
            assert_eq!(
                output.kept(),
                (
                    [&bytes[..cut], &bytes[cut + missing..]].concat(),
                    missing as u64
                )
            );
        }
    }
}
