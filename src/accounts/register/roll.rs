//! Every account and every key's hash, in memory.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashSet;
use foldhash::fast::RandomState;
use hashbrown::HashTable;

use super::fields::Fields;
use crate::accounts::key::KeyDigest;
use crate::books::FeedEntry;
use crate::policy::algorithm::Millis;
use crate::policy::request::Account;

#[derive(Default)]
pub struct Roll {
    /// Nothing is ever taken out of either. The tables have indexes into them.
    accounts: Vec<AccountEntry>,
    keys: Vec<KeyEntry>,
    by_id: HashTable<u32>,
    by_key: HashTable<u32>,
    /// Most accounts have the same fields, and share their names.
    columns: HashSet<Arc<[Box<str>]>>,
    hasher: RandomState,
    /// How many keys are not revoked.
    pub key_count: usize,
    /// Whether it has ever had all that the database had. Until then, a key that it lacks may be a good one.
    pub is_whole: bool,
}

struct AccountEntry {
    account: Account,
    /// False if it is deleted, or only its keys have come so far.
    exists: bool,
}

pub struct KeyEntry {
    digest: [u64; 2],
    ends: Millis,
    /// Its own, if it has any.
    fields: Option<Box<Fields>>,
    account: u32,
    /// The minute in which its use was last noted.
    noted: AtomicU32,
}

impl KeyEntry {
    /// True once a minute.
    pub fn is_news(&self, now: Millis) -> bool {
        let minute = (now / 60_000) as u32;
        self.noted.load(Relaxed) != minute && self.noted.swap(minute, Relaxed) != minute
    }
}

impl Roll {
    pub fn apply(&mut self, FeedEntry { key, account: id, parent, fields, ends }: FeedEntry) {
        let (account, fields) = (self.place_of(&id), fields.as_deref().map(Fields::from_stored));
        let Some(key) = key else {
            let exists = fields.is_some();
            self.accounts[account as usize] =
                AccountEntry { account: self.compact(&id, &fields.unwrap_or_default().with_parent(parent)), exists };
            return;
        };
        let Ok(digest) = key.try_into().map(|key| KeyDigest(key).short()) else { return };
        let (ends, fields) = (ends.unwrap_or(Millis::MAX), fields.filter(|it| !it.0.is_empty()).map(Box::new));
        let (entry, keys) = (KeyEntry { digest, ends, fields, account, noted: 0.into() }, &mut self.keys);
        self.key_count += usize::from(ends > 0);
        match self.by_key.find(digest[0], |&index| keys[index as usize].digest == digest) {
            Some(&index) => self.key_count -= usize::from(std::mem::replace(&mut keys[index as usize], entry).ends > 0),
            None => {
                keys.push(entry);
                self.by_key.insert_unique(digest[0], keys.len() as u32 - 1, |&index| keys[index as usize].digest[0]);
            }
        }
    }

    pub fn whole(self, is_whole: bool) -> Self {
        Self { is_whole, ..self }
    }

    /// Also one that has ended.
    pub fn key(&self, key: &KeyDigest) -> Option<&KeyEntry> {
        let digest = key.short();
        let index = self.by_key.find(digest[0], |&index| self.keys[index as usize].digest == digest)?;
        Some(&self.keys[*index as usize])
    }

    /// The account as the requests with this key have it, unless the key has ended.
    pub fn account_of(&self, key: &KeyEntry, now: Millis) -> Option<Account> {
        let AccountEntry { account, .. } =
            Some(&self.accounts[key.account as usize]).filter(|it| it.exists && now < key.ends)?;
        let account = key.fields.as_ref().map_or_else(|| account.clone(), |own| with_fields(account, own));
        Some(account.with_ancestors(|id| self.alone(id)))
    }

    pub fn by_id(&self, id: &str) -> Option<Account> {
        Some(self.alone(id)?.with_ancestors(|id| self.alone(id)))
    }

    /// The account as each of its keys that still work has it, among so many keys from `first` on. `None` past the end.
    pub fn by_each_key(&self, id: &str, first: usize, most: usize, now: Millis) -> Option<Vec<Account>> {
        let (account, keys) = (self.find(id)?, self.keys.get(first..).filter(|rest| !rest.is_empty())?);
        Some(
            keys.iter()
                .take(most)
                .filter(|key| key.account == account)
                .filter_map(|key| self.account_of(key, now))
                .collect(),
        )
    }

    /// So many from `first` on of the accounts, and of the accounts as their keys have them where those have fields of
    /// their own. `None` past the end.
    pub fn some(&self, first: usize, most: usize, now: Millis) -> Option<Vec<Account>> {
        let accounts = self.accounts.iter().skip(first).take(most).filter(|entry| entry.exists);
        let keys = self.keys.iter().skip(first).take(most).filter(|key| key.fields.is_some());
        let all = accounts.map(|entry| entry.account.clone()).chain(keys.filter_map(|key| self.account_of(key, now)));
        (first < self.accounts.len().max(self.keys.len())).then(|| all.collect())
    }

    fn alone(&self, id: &str) -> Option<Account> {
        Some(&self.accounts[self.find(id)? as usize]).filter(|entry| entry.exists).map(|entry| entry.account.clone())
    }

    fn find(&self, id: &str) -> Option<u32> {
        self.by_id.find(self.hasher.hash_one(id), |&index| self.accounts[index as usize].account.id() == id).copied()
    }

    fn place_of(&mut self, id: &str) -> u32 {
        self.find(id).unwrap_or_else(|| {
            let (index, account) = (self.accounts.len() as u32, self.compact(id, &Fields::default()));
            let Self { accounts, by_id, hasher, .. } = self;
            accounts.push(AccountEntry { account, exists: false });
            by_id.insert_unique(hasher.hash_one(id), index, |&it| hasher.hash_one(accounts[it as usize].account.id()));
            index
        })
    }

    fn compact(&mut self, id: &str, fields: &Fields) -> Account {
        let names: Vec<Box<str>> = fields.iter().map(|(name, _)| name.into()).collect();
        let columns = self.columns.get(&names[..]).cloned().unwrap_or_else(|| {
            let columns = Arc::<[_]>::from(names);
            self.columns.insert(columns.clone());
            columns
        });
        let cells = fields.iter().fold(id.to_owned(), |mut cells, (_, value)| {
            cells.push(Account::SEPARATOR);
            cells + value
        });
        Account::new(columns, &cells)
    }
}

fn with_fields(account: &Account, own: &Fields) -> Account {
    let inherited = account.columns().filter(|(name, _)| !own.0.contains_key(*name));
    Account::with_columns(account.id(), inherited.chain(own.iter()))
}
