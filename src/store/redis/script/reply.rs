//! Reads the script's reply, and follows its verdicts on a copy of the counters to tell where each request stands.

use std::vec;

use crate::algorithm::{Algorithm, Counter, Millis};
use crate::store::{Operation, Outcome, Outcomes, Posting, Refusal, SHORT_RETRY};

/// What it takes to read the reply to a call.
pub struct Layout {
    /// Of each counter.
    pub(super) algorithms: Vec<Algorithm>,
    /// The counter of each posting that has one.
    pub(super) counters: Vec<usize>,
}

impl Layout {
    pub(super) fn with_capacity(postings: usize) -> Self {
        Self { algorithms: Vec::with_capacity(postings), counters: Vec::with_capacity(postings) }
    }
}

/// Every reading gives `None` on anything but what the script writes.
pub struct Reply<'a> {
    pub now: Millis,
    /// False if the estimate of the clock was in another calendar window: the call has to be made anew.
    pub has_run: bool,
    counters: Vec<Counter>,
    counter_of_posting: vec::IntoIter<usize>,
    /// None if all requests passed.
    verdicts: Option<&'a [u8]>,
}

/// What the script did with one posting.
#[derive(Default)]
struct Verdict {
    refusal: Option<Refusal>,
    charged: u64,
    held: u64,
    banned_for: Millis,
    /// The copy of a sliding log has none of its older entries. Where the wait depends on those, this is it.
    log_wait: Millis,
}

impl<'a> Reply<'a> {
    pub fn parse(mut bytes: &'a [u8], layout: Layout) -> Option<Self> {
        let now = number(&mut bytes)?;
        let has_run = !bytes.is_empty();
        let mut counters = Vec::with_capacity(layout.algorithms.len());
        for algorithm in layout.algorithms.into_iter().filter(|_| has_run) {
            counters.push(Counter::from_record(algorithm, bytes.split_off(..Counter::record_size(algorithm))?));
        }
        let verdicts = Some(bytes).filter(|rest| !rest.is_empty());
        Some(Self { now, has_run, counters, counter_of_posting: layout.counters.into_iter(), verdicts })
    }

    /// The outcomes of the next request.
    pub fn outcomes(&mut self, operation: Operation, postings: &[Posting]) -> Option<Outcomes> {
        postings.iter().map(|posting| self.outcome(operation, posting).map(Some)).collect()
    }

    fn outcome(&mut self, operation: Operation, posting: &Posting) -> Option<Outcome> {
        let Verdict { refusal, charged, held, banned_for, log_wait } = self.verdict(posting)?;
        let (capacity, now) = (posting.meter.allowance.capacity(), self.now);
        let wait = if refusal == Some(Refusal::Held) { SHORT_RETRY } else { banned_for };
        let mut outcome = Outcome { refusal, capacity, used: held, reset: banned_for, wait };
        let Some(limit) = posting.meter.allowance.limit() else { return Some(outcome) };

        let usage = self.counters.get_mut(self.counter_of_posting.next()?)?.usage();
        usage.rewind(limit, now);
        let until_its_turn = match (operation, refusal) {
            (Operation::Decide | Operation::Check, Some(_)) if log_wait > 0 => log_wait,
            (Operation::Decide | Operation::Check, Some(_)) => {
                usage.wait(limit, now, capacity.saturating_sub(posting.need()))
            }
            (Operation::Decide, None) if charged > 0 && limit.algorithm == Algorithm::LeakyBucket => {
                usage.wait(limit, now, 0)
            }
            _ => 0,
        };
        if charged > 0 {
            usage.add(limit, now, charged);
        }
        outcome.used += usage.used(limit, now);
        outcome.reset = outcome.reset.max(usage.wait(limit, now, 0));
        outcome.wait = outcome.wait.max(until_its_turn);
        Some(outcome)
    }

    fn verdict(&mut self, posting: &Posting) -> Option<Verdict> {
        let Some(rest) = &mut self.verdicts else {
            return Some(Verdict { charged: posting.cost, ..Verdict::default() });
        };
        let refusals = [None, Some(Refusal::Spent), Some(Refusal::Held), Some(Refusal::Banned)];
        Some(Verdict {
            refusal: *refusals.get(number(rest)? as usize)?,
            charged: number(rest)?,
            held: number(rest)?,
            banned_for: number(rest)?,
            log_wait: number(rest)?,
        })
    }
}

fn number(bytes: &mut &[u8]) -> Option<u64> {
    let number = f64::from_le_bytes(bytes.split_off(..size_of::<f64>())?.try_into().ok()?);
    (0.0..2f64.powi(48)).contains(&number).then_some(number as u64)
}
