//! The few things that stores do. Each is "these amounts on these counters", in one mode or another.

use std::sync::Arc;

use super::meter::RecordId;
use super::{Charge, ClientId, Meter, Outcome};
use crate::algorithm::Millis;

/// How long a hold lasts in Redis unless it is renewed.
pub const LEASE: Millis = 30_000;

/// The retry that is advised when nothing tells how long to wait: holds are in the way, or Redis is down.
pub const SHORT_RETRY: Millis = 1_000;

/// The numbers are those of `redis/script/requests.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Charges and holds all postings, or none if a live one is refused.
    Decide = 1,
    /// Decides and starts bans, but charges nothing.
    Check = 2,
    /// Only reports.
    Peek = 3,
    /// Gives back what is held and charges the cost, even past the capacity.
    Settle = 4,
    /// Adds usage that was counted elsewhere, up to the capacity.
    Restore = 5,
    /// Extends the leases of what is held.
    Renew = 6,
}

/// Tells one request's holds from another's on the same counter, on any gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct HoldId(pub(super) u64);

impl HoldId {
    pub fn random() -> Self {
        Self(fastrand::u64(..1 << 48))
    }
}

/// Amounts on one client's counter.
#[derive(Clone, Debug)]
pub struct Posting {
    pub meter: Arc<Meter>,
    pub client: ClientId,
    /// What is charged.
    pub cost: u64,
    /// What is held, or given back.
    pub held: u64,
}

pub type Postings = Vec<Posting>;

impl Posting {
    /// The room that the request needs to pass.
    pub(super) fn need(&self) -> u64 {
        self.cost + self.held
    }

    /// Whether it is for a place under `concurrency`.
    pub(super) fn is_place(&self) -> bool {
        self.meter.allowance.limit().is_none()
    }

    pub(super) fn counter(&self) -> RecordId {
        self.meter.counter.of(self.client)
    }

    pub(super) fn ban(&self) -> RecordId {
        self.meter.ban.of(self.client)
    }

    /// Gives back what this posting holds, and charges nothing.
    pub fn released(&self) -> Self {
        Self { cost: 0, ..self.clone() }
    }
}

impl From<&Charge> for Posting {
    fn from(charge: &Charge) -> Self {
        let amount = charge.cost.min(charge.meter.allowance.capacity());
        let (cost, held) = if charge.is_hold() { (0, amount) } else { (amount, 0) };
        Self { meter: charge.meter.clone(), client: charge.client, cost, held }
    }
}

/// Whether any rule that is not a shadow refused.
pub(super) fn refused(postings: &[Posting], outcomes: &[Option<Outcome>]) -> bool {
    let refuses = |outcome: &Option<Outcome>| outcome.is_some_and(|outcome| outcome.refusal.is_some());
    postings.iter().zip(outcomes).any(|(posting, outcome)| refuses(outcome) && !posting.meter.terms.shadow)
}
