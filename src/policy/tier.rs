//! One tier of one rule, as far as counting is concerned.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::ClientId;
use crate::policy::algorithm::{Algorithm, CalendarUnit, Limit, Millis, Window};
use crate::policy::pricing::Unit;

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
            Self::Concurrency(permits) => *permits,
        }
    }

    pub fn limit(&self) -> Option<&Limit> {
        match self {
            Self::Rate(limit) => Some(limit),
            Self::Concurrency(_) => None,
        }
    }

    /// Under a limit of 0, a `burst` or a `queue` lets nothing through either.
    fn closed_if_zero(self) -> Self {
        match self {
            Self::Rate(limit) if limit.rate == 0 => Self::Rate(Limit { capacity: 0, ..limit }),
            other => other,
        }
    }
}

/// What a rule does while Redis can't decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnFailure {
    /// Enforce this gateway's share from memory.
    Local,
    Allow,
    Deny,
}

impl OnFailure {
    pub fn name(self) -> &'static str {
        match self {
            Self::Local => "local",
            Self::Allow => "allow",
            Self::Deny => "deny",
        }
    }
}

/// What a rule says besides its allowance. The same for all of its tiers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Terms {
    /// Only responses with these statuses are charged; empty means all.
    pub count_status: Vec<RangeInclusive<u16>>,
    /// Whether any tier takes its cost from the response.
    pub response_costs: bool,
    pub unit: Unit,
    pub ban: Option<Millis>,
    pub shadow: bool,
    /// Replaces the store's setting.
    pub on_failure: Option<OnFailure>,
    /// `scope: gateway`. Each gateway counts in its own memory, even with Redis.
    pub is_per_gateway: bool,
}

/// An allowance with its terms and the names of its records. Built when rules load.
#[derive(Clone, Debug)]
pub struct Tier {
    /// The name that is shown.
    pub rule: Box<str>,
    /// The name under which the rule's records are stored.
    pub stored_as: Arc<str>,
    pub allowance: Allowance,
    pub terms: Terms,
    nodelay: u64,
    pub(crate) counter: RecordName,
    pub(crate) holds: RecordName,
    pub(crate) ban: RecordName,
    pub(crate) credits: RecordName,
}

impl Tier {
    pub fn new(rule: &str, allowance: Allowance, terms: Terms) -> Self {
        let kind = allowance.limit().map_or_else(|| "concurrency".to_owned(), kind);
        let ban = if terms.shadow { "shadow-ban" } else { "ban" };
        Self {
            counter: RecordName::new(format!("{rule}:{kind}")),
            holds: RecordName::new(format!("{rule}:{kind}:holds")),
            ban: RecordName::new(format!("{rule}:{ban}")),
            credits: RecordName::new(format!("{rule}:credits")),
            rule: rule.into(),
            stored_as: rule.into(),
            allowance: allowance.closed_if_zero(),
            terms,
            nodelay: 1,
        }
    }

    /// The same records, for a rule that has been renamed.
    pub fn shown_as(self, name: &str) -> Self {
        Self { rule: name.into(), ..self }
    }

    pub fn renamed_from(&self) -> Option<&str> {
        Some(&*self.stored_as).filter(|&stored_as| stored_as != &*self.rule)
    }

    /// The same rule with another allowance. It keeps its counter as long as the algorithm and the window are the same.
    pub fn with_allowance(&self, allowance: Allowance) -> Self {
        let counts_alike = match (self.allowance.limit(), allowance.limit()) {
            (Some(old), Some(new)) => (old.algorithm, &old.window) == (new.algorithm, &new.window),
            (old, new) => old.is_none() && new.is_none(),
        };
        if counts_alike {
            Self { allowance: allowance.closed_if_zero(), ..self.clone() }
        } else {
            Self::new(&self.stored_as, allowance, self.terms.clone()).shown_as(&self.rule).with_nodelay(self.nodelay)
        }
    }

    /// The same counter, with its month starting on `day`. Other windows stay as they are.
    pub fn with_billing_day(&self, day: u8) -> Self {
        let mut tier = self.clone();
        if let Allowance::Rate(Limit { window, .. }) = &mut tier.allowance
            && let Window::Calendar(unit @ (CalendarUnit::Month | CalendarUnit::BillingMonth(_)), _) = window
        {
            *unit = CalendarUnit::BillingMonth(day.clamp(1, 31));
        }
        tier
    }

    pub fn with_nodelay(self, nodelay: u64) -> Self {
        Self { nodelay: nodelay.max(1), ..self }
    }

    /// The same counter, whose refusal no longer stops a request's other charges.
    pub fn as_shadow(&self) -> Self {
        Self { terms: Terms { shadow: true, ..self.terms.clone() }, ..self.clone() }
    }

    pub fn is_lasting(&self) -> bool {
        self.lasting_limit().is_some()
    }

    pub fn lasting_limit(&self) -> Option<&Limit> {
        self.allowance.limit().filter(|limit| limit.is_lasting())
    }

    /// How many requests of a burst leave a leaky bucket without waiting. At least 1.
    pub fn nodelay(&self) -> u64 {
        self.nodelay
    }

    pub fn is_concurrency(&self) -> bool {
        self.allowance.limit().is_none()
    }

    /// Whether requests in flight can hold part of the allowance.
    pub(crate) fn has_holds(&self) -> bool {
        self.is_concurrency() || self.terms.response_costs || !self.terms.count_status.is_empty()
    }

    /// Whether overage adds to the counter. Usage that drains would never get back under the limit while overage went
    /// on, and then every request would count as overage.
    pub(crate) fn counts_overage(&self) -> bool {
        self.allowance.limit().is_some_and(|limit| limit.algorithm == Algorithm::FixedWindow)
    }

    /// The name of the record that remembers a grant of credits.
    pub(crate) fn grant(&self, id: &str) -> RecordName {
        RecordName::new(format!("{}:grant:{}", self.stored_as, ClientId::of([("grant", id)])))
    }

    /// The name of the record that remembers that a hold was settled.
    pub(crate) fn claim(&self, hold: u64) -> RecordName {
        RecordName::new(format!("{}:settled:{hold:012x}", self.stored_as))
    }

    /// The part of the counter's name that tells its algorithm and its window.
    pub(crate) fn kind(&self) -> &str {
        &self.counter.text[self.stored_as.len() + ":".len()..]
    }

    /// Tiers of a rule share a counter when they share a window.
    pub fn shares_counter_with(&self, other: &Self) -> bool {
        self.counter.digest == other.counter.digest
    }
}

/// The part of a counter's name that makes it start afresh when the algorithm or the window is edited.
fn kind(limit: &Limit) -> String {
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
                CalendarUnit::Month | CalendarUnit::BillingMonth(_) => "month",
            };
            format!("{algorithm}:{unit}@{}", zone.iana_name().unwrap_or("UTC"))
        }
    }
}

/// What follows the client's ID in the name of a record.
#[derive(Clone, Debug)]
pub(crate) struct RecordName {
    pub text: Arc<str>,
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
pub(crate) struct RecordId(pub [u8; 16]);
