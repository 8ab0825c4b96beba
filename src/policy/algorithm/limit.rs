//! A limit: how much may pass, over which window, counted in which way.

use std::fmt;

use jiff::tz::TimeZone;

const SECOND: Millis = 1_000;
const MINUTE: Millis = 60 * SECOND;
/// A length of time, or a moment since 1970, in whole milliseconds.
pub type Millis = u64;

/// Rounded up, so that a client that waits this long has waited long enough.
pub fn seconds(time: Millis) -> u64 {
    time.div_ceil(1000)
}

pub const HOUR: Millis = 60 * MINUTE;
pub const DAY: Millis = 24 * HOUR;
pub const WEEK: Millis = 7 * DAY;

/// How many windows' worth a counter may go past its capacity.
const DEBT_WINDOWS: u64 = 10;

/// How usage is counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    TokenBucket,
    LeakyBucket,
    FixedWindow,
    SlidingWindowLog,
    SlidingWindowCounter,
    SlidingWindowRing { slots: u32 },
}

impl Algorithm {
    pub fn is_log(self) -> bool {
        matches!(self, Self::SlidingWindowLog | Self::SlidingWindowRing { .. })
    }

    /// The name that rule files use.
    pub fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token_bucket",
            Self::LeakyBucket => "leaky_bucket",
            Self::FixedWindow => "fixed_window",
            Self::SlidingWindowLog => "sliding_window_log",
            Self::SlidingWindowCounter => "sliding_window_counter",
            Self::SlidingWindowRing { .. } => "sliding_window_ring",
        }
    }
}

/// A unit whose length depends on where in the calendar it falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CalendarUnit {
    Day,
    Week,
    Month,
    /// A month that starts on this day, from 1 to 31. A month that is too short starts on its last day.
    BillingMonth(u8),
}

/// The W of `N/W`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Window {
    Span(Millis),
    /// Every `fixed_window` of exactly a day, a week or a month, unless it has `align: epoch`.
    Calendar(CalendarUnit, TimeZone),
}

impl Window {
    /// The window's usual length; a month counts as 30 days.
    pub fn length(&self) -> Millis {
        match self {
            Self::Span(length) => *length,
            Self::Calendar(CalendarUnit::Day, _) => DAY,
            Self::Calendar(CalendarUnit::Week, _) => WEEK,
            Self::Calendar(CalendarUnit::Month | CalendarUnit::BillingMonth(_), _) => 30 * DAY,
        }
    }

    pub fn billing_day(&self) -> Option<u8> {
        if let Self::Calendar(CalendarUnit::BillingMonth(day), _) = self { Some(*day) } else { None }
    }

    pub fn is_month(&self) -> bool {
        matches!(self, Self::Calendar(CalendarUnit::Month | CalendarUnit::BillingMonth(_), _))
    }
}

/// Reads well after "per": `minute`, `10 minutes`, `month`.
impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_month() {
            return f.write_str("month");
        }
        let length = self.length();
        let units = [(WEEK, "week"), (DAY, "day"), (HOUR, "hour"), (MINUTE, "minute"), (SECOND, "second")];
        let (unit, name) =
            units.into_iter().find(|(unit, _)| length.is_multiple_of(*unit)).unwrap_or((1, "millisecond"));
        match length / unit {
            1 => f.write_str(name),
            count => write!(f, "{count} {name}s"),
        }
    }
}

/// `rate` units per `window`. The window is never zero. A rate of zero comes with a capacity of zero.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub algorithm: Algorithm,
    pub window: Window,
    /// The N of `N/W`.
    pub rate: u64,
    /// The most that passes at once: `burst`, `queue + 1`, or else N.
    pub capacity: u64,
}

impl Limit {
    /// The most that a counter can hold. A cost that is charged without a check may take it past the capacity, but only
    /// so far, or one absurd figure from an upstream would lock a client out for years.
    pub fn debt_cap(&self) -> u64 {
        self.capacity + DEBT_WINDOWS * self.rate
    }

    pub fn is_bucket(&self) -> bool {
        matches!(self.algorithm, Algorithm::TokenBucket | Algorithm::LeakyBucket)
    }

    /// Whether the window is a day or longer. Such a limit is a quota, whose units are worth money.
    pub fn is_lasting(&self) -> bool {
        self.window.length() >= DAY
    }

    /// What was charged before this has no part in the usage at `now`.
    pub fn counts_since(&self, now: Millis) -> Millis {
        match self.algorithm {
            Algorithm::FixedWindow => self.window.around(now).start,
            _ => now.saturating_sub(self.window.length()),
        }
    }

    /// How far apart the expiries are in a log that has been made short.
    pub fn coarse_step(&self) -> Millis {
        self.window.length().div_ceil(128)
    }

    /// The part that one of `gateways` enforces alone: its share of the capacity, at its share of the rate.
    pub fn share(&self, gateways: u32) -> Self {
        let gateways = u64::from(gateways);
        let capacity = self.capacity.div_ceil(gateways);
        match self.algorithm {
            Algorithm::TokenBucket | Algorithm::LeakyBucket => {
                Self { window: Window::Span(self.window.length() * gateways), capacity, ..*self }
            }
            _ => Self { rate: capacity, capacity, ..self.clone() },
        }
    }
}
