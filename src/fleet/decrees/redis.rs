//! The keys of one kind of decree in Redis. All have one hash tag, so that a Cluster keeps them together.

use std::sync::Arc;

use redis::{Cmd, FromRedisValue, cmd};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::table::{Decree, DecreeTable, MOST_DECREES};
use crate::books::DecreeKind;
use crate::counters::Unavailable;
use crate::fleet::link::{Link, json};
use crate::policy::algorithm::Millis;

/// In seconds. Longer than any decree.
const INDEX_LASTS: u64 = 367 * 86_400;
const BY_HAND: &str = "by-hand";

/// Changes with every decree that is made or lifted.
pub(super) type Version = Option<Vec<u8>>;

#[derive(Clone)]
pub struct Shelf {
    link: Link,
    kind: &'static str,
}

impl Shelf {
    /// None without Redis.
    pub fn new(link: &Link, kind: DecreeKind) -> Option<Self> {
        link.has_redis().then(|| Self { link: link.clone(), kind: kind.name() })
    }

    pub(super) async fn version(&self) -> Result<Version, Unavailable> {
        Ok(self.query::<Vec<Version>>(cmd("MGET").arg(self.key("version"))).await?.pop().flatten())
    }

    /// Only those that differ from the `known` are fetched, and one that can't be read is left out.
    pub(super) async fn read<D: Decree>(
        &self,
        known: &DecreeTable<D>,
        now: Millis,
    ) -> Result<Vec<Arc<D>>, Unavailable> {
        let index: Vec<(String, f64)> = self.query(self.running(BY_HAND, now).arg("WITHSCORES")).await?;
        let (mut decrees, mut missing) = (Vec::new(), Vec::new());
        for (target, ends) in index {
            match known.get(&target).filter(|decree| decree.ends() == ends as Millis) {
                Some(decree) => decrees.push(decree.clone()),
                None => missing.push(self.key_of(&target)),
            }
        }
        if !missing.is_empty() {
            let fetched: Vec<Option<Vec<u8>>> = self.query(cmd("MGET").arg(missing)).await?;
            decrees.extend(fetched.iter().flatten().filter_map(|json| serde_json::from_slice(json).ok()).map(Arc::new));
        }
        Ok(decrees)
    }

    /// One that has ended lifts the one on its target. Returns whether there was room.
    pub(super) async fn put(&self, decree: &impl Decree, now: Millis, version: &str) -> Result<bool, Unavailable> {
        let target = decree.target();
        let mut change = change_index(&[self.key(BY_HAND), self.key("version"), self.key_of(&target)], now);
        self.query(change.arg(target).arg(decree.ends()).arg(version).arg(json(decree))).await
    }

    pub(super) async fn set_version(&self, version: &str) -> Result<(), Unavailable> {
        self.query(cmd("SETEX").arg(self.key("version")).arg(INDEX_LASTS).arg(version)).await
    }

    /// Adds to a list beside the decrees. Each note is there until its time.
    pub async fn add_notes(
        &self,
        list: &str,
        notes: impl Iterator<Item = (impl Serialize, &Millis)>,
        now: Millis,
    ) -> Result<(), Unavailable> {
        let pairs: Vec<_> = notes.map(|(note, ends)| (json(&note), ends)).collect();
        for pairs in pairs.chunks(500) {
            self.query::<u64>(change_index(&[self.key(list)], now).arg(pairs)).await?;
        }
        Ok(())
    }

    pub async fn notes<T: DeserializeOwned>(&self, list: &str, now: Millis) -> Result<Vec<T>, Unavailable> {
        let members: Vec<Vec<u8>> = self.query(&mut self.running(list, now)).await?;
        Ok(members.iter().filter_map(|json| serde_json::from_slice(json).ok()).collect())
    }

    /// Asks an index for the members that have not ended.
    fn running(&self, index: &str, now: Millis) -> Cmd {
        cmd("ZRANGEBYSCORE").arg(self.key(index)).arg(now + 1).arg("+inf").take()
    }

    fn key(&self, name: &str) -> String {
        self.link.key(&format!("{{{}s}}:{name}", self.kind))
    }

    fn key_of(&self, target: &str) -> String {
        self.key(&format!("{}:{target}", self.kind))
    }

    async fn query<T: FromRedisValue>(&self, command: &mut Cmd) -> Result<T, Unavailable> {
        self.link.query(&self.key("version"), command.take()).await
    }
}

fn change_index(keys: &[String], now: Millis) -> Cmd {
    cmd("EVAL")
        .arg(include_str!("index.lua"))
        .arg(keys.len())
        .arg(keys)
        .arg(now)
        .arg(MOST_DECREES)
        .arg(INDEX_LASTS)
        .take()
}
