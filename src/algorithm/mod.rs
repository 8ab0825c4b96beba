//! The six ways to count. Time is an argument and a refusal is a value: no I/O, no clock.

mod limit;

pub use limit::{Algorithm, CalendarUnit, DAY, HOUR, Limit, WEEK, Window};

/// A length of time, or a moment since 1970, in whole milliseconds.
pub type Millis = u64;
