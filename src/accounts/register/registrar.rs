//! What can be done to accounts and keys. A change is checked whole before any of it is made.

use std::sync::Arc;

use super::fields::Fields;
use super::follower::Register;
use crate::accounts::draft::trimmed;
use crate::accounts::expectations::Expectations;
use crate::accounts::key::{KeyDigest, holds_own_key, make_key};
use crate::books::{AccountBook, AccountEditor, BooksError, Statements, StoredAccount, StoredKey};
use crate::config::Settings;
use crate::policy::algorithm::Millis;
use crate::policy::request::{Account, is_fingerprint};
use crate::policy::rules::RuleSet;

const LONGEST_ID: usize = 512;
/// A key that is shorter would give too much of itself away by its last characters.
const SHORTEST_WITH_HINT: usize = 20;
const HINT_LENGTH: usize = 4;
/// Deleting an account revokes its keys so many at a time.
const KEYS_AT_ONCE: usize = 2_000;

const NO_KEY: Refused = Refused::Unknown("key; name one by its id, which begins with key_");

/// The text is a part of a sentence, and repeats nothing that could be a key.
#[derive(Debug, thiserror::Error)]
pub enum Refused {
    #[error("{0}")]
    Invalid(String),
    #[error("there is no such {0}")]
    Unknown(&'static str),
    #[error("{0}")]
    Conflict(&'static str),
    #[error(transparent)]
    Database(#[from] BooksError),
}

/// Secrets are fingerprints here.
pub struct KeptAccount {
    pub id: String,
    pub parent: Option<String>,
    pub fields: Fields,
    pub created: Millis,
}

/// Secrets are fingerprints here.
pub struct KeptKey {
    pub id: String,
    pub account: String,
    pub name: Option<String>,
    pub last_characters: Option<String>,
    pub fields: Fields,
    pub created: Millis,
    pub ends: Option<Millis>,
    pub last_used: Option<Millis>,
}

pub struct AccountChange {
    pub fields: Fields,
    /// `None` leaves it as it is.
    pub parent: Option<Option<String>>,
    /// Whether the account is made if it is missing, and loses the fields that are not given.
    pub replaces: bool,
}

#[derive(Default)]
pub struct NewKey {
    pub name: Option<String>,
    pub expires: Option<Millis>,
    pub fields: Fields,
    pub makes_account: bool,
}

#[derive(Clone)]
pub struct Registrar {
    pub(super) book: AccountBook,
    pub(super) expected: Arc<Expectations>,
    /// In a gateway, which has its own changes before it answers.
    register: Option<Arc<Register>>,
}

impl Registrar {
    /// For a command.
    pub fn new(book: AccountBook, settings: &Settings, rules: &RuleSet) -> Self {
        Self { book, expected: Expectations::of(settings, rules).into(), register: None }
    }

    pub(in crate::accounts) fn of(register: Arc<Register>, expected: Arc<Expectations>) -> Self {
        Self { book: register.book.clone(), expected, register: Some(register) }
    }

    pub async fn account(&self, id: String) -> Result<KeptAccount, Refused> {
        Ok(self.shown_account(self.book.read(move |books| existing(books, &id)).await?))
    }

    pub async fn accounts(
        &self,
        after: String,
        search: String,
        parent: Option<String>,
        most: usize,
    ) -> Result<Vec<KeptAccount>, Refused> {
        let found = self.book.read(move |books| books.accounts_after(&after, &search, parent.as_deref(), most)).await?;
        Ok(found.into_iter().map(|account| self.shown_account(account)).collect())
    }

    pub async fn change_account(&self, id: String, change: AccountChange) -> Result<KeptAccount, Refused> {
        check_id(&id)?;
        let (AccountChange { mut fields, parent, replaces }, expected) = (change, self.expected.clone());
        let account = self.edit(move |books| {
            let before = match existing(books, &id) {
                Err(Refused::Unknown(_)) if replaces => blank(&id, books.now),
                found => found?,
            };
            let mut old = Fields::from_stored(before.fields.as_deref().unwrap_or_default());
            // Whoever reads an account and writes it back has only the fingerprints of its secrets.
            for (name, value) in &mut fields.0 {
                if let Some(secret) = old.0.get(name).filter(|old| expected.show(Some(name), old) == *value) {
                    value.clone_from(secret);
                } else if is_fingerprint(&*value) && expected.show(Some(name), value) != *value {
                    return Err(Refused::Invalid(format!(
                        "{name} has the fingerprint of a secret; give the secret itself"
                    )));
                }
            }
            let is_taken_away = |name: &str| fields.0.get(name).is_some_and(String::is_empty);
            old.0.retain(|name, _| !name.match_indices('.').any(|(dot, _)| is_taken_away(&name[..dot])));
            let fields = if replaces { Fields::default() } else { old }.under(&fields);
            let parent = parent.unwrap_or_else(|| before.parent.clone());
            check_fields(&expected, &id, &fields.clone().with_parent(parent.clone()))?;
            if let Some(parent) = parent.as_ref().filter(|_| parent != before.parent) {
                check_parent(books, &id, parent)?;
            }
            let account = StoredAccount { parent, fields: Some(fields.stored()), ..before };
            books.put_accounts(std::slice::from_ref(&account))?;
            Ok(account)
        });
        Ok(self.shown_account(account.await?))
    }

    /// It succeeds for an account that is deleted already.
    pub async fn delete_account(&self, id: String) -> Result<(), Refused> {
        let step = move |books: &mut AccountEditor| {
            let account = books.accounts([&*id])?.pop().ok_or(Refused::Unknown("account"))?;
            if account.fields.is_some() && books.levels_below(&id, 1)? > 0 {
                return Err(Refused::Conflict(
                    "the account has members; give them another parent, or delete them first",
                ));
            }
            let (keys, revoked) = (books.keys_after((&id, ""), true, KEYS_AT_ONCE)?, Some(books.now));
            let is_last = keys.len() < KEYS_AT_ONCE;
            books.put_keys(&Vec::from_iter(keys.into_iter().map(|key| StoredKey { revoked, ..key })))?;
            if is_last && account.fields.is_some() {
                books.put_accounts(&[StoredAccount { parent: None, fields: None, ..account }])?;
            }
            Ok(is_last)
        };
        while !self.edit(step.clone()).await? {}
        Ok(())
    }

    /// Those that are neither revoked nor rotated out, by their IDs.
    pub async fn keys(&self, account: String, after: String, most: usize) -> Result<Vec<KeptKey>, Refused> {
        if let Some(register) = &self.register {
            register.note_uses().await;
        }
        let list = move |books: &mut Statements| {
            existing(books, &account)?;
            Ok::<_, Refused>(books.keys_after((&account, &after), true, most)?)
        };
        Ok(self.book.read(list).await?.into_iter().map(|key| self.shown_key(key)).collect())
    }

    /// Gives the key itself too, which nobody can learn again.
    pub async fn add_key(&self, account: String, new: NewKey) -> Result<(KeptKey, String), Refused> {
        check_id(&account)?;
        check_fields(&self.expected, &account, &new.fields)?;
        if new.name.as_ref().is_some_and(|name| holds_own_key(name.as_bytes())) {
            return Err(Refused::Invalid("a key's name can't hold an API key".to_owned()));
        }
        let (NewKey { name, expires, fields, makes_account }, (key, secret)) = (new, fresh_key()?);
        let key = self.edit(move |books| {
            match existing(books, &account) {
                Err(Refused::Unknown(_)) if makes_account => {
                    let account = blank(&account, books.now);
                    books.put_accounts(&[account])?;
                }
                found => drop(found?),
            }
            let key = StoredKey { account, name, fields: fields.stored(), created: books.now, expires, ..key };
            books.put_keys(std::slice::from_ref(&key))?;
            Ok(key)
        });
        Ok((self.shown_key(key.await?), secret))
    }

    /// The new key is as the old one, unless `expires` is given. Doing it again never lengthens the grace.
    pub async fn rotate_key(
        &self,
        id: String,
        grace: Millis,
        expires: Option<Millis>,
    ) -> Result<(KeptKey, String), Refused> {
        let (new, secret) = fresh_key()?;
        let key = self.edit(move |books| {
            let (old, now) = (books.keys([&*id])?.pop().filter(|key| key.revoked.is_none()), books.now);
            let old = old.ok_or(NO_KEY)?;
            existing(books, &old.account)?;
            let expires = expires.or(old.expires);
            if expires.is_some_and(|expires| expires <= now) {
                return Err(Refused::Conflict("the key has expired; give the new one its own expires"));
            }
            let StoredKey { account, name, fields, .. } = old.clone();
            let new = StoredKey { account, name, fields, created: now, expires, ..new };
            // Without grace it ends by every clock, and not only by the database's.
            let grace_ends =
                old.grace_ends.unwrap_or(Millis::MAX).min(if grace == 0 { 0 } else { now.saturating_add(grace) });
            books.put_keys(&[new.clone(), StoredKey { grace_ends: Some(grace_ends), ..old }])?;
            Ok(new)
        });
        Ok((self.shown_key(key.await?), secret))
    }

    /// It succeeds for a key that is revoked already.
    pub async fn revoke_key(&self, id: String) -> Result<KeptKey, Refused> {
        let key = self.edit(move |books| {
            let key = books.keys([&*id])?.pop().ok_or(NO_KEY)?;
            let key = StoredKey { revoked: key.revoked.or(Some(books.now)), ..key };
            books.put_keys(std::slice::from_ref(&key))?;
            Ok(key)
        });
        Ok(self.shown_key(key.await?))
    }

    async fn edit<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut AccountEditor) -> Result<T, Refused> + Send + 'static,
    ) -> Result<T, Refused> {
        let done = self.book.edit(work).await?;
        if let Some(register) = &self.register {
            register.take_own_change().await;
        }
        Ok(done)
    }

    fn shown_account(&self, StoredAccount { id, parent, fields, created }: StoredAccount) -> KeptAccount {
        KeptAccount { id, parent, fields: self.shown_fields(&fields.unwrap_or_default()), created }
    }

    fn shown_key(&self, key: StoredKey) -> KeptKey {
        let (ends, fields) = (key.ends(), self.shown_fields(&key.fields));
        let StoredKey { id, account, name, last_characters, created, last_used, .. } = key;
        KeptKey { id, account, name, last_characters, fields, created, ends, last_used }
    }

    fn shown_fields(&self, stored: &str) -> Fields {
        let mut fields = Fields::from_stored(stored);
        for (name, value) in fields.0.iter_mut().filter(|(_, value)| !value.is_empty()) {
            *value = self.expected.show(Some(name), value);
        }
        fields
    }
}

fn existing(books: &mut Statements, id: &str) -> Result<StoredAccount, Refused> {
    books.accounts([id])?.pop().filter(|account| account.fields.is_some()).ok_or(Refused::Unknown("account"))
}

fn blank(id: &str, created: Millis) -> StoredAccount {
    StoredAccount { id: id.to_owned(), parent: None, fields: Some(Fields::default().stored()), created }
}

fn fresh_key() -> Result<(StoredKey, String), Refused> {
    let made = make_key().and_then(|secret| Some((key_row(KeyDigest::of(secret.as_bytes())?, &secret), secret)));
    made.ok_or(Refused::Conflict("the system gives no random numbers"))
}

/// All that is stored of a key's `text`, which may be unknown and so empty.
pub(super) fn key_row(digest: KeyDigest, text: &str) -> StoredKey {
    let hint = text.get(text.len().saturating_sub(HINT_LENGTH)..).filter(|_| text.len() >= SHORTEST_WITH_HINT);
    StoredKey {
        id: digest.id(),
        sha256: digest.0.into(),
        last_characters: hint.map(str::to_owned),
        ..StoredKey::default()
    }
}

pub(super) fn check_id(id: &str) -> Result<(), Refused> {
    Err(Refused::Invalid(if holds_own_key(id.as_bytes()) {
        "that is an API key, and not the name of an account".to_owned()
    } else if !(1..=LONGEST_ID).contains(&id.len()) || id.contains(char::is_control) || trimmed(id) != id {
        format!("an account's name has 1 to {LONGEST_ID} bytes, with no control character and no space at either end")
    } else {
        return Ok(());
    }))
}

fn check_fields(expected: &Expectations, id: &str, fields: &Fields) -> Result<(), Refused> {
    fields
        .check_size()
        .and_then(|()| expected.check_kept(&Account::with_columns(id, fields.iter())))
        .map_err(Refused::Invalid)
}

fn check_parent(books: &mut Statements, id: &str, parent: &str) -> Result<(), Refused> {
    let invalid = |problem: &str| Err(Refused::Invalid(problem.to_owned()));
    let (mut levels, mut next) = (1, Some(parent.to_owned()));
    while let Some(name) = next.filter(|_| levels <= Account::MOST_LEVELS) {
        next = match existing(books, &name) {
            _ if name == id => return invalid("that parent would make a circle: the account would be above itself"),
            Ok(ancestor) => ancestor.parent.filter(|parent| *parent != name),
            Err(Refused::Unknown(_)) if levels == 1 => return invalid("parent names no account; make that one first"),
            // A file may have named a parent that has no row.
            Err(Refused::Unknown(_)) => break,
            Err(error) => return Err(error),
        };
        levels += 1;
    }
    if levels + books.levels_below(id, Account::MOST_LEVELS - 1)? > Account::MOST_LEVELS {
        return invalid("that parent would make more than four levels of accounts");
    }
    Ok(())
}
