//! What every algorithm does, and the arithmetic that they share.

use super::limit::{DAY, Limit, Millis};

/// Waits are cut to a century, as expiries in Redis are.
pub(super) const LONGEST_WAIT: Millis = 36_500 * DAY;

/// One client's usage of one limit. It records what was used, not what is left, so it outlives edits of the limit.
pub trait Count {
    /// The whole units that count at `now`.
    fn used(&self, limit: &Limit, now: Millis) -> u64;

    /// The least wait until at most `level` units count.
    fn wait(&self, limit: &Limit, now: Millis, level: u64) -> Millis;

    fn add(&mut self, limit: &Limit, now: Millis, cost: u64);

    /// Undoes the latest charges. `amount` is from 1 to what is used.
    fn take_back(&mut self, limit: &Limit, now: Millis, amount: u64);

    /// A counter waits for a clock that stepped back a little. After a long step it moves back too, with all its
    /// usage, so that nobody is blocked for more than two windows. Returns whether it moved.
    fn rewind(&mut self, limit: &Limit, now: Millis) -> bool;

    /// When the window ends in which a charge at `now` would count. `None` where there are no such windows.
    fn window_end(&self, _limit: &Limit, _now: Millis) -> Option<Millis> {
        None
    }

    /// How long the counter must be kept.
    fn lifetime(&self, limit: &Limit, now: Millis) -> Millis {
        self.wait(limit, now, 0)
    }
}

/// The quotient and remainder of `(a × b + extra) / divisor`, whose product may not fit 64 bits.
pub(super) fn scale(a: u64, b: u64, extra: u64, divisor: u64) -> (u64, u64) {
    let (dividend, divisor) = (u128::from(a) * u128::from(b) + u128::from(extra), u128::from(divisor));
    (u64::try_from(dividend / divisor).unwrap_or(u64::MAX), (dividend % divisor) as u64)
}
