//! The limiter of a running gateway, on its memory store or on Redis.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::holds::OpenHolds;
use super::instalments::Instalments;
use super::settlement::{self, Settlement};
use super::ticket::{ClaimKeeper, Ticket};
use super::verdict::{Ending, Paid, Verdict, counted};
use crate::counters::bookkeeping::{ChangeError, Statement};
use crate::counters::credits::Granted;
use crate::counters::operation::{CounterUpdate, CounterUpdates, HoldId, LONGEST_LIFETIME, Subset, refused};
use crate::counters::session::Session;
use crate::counters::{Grant, Operation, Store, Unavailable};
use crate::policy::algorithm::{Algorithm, Limit, Millis};
use crate::policy::{Allowance, Charge, Charges, Few, Mode, Refusal, Standing, Standings, Terms, Tier};

/// One thread's limiter. Make it inside that thread's runtime.
///
/// Its futures must run to their ends. What a dropped one held is given back only when its lifetime ends.
#[derive(Clone)]
pub struct Limiter {
    session: Rc<Session>,
    holds: Rc<OpenHolds>,
}

impl Limiter {
    pub fn new(store: &Store) -> Self {
        let session = Rc::new(Session::new(store));
        Self { holds: OpenHolds::start(session.clone()), session }
    }

    /// Puts the verdict's charges to their counters: all or nothing, but for forced ones. If Redis has not answered by
    /// the deadline, `on_failure` decides.
    pub async fn judge(&self, verdict: &mut Verdict, deadline: Option<Instant>) {
        if let Err(updates) = self.judge_at_once(verdict) {
            Box::pin(self.judge_in_store(verdict, updates, deadline)).await;
        }
    }

    /// For a request that memory, a lease or a remembered refusal decides. It allocates nothing unless it takes a hold.
    pub fn judge_at_once(&self, verdict: &mut Verdict) -> Result<(), CounterUpdates> {
        let mut updates = Few::new();
        updates.extend(counted(verdict.charges()));
        let needs_more_steps =
            verdict.charges().iter().any(|charge| charge.is_alternative || charge.mode == Mode::Refund);
        let hold = hold_for(&updates);
        let standings = verdict.standings_mut();
        if needs_more_steps
            || !(updates.is_empty() || self.session.decide_at_once(hold.unwrap_or_default(), &mut updates, standings))
        {
            return Err(updates.into_vec());
        }
        verdict.conclude();
        self.keep(hold, verdict);
        Ok(())
    }

    /// Gives the verdict that [`Self::judge`] would give now, but charges nothing and starts no ban.
    pub async fn look(&self, verdict: &mut Verdict) {
        let looks: CounterUpdates =
            counted(verdict.charges()).map(|it| CounterUpdate { mode: Mode::Look, ..it }).collect();
        if !looks.is_empty() {
            verdict.standings_mut().extend(self.session.decide(HoldId::default(), &looks, None).await);
        }
        verdict.conclude();
    }

    async fn judge_in_store(&self, verdict: &mut Verdict, updates: CounterUpdates, deadline: Option<Instant>) {
        let (hold, has_alternatives) =
            (hold_for(&updates), verdict.charges().iter().any(|charge| charge.is_alternative));
        let standings = if has_alternatives || updates.iter().any(|update| update.mode == Mode::Refund) {
            Box::pin(self.decide_after_refunds(hold.unwrap_or_default(), &updates, deadline)).await
        } else {
            self.session.decide_in_store(hold.unwrap_or_default(), &updates, deadline).await
        };
        let counters_passed = has_alternatives && !refused(&updates, &standings);
        verdict.standings_mut().extend(standings);
        verdict.conclude();
        if counters_passed && !verdict.passes() {
            // No one alternative could stop the other charges, and now all have refused.
            let refunds = verdict.refunding(0, |_| true);
            verdict.note_settled(&refunds, Box::pin(self.session.refund(&refunds)).await);
        }
        self.keep(hold, verdict);
    }

    fn keep(&self, hold: Option<HoldId>, verdict: &mut Verdict) {
        verdict.hold = hold.and_then(|id| self.holds.keep(id, verdict.settling(&Ending::default())));
    }

    #[cfg(test)]
    pub async fn decide(&self, assessment: crate::policy::rules::Assessment, deadline: Option<Instant>) -> Verdict {
        let mut verdict = assessment.into();
        self.judge(&mut verdict, deadline).await;
        verdict
    }

    async fn decide_after_refunds(
        &self,
        hold: HoldId,
        updates: &[CounterUpdate],
        deadline: Option<Instant>,
    ) -> Standings {
        let [refunds, charges] =
            [true, false].map(|wanted| Subset::of(updates, |_, it| (it.mode == Mode::Refund) == wanted));
        let mut standings = vec![None; updates.len()];
        refunds.merge(self.session.refund(&refunds.updates).await, &mut standings);
        if !charges.updates.is_empty() {
            charges.merge(self.session.decide(hold, &charges.updates, deadline).await, &mut standings);
        }
        standings
    }

    /// Tells the books what a request that is being served, or has ended, was charged at once without the store.
    /// Call it once the gateway can no longer fail the request. A second call changes nothing.
    pub fn confirm(&self, verdict: &mut Verdict) {
        for (update, standing) in verdict.take_unconfirmed() {
            self.session.books().enter_late(&update, &standing);
        }
    }

    /// Gives back the credits and the units of lasting limits that a request has paid, `elapsed` ago. Shorter limits keep
    /// theirs, since they protect the upstream.
    pub async fn refund(&self, verdict: &mut Verdict, elapsed: Duration) {
        if verdict.begin_refund() {
            let refunds = verdict.refunding(elapsed.as_millis() as Millis, Tier::is_lasting);
            verdict.note_settled(&refunds, self.session.refund(&refunds).await);
        }
    }

    /// Turns held costs into real ones, gives the permits under `concurrency` back, and brings the standings up to date.
    ///
    /// Await it before the client sees the end of its response. Otherwise the client's next request may reach another
    /// gateway first, and find its own permit still taken.
    pub async fn settle(&self, verdict: &mut Verdict, ending: &Ending) {
        self.settle_but(verdict, ending, |_| false).await;
    }

    /// As [`Self::settle`], but the permits stay held.
    pub async fn settle_costs(&self, verdict: &mut Verdict, ending: &Ending) {
        self.settle_but(verdict, ending, CounterUpdate::is_permit).await;
    }

    /// Pays what a request that still runs has cost so far, and tells what that is. `None` once it is being settled.
    pub async fn pay_instalment<'a>(&self, instalments: &'a Instalments, so_far: &Ending) -> Option<Vec<Paid<'a>>> {
        instalments.pay(&self.session, &self.holds, so_far).await
    }

    /// Call it before the request is settled. It settles the held costs if instalments have paid a part of them.
    pub async fn close_instalments(&self, instalments: &Instalments, verdict: &mut Verdict, ending: &Ending) {
        if instalments.close() {
            Box::pin(instalments.settle(&self.session, verdict, ending)).await;
        }
    }

    async fn settle_but(&self, verdict: &mut Verdict, ending: &Ending, stays: fn(&CounterUpdate) -> bool) {
        let Some(id) = verdict.hold.take().map(|hold| hold.id) else { return verdict.fix_costs(ending) };
        let (staying, due): (CounterUpdates, CounterUpdates) = verdict.settling(ending).into_iter().partition(stays);
        verdict.fix_costs(ending);
        verdict.hold = self.holds.keep(id, staying);
        if !due.is_empty() {
            verdict.note_settled(&due, Box::pin(self.session.settle(id, &due)).await);
        }
    }

    /// Hands a request's holds over to a ticket, which carries `note` too. `lifetime` is the one that its charges have.
    pub fn issue_ticket(&self, verdict: &mut Verdict, lifetime: Millis, note: &[u8]) -> Ticket {
        let hold = verdict.hold.take().map_or_else(HoldId::random, |hold| hold.id);
        let (charges, books) = (verdict.hand_over(), self.session.books());
        let is_lasting = !note.is_empty() || charges.iter().any(|(_, charge)| books.is_booked(&charge.tier));
        Ticket {
            hold,
            issued: self.session.now(),
            lifetime: lifetime.min(LONGEST_LIFETIME),
            charges,
            note: note.to_vec(),
            keeper: if is_lasting && books.has_database() { ClaimKeeper::Database } else { ClaimKeeper::Store },
        }
    }

    /// Settles a ticket that any gateway has issued, by its request's status and cost. Only the first call charges.
    pub async fn settle_ticket<'a>(&self, ticket: &'a Ticket, status: u16, cost: Option<u64>) -> Settlement<'a> {
        settlement::settle(&self.session, ticket, status, cost).await
    }

    /// Goes on trying to settle the tickets that got no answer. Never ends, and one thread is enough.
    pub async fn keep_settling(self) {
        settlement::keep_retrying(&self.session).await;
    }

    /// Where a client stands, with its credits, without charging it.
    pub async fn standing(&self, charge: Charge) -> Result<Standing, Unavailable> {
        self.apply(Operation::Peek, CounterUpdate::from(&charge)).await
    }

    /// True once in the whole fleet for each rule, client, label and window. Never true under `concurrency`.
    pub async fn first_in_window(&self, charge: &Charge, label: &str) -> Result<bool, Unavailable> {
        let Some(mark) = once_in_window(charge, label) else { return Ok(false) };
        Ok(self.apply(Operation::Decide, mark).await?.refusal.is_none())
    }

    /// Changes a client's credits under a rule. Takes a charge for each tier, and what describes the rule's key.
    pub async fn add_credits(&self, charges: &[Charge], grant: &Grant, key: String) -> Result<Granted, ChangeError> {
        let updates = one_per_counter(charges);
        let granted = self.session.clerk().grant(&updates, grant, key).await;
        updates.iter().for_each(|update| self.session.forget_refusals(update));
        granted
    }

    /// Takes a charge for each tier. The entries are the newest whose numbers are below `before`.
    pub async fn statement(&self, charges: &[Charge], before: u64, most: usize) -> Result<Statement, ChangeError> {
        self.session.clerk().statement(&one_per_counter(charges), before, most).await
    }

    /// Whether counters are decided in this process.
    pub fn counts_in_memory(&self) -> bool {
        self.session.clerk().redis.is_none()
    }

    /// Whether credits and quotas outlast this process.
    pub fn keeps_books(&self) -> bool {
        self.session.books().is_kept()
    }

    /// Forgets a client's usage and ban, and leaves its credits. Takes a charge for each tier.
    pub async fn clear(&self, charges: Charges) -> Result<(), ChangeError> {
        self.session.clear(&one_per_counter(&charges)).await
    }

    /// On the true count, with no fallback.
    async fn apply(&self, operation: Operation, update: CounterUpdate) -> Result<Standing, Unavailable> {
        let standing = self.session.apply(operation, HoldId::default(), &[update]).await?.pop().flatten();
        standing.filter(|standing| standing.refusal != Some(Refusal::Unavailable)).ok_or(Unavailable)
    }
}

fn hold_for(updates: &[CounterUpdate]) -> Option<HoldId> {
    updates.iter().any(|update| update.held > 0).then(HoldId::random)
}

fn one_per_counter(charges: &[Charge]) -> CounterUpdates {
    let mut updates: CounterUpdates = counted(charges).collect();
    let mut seen = foldhash::HashSet::default();
    updates.retain(|update| seen.insert(update.counter()));
    updates
}

/// Passes once in each window of the charge's rule, in the whole fleet. A window that slides lasts from the first pass.
fn once_in_window(charge: &Charge, label: &str) -> Option<CounterUpdate> {
    let Limit { algorithm, window, .. } = charge.tier.allowance.limit()?;
    let algorithm = if *algorithm == Algorithm::FixedWindow { *algorithm } else { Algorithm::TokenBucket };
    let allowance = Allowance::Rate(Limit { algorithm, window: window.clone(), rate: 1, capacity: 1 });
    let tier = Tier::new(&format!("{}:once:{label}", charge.tier.stored_as), allowance, Terms::default());
    Some(CounterUpdate {
        is_account: charge.is_account,
        ..CounterUpdate::from(&Charge::new(0, Arc::new(tier), charge.client, 1))
    })
}
