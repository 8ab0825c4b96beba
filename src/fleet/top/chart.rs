//! What can be asked about top talkers, and a row of the answer.

use std::ops::RangeInclusive;

use schemars::JsonSchema;
use serde::Serialize;

use crate::policy::algorithm::Millis;
use crate::policy::rules::{KeyPart, Rule};

/// What requests are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum By {
    Ip,
    User,
    Path,
    Account,
    Range,
    /// The key of a rule, whichever fields that has.
    Key,
}

impl By {
    pub const ALL: [Self; 6] = [Self::Ip, Self::User, Self::Path, Self::Account, Self::Range, Self::Key];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ip => "ip",
            Self::User => "user",
            Self::Path => "path",
            Self::Account => "account",
            Self::Range => "range",
            Self::Key => "key",
        }
    }
}

/// Which requests are ranked.
#[derive(Clone, Copy, Debug)]
pub enum Selection<'a> {
    All,
    /// Those that a rule or a ban refused.
    Limited,
    /// Those that any shadow rule would have refused.
    Shadowed,
    /// Those that this rule refused, or would have if it is a shadow rule.
    RefusedBy(&'a Rule),
    /// All that this rule counted. They are kept by [`By::Key`] alone.
    CountedBy(&'a Rule),
}

/// One kind of key, as workers note it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct KeyKind {
    pub by: By,
    /// Each key starts with the tag of a rule. All rules share a stream, so memory does not grow with them.
    pub per_rule: bool,
}

impl KeyKind {
    pub const COUNT: usize = 2 * By::ALL.len();

    /// In the order of their indexes.
    pub fn all() -> impl Iterator<Item = Self> {
        By::ALL.into_iter().flat_map(|by| [false, true].map(|per_rule| Self { by, per_rule }))
    }

    pub fn index(self) -> usize {
        2 * self.by as usize + usize::from(self.per_rule)
    }
}

/// How far back a chart looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lookback {
    Minute,
    FiveMinutes,
    Hour,
}

impl Lookback {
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
pub(super) struct Chart {
    pub stream: KeyKind,
    /// Counts only requests that a rule refused.
    pub only_limited: bool,
    pub span: Lookback,
}

/// A chart's share of time, the unit in which it is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slice {
    pub chart: Chart,
    pub number: u64,
}

impl Chart {
    pub fn new(by: By, scope: Selection, span: Lookback) -> Self {
        let per_rule = !matches!(scope, Selection::All | Selection::Limited);
        let only_limited = !matches!(scope, Selection::All | Selection::CountedBy(_));
        Self { stream: KeyKind { by, per_rule }, only_limited, span }
    }

    pub fn slices(self, now: Millis) -> impl Iterator<Item = Slice> {
        self.span.slices(now).map(move |number| Slice { chart: self, number })
    }
}

impl Slice {
    /// Under which the gateways publish it.
    pub fn topic(self) -> String {
        let Self { chart, number } = self;
        let which = if chart.only_limited { "limited" } else { "all" };
        let rule = if chart.stream.per_rule { "rule-" } else { "" };
        format!("top:{}:{rule}{which}:{}:{number}", chart.stream.by.name(), chart.span.name())
    }
}

#[derive(Debug, Serialize, JsonSchema)]
pub struct Ranked {
    pub key: String,
    pub count: u64,
    /// The client's ID, in a ranking by a rule's key.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Those of such a key. Only the rule knows their fields.
    #[serde(skip)]
    pub(super) parts: Vec<KeyPart>,
}
