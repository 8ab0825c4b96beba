//! All the rows of an accounts file, by key and by account.
//!
//! The cells of all rows lie in one string, so a row takes about 50 bytes beside its text.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::KeyDigest;
use super::draft::{Draft, NO_KEY};
use super::fault::Fault;
use crate::policy::algorithm::Millis;
use crate::policy::request::{Account, own_name};

const MAX_ROWS: usize = 20_000_000;
/// In place of the digest, in a parent's row that has no key.
const KEYLESS: [u64; 2] = [0; 2];
/// A file with more rows than this may not lose half of them unconfirmed.
const GUARDED_ROWS: usize = 100;

#[derive(Default)]
pub struct Table {
    columns: Arc<[Box<str>]>,
    text: String,
    rows: Vec<Row>,
    /// Indexes into `rows`.
    by_key: HashTable<u32>,
    /// The first row of each account.
    by_id: HashTable<u32>,
    hasher: RandomState,
    /// Equal for equal rows, in whatever order they and their columns are.
    pub digest: u64,
}

struct Row {
    key: [u64; 2],
    start: u32,
    end: u32,
    line: u32,
    /// In seconds since 1970.
    key_ends: u32,
}

impl Row {
    fn cells<'t>(&self, text: &'t str) -> &'t str {
        &text[self.start as usize..self.end as usize]
    }

    /// `seeds` stand for the columns.
    fn digest(&self, text: &str, seeds: &[u64]) -> u64 {
        let cells = self.cells(text).split(Account::SEPARATOR).zip(seeds).filter(|(cell, _)| !cell.is_empty());
        let sum = cells.fold(u64::from(self.key_ends), |sum, (cell, &seed)| {
            sum.wrapping_add(xxh3_64_with_seed(cell.as_bytes(), seed))
        });
        xxh3_64_with_seed(&sum.to_le_bytes(), self.key[0])
    }

    fn id<'t>(&self, text: &'t str) -> &'t str {
        self.cells(text).split(Account::SEPARATOR).next().unwrap_or_default()
    }
}

impl Table {
    /// How many different keys it has.
    pub fn keys(&self) -> usize {
        self.by_key.len()
    }

    pub fn accounts(&self) -> usize {
        self.by_id.len()
    }

    /// `now` is asked only about a key that expires.
    pub fn by_key(&self, key: &KeyDigest, now: impl FnOnce() -> Millis) -> Option<Account> {
        let row =
            self.row_of(key.short()).filter(|row| row.key_ends == u32::MAX || now() / 1000 < row.key_ends.into())?;
        Some(self.account(row).with_ancestors(|id| self.first_of(id)))
    }

    /// With the fields of the account's first row.
    pub fn by_id(&self, id: &str) -> Option<Account> {
        Some(self.first_of(id)?.with_ancestors(|id| self.first_of(id)))
    }

    /// The account as each of its keys that still work has it.
    pub fn by_each_key<'a>(&'a self, id: &'a str, now: Millis) -> impl Iterator<Item = Account> {
        let works =
            move |row: &&Row| row.key != KEYLESS && now / 1000 < row.key_ends.into() && row.id(&self.text) == id;
        self.rows.iter().filter(works).map(|row| self.account(row).with_ancestors(|id| self.first_of(id)))
    }

    fn first_of(&self, id: &str) -> Option<Account> {
        let is_it = |&index: &u32| self.rows[index as usize].id(&self.text) == id;
        self.by_id.find(self.hasher.hash_one(id), is_it).map(|&index| self.account(&self.rows[index as usize]))
    }

    pub(super) fn has_column(&self, name: &str) -> bool {
        self.position(name).is_some()
    }

    /// Among a row's cells. Any row may be a parent's, so `parent.budget` is found in `budget`.
    fn position(&self, name: &str) -> Option<usize> {
        let find = |name: &str| Some(self.columns.iter().position(|column| **column == *name)? + 1);
        find(name).or_else(|| find(Account::PARENT).and(find(own_name(name))))
    }

    /// The line of the first row that has no key, and is nobody's parent.
    pub(super) fn needless_row(&self) -> Option<Fault> {
        let mut keyless = self.rows.iter().filter(|row| row.key == KEYLESS).peekable();
        keyless.peek()?;
        let parents: HashSet<_> = self.values(Some(Account::PARENT)).map(|(_, parent)| parent).collect();
        keyless.find(|row| !parents.contains(row.id(&self.text))).map(|row| Fault::at(row.line.into(), NO_KEY))
    }

    /// The values in a column, or else the accounts' names, with their lines. Empty cells are left out.
    pub(super) fn values(&self, column: Option<&str>) -> impl Iterator<Item = (u64, &str)> {
        let position = column.map_or(Some(0), |column| self.position(column));
        self.rows.iter().filter_map(move |row| {
            let cell = row.cells(&self.text).split(Account::SEPARATOR).nth(position?)?;
            (!cell.is_empty()).then_some((row.line.into(), cell))
        })
    }

    /// Says why this table looks like a part of the `previous` one, and not like its successor.
    pub(super) fn looks_unfinished(&self, previous: &Self) -> Option<String> {
        let (now, before) = (self.keys(), previous.keys());
        if now == 0 && before > 0 {
            return Some("the file has no accounts".to_owned());
        } else if before > GUARDED_ROWS && 2 * now < before {
            return Some(format!("the file has lost more than half of its rows: {now} are left of {before}"));
        }
        // The row that now comes last was followed by others, and has lost its own end as well.
        let last = self.rows.last().filter(|_| now < before)?;
        let whole = previous.row_of(last.key)?;
        let lost_end = whole.cells(&previous.text).strip_prefix(last.cells(&self.text))?;
        (!lost_end.is_empty() && whole.line == last.line)
            .then(|| format!("the file seems to be cut off in the row on line {}", last.line))
    }

    fn row_of(&self, key: [u64; 2]) -> Option<&Row> {
        let index = self.by_key.find(key[0], |&index| self.rows[index as usize].key == key)?;
        Some(&self.rows[*index as usize])
    }

    fn account(&self, row: &Row) -> Account {
        Account::new(Arc::clone(&self.columns), row.cells(&self.text))
    }
}

#[derive(Default)]
pub(super) struct TableBuilder {
    text: String,
    rows: Vec<Row>,
}

impl TableBuilder {
    pub fn add(&mut self, draft: &Draft, line: u64) -> Result<(), Fault> {
        let key =
            if draft.has_key() { draft.key().map_err(|problem| Fault::at(line, problem))?.short() } else { KEYLESS };
        let key_ends = draft.key_expiry().map_err(|problem| Fault::at(line, problem))?;
        let key_ends = key_ends.and_then(|ends| (ends / 1000).try_into().ok()).unwrap_or(u32::MAX);
        let start = self.rows.last().map_or(0, |row| row.end);
        draft.write_cells(&mut self.text).map_err(|problem| Fault::at(line, problem))?;
        let end = u32::try_from(self.text.len()).ok().filter(|_| self.rows.len() < MAX_ROWS).ok_or_else(|| {
            Fault::at(line, "the file has more than 20 million rows or 4 GiB; use a look-up service (url) instead")
        })?;
        self.rows.push(Row { key, start, end, line: line.try_into().unwrap_or(u32::MAX), key_ends });
        Ok(())
    }

    /// Also returns the first key that is repeated for the same account, but with other values.
    pub fn finish(self, columns: &[Box<str>]) -> Result<(Table, Option<Fault>), Fault> {
        let Self { text, rows } = self;
        let row = |index: &u32| &rows[*index as usize];
        let hasher = RandomState::default();
        let (mut by_key, mut by_id) = (HashTable::with_capacity(rows.len()), HashTable::with_capacity(rows.len()));
        let mut warning = None;
        for (index, new) in (0..).zip(&rows) {
            let id = new.id(&text);
            match by_key.entry(new.key[0], |it| row(it).key == new.key, |it| row(it).key[0]) {
                _ if new.key == KEYLESS => {}
                Entry::Vacant(vacant) => _ = vacant.insert(index),
                Entry::Occupied(found) => {
                    let first = row(found.get());
                    let repeated = |problem| {
                        Fault::at(
                            new.line.into(),
                            format!("line {} and line {} have the same key {problem}", first.line, new.line),
                        )
                    };
                    if first.id(&text) != id {
                        return Err(repeated("for different accounts; keep one"));
                    } else if warning.is_none() && first.cells(&text) != new.cells(&text) {
                        warning = Some(repeated("with different values; the first is used"));
                    }
                }
            }
            let rehash = |it: &u32| hasher.hash_one(row(it).id(&text));
            by_id.entry(hasher.hash_one(id), |it| row(it).id(&text) == id, rehash).or_insert(index);
        }
        let seeds = Vec::from_iter([0].into_iter().chain(columns.iter().map(|name| xxh3_64(name.as_bytes()))));
        let digest = rows.iter().fold(0, |sum: u64, row| sum.wrapping_add(row.digest(&text, &seeds)));
        Ok((Table { columns: columns.into(), text, rows, by_key, by_id, hasher, digest }, warning))
    }
}
