//! Prints one box's output as it comes, and each byte once.

use roost_proto::Reply;

use super::terminal;

#[derive(Default)]
pub(crate) struct Relay {
    stdout: Printed,
    stderr: Printed,
}

/// Bounded by the output that an agent keeps.
#[derive(Default)]
struct Printed(Vec<u8>);

impl Printed {
    fn is_contradicted_by(&self, piece: &[u8], offset: usize) -> bool {
        offset == 0 && std::iter::zip(&self.0, piece).any(|(old, new)| old != new)
    }

    /// What of the piece is new. After a piece that went missing, that is nothing until the final reply.
    fn take_news<'a>(&mut self, piece: &'a [u8], offset: usize) -> &'a [u8] {
        let known = self.0.len().checked_sub(offset);
        let news = known
            .and_then(|known| piece.get(known..))
            .unwrap_or_default();
        self.0.extend(news);
        news
    }
}

impl Relay {
    pub(crate) fn print(
        &mut self,
        Reply {
            stdout,
            stderr,
            offsets,
            ..
        }: &Reply,
    ) {
        let [stdout_at, stderr_at] = offsets.unwrap_or_default();
        if self.stdout.is_contradicted_by(&stdout.0, stdout_at)
            || self.stderr.is_contradicted_by(&stderr.0, stderr_at)
        {
            terminal::note("note: the action has started again, and so does its output");
            *self = Self::default();
        }
        terminal::relay(
            self.stdout.take_news(&stdout.0, stdout_at),
            self.stderr.take_news(&stderr.0, stderr_at),
        );
    }
}
