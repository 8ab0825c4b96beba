//! The time of a record.

use jiff::Timestamp;

use crate::counters::wall_clock;
use crate::policy::algorithm::Millis;

/// Counted from 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Minute(i64);

impl Minute {
    pub fn now() -> Self {
        Self::at(wall_clock())
    }

    pub fn at(time: Millis) -> Self {
        Self((time / 60_000) as i64)
    }

    pub fn start(self) -> Timestamp {
        Timestamp::from_second(self.0 * 60).unwrap_or_default()
    }

    /// The number of its day in UTC.
    pub fn day(self) -> i64 {
        self.0.div_euclid(24 * 60)
    }
}

impl From<Timestamp> for Minute {
    fn from(time: Timestamp) -> Self {
        Self(time.as_second().div_euclid(60))
    }
}
