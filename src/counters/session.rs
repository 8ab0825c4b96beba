//! One thread's use of the store: takes each operation to memory, or to Redis.

use std::borrow::Cow;
use std::slice;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::Instant;

use super::attempt::{Attempt, spend};
use super::bookkeeping::{Bookkeeping, ChangeError, Clerk};
use super::memory::{MemoryStore, Scope};
use super::operation::{CounterUpdate, CounterUpdates, HoldId, Operation, refusal_only};
use super::redis::{ScriptFailure, Unavailable, Urgency};
use super::store::Store;
use crate::policy::algorithm::Millis;
use crate::policy::{Few, OnFailure, Refusal, Standing, Standings};

pub struct Session {
    memory: Arc<MemoryStore>,
    clerk: Clerk,
}

impl Session {
    pub fn new(store: &Store) -> Self {
        Self { memory: store.memory.clone(), clerk: Clerk::new(store.books.clone()) }
    }

    /// Charges and holds all updates or none, if that takes no waiting. Fills the empty `standings`, and tells whether it did.
    pub fn decide_at_once(
        &self,
        hold: HoldId,
        updates: &mut [CounterUpdate],
        standings: &mut Few<Option<Standing>>,
    ) -> bool {
        self.books().stamp_all(updates);
        let Some(store) =
            self.books().redis.as_ref().filter(|_| !updates.iter().all(|it| it.tier.terms.is_per_gateway))
        else {
            return self.clerk.decide_in_memory(hold, updates, standings);
        };
        let now = Instant::now();
        if store.refusals.repeat(updates, now.into_std(), standings) {
            return true;
        }
        let draw = store.leases.draw(updates, now);
        if draw.len() == updates.len() {
            spend(&self.clerk, updates, draw, true, |_, standing| standings.push(Some(standing)));
        }
        !standings.is_empty()
    }

    /// For the updates that [`Self::decide_at_once`] has left. If Redis has not answered by the deadline, `on_failure`
    /// decides, and Redis stays in use for other requests.
    pub async fn decide_in_store(
        &self,
        hold: HoldId,
        updates: &[CounterUpdate],
        deadline: Option<Instant>,
    ) -> Standings {
        let standings = match Attempt::new(&self.clerk, hold, deadline) {
            Some(attempt) => attempt.decide(updates).await,
            None => self.in_memory(Operation::Decide, hold, updates.to_vec().into()).await,
        };
        self.books().notice_credits(updates, &standings);
        standings
    }

    /// Decides in one way or the other.
    pub async fn decide(&self, hold: HoldId, updates: &[CounterUpdate], deadline: Option<Instant>) -> Standings {
        let (mut updates, mut standings) = (updates.to_vec(), Few::new());
        match self.decide_at_once(hold, &mut updates, &mut standings) {
            true => standings.into_vec(),
            false => self.decide_in_store(hold, &updates, deadline).await,
        }
    }

    pub async fn settle(&self, hold: HoldId, updates: &[CounterUpdate]) -> Standings {
        let updates = self.books().stamped(updates);
        match Attempt::new(&self.clerk, hold, None) {
            Some(attempt) => attempt.settle(&updates).await,
            None => self.in_memory(Operation::Settle, hold, updates).await,
        }
    }

    /// Settles the updates whose claims are free. One whose claim has another token is refused.
    pub(super) async fn settle_once(
        &self,
        hold: HoldId,
        updates: &[CounterUpdate],
    ) -> Result<Standings, ScriptFailure> {
        let updates = self.books().stamped(updates);
        match Attempt::new(&self.clerk, hold, None) {
            Some(attempt) => attempt.settle_once(&updates).await,
            None => Ok(self.in_memory(Operation::Settle, hold, updates).await),
        }
    }

    /// Lets the share count costs that will reach Redis in another way, if it is down or the share holds them.
    pub(super) async fn settle_on_share(&self, hold: HoldId, updates: &[CounterUpdate]) {
        let Some((attempt, store)) = Attempt::new(&self.clerk, hold, None).zip(self.books().redis.as_ref()) else {
            return;
        };
        let mut updates = self.books().stamped(updates).into_owned();
        updates.retain(|update| {
            !update.is_permit() && !update.tier.terms.is_per_gateway && store.on_failure(update) == OnFailure::Local
        });
        updates.retain(|update| self.memory.is_holding(hold, update) || !store.servers.is_up_for(update));
        attempt.prepare_shares(&updates).await;
        self.memory.apply(Operation::Settle, hold, &updates, store.share(), self.now());
    }

    /// Gives back what the share holds.
    pub(super) fn release_from_share(&self, hold: HoldId, updates: &[CounterUpdate]) {
        if let Some(store) = &self.books().redis {
            let held = updates.iter().filter(|update| self.memory.is_holding(hold, update));
            let released: CounterUpdates = held.map(CounterUpdate::released).collect();
            self.memory.apply(Operation::Settle, hold, &released, store.share(), self.now());
        }
    }

    pub async fn refund(&self, updates: &[CounterUpdate]) -> Standings {
        let updates = self.books().stamped(updates);
        match Attempt::new(&self.clerk, HoldId::default(), None) {
            Some(attempt) => attempt.refund(&updates).await,
            None => self.in_memory(Operation::Refund, HoldId::default(), updates).await,
        }
    }

    /// A renewal that fails is made up for by the next, which also puts back a hold that has lapsed, and tells
    /// Redis of permits that were taken during an outage.
    pub async fn renew(&self, hold: HoldId, updates: &[CounterUpdate]) {
        let Some((store, clients)) = self.books().redis.as_ref().zip(self.clerk.redis.as_ref()) else {
            self.memory.apply(Operation::Renew, hold, updates, Scope::Whole, self.now());
            return;
        };
        let updates = self.books().stamped(updates);
        let is_held_here = |update: &&CounterUpdate| self.memory.is_holding(hold, update);
        let held_here: CounterUpdates = updates.iter().filter(is_held_here).cloned().collect();
        self.memory.apply(Operation::Renew, hold, &held_here, store.share(), self.now());
        let in_redis =
            updates.iter().filter(|it| (it.is_permit() || !is_held_here(it)) && !it.tier.terms.is_per_gateway);
        let renew = |update| clients.script.call(Urgency::Background, Operation::Renew, hold, slice::from_ref(update));
        join_all(in_redis.map(renew)).await;
    }

    /// Runs an operation where the true counts are, with no fallback. The updates must be of one client.
    pub async fn apply(
        &self,
        operation: Operation,
        hold: HoldId,
        updates: &[CounterUpdate],
    ) -> Result<Standings, Unavailable> {
        let mut stamped = self.books().stamped(updates).into_owned();
        let standings =
            self.clerk.call(Urgency::FOREGROUND, operation, hold, &mut stamped).await.map_err(|_| Unavailable)?;
        if self.books().notice_credits(updates, &standings) {
            join_all(updates.iter().map(|update| self.clerk.check(update))).await;
        }
        let is_unreadable = standings.iter().flatten().any(|standing| standing.refusal == Some(Refusal::Unavailable));
        if is_unreadable { Err(Unavailable) } else { Ok(standings) }
    }

    #[cfg(test)]
    pub async fn peek(&self, update: &CounterUpdate) -> Result<Standing, Unavailable> {
        self.apply(Operation::Peek, HoldId::default(), slice::from_ref(update)).await?[0].ok_or(Unavailable)
    }

    /// Forgets a client's usage and bans under one rule.
    pub async fn clear(&self, updates: &[CounterUpdate]) -> Result<(), ChangeError> {
        let redis = self.books().redis.as_ref().zip(self.clerk.redis.as_ref());
        if let Some((store, _)) = redis {
            updates.iter().for_each(|update| store.leases.end(update, Instant::now()));
        }
        self.clerk.clear(updates).await?;
        for update in updates {
            if let Some((store, clients)) = redis.filter(|_| !update.tier.terms.is_per_gateway) {
                clients.commands.clear(update).await?;
                store.refusals.forget(update);
                store.backlog.take_usage_of(update);
            }
            self.memory.clear(update);
        }
        Ok(())
    }

    /// Makes this gateway ask Redis again about a client that it has just refused.
    pub fn forget_refusals(&self, update: &CounterUpdate) {
        if let Some(store) = &self.books().redis {
            store.refusals.forget(update);
        }
    }

    pub(super) fn books(&self) -> &Bookkeeping {
        &self.clerk.books
    }

    pub(super) fn clerk(&self) -> &Clerk {
        &self.clerk
    }

    pub fn now(&self) -> Millis {
        self.books().clock.now()
    }

    async fn in_memory(&self, operation: Operation, hold: HoldId, updates: Cow<'_, [CounterUpdate]>) -> Standings {
        match updates {
            Cow::Borrowed(updates) => self.memory.apply(operation, hold, updates, Scope::Whole, self.now()),
            Cow::Owned(mut updates) => {
                let called = Box::pin(self.clerk.call(Urgency::FOREGROUND, operation, hold, &mut updates)).await;
                called.unwrap_or_else(|_| vec![Some(refusal_only(Refusal::Unavailable)); updates.len()])
            }
        }
    }
}
