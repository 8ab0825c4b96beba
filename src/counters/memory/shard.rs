//! The records of some of the clients, within a bound, and what to forget when that is reached.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::purse::{MadeClaim, Purse};
use crate::counters::credits::{GRANT_ID_LASTS, Grant, Granted};
use crate::counters::record_map::RecordMap;
use crate::policy::RecordId;
use crate::policy::algorithm::{Counter, Millis};

/// How many records compete for an eviction.
const CANDIDATES: usize = 16;
/// Expired counters stay this long, so that those of busy clients are not dropped and made again all the time.
const LINGER: Millis = 1_000;
/// Holds, the IDs of grants and credits that only this store has are never evicted. Each kind of record that is not a
/// counter or a ban may grow to the shard's bound, or to this.
const ROOM_FOR_KEPT: usize = 100_000;
/// The same for purses that the database can bring back.
const ROOM_FOR_COPIES: usize = 4_096;

pub(super) struct Shard {
    counters: RecordMap<StoredCounter>,
    /// When each ends.
    bans: RecordMap<Millis>,
    holds: HashMap<RecordId, HoldSet>,
    hold_count: usize,
    pub leases: HashMap<RecordId, Vec<StoredLease>>,
    purses: RecordMap<Purse>,
    claims: RecordMap<MadeClaim>,
    /// Until when each is remembered.
    grant_ids: HashMap<RecordId, Millis>,
    /// The bound on counters and bans together.
    most_records: usize,
    pub evictions: u64,
}

pub(super) struct StoredCounter {
    pub counter: Counter,
    pub expires: Millis,
    pub priority: Priority,
    /// The database has it too, so nothing is lost with it.
    pub is_copy: bool,
}

impl StoredCounter {
    pub fn new(counter: Counter) -> Self {
        Self { counter, expires: 0, priority: Priority::default(), is_copy: false }
    }
}

#[derive(Default)]
pub(super) struct StoredLease {
    pub id: u64,
    pub settled: u64,
    pub amount: u64,
    /// When its gateway is overdue, and when it lapses.
    pub due: Millis,
    pub ends: Millis,
    pub is_recalled: bool,
}

/// The counter with the lowest is evicted first. It orders by whether a counter is an account's quota, by how full it
/// is, and then by its last use.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Priority(u64);

impl Priority {
    const FULL: u64 = 1_000;

    pub fn charged(used: u64, capacity: u64, now: Millis) -> Self {
        Self((used.min(capacity) * Self::FULL / capacity.max(1)) << 48 | now)
    }

    pub fn refused(now: Millis) -> Self {
        Self((Self::FULL + 1) << 48 | now)
    }

    /// Such a counter goes only when there are hardly any others.
    pub fn of_account(self, is_accounts_quota: bool) -> Self {
        Self(self.0 | u64::from(is_accounts_quota) << 63)
    }
}

impl Shard {
    pub fn new(most_records: usize) -> Self {
        Self {
            counters: RecordMap::new(),
            bans: RecordMap::new(),
            holds: HashMap::default(),
            hold_count: 0,
            leases: HashMap::default(),
            purses: RecordMap::new(),
            claims: RecordMap::new(),
            grant_ids: HashMap::default(),
            most_records: most_records.clamp(1, RecordMap::<Millis>::MOST_ENTRIES),
            evictions: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.counters.len() + self.bans.len()
    }

    pub fn counter(&mut self, id: RecordId) -> Option<&mut StoredCounter> {
        self.counters.get(id)
    }

    /// The ID must be new.
    pub fn insert_counter(&mut self, id: RecordId, counter: StoredCounter, now: Millis) {
        self.make_room(now);
        self.counters.push(id, counter);
    }

    pub fn ban(&mut self, id: RecordId) -> Option<&mut Millis> {
        self.bans.get(id)
    }

    pub fn start_ban(&mut self, id: RecordId, ends: Millis, now: Millis) {
        self.bans.remove(id);
        self.make_room(now);
        self.bans.push(id, ends);
    }

    /// Forgets a counter or a ban.
    pub fn remove(&mut self, id: RecordId) {
        self.counters.remove(id);
        self.bans.remove(id);
    }

    /// Bans go only once they fill three quarters of the shard, since nothing would be limited without counters.
    fn make_room(&mut self, now: Millis) {
        if self.len() < self.most_records {
            return;
        }
        let was_live = if self.bans.len() > 3 * self.counters.len() {
            self.bans.evict(CANDIDATES, |&ends| Some(ends)).is_some_and(|ends| ends > now)
        } else {
            let priority = |stored: &StoredCounter| Some((stored.expires > now).then_some(stored.priority));
            self.counters.evict(CANDIDATES, priority).is_some_and(|stored| stored.expires > now && !stored.is_copy)
        };
        self.evictions += u64::from(was_live);
    }

    pub fn sweep(&mut self, now: Millis) {
        self.counters.retain(|stored| stored.expires + LINGER > now);
        self.bans.retain(|&ends| ends > now);
        self.purses.retain(|purse| purse.credits.has_had_grant() || purse.ends > now);
        self.claims.retain(|claim| claim.ends > now);
        self.grant_ids.retain(|_, &mut ends| ends > now);
        self.holds.retain(|_, holds| {
            holds.drop_lapsed(now);
            holds.len() > 0
        });
        self.hold_count = self.holds.values().map(HoldSet::len).sum();
    }

    /// What is held of a counter, once lapsed holds are gone.
    pub fn held(&mut self, counter: RecordId, now: Millis) -> u64 {
        if self.holds.contains_key(&counter) { self.change_holds(counter, |holds| holds.drop_lapsed(now)) } else { 0 }
    }

    pub fn is_holding(&self, counter: RecordId, hold: Hold) -> bool {
        self.holds.get(&counter).is_some_and(|holds| holds.contains(hold))
    }

    /// Returns what is held of the counter afterwards.
    pub fn change_holds(&mut self, counter: RecordId, change: impl FnOnce(&mut HoldSet)) -> u64 {
        let holds = self.holds.entry(counter).or_default();
        self.hold_count -= holds.len();
        change(holds);
        self.hold_count += holds.len();
        let total = holds.total();
        if holds.len() == 0 {
            self.holds.remove(&counter);
        }
        total
    }

    /// Only detached holds need this bound. `max_requests` bounds the others.
    pub fn has_room_for_holds(&self) -> bool {
        self.hold_count < self.most_kept()
    }

    pub fn purse(&mut self, id: RecordId) -> Option<&mut Purse> {
        self.purses.get(id)
    }

    /// Makes one if there is none, in place of one that the database can bring back if there is no room.
    pub fn make_purse(&mut self, id: RecordId) -> &mut Purse {
        if self.purses.len() >= self.most_records.max(ROOM_FOR_COPIES) && self.purses.get(id).is_none() {
            // While the database is away none is replaceable, and the slips still have what the marks do.
            let is_full = self.purses.len() >= self.most_kept();
            let may_go = |purse: &Purse| {
                purse.is_replaceable() || (is_full && purse.version.is_some() && !purse.credits.has_had_grant())
            };
            self.purses.evict(CANDIDATES, |purse| may_go(purse).then_some((purse.credits.debt, purse.ends)));
        }
        self.purses.get_or_insert_with(id, Purse::default)
    }

    pub fn claim(&mut self, id: RecordId, now: Millis) -> Option<MadeClaim> {
        self.claims.get(id).copied().filter(|claim| claim.ends > now)
    }

    pub fn make_claim(&mut self, id: RecordId, claim: MadeClaim) {
        self.claims.remove(id);
        if self.claims.len() >= self.most_kept() {
            self.claims.evict(CANDIDATES, |claim| Some(claim.ends));
        }
        self.claims.push(id, claim);
    }

    /// The twin of `redis/script/grant.lua`.
    pub fn grant(&mut self, id: RecordId, grant_id: Option<RecordId>, grant: &Grant, now: Millis) -> Granted {
        if grant_id.and_then(|id| self.grant_ids.get(&id)).is_some_and(|&ends| ends > now) {
            return Granted::Repeated(self.purse(id).map(|purse| purse.credits.balance(now)).unwrap_or_default());
        }
        let lacks_room_for_id = grant_id.is_some() && self.grant_ids.len() >= self.most_kept();
        if lacks_room_for_id || (self.purse(id).is_none() && self.purses.len() >= self.most_kept()) {
            return Granted::TooMany;
        }
        let credits = &mut self.make_purse(id).credits;
        let Some(amount) = credits.apply(grant, now) else { return Granted::TooMany };
        let balance = credits.balance(now);
        self.grant_ids.extend(grant_id.map(|id| (id, now + GRANT_ID_LASTS)));
        Granted::Applied(amount, balance)
    }

    fn most_kept(&self) -> usize {
        self.most_records.max(ROOM_FOR_KEPT)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct Hold {
    pub id: u64,
    pub amount: u64,
}

/// What requests in flight hold of one counter. The twin of `redis/script/holds.lua`.
#[derive(Default)]
pub(super) struct HoldSet {
    total: u64,
    ends: HashMap<Hold, Millis>,
    by_end: BTreeSet<(Millis, Hold)>,
}

impl HoldSet {
    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn len(&self) -> usize {
        self.ends.len()
    }

    pub fn contains(&self, hold: Hold) -> bool {
        self.ends.contains_key(&hold)
    }

    /// Takes or renews a hold.
    pub fn take(&mut self, hold: Hold, ends: Millis) {
        self.release(hold);
        self.ends.insert(hold, ends);
        self.by_end.insert((ends, hold));
        self.total = self.total.saturating_add(hold.amount);
    }

    /// Giving back what is not held does nothing.
    pub fn release(&mut self, hold: Hold) {
        if let Some(ends) = self.ends.remove(&hold) {
            self.by_end.remove(&(ends, hold));
            self.total = self.total.saturating_sub(hold.amount);
        }
    }

    pub fn drop_lapsed(&mut self, now: Millis) {
        while let Some(&(_, hold)) = self.by_end.first().filter(|(ends, _)| *ends <= now) {
            self.release(hold);
        }
    }
}
