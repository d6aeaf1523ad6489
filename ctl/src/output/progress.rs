//! The line at the bottom of a terminal that says what is being waited for. A pipe gets none.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Dropping it clears the line.
pub(crate) struct Progress(ProgressBar);

impl Progress {
    pub(crate) fn new() -> Self {
        let style =
            ProgressStyle::with_template("{elapsed}  {wide_msg}").expect("a valid template");
        Self(
            ProgressBar::no_length()
                .with_style(style)
                .with_finish(ProgressFinish::AndClear),
        )
    }

    pub(crate) fn show(&self, text: String) {
        self.0.set_message(text);
    }

    /// Prints something above it.
    pub(crate) fn make_way_for(&self, print: impl FnOnce()) {
        self.0.suspend(print);
    }
}
