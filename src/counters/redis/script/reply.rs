//! Reads the script's reply, and applies its effects to a copy of the counters to tell where each request stands.

use std::vec;

use redis::Value;

use crate::counters::operation::{CounterEffect, refusal_only};
use crate::counters::{Balance, CounterUpdate, Granted, Operation};
use crate::policy::algorithm::{Algorithm, Counter, Millis};
use crate::policy::{Refusal, Standing, Standings};

/// In the order of their numbers in `update.lua`.
const REFUSALS: [Option<Refusal>; 8] = [
    None,
    Some(Refusal::Spent),
    Some(Refusal::Held),
    Some(Refusal::Banned),
    Some(Refusal::TooLarge),
    Some(Refusal::Unavailable),
    Some(Refusal::Unknown),
    Some(Refusal::Leased),
];

/// What it takes to read the reply to a call.
pub struct Layout {
    /// Of each counter, with whether it has a stamp.
    pub(super) algorithms: Vec<(Algorithm, bool)>,
    /// The counter of each update that has one.
    pub(super) counters: Vec<usize>,
}

impl Layout {
    pub(super) fn with_capacity(updates: usize) -> Self {
        Self { algorithms: Vec::with_capacity(updates), counters: Vec::with_capacity(updates) }
    }
}

/// Every reading gives `None` on anything but what the script writes.
pub struct ScriptOutput<'a> {
    pub now: Millis,
    /// False if the estimate of the clock was in another calendar window: the call has to be made anew.
    pub has_run: bool,
    /// The keys that hold a foreign value or type. The updates that need them get [`Refusal::Unavailable`].
    pub unreadable: Vec<String>,
    counters: Vec<Counter>,
    counter_of_update: vec::IntoIter<usize>,
    /// If all requests passed: for each counter its credits, and its debt + 1 or 0. Empty if none has a stamp.
    balances: Vec<(u64, u64)>,
    /// None if all requests passed.
    effects: Option<&'a [u8]>,
}

impl<'a> ScriptOutput<'a> {
    pub fn parse(mut bytes: &'a [u8], layout: Layout) -> Option<Self> {
        let now = number(&mut bytes)?;
        let has_run = !bytes.is_empty();
        let mut counters = Vec::with_capacity(layout.algorithms.len());
        for &(algorithm, _) in layout.algorithms.iter().filter(|_| has_run) {
            counters.push(Counter::from_record(algorithm, bytes.split_off(..Counter::record_size(algorithm))?));
        }
        let (mut unreadable, mut balances, mut effects) = (Vec::new(), Vec::new(), None);
        match bytes.split_off_first() {
            None => {}
            Some(0) => (unreadable, effects) = (names(&mut bytes)?, Some(bytes)),
            Some(_) => {
                for (_, is_stamped) in layout.algorithms {
                    balances.push(if is_stamped { (number(&mut bytes)?, number(&mut bytes)?) } else { (0, 0) });
                }
            }
        }
        Some(Self {
            now,
            has_run,
            unreadable,
            counters,
            counter_of_update: layout.counters.into_iter(),
            balances,
            effects,
        })
    }

    /// The standings of the next request.
    pub fn standings(&mut self, operation: Operation, updates: &[CounterUpdate]) -> Option<Standings> {
        updates.iter().map(|update| self.standing(operation, update).map(Some)).collect()
    }

    fn standing(&mut self, operation: Operation, update: &CounterUpdate) -> Option<Standing> {
        let effect = self.effect(update)?;
        let failure = effect.refusal.filter(|refusal| matches!(refusal, Refusal::Unavailable | Refusal::Unknown));
        let mut counter = match update.tier.allowance.limit() {
            Some(limit) => {
                let counter = self.counters.get_mut(self.counter_of_update.next()?)?;
                if operation == Operation::Refund && effect.log_wait > 0 {
                    counter.expire_at(limit, self.now, self.now + effect.log_wait);
                }
                if matches!(operation, Operation::Post | Operation::Align) && failure.is_none() {
                    let record = self.effects.as_mut()?.split_off(..Counter::record_size(limit.algorithm))?;
                    *counter = Counter::from_record(limit.algorithm, record);
                }
                Some((limit, counter.usage()))
            }
            None => None,
        };
        if let Some(failure) = failure {
            return Some(refusal_only(failure));
        }
        if let Some((limit, usage)) = &mut counter {
            usage.rewind(limit, self.now);
        }
        let mut standing = effect.apply(operation, update, update.tier.allowance.capacity(), counter, self.now);
        if let (Operation::Lease, Some(rest)) = (operation, &mut self.effects) {
            (standing.leased, standing.wait) = (number(rest)?, number(rest)?);
        }
        Some(standing)
    }

    fn effect(&mut self, update: &CounterUpdate) -> Option<CounterEffect> {
        let Some(rest) = &mut self.effects else {
            let counter = self.counter_of_update.as_slice().first();
            let (credits, debt) = counter.and_then(|&counter| self.balances.get(counter)).copied().unwrap_or_default();
            return Some(CounterEffect {
                added: update.cost,
                credits,
                debt: debt.checked_sub(1),
                ..CounterEffect::default()
            });
        };
        Some(CounterEffect {
            refusal: *REFUSALS.get(usize::from(*rest.split_off_first()?))?,
            starts_ban: *rest.split_off_first()? == 1,
            added: number(rest)?,
            paid_by_credits: number(rest)?,
            credits_expire: number(rest)?,
            paid_by_overage: number(rest)?,
            credits: number(rest)?,
            debt: number(rest)?.checked_sub(1),
            held: number(rest)?,
            ahead: number(rest)?,
            banned_for: number(rest)?,
            log_wait: number(rest)?,
        })
    }
}

/// Reads the reply of `grant.lua`.
pub fn granted(reply: &Value) -> Option<Granted> {
    let (outcome, amount, credits, debt): (u8, i64, u64, u64) = redis::from_redis_value_ref(reply).ok()?;
    let balance = Balance { credits, debt };
    [Granted::Applied(amount, balance), Granted::Repeated(balance), Granted::TooMany].get(usize::from(outcome)).copied()
}

fn names(bytes: &mut &[u8]) -> Option<Vec<String>> {
    let count = number(bytes)?;
    let mut name = || {
        let length = number(bytes)? as usize;
        Some(String::from_utf8_lossy(bytes.split_off(..length)?).into_owned())
    };
    (0..count).map(|_| name()).collect()
}

fn number(bytes: &mut &[u8]) -> Option<u64> {
    let number = f64::from_le_bytes(bytes.split_off(..size_of::<f64>())?.try_into().ok()?);
    (0.0..2f64.powi(62)).contains(&number).then_some(number as u64)
}
