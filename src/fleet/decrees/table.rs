//! What a decree is, and those that a gateway knows.

use std::sync::Arc;

use arc_swap::{ArcSwap, Guard};
use foldhash::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::books::{DecreeKind, StoredDecree};
use crate::counters::wall_clock;
use crate::policy::algorithm::Millis;

/// Of each kind.
pub const MOST_DECREES: usize = 10_000;

/// Its JSON is a stored format: see `docs/stored-format.md`.
pub trait Decree: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {
    const KIND: DecreeKind;
    /// All of them, arranged for looking a request up.
    type Index: FromIterator<Arc<Self>> + Send + Sync;

    /// There is at most one decree on each target.
    fn target(&self) -> String;
    fn ends(&self) -> Millis;
    /// What replaces it to lift it: the same, but ended.
    fn lifted(&self) -> Self;
    fn to_stored(&self) -> StoredDecree;
    fn from_stored(stored: StoredDecree) -> Option<Self>;
}

pub struct DecreeTable<D: Decree> {
    by_target: HashMap<String, Arc<D>>,
    pub index: D::Index,
}

impl<D: Decree> DecreeTable<D> {
    pub fn is_empty(&self) -> bool {
        self.by_target.is_empty()
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Arc<D>> {
        self.by_target.values()
    }

    pub fn get(&self, target: &str) -> Option<&Arc<D>> {
        self.by_target.get(target)
    }
}

impl<D: Decree> Default for DecreeTable<D> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

/// A later decree replaces an earlier one on the same target.
impl<D: Decree> FromIterator<Arc<D>> for DecreeTable<D> {
    fn from_iter<I: IntoIterator<Item = Arc<D>>>(decrees: I) -> Self {
        let by_target: HashMap<_, _> = decrees.into_iter().map(|decree| (decree.target(), decree)).collect();
        Self { index: by_target.values().cloned().collect(), by_target }
    }
}

/// The table that requests read. One task at a time may change it.
pub(super) struct Known<D: Decree>(pub ArcSwap<DecreeTable<D>>);

impl<D: Decree> Known<D> {
    pub fn glance(&self) -> Guard<Arc<DecreeTable<D>>> {
        self.0.load()
    }

    pub fn table(&self) -> Arc<DecreeTable<D>> {
        self.0.load_full()
    }

    pub fn replace(&self, decrees: impl IntoIterator<Item = Arc<D>>) {
        let now = wall_clock();
        self.0.store(Arc::new(decrees.into_iter().filter(|decree| decree.ends() > now).collect()));
    }

    pub fn put(&self, decree: D) {
        let (table, target) = (self.table(), decree.target());
        let others = table.by_target.iter().filter(|(other, _)| **other != target).map(|(_, other)| other.clone());
        self.replace(others.chain([Arc::new(decree)]));
    }

    pub fn drop_ended(&self) {
        let (table, now) = (self.table(), wall_clock());
        if table.all().any(|decree| decree.ends() <= now) {
            self.replace(table.all().cloned());
        }
    }
}
