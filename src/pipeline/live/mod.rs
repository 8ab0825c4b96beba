//! The settings and rules that are in force, and how an edit on disk replaces them.

mod catalogue;
mod changes;
mod key_sets;
mod reload;
mod snapshot;
mod stranded;
mod watcher;

pub use self::catalogue::CatalogueUpkeep;
pub use self::key_sets::KeySets;
pub use self::reload::Reloader;
pub use self::snapshot::{Live, Snapshot, SnapshotError};
pub use self::stranded::stranded_credits;
