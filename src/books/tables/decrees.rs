//! The statements behind `DecreeBook`.

use super::schema::{BANS, OVERRIDES, add_to_tally, tally};
use super::table::Table;
use crate::books::sql::{Connection, Fault, Row, Value, transaction};
use crate::policy::algorithm::Millis;

#[derive(Clone, Copy, Debug)]
pub enum DecreeKind {
    Ban,
    Override,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredDecree {
    pub target: String,
    /// The two columns that differ between the kinds.
    pub terms: [String; 2],
    pub reason: Option<String>,
    /// A decree is lifted by one that has ended.
    pub ends: Millis,
}

#[derive(Default)]
pub struct DecreePage {
    /// `decrees` has this change, and may have later ones.
    pub change: u64,
    pub has_imported: bool,
    pub decrees: Vec<StoredDecree>,
}

impl DecreeKind {
    /// It is part of the names of tallies, and of keys in Redis.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ban => "ban",
            Self::Override => "override",
        }
    }

    fn table(self) -> &'static Table {
        match self {
            Self::Ban => &BANS,
            Self::Override => &OVERRIDES,
        }
    }

    /// Each change adds to this tally first, so that changes happen one at a time.
    fn changes(self) -> String {
        format!("{} changes", self.name())
    }

    fn imports(self) -> String {
        format!("{} imports", self.name())
    }

    pub(in crate::books) fn latest_change(self, db: &mut dyn Connection) -> Result<u64, Fault> {
        tally(db, &self.changes())
    }

    pub(in crate::books) fn read(self, db: &mut dyn Connection, now: Millis) -> Result<DecreePage, Fault> {
        let (has_imported, change, table) = (tally(db, &self.imports())? > 0, self.latest_change(db)?, self.table());
        let rows =
            db.query(&format!("SELECT {} FROM {} WHERE ends > $1", table.column_names(), table.name), &[now.into()])?;
        let decree = |mut row: Row| {
            Ok(StoredDecree {
                target: row.take()?,
                terms: [row.take()?, row.take()?],
                reason: row.take()?,
                ends: row.take()?,
            })
        };
        Ok(DecreePage { change, has_imported, decrees: rows.into_iter().map(decree).collect::<Result<_, Fault>>()? })
    }

    pub(in crate::books) fn put(
        self,
        db: &mut dyn Connection,
        decree: &StoredDecree,
        now: Millis,
        most: usize,
    ) -> Result<Option<u64>, Fault> {
        let table = self.table();
        transaction(db, |db| {
            let change = add_to_tally(db, &self.changes(), 1)?.unsigned_abs();
            let delete = format!("DELETE FROM {} WHERE target = $1 OR ends <= $2", table.name);
            db.query(&delete, &[decree.target.as_str().into(), now.into()])?;
            if decree.ends > now {
                if db.value::<u64>(&format!("SELECT count(*) FROM {}", table.name), &[])? >= most as u64 {
                    return Ok(None);
                }
                table.put(db, &[values_of(decree)])?;
            }
            Ok(Some(change))
        })
    }

    pub(in crate::books) fn import(self, db: &mut dyn Connection, found: &[StoredDecree]) -> Result<(), Fault> {
        let table = self.table();
        transaction(db, |db| {
            add_to_tally(db, &self.changes(), 1)?;
            if add_to_tally(db, &self.imports(), 1)? == 1 {
                let sql = format!("INSERT INTO {} SELECT * FROM given WHERE true ON CONFLICT DO NOTHING", table.name);
                db.query_each(&sql, table.columns, &Vec::from_iter(found.iter().map(values_of)))?;
            }
            Ok(())
        })
    }
}

fn values_of(StoredDecree { target, terms: [first, second], reason, ends }: &StoredDecree) -> Vec<Value> {
    vec![
        target.as_str().into(),
        first.as_str().into(),
        second.as_str().into(),
        reason.as_deref().into(),
        (*ends).into(),
    ]
}
