//! One lease, from the wish for it to its return. It does no I/O, and is handed the time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::counters::stamp::LeaseRequest;
use crate::counters::{CounterUpdate, HoldId};
use crate::policy::algorithm::{Algorithm, Millis};
use crate::policy::{Mode, Standing};

/// How often the keeper looks at every lease.
pub const ROUND: Duration = Duration::from_millis(50);
/// Requests draw on a lease for so long after Redis was asked, so that a reset or a ban ends it within a second.
const USABLE_FOR: Duration = Duration::from_millis(950);
/// A lease is returned when no request has wanted it for this long.
const IDLE: Duration = Duration::from_millis(500);
/// How long Redis is left alone after it has declined.
const DECLINED_FOR: Duration = Duration::from_secs(1);
/// A lease is for this much of the recent demand, so that a steady client does not run out before the renewal.
const SUPPLY: Duration = Duration::from_millis(1_250);
/// Demand is averaged over this long at least, so that one burst does not take a large lease.
const SHORTEST_SPAN: Duration = Duration::from_millis(150);
/// A lease for fewer requests would cost Redis more than it spares.
const FEWEST_REQUESTS: u64 = 4;

/// A leaky bucket and a log need the time of each request. A shadow must never make a request wait.
pub fn is_leasable(update: &CounterUpdate) -> bool {
    let (tier, is_plain) = (&*update.tier, matches!(update.mode, Mode::Capped | Mode::Exact | Mode::Forced));
    let counts_in_bulk = |algorithm| {
        matches!(algorithm, Algorithm::TokenBucket | Algorithm::FixedWindow | Algorithm::SlidingWindowCounter)
    };
    tier.allowance
        .limit()
        .is_some_and(|limit| counts_in_bulk(limit.algorithm) && limit.capacity / 100 >= FEWEST_REQUESTS * update.cost)
        && is_plain
        && update.is_final
        && !(update.has_holds() || update.overage || tier.terms.shadow || tier.terms.is_per_gateway)
}

/// Redis leases nothing of a limit's last tenth. Asking stops a little before that.
pub fn is_far_from_limit(standing: &Standing) -> bool {
    standing.refusal.is_none() && standing.used < standing.capacity / 9 * 8
}

pub struct Lease {
    /// A recent request's.
    update: CounterUpdate,
    id: u64,
    stage: Stage,
    /// Since it was taken: what requests have spent, and what they may spend in all.
    spent: u64,
    bound: u64,
    /// For requests that wait for their other counters.
    drawn: u64,
    /// What requests have wanted of the counter since `asked`, whether or not the lease covered it.
    demand: u64,
    wanted: Instant,
    asked: Instant,
    call: Call,
    granted: Granted,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Redis does not have it.
    Wanted {
        from: Instant,
    },
    Held {
        renews: Instant,
        until: Instant,
    },
    /// Redis may have it, and no request draws on it.
    Ending {
        wanted_again: Instant,
    },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    None,
    /// The keeper has been told.
    Urgent,
    UnderWay,
}

/// Redis's last grant.
#[derive(Default)]
struct Granted {
    amount: u64,
    /// What it had been told was spent.
    spent: u64,
    /// Without the lease.
    standing: Standing,
    asked: Option<Instant>,
}

pub enum Step {
    Wait,
    Ask(CounterUpdate, LeaseRequest),
    Forget,
}

/// Why Redis gave no answer.
#[derive(Clone, Copy)]
pub struct Unanswered {
    pub may_have_run: bool,
}

impl Lease {
    /// For a counter that has had so many `requests` like this one `since` then.
    pub fn wanted(update: &CounterUpdate, requests: u64, since: Instant, now: Instant) -> Self {
        Self {
            update: update.clone(),
            id: 0,
            stage: Stage::Wanted { from: now },
            spent: 0,
            bound: 0,
            drawn: 0,
            demand: requests * update.cost,
            wanted: now,
            asked: since,
            call: Call::None,
            granted: Granted::default(),
        }
    }

    /// Where the client stands once that is spent, if the lease covers it.
    pub fn draw(&mut self, update: &CounterUpdate, now: Instant) -> Option<Standing> {
        let is_usable = matches!(self.stage, Stage::Held { until, .. } if now < until);
        (is_usable && update.cost <= self.left() && self.is_for(update)).then(|| {
            (self.drawn, self.wanted) = (self.drawn + update.cost, now);
            self.standing(update.cost, now)
        })
    }

    /// Ends a draw.
    pub fn conclude(&mut self, cost: u64, is_spent: bool) {
        self.drawn -= cost;
        if is_spent {
            (self.spent, self.demand) = (self.spent + cost, self.demand + cost);
        }
    }

    /// Redis has passed a request that the lease did not cover.
    pub fn note_miss(&mut self, update: &CounterUpdate, now: Instant) {
        if self.is_for(update) {
            (self.demand, self.wanted, self.update.cost) = (self.demand + update.cost, now, update.cost);
        }
    }

    pub fn end(&mut self, now: Instant) {
        let later = now + DECLINED_FOR;
        self.stage = match self.stage {
            Stage::Wanted { .. } if self.call != Call::UnderWay => Stage::Wanted { from: later },
            _ => Stage::Ending { wanted_again: later },
        };
    }

    /// An update on its counter, and its ID, if Redis may have it.
    pub fn unreturned(&self) -> Option<(CounterUpdate, u64)> {
        let is_out = self.call == Call::UnderWay || !matches!(self.stage, Stage::Wanted { .. });
        is_out.then(|| (self.update.clone(), self.id))
    }

    /// True once, if requests would miss it before the keeper's next round.
    pub fn becomes_urgent(&mut self, now: Instant) -> bool {
        let is_due = match self.stage {
            Stage::Wanted { from } => from <= now,
            Stage::Held { until, .. } => until <= now || self.runs_low(),
            Stage::Ending { .. } => false,
        };
        // So much demand would come to a few requests in each round.
        let is_brisk =
            || self.demand * ROUND.as_millis() as u64 >= 2 * self.update.cost * (now - self.asked).as_millis() as u64;
        // Without new demand, a lease that waiting requests have drawn empty would be renewed without a pause.
        let becomes_urgent = is_due && self.demand > 0 && self.call == Call::None && is_brisk();
        if becomes_urgent {
            self.call = Call::Urgent;
        }
        becomes_urgent
    }

    /// After [`Step::Ask`], it waits until it [hears](Self::hear).
    pub fn next_step(&mut self, is_closing: bool, now: Instant) -> Step {
        if self.call == Call::UnderWay {
            return Step::Wait;
        }
        self.call = Call::None;
        let is_idle = is_closing || now >= self.wanted + IDLE;
        if matches!(self.stage, Stage::Held { until, .. } if is_idle || now >= until) {
            self.stage = Stage::Ending { wanted_again: now };
        }
        let is_new = match self.stage {
            Stage::Wanted { .. } if self.drawn > 0 => return Step::Wait,
            Stage::Wanted { .. } if is_idle => return Step::Forget,
            Stage::Wanted { from } if now < from => return Step::Wait,
            Stage::Held { renews, .. } if now < renews && !self.runs_low() => return Step::Wait,
            stage => matches!(stage, Stage::Wanted { .. }),
        };
        if is_new {
            (self.id, self.spent, self.bound) = (HoldId::random().0, 0, 0);
        }

        let (least, mut want) = (FEWEST_REQUESTS * self.update.cost, 0);
        if !matches!(self.stage, Stage::Ending { .. }) {
            let span = (now - self.asked).max(SHORTEST_SPAN);
            want = ((self.demand as f64 * SUPPLY.div_duration_f64(span)) as u64)
                .clamp(least, self.update.tier.allowance.capacity());
            (self.demand, self.asked) = (0, now);
        }
        // Requests go on drawing on what is kept, so that none waits for a distant Redis.
        let keep = self.drawn + self.left().min(want);
        (self.bound, self.call) = (self.spent + keep, Call::UnderWay);
        Step::Ask(self.update.clone(), LeaseRequest { id: self.id, is_new, spent: self.spent, keep, least, want })
    }

    /// In the standing, `leased` is what Redis has set aside now, and `wait` is for how long, if it has granted that.
    pub fn hear(&mut self, request: LeaseRequest, answer: Result<Standing, Unanswered>, now: Instant) {
        let (later, round_trip) = (now + DECLINED_FOR, now - self.asked);
        self.call = Call::None;
        self.stage = match (answer, self.stage) {
            (Err(Unanswered { may_have_run: false }), _) if request.is_new => Stage::Wanted { from: later },
            (Err(_), _) => Stage::Ending { wanted_again: later },
            (Ok(Standing { leased: 0, .. }), Stage::Ending { wanted_again }) => Stage::Wanted { from: wanted_again },
            (Ok(Standing { leased: 0, .. }), _) => Stage::Wanted { from: later },
            (Ok(_), ending @ Stage::Ending { .. }) => ending,
            (Ok(Standing { wait: 0, .. }), _) => Stage::Ending { wanted_again: later },
            (Ok(standing @ Standing { leased, used, held, wait, .. }), _) => {
                let (used, held) = (used.saturating_sub(leased), held.saturating_sub(leased));
                let standing = Standing { used, held, leased: 0, wait: 0, ..standing };
                self.bound = request.spent + leased;
                self.granted = Granted { amount: leased, spent: request.spent, standing, asked: Some(self.asked) };
                self.held_for(Duration::from_millis(wait), round_trip, now)
            }
        };
    }

    fn held_for(&self, lasts: Duration, round_trip: Duration, now: Instant) -> Stage {
        let lead = 2 * (round_trip + ROUND);
        // A fixed window forgets a lease with all else. Any other must have it back before it lapses.
        let is_forgotten = self.update.tier.allowance.limit().is_some_and(|it| it.algorithm == Algorithm::FixedWindow);
        let until = self.asked + lasts.saturating_sub(if is_forgotten { Duration::ZERO } else { lead }).min(USABLE_FOR);
        let ends_with_window = until < self.asked + USABLE_FOR;
        match until <= now {
            true => Stage::Ending { wanted_again: self.asked + lasts + round_trip },
            false if ends_with_window => Stage::Held { renews: until, until },
            false => Stage::Held { renews: until - lead.min(USABLE_FOR), until },
        }
    }

    fn left(&self) -> u64 {
        // A replica that has taken over may grant less than was drawn meanwhile.
        self.bound.saturating_sub(self.spent + self.drawn)
    }

    fn runs_low(&self) -> bool {
        self.left() <= self.granted.amount / 3
    }

    /// A reload makes new tiers. One that says the same goes on with the lease.
    fn is_for(&mut self, update: &CounterUpdate) -> bool {
        let (own, other) = (&mut self.update.tier, &update.tier);
        if !Arc::ptr_eq(own, other) && (own.allowance == other.allowance && own.terms == other.terms) {
            *own = other.clone();
        }
        Arc::ptr_eq(own, other)
    }

    /// What Redis last said, with what was drawn here since, and what time has done.
    fn standing(&self, cost: u64, now: Instant) -> Standing {
        let Granted { spent, standing, asked, .. } = &self.granted;
        let age = asked.map_or(0, |asked| (now - asked).as_millis() as Millis);
        let (mut used, mut reset) =
            (standing.used + self.spent + self.drawn - spent, standing.reset.saturating_sub(age));
        if let Some(limit) = self.update.tier.allowance.limit().filter(|limit| limit.is_bucket()) {
            let drains_in = limit.window.length() as f64 / limit.rate as f64;
            used = used.saturating_sub((age as f64 / drains_in) as u64).max(standing.held + cost);
            reset = ((used - standing.held) as f64 * drains_in).ceil() as Millis;
        }
        Standing { used, reset, counted: cost, ..*standing }
    }
}
