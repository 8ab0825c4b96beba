//! The accounts and keys as gateways follow them: all that has changed since a bookmark.

use crate::books::sql::{Connection, Fault, Row};
use crate::policy::algorithm::Millis;

pub const PAGE: usize = 5_000;

/// How far a follower has read. The default is the start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bookmark {
    /// The latest change that the database had then.
    pub(in crate::books) seen: u64,
    pub(in crate::books) read: u64,
}

impl Bookmark {
    pub fn latest_change(self) -> u64 {
        self.seen
    }
}

/// An account or a key as it is now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FeedEntry {
    /// The hash, if it is a key.
    pub key: Option<Vec<u8>>,
    pub account: String,
    pub parent: Option<String>,
    /// `None` for an account that is deleted.
    pub fields: Option<String>,
    pub ends: Option<Millis>,
}

#[derive(Default)]
pub struct FeedPage {
    /// The database is not the one that the bookmark is from, so all that came before is void.
    pub starts_over: bool,
    pub entries: Vec<FeedEntry>,
    pub next: Bookmark,
    pub is_last: bool,
}

pub fn read(db: &mut dyn Connection, bookmark: Bookmark) -> Result<FeedPage, Fault> {
    let sql = "SELECT (SELECT max(change) FROM penstock_account_changes),
                      (SELECT change FROM penstock_account_changes WHERE change = $1)";
    let mut row =
        db.query(sql, &[bookmark.seen.into()])?.pop().ok_or_else(|| Fault::Failed("a row is missing".into()))?;
    let (seen, found) = (row.take::<Option<u64>>()?.unwrap_or(0), row.take::<Option<u64>>()?.unwrap_or(0));
    let starts_over = found != bookmark.seen;
    let mut read = if starts_over { 0 } else { bookmark.read };

    let sql = "
        SELECT * FROM (
            SELECT change, CAST(NULL AS {bytes}), id, parent, fields, CAST(NULL AS BIGINT) AS one, CAST(NULL AS BIGINT) AS two
            FROM penstock_accounts WHERE change > $1 ORDER BY change LIMIT $2
        ) AS accounts UNION ALL SELECT * FROM (
            SELECT change, sha256, account, NULL, fields, CASE WHEN revoked IS NULL THEN expires ELSE 0 END, grace_ends
            FROM penstock_keys WHERE change > $1 ORDER BY change LIMIT $2
        ) AS keys ORDER BY 1 LIMIT $2";
    let rows = if read < seen { db.query(sql, &[read.into(), PAGE.into()])? } else { Vec::new() };
    let entry = |mut row: Row| {
        read = row.take()?;
        let (key, account, parent, fields) = (row.take()?, row.take()?, row.take()?, row.take()?);
        let ends = [row.take::<Option<Millis>>()?, row.take()?].into_iter().flatten().min();
        Ok(FeedEntry { key, account, parent, fields, ends })
    };
    let entries: Vec<_> = rows.into_iter().map(entry).collect::<Result<_, Fault>>()?;
    let is_last = entries.len() < PAGE;
    Ok(FeedPage {
        starts_over,
        entries,
        next: Bookmark { seen, read: if is_last { read.max(seen) } else { read } },
        is_last,
    })
}
