//! Each client's latest refusal, for a day: this gateway's in memory, and all gateways' in Redis.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use redis::cmd;

use super::entry::{ClientKind, Clue, RecentRefusal};
use crate::counters::Unavailable;
use crate::fleet::link::{Link, json};
use crate::policy::algorithm::{DAY, Millis};

/// A repeat is filed again after this long. Meanwhile the recent refusals have it.
const REFILE_AFTER: Millis = 10_000;

/// Of one kind of client.
pub(super) struct Archive {
    name: &'static str,
    most: usize,
    /// Keeps a flood from many clients off Redis. The rest wait for their turn.
    most_per_send: usize,
    local: Mutex<Local>,
}

#[derive(Default)]
struct Local {
    latest: HashMap<String, Arc<RecentRefusal>>,
    unsent: HashSet<String>,
}

impl Archive {
    pub fn new(kind: ClientKind) -> Self {
        let (name, most, most_per_send) = match kind {
            ClientKind::Account => ("accounts", 20_000, 400),
            ClientKind::Named => ("named", 8_000, 200),
            ClientKind::Address => ("addresses", 8_000, 100),
        };
        Self { name, most, most_per_send, local: Mutex::default() }
    }

    pub fn file(&self, clue: Clue, refusal: &Arc<RecentRefusal>, is_shared: bool) {
        let Local { latest, unsent } = &mut *self.local.lock();
        let stands = |filed: &Arc<RecentRefusal>| {
            let is_repeat =
                (filed.sameness(), filed.cost, filed.tier) == (refusal.sameness(), refusal.cost, refusal.tier);
            filed.time > refusal.time || (is_repeat && refusal.time < filed.time + REFILE_AFTER)
        };
        if latest.get(&clue.text).is_some_and(stands) {
            return;
        }
        if latest.len() >= self.most {
            let (mut entries, kept) = (Vec::from_iter(latest.drain()), self.most / 8 * 7);
            entries.select_nth_unstable_by_key(kept, |(_, refusal)| Reverse(refusal.time));
            latest.extend(entries.into_iter().take(kept));
            unsent.retain(|clue| latest.contains_key(clue));
        }
        unsent.extend(is_shared.then(|| clue.text.clone()));
        latest.insert(clue.text, refusal.clone());
    }

    pub fn own(&self, clue: &Clue) -> Option<RecentRefusal> {
        self.local.lock().latest.get(&clue.text).map(|refusal| RecentRefusal::clone(refusal))
    }

    pub async fn of_fleet(&self, link: &Link, clue: &Clue) -> Result<Option<RecentRefusal>, Unavailable> {
        let [key, _] = self.keys(link);
        let found: Vec<Option<Vec<u8>>> = link.query(&key, cmd("HMGET").arg(&key).arg(&clue.text).take()).await?;
        Ok(found.iter().flatten().find_map(|json| serde_json::from_slice(json).ok()))
    }

    /// What Redis does not take is tried again next time.
    pub async fn send(&self, link: &Link, now: Millis) -> Result<(), Unavailable> {
        let batch: Vec<_> = {
            let Local { latest, unsent } = &*self.local.lock();
            unsent
                .iter()
                .take(self.most_per_send)
                .filter_map(|clue| Some((clue.clone(), latest.get(clue)?.clone())))
                .collect()
        };
        if batch.is_empty() {
            return Ok(());
        }
        let (keys, mut filing) = (self.keys(link), cmd("EVAL"));
        filing
            .arg(include_str!("file.lua"))
            .arg(2)
            .arg(&keys)
            .arg(self.most)
            .arg(now.saturating_sub(DAY))
            .arg(DAY / 1000);
        for (clue, refusal) in &batch {
            filing.arg(clue).arg(refusal.time).arg(json(&**refusal));
        }
        link.query::<()>(&keys[0], filing).await?;
        let mut local = self.local.lock();
        batch.iter().for_each(|(clue, _)| _ = local.unsent.remove(clue));
        Ok(())
    }

    fn keys(&self, link: &Link) -> [String; 2] {
        ["", ":times"].map(|suffix| link.key(&format!("{{refusals}}:{}{suffix}", self.name)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_oldest_go_first_and_an_earlier_refusal_replaces_no_later_one() {
        let (archive, clue) = (Archive::new(ClientKind::Address), |number: u64| Clue::new("ip", &number.to_string()));
        let at = |time: u64| {
            let fields = json!({"time": time, "count": 1, "gateway": "a", "shadow": false, "reason": "", "request": "", "key_parts": []});
            Arc::new(serde_json::from_value::<RecentRefusal>(fields).unwrap())
        };
        (0..20_000).for_each(|number| archive.file(clue(number), &at(number), true));
        archive.file(clue(19_999), &at(5), true);
        assert!((13_000..20_000).all(|number| archive.own(&clue(number)).unwrap().time == number));
        let local = archive.local.lock();
        assert!(local.latest.len() <= 8_000 && local.unsent.len() == local.latest.len());
    }
}
