//! How long a command may wait to start. Every program works that out here, and nowhere else.
//!
//! The action's `ttl` in the box's config is the limit: a sender can ask for less, and never for more. The box applies
//! it, since only the box is sure to know it. For that it must know how long the command has waited, so a command
//! carries its whole time beside the Message Expiry that is left of it. No wall clock is involved.

use std::time::Duration;

/// For an action that sets no `ttl`, from a sender that names none.
const DEFAULT_TTL: Duration = Duration::from_secs(86_400);
/// The longest deadline. It lies inside [`ID_MEMORY`].
pub const MAX_TTL: Duration = Duration::from_secs(30 * 86_400);
/// How long a box and the history remember an id, and so how long a retry is safe.
pub const ID_MEMORY: Duration = Duration::from_secs(31 * 86_400);

/// Follows the seconds in the property if nobody chose them.
const UNCHOSEN: &str = " default";

/// A command's time to start, and how much of it is spent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ttl {
    whole: Duration,
    waited: Duration,
    /// False while it is only the default, which an action's own `ttl` replaces.
    chosen: bool,
}

impl Ttl {
    /// What a sender asks for, or gets if it does not.
    pub fn asked(ttl: Option<Duration>) -> Self {
        let whole = ttl.unwrap_or(DEFAULT_TTL).min(MAX_TTL);
        Self {
            whole,
            waited: Duration::ZERO,
            chosen: ttl.is_some(),
        }
    }

    /// From a command's Message Expiry and the value of its [`property::TTL`](crate::property::TTL).
    pub fn read(expiry: Option<Duration>, property: Option<&str>) -> Self {
        let (Some(left), Some(property)) = (expiry, property) else {
            return Self::asked(expiry);
        };
        let unchosen = property.strip_suffix(UNCHOSEN);
        let Ok(seconds) = unchosen.unwrap_or(property).parse() else {
            return Self::asked(expiry);
        };
        let whole = Duration::from_secs(seconds).max(left);
        Self {
            whole: whole.min(MAX_TTL),
            waited: whole - left,
            chosen: unchosen.is_none(),
        }
    }

    /// Held to the action's own `ttl`, if that is known and it has one.
    pub fn under(self, own: Option<Duration>) -> Self {
        let Some(own) = own else { return self };
        // Once the time is up, nobody can tell how much longer the command has waited.
        let is_binding = self.chosen || self.left().is_zero();
        let whole = if is_binding {
            self.whole.min(own)
        } else {
            own.min(MAX_TTL)
        };
        Self {
            whole,
            chosen: true,
            ..self
        }
    }

    /// The same after waiting some more.
    pub fn after(self, wait: Duration) -> Self {
        Self {
            waited: self.waited.saturating_add(wait),
            ..self
        }
    }

    pub fn left(self) -> Duration {
        self.whole.saturating_sub(self.waited)
    }

    pub fn waited(self) -> Duration {
        self.waited
    }

    /// The value of [`property::TTL`](crate::property::TTL), to go with a Message Expiry of [`Ttl::left`].
    pub fn property(self) -> String {
        let seconds = self.whole.as_secs_f64().ceil();
        format!("{seconds}{}", if self.chosen { "" } else { UNCHOSEN })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seconds(count: u64) -> Option<Duration> {
        Some(Duration::from_secs(count))
    }

    #[test]
    fn an_actions_ttl_replaces_the_default_and_limits_what_is_asked() {
        let left = |asked, own| Ttl::asked(asked).under(own).left().as_secs();
        assert_eq!(left(None, None), 86_400);
        assert_eq!(left(None, seconds(600_000)), 600_000);
        assert_eq!(left(seconds(3_600), seconds(2)), 2);
        assert_eq!(left(seconds(1), seconds(2)), 1);
        assert_eq!(left(seconds(u64::MAX), None), MAX_TTL.as_secs());
    }

    #[test]
    fn the_box_is_never_late_whichever_hops_knew_its_ttl() {
        let mut random = fastrand::Rng::with_seed(12);
        for _ in 0..10_000 {
            let mut pick = || seconds(random.u64(1..200_000)).filter(|_| random.bool());
            let asked = pick();
            let own = pick();
            let mut ttl = Ttl::asked(asked);
            let mut waited = Duration::ZERO;
            for _hop in 0..3 {
                let wait = Duration::from_secs(random.u64(..60_000));
                waited += wait;
                let sent = ttl.under(own.filter(|_| random.bool())).after(wait);
                ttl = Ttl::read(Some(sent.left()), Some(&sent.property()));
            }
            let limit = asked.into_iter().chain(own).min().unwrap_or(DEFAULT_TTL);
            let left = ttl.under(own).left();
            assert!(
                left <= limit.saturating_sub(waited),
                "{asked:?} {own:?} {waited:?}"
            );
            assert!(waited >= DEFAULT_TTL || left == limit.saturating_sub(waited));
        }
    }

    #[test]
    fn a_made_up_property_gains_no_time() {
        for property in [
            "0",
            "1 default",
            "-5",
            "99999999999999999999999",
            "18446744073709551615",
            "",
        ] {
            let left = Ttl::read(seconds(9), Some(property))
                .under(seconds(3))
                .left();
            assert!(left <= Duration::from_secs(3), "{property}");
        }
    }
}
