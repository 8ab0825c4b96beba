//! What a request owes a counter, and where that counter then stands.

use std::sync::Arc;

use smallvec::SmallVec;

use super::{ClientId, Tier};
use crate::policy::algorithm::{Algorithm, Millis};
use crate::policy::pricing::{Pricing, TokenPricing, Unit};

/// What one request owes one rule.
#[derive(Clone, Debug)]
pub struct Charge {
    /// The rule's index in the rule set that made this charge.
    pub rule: usize,
    pub tier: Arc<Tier>,
    pub client: ClientId,
    /// A cost of 0 only looks, whatever the mode.
    pub cost: u64,
    /// How the response tells the real cost; `cost` is then the estimate.
    pub pricing: Option<Arc<Pricing>>,
    pub mode: Mode,
    /// Whether the request may pass beyond the limit and the client's credits.
    pub overage: bool,
    /// It refuses the request only if all of the request's other alternatives do too.
    pub is_alternative: bool,
    /// How long a hold lasts if it is to be detached from its request. Others are renewed while their request lives.
    pub lifetime: Option<Millis>,
    /// Whether the client is an account, which nobody can make up.
    pub is_account: bool,
    /// What the usage records count its request under, for amounts that are learnt later.
    pub note: Option<Arc<str>>,
    /// Set where the rule does not say when the cost is paid.
    is_held: Option<bool>,
}

/// A request's charges. Those that reach the same counter add up, in order.
pub type Charges = Few<Charge>;

/// One for each rule that limits a request. Up to four need no allocation.
pub type Few<T> = SmallVec<[T; 4]>;

/// How a cost is applied. The numbers are those of `redis/script/update.lua`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    /// A cost above the capacity is cut to it, unless the client has had a grant.
    #[default]
    Capped = 0,
    /// A cost above the capacity is refused.
    Exact = 1,
    /// Charged even if it does not fit, and even if the request is refused.
    Forced = 2,
    /// Only asks whether the cost would fit. Starts no ban.
    Look = 3,
    /// Reaches no counter. The cost is worked out only to be reported.
    Unlimited = 4,
    /// Taken off the counter, as far as anything is used, before the other charges are decided.
    Refund = 5,
}

impl Charge {
    pub fn new(rule: usize, tier: Arc<Tier>, client: ClientId, cost: u64) -> Self {
        let mode = Mode::Capped;
        Self {
            rule,
            tier,
            client,
            cost,
            pricing: None,
            mode,
            overage: false,
            is_alternative: false,
            lifetime: None,
            is_account: false,
            note: None,
            is_held: None,
        }
    }

    /// For a door that never sees the response. The cost is charged whatever the status, and an estimate stands.
    /// `concurrency` has no meaning there.
    pub fn paid_at_once(self) -> Option<Self> {
        (!self.tier.is_concurrency()).then_some(Self { pricing: None, is_held: Some(false), ..self })
    }

    /// Holds the cost until it is settled, even under a rule that would charge it at once. Not for a leaky bucket.
    pub fn held(self) -> Self {
        Self { is_held: Some(true), ..self }
    }

    /// A leaky bucket gives the request its turn at once, so its cost can't be held.
    pub fn is_queued(&self) -> bool {
        self.tier.allowance.limit().is_some_and(|limit| limit.algorithm == Algorithm::LeakyBucket)
    }

    pub fn is_look(&self) -> bool {
        self.cost == 0 || self.mode == Mode::Look
    }

    /// Set if the cost is that of a model call's usage.
    pub fn token_pricing(&self) -> Option<&TokenPricing> {
        if let Pricing::Tokens(pricing) = self.pricing.as_deref()? { Some(pricing) } else { None }
    }

    pub fn unit(&self) -> Unit {
        self.tier.terms.unit
    }

    /// Whether the cost is only held until the response tells what is owed, or until it ends.
    pub fn is_hold(&self) -> bool {
        let needs_response = self.pricing.is_some() || !self.tier.terms.count_status.is_empty();
        let is_deferred = self.is_held.unwrap_or(needs_response) && !matches!(self.mode, Mode::Forced | Mode::Refund);
        (is_deferred || self.tier.is_concurrency()) && !self.is_look()
    }
}

/// Why a counter turned a charge away.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The allowance is used up, and so are the client's credits.
    Spent,
    /// It would fit, were it not for what requests in flight hold.
    Held,
    Banned,
    /// The cost is above the capacity, so waiting does not help.
    TooLarge,
    /// Redis is down, and this gateway's share of the allowance is used up.
    Share,
    /// The counter can't be read, and the rule says `on_failure: deny`.
    Unavailable,
    /// The store lacks its copy of the books, and has done nothing. No request gets this far.
    Unknown,
    /// It would fit, were it not for leases. The store has done nothing, and no request gets this far either.
    Leased,
}

/// Who has counted a charge, and so whether it is certain how it was paid.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Source {
    #[default]
    Store,
    /// The store has, but the database will say which part is credits and which overage.
    Provisional,
    /// This gateway's share has. The books will be told.
    Share,
    /// Nobody has, under `on_failure: allow`. The books will be told.
    Skipped,
}

impl Source {
    /// Whether the store knows nothing of the charge.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Share | Self::Skipped)
    }
}

/// Where a counter stands after an operation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub refusal: Option<Refusal>,
    /// Whether this very request got the client banned.
    pub starts_ban: bool,
    /// The tier's capacity, or this gateway's share of it while Redis is down.
    pub capacity: u64,
    /// Usage and holds. Debts, overage and lowered limits take it past the capacity.
    pub used: u64,
    /// The part of `used` that requests in flight hold, or that is leased.
    pub held: u64,
    /// The least wait until nothing is used, or until an unused fixed window ends.
    pub reset: Millis,
    /// On a refusal, the least wait until the charge would pass. On a pass, its turn in a leaky bucket.
    /// On a peek, the rest of the ban. On a lease, how long it lasts.
    pub wait: Millis,
    /// What is left of the client's credits. Under a limit that is not lasting, they are read only on a peek or when the
    /// limit has no room.
    pub credits: u64,
    /// `None` unless the client has had a grant. It is read when its credits are.
    pub debt: Option<u64>,
    /// What the counter gained, or lost in a refund.
    pub counted: u64,
    /// With what has become a debt.
    pub paid_by_credits: u64,
    /// When the last of the credits that paid would have expired.
    pub credits_expire: Millis,
    pub paid_by_overage: u64,
    /// What the store has set aside for the gateway that asked for a lease.
    pub leased: u64,
    pub source: Source,
}

impl Standing {
    /// How many requests of cost 1 would pass now, on the limit and then on credits.
    pub fn remaining(&self) -> u64 {
        let room = self.capacity.saturating_sub(self.used.saturating_sub(self.held));
        if self.refusal == Some(Refusal::Banned) { 0 } else { (room + self.credits).saturating_sub(self.held) }
    }

    /// What credits and overage have paid. Both are 0 if the books are yet to say.
    pub fn certain_split(&self) -> (u64, u64) {
        if self.source == Source::Store { (self.paid_by_credits, self.paid_by_overage) } else { (0, 0) }
    }

    /// Whether the refusal stands however long the client waits.
    pub fn is_final(&self) -> bool {
        self.refusal == Some(Refusal::TooLarge) || (self.refusal == Some(Refusal::Spent) && self.capacity == 0)
    }
}

/// One for each charge, in order; `None` where the counter was not consulted.
pub type Standings = Vec<Option<Standing>>;
