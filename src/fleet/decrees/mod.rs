//! What an operator orders for one client, on every gateway and for a while: a ban by hand, or an override.
//!
//! Each gateway has them all in memory, so a request never waits for one. With Redis, it asks a few times a second whether
//! they have changed.

mod database;
mod error;
mod redis;
mod table;

use std::sync::Arc;
use std::time::Duration;

use arc_swap::Guard;
use tokio::sync::Mutex;

use self::database::DatabaseDecrees;
pub use self::error::{NotDecreed, Unreachable};
pub(super) use self::redis::Shelf;
use self::redis::Version;
use self::table::Known;
pub use self::table::{Decree, DecreeTable, MOST_DECREES};
use super::link::Link;
use crate::books::Books;
use crate::counters::{Unavailable, wall_clock};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(300);

pub struct Decrees<D: Decree> {
    known: Arc<Known<D>>,
    /// Whoever changes `known` holds this lock.
    keeper: Mutex<Keeper<D>>,
}

/// What has the truth about them.
enum Keeper<D: Decree> {
    Memory,
    /// With the version that was last read.
    Redis(Shelf, Version),
    Database(Box<DatabaseDecrees<D>>),
}

impl<D: Decree> Decrees<D> {
    pub(super) fn new(link: &Link, books: Option<&Books>) -> Self {
        let known = Arc::new(Known(Default::default()));
        let keeper = match (books.and_then(|books| books.decrees(D::KIND)), Shelf::new(link, D::KIND)) {
            (Some(book), copy) => Keeper::Database(DatabaseDecrees::new(book, copy, known.clone()).into()),
            (None, Some(shelf)) => Keeper::Redis(shelf, None),
            (None, None) => Keeper::Memory,
        };
        Self { known, keeper: keeper.into() }
    }

    /// For a request, which holds it only for a moment. Some may have just ended.
    pub fn glance(&self) -> Guard<Arc<DecreeTable<D>>> {
        self.known.glance()
    }

    /// Replaces one on the same target.
    pub async fn add(&self, decree: D) -> Result<(), NotDecreed> {
        self.put(&mut *self.keeper.lock().await, decree).await
    }

    /// Lifts the one that `is_it` picks, and returns it.
    pub async fn lift(&self, is_it: impl Fn(&D) -> bool) -> Result<Option<Arc<D>>, Unreachable> {
        let mut keeper = self.keeper.lock().await;
        self.refresh(&mut keeper).await?;
        let Some(decree) = self.running().into_iter().find(|decree| is_it(decree)) else { return Ok(None) };
        match self.put(&mut keeper, decree.lifted()).await {
            Err(NotDecreed::Unreachable(unreachable)) => Err(unreachable),
            // Lifting needs no room.
            Ok(()) | Err(NotDecreed::TooMany) => Ok(Some(decree)),
        }
    }

    /// While the database is down nobody can change them, so those that are known will do.
    pub async fn list(&self) -> Result<Vec<Arc<D>>, Unavailable> {
        match self.refresh(&mut *self.keeper.lock().await).await {
            Err(Unreachable::Redis(unavailable)) => Err(unavailable),
            Ok(()) | Err(Unreachable::Database(_)) => Ok(self.running()),
        }
    }

    /// While Redis or the database is down the known ones stand, and others report the outage.
    pub(super) async fn catch_up(&self) {
        let mut keeper = self.keeper.lock().await;
        match &mut *keeper {
            Keeper::Database(database) => database.catch_up().await,
            keeper => _ = self.refresh(keeper).await,
        }
        self.known.drop_ended();
    }

    fn running(&self) -> Vec<Arc<D>> {
        let now = wall_clock();
        self.known.table().all().filter(|decree| decree.ends() > now).cloned().collect()
    }

    async fn put(&self, keeper: &mut Keeper<D>, decree: D) -> Result<(), NotDecreed> {
        let has_room = match keeper {
            Keeper::Database(database) => return database.put(decree).await,
            Keeper::Redis(shelf, _) => {
                shelf.put(&decree, wall_clock(), &fastrand::u64(..).to_string()).await.map_err(Unreachable::from)?
            }
            Keeper::Memory => {
                let table = self.known.table();
                table.all().len() < MOST_DECREES || table.get(&decree.target()).is_some()
            }
        };
        has_room.then(|| self.known.put(decree)).ok_or(NotDecreed::TooMany)
    }

    async fn refresh(&self, keeper: &mut Keeper<D>) -> Result<(), Unreachable> {
        match keeper {
            Keeper::Database(database) => database.refresh().await?,
            Keeper::Redis(shelf, known) => {
                let (version, table) = (shelf.version().await?, self.known.table());
                // A Redis that has lost its data has no version, like one that never had a decree.
                if version != *known || (version.is_none() && !table.is_empty()) {
                    self.known.replace(shelf.read(&table, wall_clock()).await?);
                    *known = version;
                }
            }
            Keeper::Memory => {}
        }
        Ok(())
    }
}
