//! The line at the bottom of a terminal that says what is being waited for. A pipe gets none.

use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Dropping it clears the line.
pub(crate) struct Progress {
    started: Instant,
    bar: Option<ProgressBar>,
}

impl Progress {
    pub(crate) fn new() -> Self {
        Self {
            started: Instant::now(),
            bar: None,
        }
    }

    /// With a bar, if some of so many bytes have crossed.
    pub(crate) fn show(&mut self, text: String, bytes: Option<(u64, u64)>) {
        let template = match bytes {
            Some(_) => "{elapsed}  {bar:24} {binary_bytes} of {binary_total_bytes}  {wide_msg}",
            None => "{elapsed}  {wide_msg}",
        };
        let bar = self.bar.get_or_insert_with(|| {
            let bar = ProgressBar::no_length().with_elapsed(self.started.elapsed());
            bar.with_finish(ProgressFinish::AndClear)
        });
        bar.set_style(ProgressStyle::with_template(template).expect("a valid template"));
        let (done, all) = bytes.unwrap_or_default();
        bar.update(|state| {
            state.set_len(all);
            state.set_pos(done);
        });
        bar.set_message(text);
    }

    /// Until it is shown again, so that something else can be printed.
    pub(crate) fn clear(&mut self) {
        self.bar = None;
    }
}
