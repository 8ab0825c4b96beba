//! The statements that read and change accounts and keys.

use std::ops::{Deref, DerefMut};

use super::schema::{self, ACCOUNT_CHANGES, ACCOUNTS, KEYS, add_to_tally};
use super::statements::Statements;
use crate::books::BooksError;
use crate::books::sql::Kind::{Number, Text};
use crate::books::sql::{Connection, Fault, Row, Value, transaction};
use crate::policy::algorithm::{DAY, Millis};

/// Each change locks it first, so that changes become visible in the order of their numbers.
const CHANGES: &str = "account changes";
/// A gateway that has been away for longer reads everything again.
const CHANGES_KEPT: Millis = 30 * DAY;
/// Numbers never lag the clock, so none is used twice after a backup is put back.
const NUMBERS_PER_MILLISECOND: u64 = 1_000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredAccount {
    pub id: String,
    pub parent: Option<String>,
    /// A JSON object. `None` once the account is deleted.
    pub fields: Option<String>,
    pub created: Millis,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredKey {
    pub id: String,
    pub sha256: Vec<u8>,
    pub account: String,
    pub name: Option<String>,
    pub last_characters: Option<String>,
    /// A JSON object.
    pub fields: String,
    pub created: Millis,
    pub expires: Option<Millis>,
    /// Set once it has been rotated.
    pub grace_ends: Option<Millis>,
    pub revoked: Option<Millis>,
    pub last_used: Option<Millis>,
}

impl StoredKey {
    pub fn ends(&self) -> Option<Millis> {
        self.revoked.map(|_| 0).or(self.expires.into_iter().chain(self.grace_ends).min())
    }
}

impl Statements<'_> {
    /// Those of them that were ever there.
    pub fn accounts<'i>(&mut self, ids: impl IntoIterator<Item = &'i str>) -> Result<Vec<StoredAccount>, BooksError> {
        let sql = format!("SELECT {} FROM given JOIN penstock_accounts ON id = wanted", ACCOUNTS.column_names());
        self.rows(|db| db.query_each(&sql, &[("wanted", Text)], &each(ids)), account)
    }

    /// In the order of their IDs. `search` is a part of the ID, in any letter case. `parent` keeps only its members.
    pub fn accounts_after(
        &mut self,
        after: &str,
        search: &str,
        parent: Option<&str>,
        most: usize,
    ) -> Result<Vec<StoredAccount>, BooksError> {
        let sql = format!(
            r"SELECT {} FROM penstock_accounts WHERE id > $1 AND fields IS NOT NULL {}
              AND (lower(id) LIKE $2 ESCAPE '\' OR id LIKE $3 ESCAPE '\') ORDER BY id LIMIT $4",
            ACCOUNTS.column_names(),
            if parent.is_some() { "AND parent = $5" } else { "" }
        );
        let exact = format!("%{}%", search.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_"));
        let mut parameters =
            vec![after.into(), exact.to_lowercase().as_str().into(), exact.as_str().into(), most.into()];
        parameters.extend(parent.map(Into::into));
        self.rows(|db| db.query(&sql, &parameters), account)
    }

    /// How many levels of members an account has below it, counted up to `most`.
    pub fn levels_below(&mut self, id: &str, most: usize) -> Result<usize, BooksError> {
        let mut joins = String::new();
        for level in 1..=most {
            // A file may give a team itself for a parent.
            let sql = format!(
                "SELECT first.created FROM penstock_accounts first {joins}
                 WHERE first.parent = $1 AND first.id <> $1 LIMIT 1"
            );
            if self.run(|db| db.query(&sql, &[id.into()]))?.is_empty() {
                return Ok(level - 1);
            }
            let above = if level == 1 { "first".to_owned() } else { format!("level{}", level - 1) };
            joins += &format!(" JOIN penstock_accounts level{level} ON level{level}.parent = {above}.id");
        }
        Ok(most)
    }

    /// Those of them that were ever there.
    pub fn keys<'i>(&mut self, ids: impl IntoIterator<Item = &'i str>) -> Result<Vec<StoredKey>, BooksError> {
        let sql = format!("SELECT {} FROM given JOIN penstock_keys ON id = wanted", KEYS.column_names());
        self.rows(|db| db.query_each(&sql, &[("wanted", Text)], &each(ids)), key)
    }

    /// The keys that are neither revoked nor rotated out, in the order of their accounts and IDs. They come `after` an
    /// account and an ID, and with `only_its` they are that account's.
    pub fn keys_after(
        &mut self,
        after: (&str, &str),
        only_its: bool,
        most: usize,
    ) -> Result<Vec<StoredKey>, BooksError> {
        let which = if only_its { "account = $1 AND id > $2" } else { "(account, id) > ($1, $2)" };
        let sql = format!(
            "SELECT {} FROM penstock_keys WHERE {which} AND revoked IS NULL AND (grace_ends IS NULL OR grace_ends > {{now}})
             ORDER BY account, id LIMIT $3",
            KEYS.column_names()
        );
        self.rows(|db| db.query(&sql, &[after.0.into(), after.1.into(), most.into()]), key)
    }
}

/// One transaction that changes accounts and keys. No other does meanwhile.
pub struct AccountEditor<'s, 'd> {
    statements: &'s mut Statements<'d>,
    /// By the database's clock.
    pub now: Millis,
    last_change: u64,
}

impl AccountEditor<'_, '_> {
    /// No two may have the same ID.
    pub fn put_accounts(&mut self, accounts: &[StoredAccount]) -> Result<(), BooksError> {
        let row = |StoredAccount { id, parent, fields, created }: &StoredAccount| {
            vec![
                id.as_str().into(),
                self.next_change(),
                parent.as_deref().into(),
                fields.as_deref().into(),
                (*created).into(),
            ]
        };
        let rows: Vec<_> = accounts.iter().map(row).collect();
        self.run(|db| ACCOUNTS.put(db, &rows))
    }

    /// No two may have the same ID.
    pub fn put_keys(&mut self, keys: &[StoredKey]) -> Result<(), BooksError> {
        let row = |key: &StoredKey| {
            vec![
                key.id.as_str().into(),
                self.next_change(),
                key.sha256.clone().into(),
                key.account.as_str().into(),
                key.name.as_deref().into(),
                key.last_characters.as_deref().into(),
                key.fields.as_str().into(),
                key.created.into(),
                key.expires.into(),
                key.grace_ends.into(),
                key.revoked.into(),
                key.last_used.into(),
            ]
        };
        let rows: Vec<_> = keys.iter().map(row).collect();
        self.run(|db| KEYS.put(db, &rows))
    }

    fn next_change(&mut self) -> Value {
        self.last_change = (self.last_change + 1).max(self.now * NUMBERS_PER_MILLISECOND);
        self.last_change.into()
    }
}

impl<'d> Deref for AccountEditor<'_, 'd> {
    type Target = Statements<'d>;

    fn deref(&self) -> &Self::Target {
        self.statements
    }
}

impl DerefMut for AccountEditor<'_, '_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.statements
    }
}

pub fn edit<T>(db: &mut dyn Connection, work: impl FnOnce(&mut AccountEditor) -> T) -> Result<T, Fault> {
    transaction(db, |db| {
        let (before, now) = (add_to_tally(db, CHANGES, 0)?.unsigned_abs(), schema::now(db)?);
        let (outcome, last) = Statements::lend(db, |statements| {
            let mut editor = AccountEditor { statements, now, last_change: before };
            (work(&mut editor), editor.last_change)
        })?;
        if last > before {
            add_to_tally(db, CHANGES, (last - before) as i64)?;
            ACCOUNT_CHANGES.put(db, &[vec![last.into(), now.into()]])?;
            let oldest = before.min(now.saturating_sub(CHANGES_KEPT) * NUMBERS_PER_MILLISECOND);
            db.query("DELETE FROM penstock_account_changes WHERE change < $1", &[oldest.into()])?;
        }
        Ok(outcome)
    })
}

/// Takes the IDs of keys, each with a time at which it was used. It passes over a key that is being changed.
pub fn note_uses(db: &mut dyn Connection, uses: &[(String, Millis)]) -> Result<(), Fault> {
    let rows: Vec<_> = uses.iter().map(|(id, time)| vec![id.as_str().into(), (*time).into()]).collect();
    let sql = "UPDATE penstock_keys SET last_used = time FROM given
               WHERE id = (SELECT id FROM penstock_keys WHERE id = used {unlocked}) AND coalesce(last_used, 0) < time";
    transaction(db, |db| db.query_each(sql, &[("used", Text), ("time", Number)], &rows)).map(drop)
}

fn each<'i>(ids: impl IntoIterator<Item = &'i str>) -> Vec<Vec<Value>> {
    ids.into_iter().map(|id| vec![id.into()]).collect()
}

fn account(mut row: Row) -> Result<StoredAccount, Fault> {
    let (id, _change) = (row.take()?, row.take::<u64>()?);
    Ok(StoredAccount { id, parent: row.take()?, fields: row.take()?, created: row.take()? })
}

fn key(mut row: Row) -> Result<StoredKey, Fault> {
    let (id, _change) = (row.take()?, row.take::<u64>()?);
    Ok(StoredKey {
        id,
        sha256: row.take()?,
        account: row.take()?,
        name: row.take()?,
        last_characters: row.take()?,
        fields: row.take()?,
        created: row.take()?,
        expires: row.take()?,
        grace_ends: row.take()?,
        revoked: row.take()?,
        last_used: row.take()?,
    })
}
