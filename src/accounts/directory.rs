//! The accounts of a running gateway, from whichever source.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::Lookup;
use super::expectations::Expectations;
use super::file::{Contents, WatchedFile};
use super::key::{KeyDigest, admit, first_known, holds_own_key, keys_of};
use super::metrics::METRICS;
use super::register::{Register, Registrar};
use super::service::{LookupService, NoAnswer};
use crate::books::Books;
use crate::config::{AccountSettings, AccountSource, Settings};
use crate::counters::wall_clock;
use crate::policy::request::{Account, AccountFault, Facts};
use crate::policy::rules::RuleSet;
use crate::telemetry::Metrics;

const MOST_VARIANTS: usize = 10;

pub struct Directory {
    settings: AccountSettings,
    expected: Arc<Expectations>,
    source: Source,
    /// A file that fits only the new rules, until they go live.
    prepared: Mutex<Option<Contents>>,
}

#[derive(Clone)]
enum Source {
    File(Arc<WatchedFile>),
    Service(Arc<LookupService>),
    Books(Arc<Register>),
}

/// Why a key is looked up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Request,
    /// It does not count as a use of the key.
    Trial,
}

impl Directory {
    /// `None` if accounts are not set up. It shares the table or the cached answers of the `previous` one, unless the
    /// source has changed, but changes nothing for that one before [`Self::go_live`].
    pub fn open(
        settings: &Settings,
        rules: &RuleSet,
        books: &Books,
        previous: Option<&Self>,
    ) -> Result<Option<Self>, Box<dyn Error + Send + Sync>> {
        let Some(accounts) = &settings.accounts else { return Ok(None) };
        let expected = Arc::new(Expectations::of(settings, rules));
        let mut prepared = None;
        let source = match (&accounts.source, previous.map(|previous| &previous.source)) {
            (AccountSource::Books, Some(Source::Books(register))) => {
                if previous.is_some_and(|previous| !expected.spells_as(&previous.expected)) {
                    check_roll(register, &expected, Expectations::check_kept_spellings)?;
                }
                Source::Books(register.clone())
            }
            (AccountSource::Books, _) => {
                let book = books.accounts().ok_or("the accounts need a database, and that takes a restart")?;
                Source::Books(Register::new(book, books.mirror())?)
            }
            (AccountSource::File(path), Some(Source::File(file))) if file.path == *path => {
                prepared = file.prepare(&expected)?;
                Source::File(file.clone())
            }
            (AccountSource::File(path), _) => Source::File(WatchedFile::open(path, expected.clone())?),
            (AccountSource::Service(service), previous) => {
                let previous = if let Some(Source::Service(previous)) = previous { Some(&**previous) } else { None };
                Source::Service(LookupService::new((**service).clone(), expected.clone(), previous)?.into())
            }
        };
        Ok(Some(Self { settings: accounts.clone(), expected, source, prepared: prepared.into() }))
    }

    /// Reads the accounts that are in the books, which must be open.
    pub async fn load(&self) {
        let (Source::Books(register), expected) = (self.source.clone(), self.expected.clone()) else { return };
        register.load().await;
        // The rules apply all the same, as the account may be mended next.
        spawn_blocking(move || {
            check_roll(&register, &expected, Expectations::check_kept).map_err(|it| tracing::warn!("{it}"))
        });
    }

    /// Saves what is still in memory.
    pub async fn stop(&self) {
        if let Source::Books(register) = &self.source {
            register.note_uses().await;
        }
    }

    /// `None` unless the accounts are in the books.
    pub fn registrar(&self) -> Option<Registrar> {
        let Source::Books(register) = &self.source else { return None };
        Some(Registrar::of(register.clone(), self.expected.clone()))
    }

    pub fn has_cache(&self) -> bool {
        matches!(self.source, Source::Service(_))
    }

    /// Drops what a look-up service has said of the accounts that `is_meant` picks.
    pub fn forget(&self, is_meant: impl Fn(&str) -> bool) {
        if let Source::Service(service) = &self.source {
            service.forget(is_meant);
        }
    }

    /// Call it once it is certain that requests will be served with this directory.
    pub fn go_live(&self, metrics: &Metrics) {
        METRICS.show_in(metrics);
        if let Source::File(file) = &self.source {
            file.go_live(self.expected.clone(), self.prepared.lock().take());
        }
    }

    /// Sets `facts.account`. A look-up that takes past `deadline` counts as one that failed.
    pub async fn identify(&self, facts: &mut Facts<'_>, deadline: Option<Instant>, purpose: Purpose) {
        let keys = || keys_of(&self.settings, facts);
        let found = match &self.source {
            Source::File(file) => first_known(keys(), |key| Ok(file.table.load().by_key(key, wall_clock))),
            Source::Books(register) => match self.in_roll(register, facts, purpose) {
                (Err(AccountFault::UnknownKey), true) => {
                    Box::pin(self.after_catching_up(register, facts, deadline, purpose)).await
                }
                (found, _) => found,
            },
            Source::Service(service) => match service.cached(keys()) {
                Some(found) => found,
                None => Box::pin(service.look_up(keys().collect(), facts.ip_key().as_bytes(), deadline)).await,
            },
        };
        facts.account = admit(&self.settings, facts, found);
    }

    /// Also tells whether the roll has never heard of one of the keys.
    fn in_roll(&self, register: &Register, facts: &Facts, purpose: Purpose) -> (Result<Account, AccountFault>, bool) {
        let mut has_stranger = false;
        let account_of = |key: &KeyDigest| {
            let found = register.by_key(key, purpose == Purpose::Request);
            has_stranger |= found.is_none();
            Ok(found.flatten())
        };
        (first_known(keys_of(&self.settings, facts), account_of), has_stranger)
    }

    /// The key may have been made a moment ago, at another gateway.
    async fn after_catching_up(
        &self,
        register: &Register,
        facts: &Facts<'_>,
        deadline: Option<Instant>,
        purpose: Purpose,
    ) -> Result<Account, AccountFault> {
        let is_own = self.settings.key.iter().flat_map(|field| facts.values(field)).any(|value| holds_own_key(&value));
        // A token that is meant for someone else must not slow a request that needs no key.
        let may_wait = is_own || admit(&self.settings, facts, Err(AccountFault::UnknownKey)).is_err();
        let has_caught_up = may_wait && register.catch_up(deadline.map(Into::into)).await;
        match self.in_roll(register, facts, purpose) {
            (Err(_), true) if !has_caught_up && (is_own || !register.roll.read().is_whole) => {
                Err(AccountFault::Unavailable)
            }
            (found, _) => found,
        }
    }

    /// For an operator, who is to see the service's own word and not the cache.
    pub async fn find(&self, question: Lookup<'_>) -> Result<Option<Account>, NoAnswer> {
        match (&self.source, question) {
            (Source::File(file), Lookup::Key(key)) => Ok(file.table.load().by_key(key, wall_clock)),
            (Source::File(file), Lookup::Account(id)) => Ok(file.table.load().by_id(id)),
            (Source::Service(service), _) => service.ask(question).await,
            (Source::Books(register), _) => {
                let find = || match question {
                    Lookup::Key(key) => register.by_key(key, false).flatten(),
                    Lookup::Account(id) => register.roll.read().by_id(id),
                };
                if find().is_none() && !register.catch_up(None).await && !register.roll.read().is_whole {
                    return Err(NoAnswer);
                }
                Ok(find())
            }
        }
    }

    /// The name of an account in the books, in the file, or in the service's cached answers. It looks at each, on another thread.
    pub async fn search(&self, is_it: impl Fn(&str) -> bool + Send + 'static) -> Option<String> {
        let source = self.source.clone();
        let search = move || match source {
            Source::File(file) => {
                file.table.load_full().values(None).find(|(_, id)| is_it(id)).map(|(_, id)| id.to_owned())
            }
            Source::Books(register) => register.accounts().find(|it| is_it(it.id())).map(|it| it.id().to_owned()),
            Source::Service(service) => service.accounts().find(|it| is_it(it.id())).map(|it| it.id().to_owned()),
        };
        spawn_blocking(search).await.ok()?
    }

    /// It looks at each account, on another thread. A look-up service can't be asked, so there any account may have some.
    pub async fn may_have_members(&self, id: &str) -> bool {
        let (source, id) = (self.source.clone(), id.to_owned());
        let search = move || match source {
            Source::File(file) => file.table.load_full().values(Some(Account::PARENT)).any(|(_, parent)| parent == id),
            Source::Books(register) => register.accounts().any(|it| it.column(Account::PARENT) == Some(&id)),
            Source::Service(_) => true,
        };
        spawn_blocking(search).await.unwrap_or(true)
    }

    /// The different ways in which requests see an account, since its keys may have fields of their own. It looks at each
    /// key, on another thread. Of a look-up service, only the cached answers are known.
    pub async fn variants(&self, id: &str) -> Vec<Account> {
        let (source, id) = (self.source.clone(), id.to_owned());
        let distinct = move || {
            let mut variants = Vec::<Account>::new();
            let take = |account: Account| {
                if variants.len() < MOST_VARIANTS && variants.iter().all(|known| !known.columns().eq(account.columns()))
                {
                    variants.push(account);
                }
            };
            match source {
                Source::File(file) => file.table.load_full().by_each_key(&id, wall_clock()).for_each(take),
                Source::Books(register) => register.by_each_key(&id).for_each(take),
                Source::Service(service) => service.accounts().filter(|it| it.id() == id).for_each(take),
            }
            variants
        };
        spawn_blocking(distinct).await.unwrap_or_default()
    }

    /// Equal at gateways that have equal accounts. A look-up service has none.
    pub fn digest(&self) -> Option<String> {
        let digest = match &self.source {
            Source::File(file) => file.table.load().digest,
            Source::Books(register) => xxhash_rust::xxh3::xxh3_64(&register.latest_change()?.to_le_bytes()),
            Source::Service(_) => return None,
        };
        Some(format!("{digest:016x}"))
    }

    /// Changes whenever the file has been read again, whether or not it was accepted.
    pub fn readings(&self) -> u64 {
        if let Source::File(file) = &self.source { file.readings.load(Ordering::Relaxed) } else { 0 }
    }

    /// Says that the file on disk is meant, however many rows it has lost.
    pub fn confirm(&self) {
        if let Source::File(file) = &self.source {
            file.confirm();
        }
    }

    /// Why the file on disk is not the one in force.
    pub fn reload_error(&self) -> Option<Arc<String>> {
        if let Source::File(file) = &self.source { file.error.load_full() } else { None }
    }

    /// Why the look-up service's latest answer about a key was of no use.
    pub fn lookup_error(&self) -> Option<String> {
        if let Source::Service(service) = &self.source { service.last_error() } else { None }
    }
}

/// Fails with the first account that `check` does not take.
fn check_roll(
    register: &Register,
    expected: &Expectations,
    check: fn(&Expectations, &Account) -> Result<(), String>,
) -> Result<(), String> {
    let named =
        |account: &Account, problem| format!("for the account {:?}, {problem}", expected.show(None, account.id()));
    register.accounts().try_for_each(|account| check(expected, &account).map_err(|problem| named(&account, problem)))
}
