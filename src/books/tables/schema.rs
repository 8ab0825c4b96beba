//! The tables, and how a database comes to have them.

use super::table::Table;
use crate::books::sql::Kind::{Bytes, Number, Text};
use crate::books::sql::{Connection, Fault, transaction};

/// The steps from nothing to the current version, which is their number. A step that was released never changes.
pub struct Schema(&'static [&'static str]);

pub const BOOKS: Schema =
    Schema(&[include_str!("books-1.sql"), include_str!("books-2.sql"), include_str!("books-3.sql")]);
pub const MIRROR: Schema = Schema(&[include_str!("mirror-1.sql")]);
pub const OUTBOX: Schema = Schema(&[include_str!("outbox-1.sql")]);

pub const FOLIOS: Table = Table {
    name: "penstock_folios",
    columns: &[("rule", Text), ("client", Bytes), ("content", Bytes), ("ends", Number), ("rank", Number)],
    key_width: 2,
};

pub const LEDGER: Table = Table {
    name: "penstock_ledger",
    columns: &[
        ("rule", Text),
        ("client", Bytes),
        ("number", Number),
        ("time", Number),
        ("kind", Text),
        ("amount", Number),
        ("balance", Number),
        ("id", Text),
        ("reason", Text),
    ],
    key_width: 3,
};

pub const CLAIMS: Table =
    Table { name: "penstock_claims", columns: &[("id", Bytes), ("ends", Number), ("outcome", Bytes)], key_width: 1 };

pub const GRANTED_RULES: Table =
    Table { name: "penstock_granted_rules", columns: &[("rule", Text), ("key", Text)], key_width: 1 };

pub const BANS: Table = Table {
    name: "penstock_bans",
    columns: &[("target", Text), ("field", Text), ("value", Text), ("reason", Text), ("ends", Number)],
    key_width: 1,
};

pub const OVERRIDES: Table = Table {
    name: "penstock_overrides",
    columns: &[("target", Text), ("key", Text), ("change", Text), ("reason", Text), ("ends", Number)],
    key_width: 1,
};

pub const ACCOUNTS: Table = Table {
    name: "penstock_accounts",
    columns: &[("id", Text), ("change", Number), ("parent", Text), ("fields", Text), ("created", Number)],
    key_width: 1,
};

pub const KEYS: Table = Table {
    name: "penstock_keys",
    columns: &[
        ("id", Text),
        ("change", Number),
        ("sha256", Bytes),
        ("account", Text),
        ("name", Text),
        ("last_characters", Text),
        ("fields", Text),
        ("created", Number),
        ("expires", Number),
        ("grace_ends", Number),
        ("revoked", Number),
        ("last_used", Number),
    ],
    key_width: 1,
};

pub const ACCOUNT_CHANGES: Table =
    Table { name: "penstock_account_changes", columns: &[("change", Number), ("time", Number)], key_width: 1 };

pub const HISTORY: Table = Table {
    name: "penstock_history",
    columns: &[
        ("span", Number),
        ("start", Number),
        ("account", Text),
        ("parent", Text),
        ("model", Text),
        ("server", Text),
        ("rule", Text),
        ("requests", Number),
        ("refused", Number),
        ("errors", Number),
        ("input_tokens", Number),
        ("cached_tokens", Number),
        ("cache_write_tokens", Number),
        ("output_tokens", Number),
        ("units", Number),
        ("credits", Number),
        ("overage", Number),
        ("refunded", Number),
    ],
    key_width: 7,
};

pub const TALLIES: Table =
    Table { name: "penstock_tallies", columns: &[("name", Text), ("number", Number)], key_width: 1 };

/// The tables that are empty in new books.
pub const RECORDS: [&Table; 10] =
    [&FOLIOS, &LEDGER, &CLAIMS, &GRANTED_RULES, &BANS, &ACCOUNTS, &KEYS, &ACCOUNT_CHANGES, &HISTORY, &OVERRIDES];

/// Those of [`RECORDS`] that books of this version have. So far, steps have only added tables.
pub fn records_of(version: u64) -> &'static [&'static Table] {
    match version {
        1 => &RECORDS[..5],
        2 => &RECORDS[..9],
        3 => &RECORDS[..10],
        _ => &RECORDS,
    }
}

/// The one table of an outbox.
pub const ITEMS: Table =
    Table { name: "items", columns: &[("kind", Text), ("id", Bytes), ("content", Bytes)], key_width: 2 };

pub const MIRRORED: Table = Table {
    name: "entries",
    columns: &[("id", Bytes), ("account", Text), ("parent", Text), ("fields", Text), ("ends", Number)],
    key_width: 1,
};

impl Schema {
    /// The steps that the database lacks.
    pub fn missing_steps(&self, db: &mut dyn Connection) -> Result<&'static [&'static str], Fault> {
        let (found, known) = (db.schema_version()?, self.0.len());
        self.0.get(found as usize..).ok_or_else(|| {
            Fault::Unfit(format!(
                "a newer Penstock wrote it: its schema has version {found}, and this one knows up to {known}"
            ))
        })
    }

    /// Several gateways may do this at once. A newer schema is refused untouched.
    pub fn migrate(&self, db: &mut dyn Connection) -> Result<(), Fault> {
        let is_current = self.missing_steps(db)?.is_empty();
        db.accept()?;
        if is_current {
            return Ok(());
        }
        transaction(db, |db| {
            db.lock_schema()?;
            self.missing_steps(db)?.iter().try_for_each(|step| db.script(step))?;
            db.set_schema_version(self.0.len() as u64)
        })
    }
}

/// Adds to a row of `TALLIES`, and returns the sum. The row stays locked until the transaction ends.
pub fn add_to_tally(db: &mut dyn Connection, name: &str, amount: i64) -> Result<i64, Fault> {
    let sql = "UPDATE penstock_tallies SET number = number + $2 WHERE name = $1 RETURNING number";
    db.value(sql, &[name.into(), amount.into()])
}

pub fn tally(db: &mut dyn Connection, name: &str) -> Result<u64, Fault> {
    db.value("SELECT number FROM penstock_tallies WHERE name = $1", &[name.into()])
}

pub fn now(db: &mut dyn Connection) -> Result<u64, Fault> {
    db.value("SELECT {now}", &[])
}
