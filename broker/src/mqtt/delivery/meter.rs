//! How fast something happens.

/// A second's count weighs this much less with each later second.
const FADE: f32 = 0.5;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Meter {
    this_second: u32,
    per_second: f32,
}

impl Meter {
    #[inline]
    pub(super) fn count(&mut self) {
        self.this_second = self.this_second.saturating_add(1);
    }

    pub(super) fn close_second(&mut self) {
        let count = std::mem::take(&mut self.this_second) as f32;
        self.per_second = FADE * self.per_second + (1.0 - FADE) * count;
    }

    pub(super) fn per_second(self) -> f32 {
        (self.per_second * 10.0).round() / 10.0
    }
}
