//! Sends the backlog to Redis, in steps small enough to leave it to live requests.

use std::slice;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::store::redis::{Calls, Failure};
use crate::store::{HoldId, Operation, Posting, Shared, wall_clock};

const STEP: usize = 256;
const PAUSE: Duration = Duration::from_millis(10);
/// Requests that were admitted during an outage may settle long after it.
const INTERVAL: Duration = Duration::from_secs(1);

impl Shared {
    /// Never ends.
    pub(in crate::store) async fn catch_up(&self, calls: &Calls) {
        loop {
            let _due = timeout(INTERVAL, self.fleet.recovery.notified()).await;
            if self.fleet.is_partly_up() {
                self.send_releases(calls).await;
                self.send_usage(calls).await;
            }
        }
    }

    /// Giving a hold back twice does no harm, so a lost call is made again, without its cost.
    async fn send_releases(&self, calls: &Calls) {
        let mut releases = self.backlog.take_releases().peekable();
        while releases.peek().is_some() {
            let step = releases.by_ref().take(STEP).map(async |mut release| {
                let sent = calls.call(Operation::Settle, release.hold, slice::from_ref(&release.posting)).await;
                if sent == Err(Failure::Lost) {
                    release.posting.cost = 0;
                }
                sent.is_err().then_some(release)
            });
            self.backlog.keep(join_all(step).await.into_iter().flatten());
            sleep(PAUSE).await;
        }
    }

    async fn send_usage(&self, calls: &Calls) {
        let mut cursor = usize::MAX;
        while cursor > 0 && self.backlog.has_usage() {
            let step = self.backlog.take_usage(&mut cursor, STEP, |owed| self.fleet.can_reach(owed.client));
            join_all(step.into_iter().map(|owed| self.write_back(calls, owed))).await;
            sleep(PAUSE).await;
        }
    }

    /// Lets a client's own backlog jump the queue, so that it gains nothing by returning before its turn.
    pub(in crate::store) async fn catch_up_on(&self, calls: &Calls, postings: &[Posting]) {
        for posting in postings.iter().filter(|posting| self.fleet.can_reach(posting.client)) {
            if let Some(owed) = self.backlog.take_usage_of(posting) {
                self.write_back(calls, owed).await;
            }
        }
    }

    async fn write_back(&self, calls: &Calls, mut owed: Posting) {
        owed.cost = owed.cost.min(self.fallback.memory.used_rounded_down(&owed, self.share(), wall_clock()));
        if owed.cost > 0
            && calls.call(Operation::Restore, HoldId::default(), slice::from_ref(&owed)).await == Err(Failure::Unsent)
        {
            self.backlog.owe_usage(&owed);
        }
    }
}
