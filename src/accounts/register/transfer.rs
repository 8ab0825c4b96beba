//! Moves accounts from a file into the books, and back. Each key has the same account and fields before and after.

use std::collections::{BTreeMap, BTreeSet};
use std::error::Error;
use std::io::Write;
use std::path::Path;

use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::fields::Fields;
use super::registrar::{Refused, Registrar, check_id, key_row};
use crate::accounts::draft::{Draft, KEY_EXPIRES};
use crate::accounts::fault::{Fault, FileError};
use crate::accounts::file::read_rows;
use crate::accounts::key::KeyDigest;
use crate::books::{AccountBook, AccountEditor, BooksError, Statements, StoredAccount, StoredKey};
use crate::policy::request::Account;

/// In one transaction, which gateways wait for.
const ROWS_AT_ONCE: usize = 2_000;
/// Keeps a cell text in a spreadsheet. Penstock reads past it.
const ZERO_WIDTH_SPACE: char = '\u{200b}';

type Failure = Box<dyn Error>;

/// What an import has done.
pub struct Import {
    pub accounts: usize,
    pub keys: usize,
    /// Keys of the file that were revoked before, and still are.
    pub still_revoked: usize,
    pub warnings: Vec<FileError>,
}

#[derive(Default)]
struct Rows {
    /// Each with the fields of its first row, as they are stored.
    accounts: IndexMap<String, String>,
    /// Each with its line.
    keys: Vec<(StoredKey, u64)>,
    seen: HashSet<KeyDigest>,
}

impl Rows {
    fn add(&mut self, draft: &Draft, line: u64) -> Result<(), String> {
        let id = draft.account();
        check_id(id).map_err(|refused| refused.to_string())?;
        let filled = draft.fields().filter(|(name, value)| *name != KEY_EXPIRES && !value.is_empty());
        let fields = Fields(filled.map(|(name, value)| (name.to_owned(), value.to_owned())).collect());
        fields.check_size()?;
        fields
            .0
            .get(Account::PARENT)
            .map_or(Ok(()), |parent| check_id(parent))
            .map_err(|it| format!("in parent, {it}"))?;
        let own = match self.accounts.get(id) {
            Some(first) => fields.over(&Fields::from_stored(first)),
            None => {
                self.accounts.insert(id.to_owned(), fields.stored());
                Fields::default()
            }
        };
        if draft.has_key() && self.seen.insert(draft.key()?) {
            let (key, expires) = (key_row(draft.key()?, draft.plain_key()), draft.key_expiry()?);
            self.keys.push((StoredKey { account: id.to_owned(), fields: own.stored(), expires, ..key }, line));
        }
        Ok(())
    }
}

impl Registrar {
    /// The file's accounts replace those of their names, and its keys join theirs. Nothing is changed unless the whole
    /// file can be used, and an import that is cut short can be run again.
    pub async fn import(&self, path: &Path, restores_revoked: bool) -> Result<Import, Failure> {
        let mut rows = Rows::default();
        let contents =
            read_rows(path, &self.expected, &mut |row, line| rows.add(row, line).map_err(|it| Fault::at(line, it)));
        let contents = contents.map_err(|fault| fault.in_file(path))?;
        // An export has that column, and a row for each account that has no key yet.
        if let Some(fault) = contents.table.needless_row().filter(|_| !contents.table.has_column(Account::PARENT)) {
            return Err(fault.in_file(path).into());
        }
        let Rows { accounts, mut keys, .. } = rows;
        let mut import =
            Import { accounts: accounts.len(), keys: keys.len(), still_revoked: 0, warnings: contents.warnings };
        drop(contents.table);
        let mut differing = keys.iter().filter(|(key, _)| key.fields != Fields::default().stored());
        if let Some(&(_, line)) = differing.next() {
            let problem = format!(
                "this row differs from its account's first, as do {} more; what differs is now the key's own, and beats \
                 later changes to the account",
                differing.count()
            );
            import.warnings.push(Fault::at(line, problem).in_file(path));
        }
        // In the order of the table, each transaction touches few of its pages.
        keys.sort_unstable_by(|(one, _), (other, _)| one.id.cmp(&other.id));
        for some in keys.chunks(ROWS_AT_ONCE) {
            let some = some.to_vec();
            if let Some(line) = self.book.read(move |books| taken_by_another(books, &some)).await? {
                return Err(Fault::at(line, "this key belongs to another account; revoke it first")
                    .in_file(path)
                    .into());
            }
        }

        let mut accounts = accounts.into_iter().peekable();
        while accounts.peek().is_some() {
            let some: Vec<_> = accounts.by_ref().take(ROWS_AT_ONCE).collect();
            self.in_turn(|books| put_accounts(books, some)).await?;
        }
        for some in keys.chunks(ROWS_AT_ONCE) {
            let some = some.iter().map(|(key, _)| key.clone()).collect();
            import.still_revoked += self.in_turn(move |books| put_keys(books, some, restores_revoked)).await?;
        }
        Ok(import)
    }

    /// Pauses afterwards, since SQLite would let one writer keep all others out.
    async fn in_turn<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut AccountEditor) -> Result<T, BooksError> + Send + 'static,
    ) -> Result<T, Refused> {
        let began = Instant::now();
        let done = self.book.edit(work).await?;
        sleep(began.elapsed() / 3).await;
        Ok(done)
    }
}

/// The line of a key that works for another account.
fn taken_by_another(books: &mut Statements, keys: &[(StoredKey, u64)]) -> Result<Option<u64>, BooksError> {
    let stored = stored_keys(books, keys.iter().map(|(key, _)| key))?;
    let is_taken =
        |key: &StoredKey| stored.get(&key.id).is_some_and(|it| it.account != key.account && it.revoked.is_none());
    Ok(keys.iter().find(|(key, _)| is_taken(key)).map(|(_, line)| *line))
}

fn stored_keys<'k>(
    books: &mut Statements,
    keys: impl Iterator<Item = &'k StoredKey>,
) -> Result<HashMap<String, StoredKey>, BooksError> {
    Ok(books.keys(keys.map(|key| &*key.id))?.into_iter().map(|key| (key.id.clone(), key)).collect())
}

fn put_accounts(books: &mut AccountEditor, accounts: Vec<(String, String)>) -> Result<(), BooksError> {
    let stored = books.accounts(accounts.iter().map(|(id, _)| &**id))?;
    let stored: HashMap<_, _> = stored.iter().filter(|it| it.fields.is_some()).map(|it| (&it.id, it)).collect();
    let changed = accounts.into_iter().filter_map(|(id, fields)| {
        let (mut fields, before) = (Fields::from_stored(&fields), stored.get(&id).copied());
        let (parent, created) = (fields.0.remove(Account::PARENT), before.map_or(books.now, |it| it.created));
        Some(StoredAccount { id, parent, fields: Some(fields.stored()), created }).filter(|it| before != Some(it))
    });
    let changed: Vec<_> = changed.collect();
    books.put_accounts(&changed)
}

/// Returns how many stay revoked. An old file must not bring back a key that was taken away.
fn put_keys(books: &mut AccountEditor, keys: Vec<StoredKey>, restores_revoked: bool) -> Result<usize, BooksError> {
    let (stored, now, mut changed, mut still_revoked) = (stored_keys(books, keys.iter())?, books.now, Vec::new(), 0);
    for key in keys {
        let Some(before) = stored.get(&key.id) else {
            changed.push(StoredKey { created: now, ..key });
            continue;
        };
        let is_revoked = before.revoked.is_some() || before.grace_ends.is_some_and(|ends| ends <= now);
        let StoredKey { account, fields, expires, .. } = key;
        let key = StoredKey { account, fields, expires, revoked: None, ..before.clone() };
        match is_revoked {
            true if restores_revoked => changed.push(StoredKey { grace_ends: None, ..key }),
            true => still_revoked += 1,
            false => changed.extend((key != *before).then_some(key)),
        }
    }
    books.put_keys(&changed).map(|()| still_revoked)
}

/// Writes an accounts file, with the keys as hashes.
pub async fn export(book: &AccountBook, out: impl Write) -> Result<(), Failure> {
    let (mut keys, mut accounts) = (Vec::<StoredKey>::new(), BTreeMap::new());
    // Keys first, since each one's account is there before it.
    loop {
        let (account, id) = keys.last().map(|key| (key.account.clone(), key.id.clone())).unwrap_or_default();
        match book.read(move |books| books.keys_after((&account, &id), false, ROWS_AT_ONCE)).await? {
            page if page.is_empty() => break,
            page => keys.extend(page),
        }
    }
    loop {
        let after: String = accounts.keys().next_back().cloned().unwrap_or_default();
        match book.read(move |books| books.accounts_after(&after, "", None, ROWS_AT_ONCE)).await? {
            page if page.is_empty() => break,
            page => accounts.extend(page.into_iter().map(|it| (it.id, (it.fields.unwrap_or_default(), it.parent)))),
        }
    }
    let all = accounts.values().map(|(fields, _)| fields).chain(keys.iter().map(|key| &key.fields));
    let mut names: BTreeSet<_> = all.flat_map(|fields| Fields::from_stored(fields).0.into_keys()).collect();
    names.remove(Account::PARENT);
    let names = Vec::from_iter([Account::PARENT.to_owned()].into_iter().chain(names));

    let mut out = csv::Writer::from_writer(out);
    out.write_record(
        ["account", "key_sha256", KEY_EXPIRES].into_iter().chain(names.iter().map(|it| &**it)).map(as_text),
    )?;
    let mut by_account: HashMap<_, _> =
        keys.chunk_by_mut(|a, b| a.account == b.account).map(|keys| (keys[0].account.clone(), keys)).collect();
    for (id, (fields, parent)) in accounts {
        let (fields, keys) =
            (Fields::from_stored(&fields).with_parent(parent), by_account.remove(&id).unwrap_or_default());
        // An account has the fields of its first row.
        let has_own = |key: &StoredKey| !Fields::from_stored(&key.fields).0.is_empty();
        keys.sort_by_cached_key(has_own);
        let keyless = keys.first().is_none_or(has_own).then(StoredKey::default);
        for key in keyless.iter().chain(&*keys) {
            let digest = key.sha256.clone().try_into().map(|bytes| KeyDigest(bytes).to_string()).unwrap_or_default();
            let ends =
                key.ends().and_then(|ends| Timestamp::from_millisecond(ends as i64).ok()).map(|it| it.to_string());
            let fields = fields.clone().under(&Fields::from_stored(&key.fields));
            let values = names.iter().map(|name| fields.0.get(name).map_or("", |value| value));
            out.write_record(
                [&*id, &digest, ends.as_deref().unwrap_or_default()].into_iter().chain(values).map(as_text),
            )?;
        }
    }
    Ok(out.flush()?)
}

fn as_text(cell: &str) -> String {
    cell.starts_with(['=', '+', '-', '@']).then_some(ZERO_WIDTH_SPACE).into_iter().chain(cell.chars()).collect()
}
