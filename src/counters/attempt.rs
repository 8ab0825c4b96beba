//! One operation on the Redis store. Each update goes to Redis if it must and can, and to the fallback if it can't.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::bookkeeping::{Clerk, RedisClients};
use super::leases::Draw;
use super::memory::Scope;
use super::operation::{CounterUpdate, CounterUpdates, HoldId, LEASE_LASTS, Operation, Subset, refusal_only, refused};
use super::outage::RedisStore;
use super::redis::{FailureCause, KeyGroup, ScriptFailure, Urgency};
use crate::policy::{OnFailure, RecordId, Refusal, Standing, Standings};

/// Between the tries of a request that waits for leases. Each pause is twice as long as the last.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(80);
/// By then every lease is back or overdue.
const LONGEST_DEFERRAL: Duration = Duration::from_millis(LEASE_LASTS + 1_000);

/// Updates with the same destination are decided together, all or none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Destination {
    /// For `scope: gateway`.
    Memory,
    Redis(KeyGroup),
    Fallback(FailureCause),
}

/// Its updates have their stamps.
pub(super) struct Attempt<'a> {
    store: &'a Arc<RedisStore>,
    clients: &'a RedisClients,
    clerk: &'a Clerk,
    urgency: Urgency,
    hold: HoldId,
    /// Counters with a key that Redis has just found unreadable.
    unreadable: RefCell<Vec<RecordId>>,
    fell_back: Cell<bool>,
}

impl<'a> Attempt<'a> {
    /// `None` on the memory store.
    pub fn new(clerk: &'a Clerk, hold: HoldId, deadline: Option<Instant>) -> Option<Self> {
        let (store, clients) = clerk.books.redis.as_ref().zip(clerk.redis.as_deref())?;
        let urgency = Urgency::Foreground { deadline };
        Some(Self { store, clients, clerk, urgency, hold, unreadable: RefCell::default(), fell_back: Cell::new(false) })
    }

    pub async fn decide(&self, updates: &[CounterUpdate]) -> Standings {
        let (store, asked) = (self.store, Instant::now());
        let draw = store.leases.draw(updates, asked);
        let standings = if draw.len() == 0 && !updates.iter().any(|update| update.tier.terms.is_per_gateway) {
            self.decide_in_redis(updates).await
        } else {
            Box::pin(self.decide_partly_here(updates, draw)).await
        };
        if self.fell_back.get() {
            store.fallbacks.fetch_add(1, Relaxed);
        } else {
            store.refusals.learn(updates, &standings, asked.into_std());
        }
        standings
    }

    /// What is counted here is taken first, and given back if Redis refuses the rest.
    async fn decide_partly_here(&self, updates: &[CounterUpdate], draw: Draw<'_>) -> Standings {
        let in_memory = |operation, updates: &[CounterUpdate]| {
            self.store.memory.apply(operation, self.hold, updates, Scope::Whole, self.clerk.books.clock.now())
        };
        let (own, mut standings) =
            (Subset::of(updates, |_, update| update.tier.terms.is_per_gateway), vec![None; updates.len()]);
        own.merge(in_memory(Operation::Decide, &own.updates), &mut standings);
        let passed_here = !refused(updates, &standings);
        let is_for_redis = |index, update: &CounterUpdate| {
            !update.tier.terms.is_per_gateway && !draw.covers(index) && (passed_here || update.is_forced())
        };
        let rest = Subset::of(updates, is_for_redis);
        if !rest.updates.is_empty() {
            rest.merge(self.decide_in_redis(&rest.updates).await, &mut standings);
        }

        let passes = !refused(updates, &standings);
        if passed_here && !passes {
            for (update, standing) in updates.iter().zip(&mut standings).filter(|(it, _)| it.tier.terms.is_per_gateway)
            {
                let undo = standing.as_ref().and_then(|standing| update.undoing(standing, true));
                let release = (update.held > 0).then(|| (Operation::Settle, update.released()));
                if let Some((operation, undo)) = undo.map(|undo| (Operation::Refund, undo)).or(release) {
                    *standing = in_memory(operation, &[undo]).pop().flatten().map(|it| Standing { counted: 0, ..it });
                }
            }
        }
        spend(self.clerk, updates, draw, passes, |index, standing| standings[index] = Some(standing));
        standings
    }

    async fn decide_in_redis(&self, updates: &[CounterUpdate]) -> Standings {
        let store = self.store;
        if store.backlog.has_usage() {
            Box::pin(store.write_back_now(&self.clients.script, self.urgency, updates)).await;
        }
        let is_one_call = updates.windows(2).all(|pair| self.destination(&pair[0]) == self.destination(&pair[1]));
        let standings = if is_one_call {
            let standings = self.call(Operation::Decide, updates).await;
            let were_readable = self.unreadable.borrow().is_empty();
            if were_readable { standings } else { Box::pin(self.decide_around_unreadable(updates, standings)).await }
        } else {
            Box::pin(self.decide_in_two_steps(updates)).await
        };
        if !self.fell_back.get() && !refused(updates, &standings) {
            let (passed, now) = (
                updates.iter().zip(&standings).filter_map(|(it, standing)| Some((it, standing.as_ref()?))),
                Instant::now(),
            );
            passed.for_each(|(update, standing)| store.leases.note(update, standing, now));
        }
        standings
    }

    /// Each hold is settled where it was taken.
    pub async fn settle(&self, updates: &[CounterUpdate]) -> Standings {
        let store = self.store;
        let in_redis = |update: &CounterUpdate| {
            (update.tier.terms.is_per_gateway || !store.memory.is_holding(self.hold, update))
                .then(|| self.destination(update))
        };
        in_groups(updates, in_redis, async |in_redis, group| match in_redis {
            Some(destination) => self.run(Operation::Settle, destination, group).await,
            None => {
                // Renewals tell Redis of the permits that were taken during an outage, so it may have them too.
                store.backlog.owe_releases(self.hold, group.iter().filter(|update| update.is_permit()).cloned());
                self.without_redis(Operation::Settle, group, ScriptFailure::not_run(FailureCause::Server)).await
            }
        })
        .await
    }

    pub async fn refund(&self, updates: &[CounterUpdate]) -> Standings {
        // What is taken back may still be on its way to Redis.
        if self.store.backlog.has_usage() {
            self.store.write_back_now(&self.clients.script, self.urgency, updates).await;
        }
        let in_redis = |update: &CounterUpdate| (!update.source.is_local()).then(|| self.destination(update));
        let standings = in_groups(updates, in_redis, async |in_redis, group| match in_redis {
            Some(destination) => self.run(Operation::Refund, destination, group).await,
            None => self.without_redis(Operation::Refund, group, ScriptFailure::not_run(FailureCause::Server)).await,
        })
        .await;
        updates.iter().for_each(|update| self.store.refusals.forget(update));
        standings
    }

    /// Settles updates that have claims. It has no fallback, and a part may have run when it fails.
    pub async fn settle_once(&self, updates: &[CounterUpdate]) -> Result<Standings, ScriptFailure> {
        let has_doubt = Cell::new(false);
        let group_of =
            |update: &CounterUpdate| (update.tier.terms.is_per_gateway, self.store.servers.key_group(update.client));
        let standings = in_groups(updates, group_of, async |_, group| {
            self.send(Operation::Settle, group).await.unwrap_or_else(|error| {
                has_doubt.set(has_doubt.get() || error.may_have_run);
                vec![Some(refusal_only(Refusal::Unavailable)); group.len()]
            })
        })
        .await;
        let is_answered = |standing: &Standing| standing.refusal != Some(Refusal::Unavailable);
        if standings.iter().flatten().all(is_answered) {
            return Ok(standings);
        }
        let is_partly_answered = standings.iter().flatten().any(is_answered);
        Err(ScriptFailure { cause: FailureCause::Server, may_have_run: is_partly_answered || has_doubt.get() })
    }

    /// No script spans several destinations, so each is checked before any is charged.
    async fn decide_in_two_steps(&self, updates: &[CounterUpdate]) -> Standings {
        let checked = self.run_everywhere(Operation::Check, updates).await;
        self.charge(updates, checked, |_| false).await
    }

    /// Redis refuses a request that needs an unreadable key, so its first answer was no more than a check.
    async fn decide_around_unreadable(&self, updates: &[CounterUpdate], checked: Standings) -> Standings {
        let only_shadows = updates.iter().all(|update| update.tier.terms.shadow || !self.is_unreadable(update));
        self.charge(updates, checked, |update| !self.is_unreadable(update) && (only_shadows || update.is_forced()))
            .await
    }

    /// Follows a check, and decides again. A request that has lost a race since then is refused. It stays charged under
    /// short limits where it won, and so quotas and credits go last. The fallback goes first, so that its refusals cost
    /// nothing in Redis.
    async fn charge(
        &self,
        updates: &[CounterUpdate],
        mut standings: Standings,
        is_done: impl Fn(&CounterUpdate) -> bool,
    ) -> Standings {
        let passed_check = !refused(updates, &standings);
        let turn = |update: &CounterUpdate| {
            (!is_done(update))
                .then(|| (matches!(self.destination(update), Destination::Redis(_)), update.stamp.is_some()))
        };
        let turns: Vec<_> = updates.iter().map(turn).collect();
        for turn in [(false, false), (false, true), (true, false), (true, true)] {
            let passes = !refused(updates, &standings);
            let due = Subset::of(updates, |index, update| turns[index] == Some(turn) && (passes || update.is_forced()));
            due.merge(self.run_everywhere(Operation::Decide, &due.updates).await, &mut standings);
        }
        if passed_check && refused(updates, &standings) {
            let held: CounterUpdates =
                updates.iter().filter(|update| update.held > 0).map(CounterUpdate::released).collect();
            self.settle(&held).await;
            let undo = |(update, standing): (&CounterUpdate, &Option<Standing>)| {
                update
                    .undoing(standing.as_ref()?, true)
                    .filter(|undo| undo.stamp.is_some() || undo.returned_credits.0 > 0)
            };
            self.refund(&updates.iter().zip(&standings).filter_map(undo).collect::<CounterUpdates>()).await;
        }
        standings
    }

    fn destination(&self, update: &CounterUpdate) -> Destination {
        if update.tier.terms.is_per_gateway {
            Destination::Memory
        } else if self.is_unreadable(update) {
            Destination::Fallback(FailureCause::Key)
        } else if self.store.servers.is_up_for(update) {
            Destination::Redis(self.store.servers.key_group(update.client))
        } else {
            Destination::Fallback(FailureCause::Server)
        }
    }

    fn is_unreadable(&self, update: &CounterUpdate) -> bool {
        self.unreadable.borrow().iter().any(|&counter| counter == update.counter())
    }

    async fn run_everywhere(&self, operation: Operation, updates: &[CounterUpdate]) -> Standings {
        let destination = |update: &CounterUpdate| self.destination(update);
        in_groups(updates, destination, async |destination, group| self.run(operation, destination, group).await).await
    }

    async fn run(&self, operation: Operation, destination: Destination, updates: &[CounterUpdate]) -> Standings {
        match destination {
            Destination::Memory | Destination::Redis(_) => self.call(operation, updates).await,
            Destination::Fallback(cause) => self.fall_back(operation, updates, ScriptFailure::not_run(cause)).await,
        }
    }

    async fn call(&self, operation: Operation, updates: &[CounterUpdate]) -> Standings {
        let mut answer = self.send(operation, updates).await;
        if answer.as_deref().is_ok_and(is_deferred) {
            answer = Box::pin(self.outwait_leases(operation, updates, answer)).await;
        }
        let mut standings = match answer {
            Ok(standings) => standings,
            Err(error) => return self.fall_back(operation, updates, error).await,
        };
        let is_unreadable =
            |standing: &Option<Standing>| standing.is_some_and(|it| it.refusal == Some(Refusal::Unavailable));
        if standings.iter().any(is_unreadable) {
            let unreadable = Subset::of(updates, |index, _| is_unreadable(&standings[index]));
            self.unreadable.borrow_mut().extend(unreadable.updates.iter().map(CounterUpdate::counter));
            let operation = if operation == Operation::Decide { Operation::Check } else { operation };
            unreadable.merge(
                self.fall_back(operation, &unreadable.updates, ScriptFailure::not_run(FailureCause::Key)).await,
                &mut standings,
            );
        }
        standings
    }

    /// Asks again until the leases in the request's way are back. One that can't wait is refused as if they were holds.
    async fn outwait_leases(
        &self,
        operation: Operation,
        updates: &[CounterUpdate],
        mut answer: Result<Standings, ScriptFailure>,
    ) -> Result<Standings, ScriptFailure> {
        let give_up = self.urgency.deadline().into_iter().fold(Instant::now() + LONGEST_DEFERRAL, Instant::min);
        let (mut pause, mut round_trip) = (FIRST_PAUSE, FIRST_PAUSE);
        while let Some(standings) = answer.as_mut().ok().filter(|standings| is_deferred(standings)) {
            let (now, mut in_the_way) = (Instant::now(), Vec::new());
            for (update, standing) in updates.iter().zip(standings.iter_mut()) {
                in_the_way.extend(
                    standing
                        .as_mut()
                        .filter(|it| it.refusal == Some(Refusal::Leased))
                        .inspect(|_| self.store.leases.end(update, now)),
                );
            }
            // A try that missed its deadline would be decided by the share, past the limit.
            if now + pause + 2 * round_trip >= give_up {
                in_the_way.into_iter().for_each(|standing| standing.refusal = Some(Refusal::Held));
                let forced = Subset::of(updates, |_, update| operation == Operation::Decide && update.is_forced());
                self.settle(&forced.updates).await;
                break;
            }
            sleep(pause).await;
            answer = self.send(operation, updates).await;
            (round_trip, pause) = (now.elapsed().saturating_sub(pause), LONGEST_PAUSE.min(2 * pause));
        }
        answer
    }

    async fn send(&self, operation: Operation, updates: &[CounterUpdate]) -> Result<Standings, ScriptFailure> {
        if updates.iter().any(|update| update.stamp.is_some() || update.tier.terms.is_per_gateway) {
            Box::pin(self.clerk.call(self.urgency, operation, self.hold, &mut updates.to_vec())).await
        } else {
            self.clients.script.call(self.urgency, operation, self.hold, updates).await
        }
    }

    async fn fall_back(&self, operation: Operation, updates: &[CounterUpdate], error: ScriptFailure) -> Standings {
        self.fell_back.set(true);
        self.store.owe_releases(operation, self.hold, updates, error);
        self.without_redis(operation, updates, error).await
    }

    /// What is charged at once is entered in the books only when its request is served.
    async fn without_redis(&self, operation: Operation, updates: &[CounterUpdate], error: ScriptFailure) -> Standings {
        self.prepare_shares(updates).await;
        let (books, standings) = (&self.clerk.books, self.store.fall_back(operation, self.hold, updates, error));
        for (update, standing) in updates.iter().zip(&standings).filter(|(update, _)| update.stamp.is_some()) {
            match (operation, standing) {
                (Operation::Settle, Some(standing)) => books.enter_late(update, standing),
                (Operation::Refund, _) if !update.source.is_local() => books.enter_unheard_refund(update),
                (Operation::Decide | Operation::Check, Some(Standing { refusal: Some(_), .. })) => {
                    self.clerk.note_refusal(update)
                }
                _ => {}
            }
        }
        standings
    }

    pub async fn prepare_shares(&self, updates: &[CounterUpdate]) {
        let has_share =
            |update: &&CounterUpdate| update.stamp.is_some() && self.store.on_failure(update) == OnFailure::Local;
        for update in updates.iter().filter(has_share) {
            Box::pin(self.clerk.inform_share(self.urgency, update)).await;
            self.clerk.books.allot(update);
        }
    }
}

fn is_deferred(standings: &[Option<Standing>]) -> bool {
    standings.iter().flatten().any(|standing| standing.refusal == Some(Refusal::Leased))
}

/// Ends a draw on leases. The books hear of what is spent before the lease does, and so before Redis frees its room.
pub(super) fn spend(
    clerk: &Clerk,
    updates: &[CounterUpdate],
    draw: Draw,
    passes: bool,
    mut take: impl FnMut(usize, Standing),
) {
    draw.conclude(passes, |index, standing| {
        if standing.counted > 0 && updates[index].tier.is_lasting() {
            clerk.books.enter_late(&updates[index], &standing);
        }
        take(index, standing);
    });
}

/// Runs the groups side by side.
async fn in_groups<K: Copy + Ord>(
    updates: &[CounterUpdate],
    group_of: impl Fn(&CounterUpdate) -> K,
    run: impl AsyncFn(K, &[CounterUpdate]) -> Standings,
) -> Standings {
    let mut order: Vec<(K, usize)> = updates.iter().map(group_of).zip(0..).collect();
    order.sort_unstable();
    let groups = order.chunk_by(|a, b| a.0 == b.0).map(async |group| {
        run(group[0].0, &group.iter().map(|&(_, index)| updates[index].clone()).collect::<CounterUpdates>()).await
    });
    let mut standings = vec![None; updates.len()];
    for (&(_, index), standing) in order.iter().zip(join_all(groups).await.into_iter().flatten()) {
        standings[index] = standing;
    }
    standings
}
