//! What can be asked about top talkers.

use std::ops::RangeInclusive;

use crate::algorithm::Millis;

/// What requests are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum By {
    Ip,
    User,
    Path,
}

impl By {
    pub const ALL: [Self; 3] = [Self::Ip, Self::User, Self::Path];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ip => "ip",
            Self::User => "user",
            Self::Path => "path",
        }
    }
}

/// How far back a chart looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Span {
    Minute,
    FiveMinutes,
    Hour,
}

impl Span {
    pub const ALL: [Self; 3] = [Self::Minute, Self::FiveMinutes, Self::Hour];

    pub fn name(self) -> &'static str {
        match self {
            Self::Minute => "1m",
            Self::FiveMinutes => "5m",
            Self::Hour => "1h",
        }
    }

    fn length(self) -> Millis {
        match self {
            Self::Minute => 60_000,
            Self::FiveMinutes => 300_000,
            Self::Hour => 3_600_000,
        }
    }

    /// Traffic leaves the span in steps of this length.
    pub(super) fn slice_length(self) -> Millis {
        match self {
            Self::Minute => 10_000,
            Self::FiveMinutes => 60_000,
            Self::Hour => 600_000,
        }
    }

    /// The slices, numbered since 1970, that the span ending at `now` touches.
    pub(super) fn slices(self, now: Millis) -> RangeInclusive<u64> {
        now.saturating_sub(self.length()) / self.slice_length()..=now / self.slice_length()
    }

    /// When the span no longer touches this slice.
    pub(super) fn expiry(self, slice: u64) -> Millis {
        (slice + 1) * self.slice_length() + self.length()
    }
}

/// One ranking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Chart {
    pub by: By,
    /// Counts only requests that a rule refused.
    pub only_limited: bool,
    pub span: Span,
}

/// A chart's share of time, the unit in which it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slice {
    pub chart: Chart,
    pub number: u64,
}

impl Chart {
    pub(super) fn slices(self, now: Millis) -> impl Iterator<Item = Slice> {
        self.span.slices(now).map(move |number| Slice { chart: self, number })
    }
}
