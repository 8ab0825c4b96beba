//! One tier of one rule, as far as counting is concerned.

use std::ops::RangeInclusive;

use super::{ClientId, OnFailure};
use crate::algorithm::{Algorithm, CalendarUnit, Limit, Millis, Window};

/// What a rule allows each client.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allowance {
    Rate(Limit),
    /// So many requests in flight.
    Concurrency(u64),
}

impl Allowance {
    pub fn capacity(&self) -> u64 {
        match self {
            Self::Rate(limit) => limit.capacity,
            Self::Concurrency(places) => *places,
        }
    }

    pub fn limit(&self) -> Option<&Limit> {
        match self {
            Self::Rate(limit) => Some(limit),
            Self::Concurrency(_) => None,
        }
    }
}

/// What a rule says besides its allowance. The same for all of its tiers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// Only responses with these statuses are charged; empty means all.
    pub count_status: Vec<RangeInclusive<u16>>,
    /// Whether any tier takes its cost from a response header.
    pub response_costs: bool,
    pub ban: Option<Millis>,
    pub shadow: bool,
    /// Replaces the store's setting.
    pub on_failure: Option<OnFailure>,
}

/// An allowance with its terms and the names of its records. Built when rules load.
#[derive(Debug)]
pub struct Meter {
    pub rule: Box<str>,
    pub allowance: Allowance,
    pub terms: Terms,
    pub(super) counter: RecordName,
    pub(super) holds: RecordName,
    pub(super) ban: RecordName,
}

impl Meter {
    pub fn new(rule: &str, allowance: Allowance, terms: Terms) -> Self {
        let shape = allowance.limit().map_or_else(|| "concurrency".to_owned(), shape);
        let ban = if terms.shadow { "shadow-ban" } else { "ban" };
        Self {
            counter: RecordName::new(format!("{rule}:{shape}")),
            holds: RecordName::new(format!("{rule}:{shape}:holds")),
            ban: RecordName::new(format!("{rule}:{ban}")),
            rule: rule.into(),
            allowance,
            terms,
        }
    }

    /// Whether requests in flight can hold part of the allowance.
    pub(super) fn has_holds(&self) -> bool {
        self.allowance.limit().is_none() || self.terms.response_costs || !self.terms.count_status.is_empty()
    }

    /// Tiers of a rule share a counter when they share a window.
    pub fn shares_counter_with(&self, other: &Self) -> bool {
        self.counter.digest == other.counter.digest
    }
}

/// The part of a counter's name that makes it start afresh when the algorithm or the window is edited.
fn shape(limit: &Limit) -> String {
    let algorithm = match limit.algorithm {
        Algorithm::TokenBucket => "tb".to_owned(),
        Algorithm::LeakyBucket => "lb".to_owned(),
        Algorithm::FixedWindow => "fw".to_owned(),
        Algorithm::SlidingWindowLog => "sl".to_owned(),
        Algorithm::SlidingWindowCounter => "sc".to_owned(),
        Algorithm::SlidingWindowRing { slots } => format!("sr{slots}"),
    };
    match &limit.window {
        Window::Span(length) => format!("{algorithm}:{length}"),
        Window::Calendar(unit, zone) => {
            let unit = match unit {
                CalendarUnit::Day => "day",
                CalendarUnit::Week => "week",
                CalendarUnit::Month => "month",
            };
            format!("{algorithm}:{unit}@{}", zone.iana_name().unwrap_or("UTC"))
        }
    }
}

/// What follows the client's ID in the name of a record.
#[derive(Debug)]
pub(super) struct RecordName {
    pub text: Box<str>,
    digest: ClientId,
}

impl RecordName {
    fn new(text: String) -> Self {
        Self { digest: ClientId::of([("record", &text)]), text: text.into() }
    }

    /// Stands for the record's whole name inside this process. Both halves are hashes already.
    pub fn of(&self, client: ClientId) -> RecordId {
        RecordId((u128::from_ne_bytes(client.0) ^ u128::from_ne_bytes(self.digest.0)).to_ne_bytes())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RecordId([u8; 16]);
