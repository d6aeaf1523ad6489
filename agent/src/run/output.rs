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
    /// How much of the head has gone out as progress.
    streamed: usize,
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

    /// The next piece of the head and its offset. It ends at a whole character, so that it reads well as text.
    pub(crate) fn take_news(&mut self) -> (usize, Vec<u8>) {
        let news = &self.head[self.streamed..];
        let unfinished = news
            .utf8_chunks()
            .last()
            .map(|chunk| chunk.invalid())
            .filter(|end| str::from_utf8(end).is_err_and(|error| error.error_len().is_none()));
        let news = news[..news.len() - unfinished.map_or(0, <[u8]>::len)].to_vec();
        self.streamed += news.len();
        (self.streamed - news.len(), news)
    }

    /// What is kept, and how many bytes are missing from its middle.
    pub(crate) fn finish(mut self) -> (Vec<u8>, u64) {
        self.head.extend(self.tail);
        (self.head, self.left_out)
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
                let (offset, news) = output.take_news();
                assert_eq!(offset, streamed.len());
                streamed.extend(news);
            }
            let missing = total.saturating_sub(HEAD_BYTES + TAIL_BYTES);
            let cut = total.min(HEAD_BYTES);
            assert!(bytes.starts_with(&streamed) && streamed.len() + 3 >= cut);
            assert_eq!(
                output.finish(),
                (
                    [&bytes[..cut], &bytes[cut + missing..]].concat(),
                    missing as u64
                )
            );
        }
    }
}
