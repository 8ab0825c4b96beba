//! Counting without Redis, and catching up once it is back.
//!
//! [`plan`] says what happens to an update that Redis could not take; `docs/redis.md` says the same in words.
//! [`RedisStore::fall_back`] does it, and notes in the [`OutageBacklog`] what Redis has missed, to be written back later.
//! That is for short limits. What Redis has missed of lasting ones and of credits is a matter for `bookkeeping`.

use std::rc::Rc;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::backlog::{OutageBacklog, OwedCount, TakenUsage};
use super::leases::Leases;
use super::memory::{MemoryStore, Scope};
use super::operation::{CounterUpdate, HoldId, Operation, SHORT_RETRY, Subset, refusal_only, refused};
use super::redis::{FailureCause, ScriptClient, ScriptFailure, Servers, Urgency};
use super::refusals::RefusalCache;
use super::settings::StoreSettings;
use crate::policy::algorithm::HOUR;
use crate::policy::{OnFailure, Refusal, Source, Standing, Standings};

/// Small enough to leave Redis to live requests.
const WRITE_BACK_STEP: usize = 256;
const WRITE_BACK_PAUSE: Duration = Duration::from_millis(10);
/// Requests that were admitted during an outage may settle long after it.
const WRITE_BACK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Plan {
    pub now: Now,
    pub later: OnRecovery,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Now {
    /// What is charged to the share may be written back to Redis, unless Redis may have charged it too.
    UseShare {
        write_back: bool,
    },
    Skip,
    Refuse,
}

/// What is done about the update's hold in Redis, once Redis can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum OnRecovery {
    Nothing,
    Release,
    ReleaseAndCharge,
}

/// `operation` is a decision, a check, a settlement or a refund.
fn plan(operation: Operation, error: ScriptFailure, on_failure: OnFailure) -> Plan {
    // An unreadable key stays so until it is deleted, so nothing is kept for it.
    let is_unreadable = error == ScriptFailure::not_run(FailureCause::Key);
    let now = match (on_failure, operation) {
        (OnFailure::Local, _) => Now::UseShare { write_back: !error.may_have_run && !is_unreadable },
        (OnFailure::Allow, _) | (OnFailure::Deny, Operation::Settle | Operation::Refund) => Now::Skip,
        (OnFailure::Deny, _) => Now::Refuse,
    };
    let later = match (operation, error.may_have_run, on_failure) {
        _ if is_unreadable => OnRecovery::Nothing,
        (Operation::Decide | Operation::Settle, true, _) => OnRecovery::Release,
        (Operation::Settle, false, OnFailure::Local) => OnRecovery::Release,
        // No share has counted the cost, so it waits for Redis.
        (Operation::Settle, false, OnFailure::Allow | OnFailure::Deny) => OnRecovery::ReleaseAndCharge,
        _ => OnRecovery::Nothing,
    };
    Plan { now, later }
}

/// What it takes to count in Redis, and to go on without it.
pub(super) struct RedisStore {
    pub servers: Arc<Servers>,
    pub refusals: RefusalCache,
    pub leases: Leases,
    /// Counts this gateway's share. Its counters outlive an outage, so a second outage grants no second share.
    pub memory: Arc<MemoryStore>,
    pub gateways: AtomicU32,
    on_failure: OnFailure,
    pub fallbacks: AtomicU64,
    pub backlog: OutageBacklog,
}

impl RedisStore {
    pub fn new(servers: Servers, memory: Arc<MemoryStore>, settings: &StoreSettings) -> Self {
        Self {
            servers: Arc::new(servers),
            refusals: RefusalCache::new(settings.max_keys),
            leases: Leases::default(),
            memory,
            gateways: settings.gateways.into(),
            on_failure: settings.on_failure,
            fallbacks: 0.into(),
            backlog: OutageBacklog::new(settings.max_keys),
        }
    }

    pub fn share(&self) -> Scope {
        Scope::Share(self.gateways.load(Relaxed))
    }

    fn plan(&self, operation: Operation, update: &CounterUpdate, error: ScriptFailure) -> Plan {
        plan(operation, error, self.on_failure(update))
    }

    pub fn on_failure(&self, update: &CounterUpdate) -> OnFailure {
        update.tier.terms.on_failure.unwrap_or(self.on_failure)
    }

    /// Notes the holds that Redis has, or may have, and that no request will give back now.
    pub fn owe_releases(&self, operation: Operation, hold: HoldId, updates: &[CounterUpdate], error: ScriptFailure) {
        let owed = updates.iter().filter_map(|update| match self.plan(operation, update, error).later {
            OnRecovery::Nothing => None,
            OnRecovery::Release => Some(update.released()),
            OnRecovery::ReleaseAndCharge if update.stamp.is_some() => Some(update.released()),
            OnRecovery::ReleaseAndCharge => Some(update.clone()),
        });
        self.backlog.owe_releases(hold, owed);
    }

    pub fn fall_back(
        &self,
        operation: Operation,
        hold: HoldId,
        updates: &[CounterUpdate],
        error: ScriptFailure,
    ) -> Standings {
        let (now, action) =
            (Instant::now().into_std(), |update: &CounterUpdate| self.plan(operation, update, error).now);
        let refusal = |update: &CounterUpdate| match action(update) {
            Now::Refuse => Some(refusal_only(Refusal::Unavailable)),
            Now::Skip if update.stamp.is_some() => Some(Standing { source: Source::Skipped, ..Standing::default() }),
            Now::UseShare { .. } if operation.decides() => self.refusals.in_force(update, now),
            Now::UseShare { .. } | Now::Skip => None,
        };
        let mut standings: Standings = updates.iter().map(refusal).collect();
        let is_refused = refused(updates, &standings);

        // The rest of a refused request is only checked, but a forced update is charged whatever the verdict.
        for only_checked in [true, false] {
            let local = Subset::of(updates, |index, update| {
                let uses_share = standings[index].is_none() && matches!(action(update), Now::UseShare { .. });
                uses_share && only_checked == (is_refused && !update.is_forced())
            });
            let operation = if only_checked { Operation::Check } else { operation };
            local.merge(self.use_share(operation, hold, &local.updates, error), &mut standings);
        }
        standings
    }

    fn use_share(
        &self,
        operation: Operation,
        hold: HoldId,
        updates: &[CounterUpdate],
        error: ScriptFailure,
    ) -> Standings {
        let mut standings = self.memory.apply(operation, hold, updates, self.share(), self.servers.clock.now());
        let passed = !refused(updates, &standings);
        for (update, standing) in updates.iter().zip(standings.iter_mut().flatten()) {
            let is_settled = operation == Operation::Settle;
            let is_charged = is_settled || (operation == Operation::Decide && update.is_charged(standing, passed));
            let is_past_share = standing.used > standing.capacity;
            // A short window is not worth the write, as it ends soon anyway. A debt outlasts its window.
            let matters = is_past_share || update.tier.allowance.limit().is_some_and(|it| it.window.length() >= HOUR);
            let is_booked = update.stamp.is_some();
            let writes_back = self.plan(operation, update, error).now == (Now::UseShare { write_back: true });
            if is_charged && matters && writes_back && !update.tier.is_lasting() {
                let cost = if is_booked { standing.counted } else { update.cost };
                let is_debt = is_settled && is_past_share && !is_booked;
                self.backlog.owe_usage(OwedCount { update: CounterUpdate { cost, ..update.clone() }, is_debt });
            }
            if is_booked {
                standing.source = Source::Share;
            } else if update.tier.allowance.capacity() > 0 {
                // Other gateways' shares may have had room, and nothing will tell afterwards.
                standing.paid_by_overage = 0;
            }
            // Only Redis knows whether the allowance is really spent, and it may be back at any moment.
            if standing.refusal == Some(Refusal::Spent) {
                standing.refusal = Some(Refusal::Share);
                (standing.wait, standing.reset) = (standing.wait.min(SHORT_RETRY), standing.reset.min(SHORT_RETRY));
            }
        }
        standings
    }

    /// Never ends.
    pub async fn keep_writing_back(&self, client: &ScriptClient) {
        loop {
            let _due = timeout(WRITE_BACK_INTERVAL, self.servers.recovery.notified()).await;
            if self.servers.is_partly_up() {
                self.send_releases(client).await;
                self.send_usage(client).await;
            }
        }
    }

    /// Lets a client's own backlog jump the queue, so that it gains nothing by returning before its turn.
    pub async fn write_back_now(
        self: &Arc<Self>,
        client: &Rc<ScriptClient>,
        urgency: Urgency,
        updates: &[CounterUpdate],
    ) {
        for update in updates.iter().filter(|update| self.servers.is_up_for(update)) {
            let give_up = urgency.deadline().into_iter().fold(Instant::now() + self.servers.timeout, Instant::min);
            let _ = timeout_at(give_up, self.backlog.landed(update)).await;
            if let Some(taken) = self.backlog.take_usage_of(update) {
                // In a task of its own, so that usage that was not sent is kept even if the client leaves.
                let (store, client) = (self.clone(), client.clone());
                let _ = spawn_local(async move { store.write_back(&client, urgency, taken).await }).await;
            }
        }
    }

    /// Giving a hold back twice does no harm, so a lost call is made again, without its cost.
    async fn send_releases(&self, client: &ScriptClient) {
        let mut releases = self.backlog.take_releases().peekable();
        while releases.peek().is_some() {
            let step = releases.by_ref().take(WRITE_BACK_STEP).map(async |mut release| {
                let updates = slice::from_ref(&release.update);
                let error = client.call(Urgency::Background, Operation::Settle, release.hold, updates).await.err()?;
                if error.may_have_run {
                    release.update.cost = 0;
                }
                Some(release)
            });
            self.backlog.keep_releases(join_all(step).await.into_iter().flatten());
            sleep(WRITE_BACK_PAUSE).await;
        }
    }

    async fn send_usage(&self, client: &ScriptClient) {
        let mut cursor = usize::MAX;
        while cursor > 0 && self.backlog.has_usage() {
            let step = self.backlog.take_usage(&mut cursor, WRITE_BACK_STEP, |update| self.servers.is_up_for(update));
            join_all(step.into_iter().map(|taken| self.write_back(client, Urgency::Background, taken))).await;
            sleep(WRITE_BACK_PAUSE).await;
        }
    }

    async fn write_back(&self, client: &ScriptClient, urgency: Urgency, taken: TakenUsage) {
        let TakenUsage { mut owed, _in_flight } = taken;
        let still_counts = self.memory.used_rounded_down(&owed.update, self.share(), self.servers.clock.now());
        owed.update.cost = owed.update.cost.min(still_counts);
        if owed.update.cost == 0 {
            return;
        }
        let operation = if owed.is_debt { Operation::Settle } else { Operation::Restore };
        let sent = client.call(urgency, operation, HoldId::default(), slice::from_ref(&owed.update)).await;
        if sent.is_err_and(|error| !error.may_have_run) {
            self.backlog.owe_usage(owed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cost_reaches_redis_in_one_way_at_most_and_no_hold_is_left_behind() {
        for cause in [FailureCause::Deadline, FailureCause::Server] {
            for error in [ScriptFailure::not_run(cause), ScriptFailure::maybe_run(cause)] {
                for on_failure in [OnFailure::Local, OnFailure::Allow, OnFailure::Deny] {
                    let ways = |Plan { now, later }| {
                        let ways = [
                            error.may_have_run,
                            now == Now::UseShare { write_back: true },
                            later == OnRecovery::ReleaseAndCharge,
                        ];
                        ways.into_iter().filter(|&way| way).count()
                    };
                    let [decision, settlement] =
                        [Operation::Decide, Operation::Settle].map(|it| plan(it, error, on_failure));
                    assert!(ways(decision) <= 1 && ways(settlement) == 1, "{error:?} {on_failure:?}");
                    assert_eq!(decision.later == OnRecovery::Release, error.may_have_run);
                    assert_ne!(settlement.later, OnRecovery::Nothing);
                }
            }
        }
    }
}
