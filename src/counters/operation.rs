//! The few things that stores do. Each is "these amounts on these counters", in one way or another.

use std::sync::Arc;

use super::stamp::{Detail, Heard, Stamp};
use crate::policy::algorithm::{Algorithm, Count, HOUR, Limit, Millis};
use crate::policy::{Charge, ClientId, Mode, RecordId, Refusal, Source, Standing, Standings, Tier};

/// How long a hold lasts unless it is renewed, or has a lifetime of its own.
pub const HOLD_LIFETIME: Millis = 30_000;
/// The same, on a lasting counter. What a fault leaves behind there must be gone within ten seconds.
pub const LASTING_HOLD_LIFETIME: Millis = 8_000;
pub const LONGEST_LIFETIME: Millis = HOUR;

/// Redis waits this long for a lease to be renewed or returned, and then counts it as used.
pub(super) const LEASE_LASTS: Millis = 3_000;

/// The retry that is advised when nothing tells how long to wait: holds are in the way, or Redis is down.
pub const SHORT_RETRY: Millis = 1_000;

/// Keeps a cost within what Lua counts exactly. No capacity and credits come to this much together.
pub const HIGHEST_COST: u64 = 1 << 44;

/// The most that overage takes a counter to.
pub(super) const MOST_USAGE: u64 = 1 << 44;

/// The numbers are those of `redis/script/update.lua`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// Charges and holds all updates, or only the forced ones if a live one is refused.
    Decide = 1,
    /// Decides and starts bans, but charges nothing.
    Check = 2,
    /// Only reports.
    Peek = 3,
    /// Gives back what is held and charges the cost, even past the capacity.
    Settle = 4,
    /// Adds usage that was counted elsewhere, up to the capacity.
    Restore = 5,
    /// Extends the lifetimes of what is held.
    Renew = 6,
    /// Takes the cost off the counter, as far as anything is used, and gives credits back.
    Refund = 7,
    /// Puts the store right about one slip. The standing tells how its late units were paid.
    Post = 8,
    /// Gives the store a copy of what the database has.
    Align = 9,
    /// Takes, renews or returns a lease.
    Lease = 10,
}

impl Operation {
    pub(super) fn decides(self) -> bool {
        matches!(self, Self::Decide | Self::Check)
    }
}

/// Tells one request's holds from another's on the same counter, on any gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct HoldId(pub u64);

impl HoldId {
    const MASK: u64 = (1 << 48) - 1;

    pub fn random() -> Self {
        Self(fastrand::u64(..=Self::MASK))
    }

    /// The ID under which one of the request's updates is held, since two may be on the same counter.
    pub(super) fn of(self, update: &CounterUpdate) -> u64 {
        self.0.wrapping_add(update.position.into()) & Self::MASK
    }
}

/// Amounts on one client's counter.
#[derive(Clone, Debug)]
pub struct CounterUpdate {
    pub tier: Arc<Tier>,
    pub client: ClientId,
    /// What is charged.
    pub cost: u64,
    /// What is held, or given back.
    pub held: u64,
    /// What was cut off the cost for being above the capacity. A client that has had a grant pays this too.
    pub uncut: u64,
    pub mode: Mode,
    pub overage: bool,
    pub lifetime: Option<Millis>,
    /// The index of its charge among those of the request.
    pub position: u32,
    /// The credits that a refund gives back, and when they expire.
    pub returned_credits: (u64, Millis),
    /// In a refund, who has counted the charge.
    pub source: Source,
    /// Whether a refund is of one charge, and so is all due even where the store has forgotten that.
    pub is_undoing: bool,
    /// False for an estimate, a part of which may be refunded. How that was paid must be known at once.
    pub is_final: bool,
    pub is_account: bool,
    pub note: Option<Arc<str>>,
    pub stamp: Option<Stamp>,
    pub detail: Option<Arc<Detail>>,
}

pub type CounterUpdates = Vec<CounterUpdate>;

impl CounterUpdate {
    pub fn new(position: usize, charge: &Charge) -> Self {
        let tier = if charge.is_alternative { Arc::new(charge.tier.as_shadow()) } else { charge.tier.clone() };
        let is_hold = charge.is_hold();
        let (capacity, overage) = (tier.allowance.capacity(), charge.overage && !tier.is_concurrency());
        let mode = match charge.mode {
            _ if charge.is_look() => Mode::Look,
            Mode::Forced if is_hold => Mode::Capped,
            mode => mode,
        };
        let is_cut = mode == Mode::Capped && capacity > 0 && !overage;
        let amount = charge.cost.min(if is_cut { capacity } else { HIGHEST_COST });
        let (cost, held) = if is_hold { (0, amount) } else { (amount, 0) };
        let lifetime = charge.lifetime.map(|lifetime| lifetime.clamp(1, LONGEST_LIFETIME));
        Self {
            tier,
            client: charge.client,
            cost,
            held,
            uncut: charge.cost.min(HIGHEST_COST) - amount,
            mode,
            overage,
            lifetime,
            position: position as u32,
            returned_credits: (0, 0),
            source: Source::Store,
            is_undoing: false,
            is_final: true,
            is_account: charge.is_account,
            note: charge.note.clone(),
            stamp: None,
            detail: None,
        }
    }

    /// One that charges nothing.
    pub(super) fn on(tier: Arc<Tier>, client: ClientId) -> Self {
        Self::from(&Charge::new(0, tier, client, 0))
    }

    pub(super) fn with(self, stamp: Stamp, detail: Detail) -> Self {
        Self { stamp: Some(stamp), detail: Some(Arc::new(detail)), ..self }
    }

    /// What it charges a client that has had a grant, or one that has not.
    pub(super) fn cost_for(&self, has_had_grant: bool) -> u64 {
        self.cost + if has_had_grant && self.cost > 0 { self.uncut } else { 0 }
    }

    /// What it adds to its slip's mark, given what the counter has gained or lost and how the rest was paid.
    pub(super) fn heard(&self, operation: Operation, counted: u64, credits: (u64, Millis), overage: u64) -> Heard {
        let (sign, (credits, expires)) =
            if operation == Operation::Refund { (-1, self.returned_credits) } else { (1, credits) };
        let counted = if self.tier.is_lasting() { counted } else { 0 };
        Heard { counted: sign * counted as i64, credits: sign * credits as i64, overage, expires }
    }

    pub fn hold_lifetime(&self) -> Millis {
        self.lifetime.unwrap_or(if self.tier.is_lasting() { LASTING_HOLD_LIFETIME } else { HOLD_LIFETIME })
    }

    /// The token and the lifetime of its claim, if it is to be settled only once.
    pub(super) fn claim(&self) -> Option<(u64, Millis)> {
        if let Some(&Detail::Claim { token, life }) = self.detail.as_deref() { Some((token, life)) } else { None }
    }

    /// The room that the request needs to pass.
    pub(crate) fn need(&self) -> u64 {
        self.cost + self.held
    }

    /// Whether it is for a permit under `concurrency`.
    pub(crate) fn is_permit(&self) -> bool {
        self.tier.is_concurrency()
    }

    pub fn is_forced(&self) -> bool {
        self.mode == Mode::Forced
    }

    pub fn is_look(&self) -> bool {
        self.mode == Mode::Look
    }

    /// Whether the two are decided alike, given the same counter and need.
    pub fn is_like(&self, other: &Self) -> bool {
        (self.mode, self.overage, self.uncut) == (other.mode, other.overage, other.uncut)
    }

    /// Whether [`Operation::Decide`] charged or held it.
    pub fn is_charged(&self, standing: &Standing, request_passed: bool) -> bool {
        match standing.refusal {
            Some(Refusal::Unavailable | Refusal::Unknown | Refusal::Leased) => false,
            refusal => self.is_forced() || (request_passed && refusal.is_none() && !self.is_look()),
        }
    }

    pub(super) fn has_holds(&self) -> bool {
        self.held > 0 || self.tier.has_holds()
    }

    pub(crate) fn counter(&self) -> RecordId {
        self.tier.counter.of(self.client)
    }

    pub(super) fn ban(&self) -> RecordId {
        self.tier.ban.of(self.client)
    }

    /// The refund of what it was charged at once: all credits, and what the counter gained if that `still_counts`.
    pub fn undoing(&self, standing: &Standing, still_counts: bool) -> Option<Self> {
        let cost = if still_counts { standing.counted } else { 0 };
        let is_due = standing.refusal.is_none() && matches!(self.mode, Mode::Capped | Mode::Exact);
        (is_due && cost + standing.paid_by_credits > 0).then(|| Self {
            cost,
            returned_credits: (standing.paid_by_credits, standing.credits_expire),
            source: standing.source,
            is_undoing: true,
            ..self.clone()
        })
    }

    /// Gives back what this update holds, and charges nothing.
    pub fn released(&self) -> Self {
        Self { cost: 0, ..self.clone() }
    }
}

impl From<&Charge> for CounterUpdate {
    fn from(charge: &Charge) -> Self {
        Self::new(0, charge)
    }
}

/// Whether any rule that is not a shadow refused.
pub(crate) fn refused(updates: &[CounterUpdate], standings: &[Option<Standing>]) -> bool {
    let refuses = |standing: &Option<Standing>| standing.is_some_and(|standing| standing.refusal.is_some());
    updates.iter().zip(standings).any(|(update, standing)| refuses(standing) && !update.tier.terms.shadow)
}

pub(super) fn refusal_only(refusal: Refusal) -> Standing {
    Standing { refusal: Some(refusal), wait: SHORT_RETRY, ..Standing::default() }
}

/// What a store decided about one update. Both stores work out the [`Standing`] from it in the same way.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CounterEffect {
    pub refusal: Option<Refusal>,
    pub starts_ban: bool,
    /// What the counter gains, or loses in a refund.
    pub added: u64,
    pub paid_by_credits: u64,
    pub credits_expire: Millis,
    pub paid_by_overage: u64,
    pub credits: u64,
    pub debt: Option<u64>,
    /// By all requests and leases.
    pub held: u64,
    /// What earlier updates of the request want of the same counter.
    pub ahead: u64,
    pub banned_for: Millis,
    /// Redis sends none of a sliding log's older entries. Where the wait depends on those, this is it.
    pub log_wait: Millis,
}

impl CounterEffect {
    /// Adds to `counter`, which `concurrency` lacks, and tells where the client stands then.
    pub fn apply(
        &self,
        operation: Operation,
        update: &CounterUpdate,
        capacity: u64,
        counter: Option<(&Limit, &mut dyn Count)>,
        now: Millis,
    ) -> Standing {
        let Self {
            refusal,
            starts_ban,
            credits,
            debt,
            paid_by_credits,
            credits_expire,
            paid_by_overage,
            held,
            banned_for,
            ..
        } = *self;
        let (mut used, mut reset, mut wait) = (held, banned_for, 0);
        let counted = if counter.is_some() { self.added } else { 0 };
        if let Some((limit, usage)) = counter {
            if operation == Operation::Decide && limit.algorithm == Algorithm::LeakyBucket && !update.is_look() {
                wait = usage.wait(limit, now, update.tier.nodelay() - 1);
            }
            if self.added > 0 && operation == Operation::Refund {
                usage.take_back(limit, now, self.added);
            } else if self.added > 0 {
                usage.add(limit, now, self.added);
            } else if paid_by_credits + paid_by_overage == 0 {
                wait = 0;
            }
            if operation.decides() && refusal.is_some() {
                wait = self.retry(update, limit, usage, now);
            }
            used += usage.used(limit, now);
            reset = reset.max(match usage.wait(limit, now, 0) {
                0 if limit.algorithm == Algorithm::FixedWindow => limit.window.around(now).end - now,
                wait => wait,
            });
        }
        let wait = match refusal {
            Some(Refusal::TooLarge) => 0,
            Some(Refusal::Held | Refusal::Leased | Refusal::Unavailable) => SHORT_RETRY,
            Some(Refusal::Spent) if wait == 0 => SHORT_RETRY,
            _ => wait.max(banned_for),
        };
        Standing {
            refusal,
            starts_ban,
            capacity,
            used,
            held,
            reset,
            wait,
            credits,
            debt,
            counted,
            paid_by_credits,
            credits_expire,
            paid_by_overage,
            leased: 0,
            source: Source::Store,
        }
    }

    /// The least wait until the limit has room for what credits do not cover.
    fn retry(&self, update: &CounterUpdate, limit: &Limit, usage: &dyn Count, now: Millis) -> Millis {
        let lacking = (self.ahead + update.need()).saturating_sub(self.credits);
        match usage.wait(limit, now, limit.capacity.saturating_sub(lacking)) {
            _ if self.log_wait > 0 => self.log_wait,
            // No wait helps, as under a limit of 0, and the client is told of none. The refusal lasts a window.
            0 if self.refusal == Some(Refusal::Spent) => match limit.algorithm {
                Algorithm::FixedWindow => limit.window.around(now).end - now,
                _ => limit.window.length(),
            },
            wait => wait,
        }
    }
}

/// Some of a request's updates, to be run apart from the rest.
pub(super) struct Subset {
    indexes: Vec<usize>,
    pub updates: CounterUpdates,
}

impl Subset {
    pub fn of(all: &[CounterUpdate], is_wanted: impl Fn(usize, &CounterUpdate) -> bool) -> Self {
        let wanted = all.iter().enumerate().filter(|&(index, update)| is_wanted(index, update));
        let (indexes, updates) = wanted.map(|(index, update)| (index, update.clone())).unzip();
        Self { indexes, updates }
    }

    /// Puts the standings of these updates among those of the whole request.
    pub fn merge(&self, standings: Standings, all: &mut [Option<Standing>]) {
        self.indexes.iter().zip(standings).for_each(|(&index, standing)| all[index] = standing);
    }
}
