//! The books on real databases. What `on_both_databases!` lists runs on SQLite and on PostgreSQL.

mod decrees;
mod folios;
mod opening;
mod outages;
mod outbox;
mod urls;

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::time::{sleep, timeout};

use super::sql::{Connection, Postgres, Sqlite};
use super::*;
use crate::policy::ClientId;
use crate::test_servers::postgres_server::PostgresServer;

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_KEYS: usize = 100;

/// Makes the tests `NAME::sqlite` and `NAME::postgres` of `async fn NAME(place: Place)`.
macro_rules! on_both_databases {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            #[tokio::test]
            async fn sqlite() {
                super::$name(super::Place::sqlite()).await;
            }

            #[tokio::test]
            async fn postgres() {
                super::$name(super::Place::postgres(super::PostgresServer::start())).await;
            }
        }
    )+};
}
use on_both_databases;

/// An empty database, and a `data` that does not exist yet.
struct Place {
    settings: BooksSettings,
    server: Option<PostgresServer>,
    folder: TempDir,
}

impl Place {
    fn in_data() -> Self {
        let folder = TempDir::new().unwrap();
        Self {
            settings: BooksSettings { data: Some(folder.path().join("data")), database: None },
            server: None,
            folder,
        }
    }

    fn sqlite() -> Self {
        let mut place = Self::in_data();
        place.settings.database = Some(DatabaseUrl::Sqlite(place.folder.path().join("named.db")));
        place
    }

    fn postgres(server: PostgresServer) -> Self {
        let mut place = Self::in_data();
        place.settings.database = Some(server.url().parse().unwrap());
        place.server = Some(server);
        place
    }

    fn server(&self) -> &PostgresServer {
        self.server.as_ref().unwrap()
    }

    /// The books of a gateway without Redis, not yet started.
    fn alone(&self, patience: Duration) -> Arc<Books> {
        Books::new(&self.settings, false, MAX_KEYS, patience)
    }

    /// The books of one more gateway with Redis.
    async fn open(&self) -> (Arc<Books>, Arc<dyn Folios>) {
        let books = Books::new(&self.settings, true, MAX_KEYS, Duration::ZERO);
        books.start(true).await.unwrap();
        (books.clone(), books.folios().unwrap())
    }

    /// Works on the database as another program would.
    async fn directly<T: Send + 'static>(&self, work: impl FnOnce(&mut dyn Connection) -> T + Send + 'static) -> T {
        let url = self.settings.database.clone().unwrap();
        let work = move || match url {
            DatabaseUrl::Sqlite(path) => work(&mut Sqlite::create(&path).unwrap()),
            DatabaseUrl::Postgres(url) => work(&mut Postgres::connect(&url, PATIENCE).unwrap()),
        };
        tokio::task::spawn_blocking(work).await.unwrap()
    }

    async fn count(&self, rows: &'static str) -> u64 {
        self.directly(move |db| db.value(&format!("SELECT count(*) FROM {rows}"), &[]).unwrap()).await
    }
}

fn key(rule: &str, client: u128) -> FolioKey {
    FolioKey { rule: rule.into(), client: ClientId(client.to_be_bytes()) }
}

fn folio(key: FolioKey, content: &str) -> StoredFolio {
    StoredFolio { key, content: content.into(), ends: None, rank: None }
}

async fn put(books: &dyn Folios, folios: Vec<StoredFolio>) -> Result<(), BooksError> {
    let keys = folios.iter().map(|folio| folio.key.clone()).collect();
    books.change(keys, vec![], Box::new(|_| Written { folios, ..Written::default() })).await
}

async fn content(books: &dyn Folios, key: FolioKey) -> Option<String> {
    books.read(key).await.unwrap().1.map(|content| String::from_utf8(content).unwrap())
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(PATIENCE, wait).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"));
}

#[track_caller]
fn assert_says<T: std::fmt::Debug>(result: Result<T, BooksError>, parts: &[&str]) {
    let BooksError(said) = result.unwrap_err();
    assert!(parts.iter().all(|part| said.contains(part)) && !said.contains("s3cret"), "{said}");
}
