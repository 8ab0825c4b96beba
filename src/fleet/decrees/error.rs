//! Why decrees could not be read or changed.

use crate::books::BooksError;
use crate::counters::Unavailable;

/// A change that fails so may have been made.
#[derive(Debug, thiserror::Error)]
pub enum Unreachable {
    #[error(transparent)]
    Redis(#[from] Unavailable),
    #[error("Bans and overrides are in the database, which is unavailable ({0}).")]
    Database(#[from] BooksError),
}

#[derive(Debug)]
pub enum NotDecreed {
    Unreachable(Unreachable),
    TooMany,
}

impl From<Unreachable> for NotDecreed {
    fn from(cause: Unreachable) -> Self {
        Self::Unreachable(cause)
    }
}
