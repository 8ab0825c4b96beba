//! The part of the database that has the bans by hand, or the overrides.

use std::sync::Arc;

use super::Answer;
use super::database::Database;
use super::tables::decrees::{DecreeKind, DecreePage, StoredDecree};
use crate::policy::algorithm::Millis;

/// Every change is numbered, so that a gateway can tell cheaply whether it has missed one.
pub struct DecreeBook {
    pub(super) database: Arc<Database>,
    pub(super) kind: DecreeKind,
}

impl DecreeBook {
    pub fn latest_change(&self) -> Answer<'_, u64> {
        let kind = self.kind;
        self.database.look(0, move |db| kind.latest_change(db))
    }

    pub fn read(&self, now: Millis) -> Answer<'_, DecreePage> {
        let kind = self.kind;
        self.database.look(DecreePage::default(), move |db| kind.read(db, now))
    }

    /// Replaces one on the same target, and returns the number of that change. None if there are `most` others.
    pub fn put(&self, decree: StoredDecree, now: Millis, most: usize) -> Answer<'_, Option<u64>> {
        let kind = self.kind;
        self.database.write(move |db| kind.put(db, &decree, now, most))
    }

    /// Takes in those that Redis had before there was a database. Only the first call ever has an effect.
    pub fn import(&self, found: Vec<StoredDecree>) -> Answer<'_, ()> {
        let kind = self.kind;
        self.database.write(move |db| kind.import(db, &found))
    }
}
