//! Takes, renews and returns the leases. No request waits for it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Leases;
use super::lease::{Lease, ROUND, Step, Unanswered};
use crate::counters::CounterUpdate;
use crate::counters::bookkeeping::Clerk;
use crate::counters::outage::RedisStore;
use crate::counters::redis::Urgency;
use crate::counters::stamp::LeaseRequest;
use crate::policy::{RecordId, Standing};

/// What a stop spends on returning them. The books see to those that are left.
const CLOSING_TIME: Duration = Duration::from_secs(1);
const WHILE_CLOSING: Duration = Duration::from_millis(2);

type Due = Vec<(CounterUpdate, LeaseRequest)>;

impl RedisStore {
    /// Never ends. The leases that are due together go to Redis together.
    pub async fn keep_leases(self: Arc<Self>, clerk: Clerk) {
        let (leases, mut next_round) = (&self.leases, Instant::now());
        loop {
            if leases.len() == 0 {
                leases.news.notified().await;
            } else {
                let _ = timeout_at(next_round, leases.news.notified()).await;
            }
            let (now, urgent) = (Instant::now(), std::mem::take(&mut *leases.urgent.lock()));
            let mut due = leases.due_among(urgent, now);
            if now >= next_round {
                due.extend(leases.all_due(now));
                next_round = now + ROUND;
            }
            if !due.is_empty() {
                let (store, clerk) = (self.clone(), clerk.clone());
                spawn_local(async move { store.ask_about(&clerk, due).await });
            }
        }
    }

    /// Call it once no more requests are served.
    pub async fn return_leases(&self, clerk: &Clerk) {
        self.leases.is_closing.store(true, Relaxed);
        let returning = async {
            while self.leases.len() > 0 && self.servers.is_partly_up() {
                self.ask_about(clerk, self.leases.all_due(Instant::now())).await;
                sleep(WHILE_CLOSING).await;
            }
        };
        let _ = timeout(CLOSING_TIME, returning).await;
        for shard in &self.leases.shards {
            let unreturned = Vec::from_iter(shard.0.lock().values().filter_map(Lease::unreturned));
            unreturned.iter().for_each(|(update, id)| clerk.books.enter_unreturned_lease(update, *id));
        }
    }

    async fn ask_about(&self, clerk: &Clerk, due: Due) {
        let ask = async |(update, request): (CounterUpdate, LeaseRequest)| {
            let (id, answer) = (update.counter(), self.ask(clerk, &update, request).await);
            let now = Instant::now();
            self.leases.with(id, now, |lease| lease.hear(request, answer, now));
        };
        join_all(due.into_iter().map(ask)).await;
    }

    async fn ask(&self, clerk: &Clerk, update: &CounterUpdate, request: LeaseRequest) -> Result<Standing, Unanswered> {
        if !self.servers.is_up_for(update) {
            return Err(Unanswered { may_have_run: false });
        }
        let answer = clerk.ask_about_lease(Urgency::FOREGROUND, update, request).await;
        answer.map_err(|failure| Unanswered { may_have_run: failure.may_have_run })
    }
}

impl Leases {
    fn due_among(&self, ids: Vec<RecordId>, now: Instant) -> Due {
        let is_closing = self.is_closing.load(Relaxed);
        let due = |id| match self.shard(id).lock().get_mut(&id)?.next_step(is_closing, now) {
            Step::Ask(update, request) => Some((update, request)),
            Step::Wait | Step::Forget => None,
        };
        ids.into_iter().filter_map(due).collect()
    }

    fn all_due(&self, now: Instant) -> Due {
        let (is_closing, mut due) = (self.is_closing.load(Relaxed), Due::new());
        for shard in &self.shards {
            shard.0.lock().retain(|_, lease| {
                match lease.next_step(is_closing, now) {
                    Step::Wait => {}
                    Step::Ask(update, request) => due.push((update, request)),
                    Step::Forget => {
                        self.count.fetch_sub(1, Relaxed);
                        return false;
                    }
                }
                true
            });
        }
        due
    }
}
