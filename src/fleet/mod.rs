//! What gateways tell each other: who they are, whom they ban and refuse, how they divide a capacity, and who sends the most.
//!
//! No request waits for any of it. The [`Fleet`] has a thread of its own, and one [`Link`] to the others, with this
//! gateway's ID and one kept connection to each Redis server. Its duties are in `Fleet::run`, but for those that need
//! the snapshot, which `pipeline` drives.

mod bans;
mod capacity;
mod census;
mod decrees;
mod link;
mod overrides;
mod refusals;
mod roster;
#[cfg(test)]
mod simulation;
mod stale_accounts;
mod top;
mod traffic;

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};

pub use self::bans::{Ban, BanTarget, Bans, RuleBan};
use self::capacity::SharedCapacity;
use self::census::Census;
pub use self::decrees::{MOST_DECREES, NotDecreed, Unreachable};
use self::link::Courier;
pub use self::link::Link;
pub use self::overrides::{ClientOverride, LimitChange, Overrides};
pub use self::refusals::{Clue, RecentRefusal, Refusals};
pub use self::roster::{AboutGateway, GatewayReport, Roster};
use self::stale_accounts::StaleAccounts;
pub use self::top::*;
pub use self::traffic::{ALL_TRAFFIC, RequestCounts, STEP, Step, Traffic, line_of_rule};
use crate::books::Books;
use crate::counters::Store;

/// The most that shutdown waits for Redis.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Fleet {
    pub bans: Arc<Bans>,
    pub capacity: SharedCapacity,
    pub overrides: Overrides,
    pub refusals: Arc<Refusals>,
    pub roster: Roster,
    pub top: Arc<Top>,
    pub traffic: Arc<Traffic>,
    pub stale_accounts: StaleAccounts,
    pub link: Link,
    store: Store,
    /// Until the thread takes it.
    courier: Mutex<Option<Courier>>,
    leaving: Notify,
    left: Notify,
}

impl Fleet {
    /// Touches no network.
    pub fn new(name: &str, store: &Store, books: Option<&Books>) -> Arc<Self> {
        let (link, courier) = Link::new(store);
        let refusals = Refusals::new(name, link.clone());
        Arc::new(Self {
            bans: Bans::new(&link, books),
            overrides: Overrides::new(&link, books),
            roster: Roster(link.clone()),
            traffic: Traffic::new(link.clone()),
            capacity: SharedCapacity::new(link.clone(), store.clone()),
            top: Top::new(link.clone(), refusals.clone()),
            refusals,
            stale_accounts: StaleAccounts::new(link.clone()),
            link,
            store: store.clone(),
            courier: Mutex::new(Some(courier)),
            leaving: Notify::new(),
            left: Notify::new(),
        })
    }

    /// Starts the thread, and waits until it has tried to learn the decrees and the number of gateways. Call it after the
    /// store has started.
    pub async fn start(self: &Arc<Self>) -> io::Result<()> {
        let Some(courier) = self.courier.lock().take() else { return Ok(()) };
        let (fleet, (joined, first_round)) = (self.clone(), oneshot::channel());
        thread::Builder::new().name("fleet".to_owned()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => LocalSet::new().block_on(&runtime, fleet.run(courier, joined)),
                Err(error) => _ = joined.send(Err(error)),
            }
        })?;
        first_round.await.map_err(io::Error::other)?
    }

    /// Tells the other gateways that this one no longer takes a share.
    pub async fn leave(&self) {
        let leaving = async {
            self.capacity.leave().await;
            self.leaving.notify_one();
            self.left.notified().await;
        };
        let _ = timeout(LEAVE_TIMEOUT, leaving).await;
    }

    /// The store reports outages, so a duty that fails just waits for its next turn.
    async fn run(&self, courier: Courier, joined: oneshot::Sender<io::Result<()>>) {
        spawn_local(courier.serve());
        let mut census = Census::new(self.link.clone(), self.store.clone());
        census.update().await;
        tokio::join!(self.bans.catch_up(), self.overrides.catch_up());
        let _ = joined.send(Ok(()));

        let duties = async {
            tokio::join!(
                every(census::INTERVAL, async || census.update().await),
                every(decrees::POLL_INTERVAL, async || self.bans.catch_up().await),
                every(decrees::POLL_INTERVAL, async || self.overrides.catch_up().await),
                every(refusals::FLUSH_INTERVAL, async || self.refusals.flush().await),
                every(top::FLUSH_INTERVAL, async || self.top.flush().await),
            )
        };
        tokio::select! {
            _ = duties => {}
            () = self.leaving.notified() => {}
        }
        self.refusals.flush().await;
        census.leave().await;
        self.left.notify_one();
    }
}

async fn every(pause: Duration, mut duty: impl AsyncFnMut()) {
    loop {
        sleep(pause).await;
        duty().await;
    }
}
