//! One worker's latest refusals. Repeats share an entry, so one client's flood pushes out nobody else's.

use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::mem;

use foldhash::HashMap;
use foldhash::fast::FixedState;

use super::entry::{ClientKind, RecentRefusal};
use super::objection::Objection;
use crate::policy::algorithm::Millis;
use crate::policy::request::Facts;

/// When it is reached, the older half goes.
const MOST_ENTRIES: usize = 1_000;
/// An entry allocates, so a worker writes only so many in a second: for each kind of new client, and then for repeats.
const WRITES_PER_SECOND: [u32; 4] = [1_000, 1_000, 300, 100];
const REPEATS: usize = ClientKind::ALL.len();
const MOST_UNFILED: usize = 5_000;

#[derive(Default)]
pub(super) struct Recent {
    entries: HashMap<u64, RecentRefusal>,
    /// Those that were written since they were last taken.
    unfiled: Vec<RecentRefusal>,
    has_news: bool,
    second: u64,
    writes: [u32; WRITES_PER_SECOND.len()],
}

impl Recent {
    /// `describe` is given the count.
    pub fn note(
        &mut self,
        objection: &Objection,
        facts: &Facts,
        now: Millis,
        describe: impl FnOnce(u64) -> RecentRefusal,
    ) {
        let client = (facts.ip_key().as_bytes(), facts.user(), facts.account().map(|account| account.id()));
        let counter = objection.charge().map(|it| it.client);
        let name = FixedState::default().hash_one((&client, objection.rule, objection.upstream(), counter));
        if self.second != now / 1000 {
            (self.second, self.writes) = (now / 1000, Default::default());
        }
        self.has_news = true;
        let (count, budget) = match (self.entries.get_mut(&name), client) {
            (Some(entry), _) => {
                let is_fresh = entry.time / 1000 == self.second;
                (entry.time, entry.count) = (now, entry.count + 1);
                if is_fresh {
                    return;
                }
                (entry.count, REPEATS)
            }
            (None, (.., Some(_))) => (1, ClientKind::Account as usize),
            (None, (_, Some(_), _)) => (1, ClientKind::Named as usize),
            (None, _) => (1, ClientKind::Address as usize),
        };
        if self.writes[budget] < WRITES_PER_SECOND[budget] {
            self.writes[budget] += 1;
            self.make_room();
            let entry = describe(count);
            if !entry.shadow && self.unfiled.len() < MOST_UNFILED {
                self.unfiled.push(entry.clone());
            }
            self.entries.insert(name, entry);
        }
    }

    /// `None` if nobody was refused since the last call.
    pub fn take_news(&mut self) -> Option<Vec<RecentRefusal>> {
        mem::take(&mut self.has_news).then(|| mem::take(&mut self.unfiled))
    }

    fn make_room(&mut self) {
        if self.entries.len() >= MOST_ENTRIES {
            let mut entries: Vec<_> = self.entries.drain().collect();
            entries.select_nth_unstable_by_key(MOST_ENTRIES / 2, |(_, entry)| Reverse(entry.time));
            self.entries.extend(entries.into_iter().take(MOST_ENTRIES / 2));
        }
    }

    /// Adds the `wanted` entries to those of other workers.
    pub fn add_to(&self, all: &mut HashMap<u64, RecentRefusal>, wanted: &impl Fn(&RecentRefusal) -> bool) {
        for (name, entry) in self.entries.iter().filter(|(_, entry)| wanted(entry)) {
            let name = name ^ u64::from(entry.shadow);
            let other = all.remove(&name);
            let count = entry.count + other.as_ref().map_or(0, |other| other.count);
            let latest = other.filter(|other| other.time > entry.time).unwrap_or_else(|| entry.clone());
            all.insert(name, RecentRefusal { count, ..latest });
        }
    }
}
