//! Decrees when there is a database. It has the truth, and Redis has a copy.
//!
//! The copy's version names the database's latest change. A gateway asks the database when that is not the change that
//! it knows, and then puts the copy right. So a Redis that has forgotten or gone back is mended by whoever looks next.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::error::{NotDecreed, Unreachable};
use super::redis::{Shelf, Version};
use super::table::{Decree, DecreeTable, Known, MOST_DECREES};
use crate::books::DecreeBook;
use crate::counters::{Unavailable, wall_clock};

/// For a change whose gateway died before it told Redis.
const CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How often the copy is compared, since one of its keys may be evicted alone. A long list is compared less often.
const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
const AUDIT_INTERVAL_PER_DECREE: Duration = Duration::from_millis(5);

pub(super) struct DatabaseDecrees<D: Decree> {
    book: DecreeBook,
    copy: Option<Shelf>,
    known: Arc<Known<D>>,
    /// The latest that `known` has from the database.
    change: Option<u64>,
    has_imported: bool,
    /// The copy's version when `known` was last taken from it, for want of the database.
    borrowed: Version,
    next_check: Option<Instant>,
    next_audit: Instant,
}

impl<D: Decree> DatabaseDecrees<D> {
    pub fn new(book: DecreeBook, copy: Option<Shelf>, known: Arc<Known<D>>) -> Self {
        let (next_check, next_audit) = (Some(Instant::now()), Instant::now());
        Self { book, copy, known, change: None, has_imported: false, borrowed: None, next_check, next_audit }
    }

    /// Asks the database only if there is a reason to.
    pub async fn catch_up(&mut self) {
        let is_due = self.next_check.is_some_and(|time| Instant::now() >= time);
        let Some(copy) = self.copy.clone() else {
            if is_due {
                let _ = self.refresh().await;
            }
            return;
        };
        // While Redis is down, the database is the only way to learn of a change.
        let Ok(version) = copy.version().await else { return drop(self.read().await) };
        let is_current = self.has_imported && change_in(&version) == self.change;
        let is_right = is_current && (Instant::now() < self.next_audit || self.audit(&copy).await);
        if is_right && !is_due {
            return;
        }
        match self.refresh().await {
            Ok(()) if is_right && change_in(&version) == self.change => {}
            Ok(()) => _ = self.mend(&copy).await,
            Err(_) => _ = self.borrow(&copy, version).await,
        }
    }

    /// Makes `known` what the database has now.
    pub async fn refresh(&mut self) -> Result<(), Unreachable> {
        self.read().await?;
        if let Some(copy) = self.copy.as_ref().filter(|_| !self.has_imported) {
            let found = copy.read(&DecreeTable::<D>::default(), wall_clock()).await?;
            self.book.import(found.iter().map(|decree| decree.to_stored()).collect()).await?;
            self.read().await?;
        }
        Ok(())
    }

    /// A decree that has ended lifts the one on its target. It is made once the database has it, whatever Redis says.
    pub async fn put(&mut self, decree: D) -> Result<(), NotDecreed> {
        // An import that came later could bring back what was lifted.
        if self.copy.is_some() && !self.has_imported {
            self.refresh().await?;
        }
        // If no answer comes, or the caller leaves, it may have been made all the same.
        let planned_check = self.next_check.replace(Instant::now());
        let put = self.book.put(decree.to_stored(), wall_clock(), MOST_DECREES).await;
        let change = put.map_err(Unreachable::from)?.ok_or(NotDecreed::TooMany)?;
        self.known.put(decree.clone());
        if self.change.is_some_and(|known| known + 1 == change) {
            (self.change, self.next_check) = (Some(change), planned_check);
        }
        if let Some(copy) = &self.copy {
            let _ = copy.put(&decree, wall_clock(), &version_of(change)).await;
        }
        Ok(())
    }

    async fn read(&mut self) -> Result<(), Unreachable> {
        if Some(self.book.latest_change().await?) != self.change || self.borrowed.is_some() {
            let page = self.book.read(wall_clock()).await?;
            self.known.replace(page.decrees.into_iter().filter_map(D::from_stored).map(Arc::new));
            (self.change, self.has_imported, self.borrowed) = (Some(page.change), page.has_imported, None);
        }
        self.next_check = self.copy.is_some().then(|| Instant::now() + CHECK_INTERVAL);
        Ok(())
    }

    /// Whether the copy has exactly the known decrees.
    async fn audit(&mut self, copy: &Shelf) -> bool {
        let decrees = self.known.table().all().len() as u32;
        self.next_audit = Instant::now() + AUDIT_INTERVAL + AUDIT_INTERVAL_PER_DECREE * decrees;
        self.corrections(copy).await.is_ok_and(|corrections| corrections.is_empty())
    }

    /// If this undoes a later change, the version goes back with it, and a gateway that knows better mends that.
    async fn mend(&self, copy: &Shelf) -> Result<(), Unavailable> {
        let version = version_of(self.change.unwrap_or_default());
        for decree in self.corrections(copy).await? {
            copy.put(&decree, wall_clock(), &version).await?;
        }
        copy.set_version(&version).await
    }

    /// Those that lift a decree come first, to make room.
    async fn corrections(&self, copy: &Shelf) -> Result<Vec<D>, Unavailable> {
        let (known, now) = (self.known.table(), wall_clock());
        let copied: DecreeTable<D> = copy.read(&DecreeTable::<D>::default(), now).await?.into_iter().collect();
        let extra = copied.all().filter(|decree| known.get(&decree.target()).is_none()).map(|decree| decree.lifted());
        let is_missing = |decree: &D| {
            decree.ends() > now && copied.get(&decree.target()).is_none_or(|it| it.ends() != decree.ends())
        };
        Ok(extra.chain(known.all().filter(|decree| is_missing(decree)).map(|decree| D::clone(decree))).collect())
    }

    /// While the database is down, the copy will do if it is newer than what is known.
    async fn borrow(&mut self, copy: &Shelf, version: Version) -> Result<(), Unavailable> {
        let known = self.change.max(change_in(&self.borrowed));
        if version.is_some() && version != self.borrowed && (known.is_none() || change_in(&version) > known) {
            self.known.replace(copy.read(&self.known.table(), wall_clock()).await?);
            self.borrowed = version;
        }
        Ok(())
    }
}

fn version_of(change: u64) -> String {
    format!("books:{change}")
}

fn change_in(version: &Version) -> Option<u64> {
    str::from_utf8(version.as_deref()?).ok()?.strip_prefix("books:")?.parse().ok()
}
