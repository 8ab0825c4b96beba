//! Where lasting state is kept: the database, and the outbox in `data`.
//!
//! This module stores, and decides nothing. What a folio or an outbox item means is up to the module that writes it.
//!
//! `sql` makes SQLite and PostgreSQL look alike, and `tables` has the schema and the statements, written once for both.
//! All of that blocks, so it runs on a `Lane`, which is a thread with one connection.

mod accounts;
mod copy;
mod database;
mod decrees;
mod folios;
mod handle;
mod health;
mod history;
mod lane;
mod mirror;
mod outbox;
mod outbox_slot;
mod session;
mod settings;
mod sql;
mod tables;
#[cfg(test)]
mod tests;

pub use self::accounts::AccountBook;
pub use self::copy::copy;
pub use self::decrees::DecreeBook;
pub use self::folios::*;
pub use self::handle::Books;
pub use self::history::HistoryBook;
pub use self::mirror::Mirror;
pub use self::outbox::*;
pub use self::settings::{BooksSettings, DatabaseUrl};
pub use self::tables::accounts::{AccountEditor, StoredAccount, StoredKey};
pub use self::tables::decrees::{DecreeKind, StoredDecree};
pub use self::tables::feed::{Bookmark, FeedEntry};
pub use self::tables::history::{HistoryRow, HistorySubject, QUARTER_HOUR};
pub use self::tables::statements::Statements;

use futures_util::future::BoxFuture;

/// Always comes within a bounded time. Work that has begun goes on even if this is dropped.
pub type Answer<'a, T> = BoxFuture<'a, Result<T, BooksError>>;

/// A change that fails may have been made. The text names the file or server and the cause, and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BooksError(pub String);
