//! A gateway's books, from its start to its stop.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::BooksError;
use super::accounts::AccountBook;
use super::database::Database;
use super::decrees::DecreeBook;
use super::folios::Folios;
use super::health::{DatabaseStatus, Health};
use super::history::HistoryBook;
use super::outbox::Outbox;
use super::outbox_slot::{DATA_ADVICE, NoOutbox, SlotOutbox};
use super::session::Shared;
use super::settings::{BooksSettings, DatabaseUrl};
use super::tables::decrees::DecreeKind;

const FILE_IN_DATA: &str = "books.db";
const OWN_HISTORY: &str = "history.db";
const MIRROR: &str = "accounts.db";
const DATABASE_ADVICE: &str = "name a file that can with --database";

pub struct Books {
    database: Option<Arc<Database>>,
    /// With Redis alone, a file in `data` that has nothing but the history.
    own_history: Option<Arc<Database>>,
    data: Option<PathBuf>,
    /// Whether `database` is the one that the settings name.
    is_named: bool,
    outbox: Arc<SlotOutbox>,
    has_redis: bool,
    patience: Duration,
}

impl Books {
    /// Touches nothing. `patience` is how long a start waits for another gateway to leave the books.
    pub fn new(settings: &BooksSettings, has_redis: bool, max_keys: usize, patience: Duration) -> Arc<Self> {
        let is_named = settings.database.is_some();
        let in_data = |name| settings.data.as_ref().map(|data| DatabaseUrl::Sqlite(data.join(name)));
        let at = |url| database_at(url, is_named, !has_redis, max_keys as u64);
        let database = settings.database.clone().or(in_data(FILE_IN_DATA).filter(|_| !has_redis)).map(at);
        Arc::new(Self {
            own_history: in_data(OWN_HISTORY).filter(|_| database.is_none()).map(at),
            data: settings.data.clone(),
            database,
            is_named,
            outbox: SlotOutbox::new(settings.data.clone()).into(),
            has_redis,
            patience,
        })
    }

    /// For a command, which works beside a gateway that has the books. Only with `may_create` is a file made.
    pub async fn visit<E: From<BooksError>>(
        settings: &BooksSettings,
        may_create: bool,
        work: impl AsyncFnOnce(&AccountBook) -> Result<(), E>,
    ) -> Result<(), E> {
        let book = Self::open_for_visit(settings, may_create).await?;
        let outcome = work(&book).await;
        book.close().await;
        outcome
    }

    async fn open_for_visit(settings: &BooksSettings, may_create: bool) -> Result<AccountBook, BooksError> {
        let in_data = settings.data.as_ref().map(|data| DatabaseUrl::Sqlite(data.join(FILE_IN_DATA)));
        let url = settings.database.clone().or(in_data);
        let url =
            url.ok_or_else(|| BooksError("there are no books, since data is none; set data or database".into()))?;
        let database = database_at(url, settings.database.is_some(), false, u64::MAX);
        if !may_create && !database.exists() {
            return Err(BooksError(format!(
                "there are no books at {}; name them with --config, --data or --database",
                database.url()
            )));
        }
        database.open(Duration::ZERO).await?;
        Ok(AccountBook(database))
    }

    pub fn accounts(&self) -> Option<AccountBook> {
        self.database.clone().map(AccountBook)
    }

    /// Where a [`super::Mirror`] belongs, if the database is on a server.
    pub fn mirror(&self) -> Option<PathBuf> {
        let is_remote = matches!(self.database.as_ref()?.url(), DatabaseUrl::Postgres(_));
        self.data.as_ref().filter(|_| is_remote).map(|data| data.join(MIRROR))
    }

    /// `None` with neither `data` nor `database`.
    pub async fn open_history(&self) -> Result<Option<HistoryBook>, BooksError> {
        let Some(database) = self.database.as_ref().or(self.own_history.as_ref()) else { return Ok(None) };
        database.open(self.patience).await?;
        Ok(Some(HistoryBook { database: database.clone(), is_of_fleet: self.database.is_some() }))
    }

    pub fn folios(&self) -> Option<Arc<dyn Folios>> {
        self.database.clone().map(|database| database as _)
    }

    pub fn decrees(&self, kind: DecreeKind) -> Option<DecreeBook> {
        self.database.clone().map(|database| DecreeBook { database, kind })
    }

    pub fn outbox(&self) -> Arc<dyn Outbox> {
        self.outbox.clone()
    }

    /// Opens what is named, exists or is `needed` by a rule. Anything else is made by the first write to it.
    /// It may be called again when the rules change.
    pub async fn start(&self, needed: bool) -> Result<(), BooksError> {
        self.refuse_emptied_file()?;
        // The database comes first: the gateway that it waits for leaves its outbox to this one.
        if let Some(database) = self.database.as_ref().filter(|it| self.is_named || needed || it.exists()) {
            database.open(self.patience).await?;
        }
        match self.outbox.open(needed).await {
            Err(NoOutbox::Unwritable(error)) if self.has_redis || !needed => {
                tracing::warn!(%error, "what this gateway can't send will end with it");
                Ok(())
            }
            Err(NoOutbox::Unwritable(error) | NoOutbox::Unfit(error)) => Err(error),
            Ok(()) => Ok(()),
        }
    }

    /// SQLite takes a file of no or one byte for a new database. Beside an outbox it is not, since the books are made first.
    fn refuse_emptied_file(&self) -> Result<(), BooksError> {
        let Some(url @ DatabaseUrl::Sqlite(path)) = self.database.as_ref().map(|database| database.url()) else {
            return Ok(());
        };
        let is_cut = |length| length == 1 || (length == 0 && !self.is_named && self.outbox.exists());
        if self.status().is_none() && path.metadata().is_ok_and(|file| is_cut(file.len())) {
            let advice = "restore a backup, or move it away to start afresh";
            return Err(BooksError(format!("the database {url}: the file is damaged (it is empty); {advice}")));
        }
        Ok(())
    }

    /// None if there is no database, or not yet.
    pub fn status(&self) -> Option<DatabaseStatus> {
        self.database.as_ref()?.status()
    }

    /// Finishes the work that was asked for, and lets the next gateway in.
    pub async fn close(&self) {
        self.outbox.close().await;
        if let Some(database) = self.database.as_ref().or(self.own_history.as_ref()) {
            database.close().await;
        }
    }
}

fn database_at(url: DatabaseUrl, is_named: bool, is_exclusive: bool, most_ranked: u64) -> Arc<Database> {
    let (health, advice) = (Health::new(url.to_string()), if is_named { DATABASE_ADVICE } else { DATA_ADVICE });
    Arc::new(Database::new(Shared { health, url, is_exclusive, most_ranked, advice, is_migrated: false.into() }))
}
