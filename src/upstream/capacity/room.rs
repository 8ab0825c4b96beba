//! What an upstream, or one of its servers, has room for: slots, a rate of requests and a rate of tokens.

use super::claim::{Blocked, Outcome};
use super::decay::{Recent, Seconds};
use super::division::{Bid, Grant, Peers, Report, Stake};
use super::pace::Pace;
use super::slots::Slots;
use super::token_pace::TokenPace;
use super::window::Sample;
use crate::config::{Bounds, Priority};

const PRIORITIES: usize = Priority::ALL.len();

pub struct Room {
    /// Sets its bounds apart from the other rooms' in what gateways tell each other.
    name: String,
    slots: Option<Slots>,
    pace: Option<Pace>,
    tokens: Option<TokenPace>,
    in_flight: [u32; PRIORITIES],
    /// The most in flight in this period, which began then, and in the one before.
    peaks: ([[u32; PRIORITIES]; 2], Seconds),
    sent: [Recent; PRIORITIES],
}

/// A request that asks for room.
#[derive(Clone, Copy, Debug)]
pub struct Ask {
    pub now: Seconds,
    pub priority: Priority,
    pub waited: Seconds,
    /// The upstream's own, not the priority's.
    pub max_wait: Seconds,
    /// What `low` leaves to the others.
    pub reserve: Reserve,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Reserve {
    /// For the higher priorities, of which one is kept free however many they have.
    pub slots: u32,
    pub requests: f64,
    pub tokens: f64,
}

/// What waits at this gateway.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub waiting: [usize; PRIORITIES],
    pub weight: f64,
    pub reserve: Reserve,
    pub usual_tokens: f64,
}

impl Room {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            slots: None,
            pace: None,
            tokens: None,
            in_flight: [0; _],
            peaks: ([[0; _]; _], 0.),
            sent: [Recent::over(3.); _],
        }
    }

    /// What is in flight stays counted.
    pub fn change_to(&mut self, bounds: Bounds, is_shared: bool, now: Seconds) {
        fn change<T, B: Copy>(kept: &mut Option<T>, bound: Option<B>, new: impl Fn(B) -> T, edit: fn(&mut T, B)) {
            *kept = bound.map(|bound| {
                let mut changed = kept.take().unwrap_or_else(|| new(bound));
                edit(&mut changed, bound);
                changed
            });
        }
        change(&mut self.slots, bounds.concurrency, |it| Slots::new(it, is_shared), Slots::change_to);
        change(&mut self.pace, bounds.limit, |it| Pace::new(it, is_shared), Pace::change_to);
        change(&mut self.tokens, bounds.tokens, |it| TokenPace::new(it, is_shared, now), TokenPace::change_to);
    }

    pub fn in_flight(&self) -> u32 {
        self.in_flight.iter().sum()
    }

    pub fn in_flight_of(&self, priority: Priority) -> u32 {
        self.in_flight[priority as usize]
    }

    pub fn limit(&self) -> Option<u32> {
        self.slots.as_ref().map(Slots::limit)
    }

    /// See `Estimator::queue_time`.
    pub fn queue_time(&self) -> Seconds {
        self.slots.as_ref().map_or(0., Slots::queue_time)
    }

    pub fn has_rate(&self) -> bool {
        self.pace.is_some()
    }

    /// The most requests that it serves in a second, at all gateways.
    pub fn throughput(&self, usual_time: Option<Seconds>, usual_tokens: Option<f64>) -> f64 {
        let by_slots = self.slots.as_ref().and_then(|slots| Some(f64::from(slots.settled_total()?) / usual_time?));
        let by_tokens = self.tokens.as_ref().and_then(|tokens| Some(tokens.per_second() / usual_tokens?));
        [by_slots, by_tokens, self.pace.as_ref().map(Pace::per_second)]
            .into_iter()
            .flatten()
            .fold(f64::INFINITY, f64::min)
    }

    /// Adds to `trials` the slots that `auto` is not sure of.
    pub fn check(&mut self, ask: &Ask, trials: &mut u32) -> Result<(), Blocked> {
        let (in_flight, yields) = (self.in_flight(), ask.priority == Priority::Low);
        if let Some(slots) = &mut self.slots {
            let unused = ask.reserve.slots.saturating_sub(in_flight - self.in_flight[Priority::Low as usize]);
            let kept_free = |limit: u32| if yields { unused.max(ask.reserve.slots.min(1)).min(limit / 2) } else { 0 };
            let is_full = |slots: &Slots| in_flight + kept_free(slots.limit()) >= slots.limit();
            if is_full(slots) {
                *trials += slots.holds_back(ask.waited, slots.situation(in_flight, ask.max_wait, ask.now));
                if is_full(slots) {
                    return Err(Blocked::FULL);
                }
            }
        }
        self.pace.iter_mut().try_for_each(|pace| pace.check(ask.now))?;
        self.tokens.iter_mut().try_for_each(|tokens| tokens.check(ask.reserve.tokens, yields, ask.now))
    }

    /// Call it after [`Self::check`]. Gives the load with this request.
    pub fn take(&mut self, ask: &Ask, route: u64, tokens: f64) -> f64 {
        let priority = ask.priority as usize;
        self.in_flight[priority] += 1;
        self.peaks.0[0][priority] = self.peaks.0[0][priority].max(self.in_flight[priority]);
        if self.pace.is_some() || self.tokens.is_some() {
            self.sent[priority].add(1., ask.now);
            self.pace.iter_mut().for_each(|pace| pace.take(ask.now));
            self.tokens.iter_mut().for_each(|pace| pace.spend(tokens));
        }
        let in_flight = self.in_flight();
        let Some(slots) = &mut self.slots else { return in_flight.into() };
        let situation = slots.situation(in_flight, ask.max_wait, ask.now);
        slots.estimator().into_iter().for_each(|estimator| estimator.sent(route, situation));
        situation.load
    }

    pub fn learn(&mut self, sample: Sample, outcome: Outcome, max_wait: Seconds, now: Seconds) {
        let in_flight = self.in_flight();
        let Some(slots) = &mut self.slots else { return };
        let situation = slots.situation(in_flight, max_wait, now);
        match outcome {
            Outcome::Busy(_) | Outcome::Limited(_) => slots.refused(sample, situation),
            _ => slots.estimator().into_iter().for_each(|estimator| estimator.answered(sample, situation)),
        }
    }

    /// `tail` is how long the slot stayed taken after the answer began.
    pub fn release(&mut self, priority: Priority, more_tokens: f64, tail: Option<Seconds>) {
        let in_flight = &mut self.in_flight[priority as usize];
        *in_flight = in_flight.saturating_sub(1);
        self.tokens.iter_mut().for_each(|pace| pace.spend(more_tokens));
        if let Some((estimator, tail)) = self.slots.as_mut().and_then(Slots::estimator).zip(tail) {
            estimator.ended(tail);
        }
    }

    pub fn bid(&mut self, demand: &Demand, peers: &Peers, now: Seconds, report: &mut Report, bids: &mut Vec<Bid>) {
        let (in_use, weight) = (self.in_flight().into(), demand.weight);
        let stake = |wants| Stake { wants, weight, in_use, lead: None };
        let ([peak, earlier], began) = self.peaks;
        if now > began + 0.25 {
            self.peaks = ([self.in_flight, peak], now);
        }
        let mut add = |bid: Bid, stake| {
            report.stakes.insert(bid.name.clone(), stake);
            bids.push(bid);
        };
        let waiting: usize = demand.waiting.iter().sum();
        if let Some(slots) = &mut self.slots {
            let mut wants: [f64; _] = std::array::from_fn(|index| {
                f64::from(peak[index].max(earlier[index]))
                    .max(f64::from(self.in_flight[index]) + demand.waiting[index] as f64)
            });
            if wants[Priority::Low as usize] > 0. {
                let (high, reserve) = (wants[Priority::High as usize], f64::from(demand.reserve.slots));
                wants[Priority::Normal as usize] = wants[Priority::Normal as usize].max(reserve - high);
            }
            let mut stake = stake(wants);
            add(slots.bid(&format!("{}:slots", self.name), &mut stake, waiting > 0, peers), stake);
        }
        // Each second, with room to grow, and enough to clear the queue soon.
        let requests: [f64; _] =
            std::array::from_fn(|index| 1.3 * self.sent[index].per_second(now) + 5. * demand.waiting[index] as f64);
        if let Some(pace) = &mut self.pace {
            add(pace.bid(&format!("{}:limit", self.name), stake(requests), waiting, peers, now), stake(requests));
        }
        if let Some(tokens) = &mut self.tokens {
            let stake = stake(requests.map(|requests| requests * demand.usual_tokens));
            add(tokens.bid(&format!("{}:tokens", self.name), stake, peers), stake);
        }
    }

    /// Passes over a bid that is another room's.
    pub fn take_grant(&mut self, bid: &Bid, grant: Grant, now: Seconds) {
        match bid.name.rsplit_once(':').filter(|(room, _)| *room == self.name) {
            Some((_, "slots")) => self.slots.iter_mut().for_each(|slots| slots.take_grant(bid, grant.amount)),
            Some((_, "limit")) => self.pace.iter_mut().for_each(|pace| pace.take_grant(grant, now)),
            Some((_, "tokens")) => self.tokens.iter_mut().for_each(|tokens| tokens.take_grant(grant.amount)),
            _ => {}
        }
    }

    pub fn fall_back(&mut self, gateways: u32, now: Seconds) {
        self.slots.iter_mut().for_each(|slots| slots.fall_back(gateways));
        self.pace.iter_mut().for_each(|pace| pace.fall_back(gateways, now));
        self.tokens.iter_mut().for_each(|tokens| tokens.fall_back(gateways));
    }
}
