//! The part of bookkeeping that all threads share, and what is entered on a tab without a call to the store.

use std::borrow::Cow;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;

use super::database::Database;
use super::granted::GrantedRules;
use super::slip::Run;
use super::tab::run_of;
use super::tabs::Tabs;
use super::unsettled::Unsettled;
use crate::books::{Books, BooksSettings, Folios, GrantedRule, Outbox};
use crate::counters::clock::WallClock;
use crate::counters::memory::MemoryStore;
use crate::counters::outage::RedisStore;
use crate::counters::stamp::Stamp;
use crate::counters::{CounterUpdate, Operation};
use crate::policy::algorithm::{DAY, Millis};
use crate::policy::{Source, Standing, Tier};

/// Where lasting state is kept, besides Redis.
#[derive(Clone)]
pub struct Keepers {
    pub folios: Option<Arc<dyn Folios>>,
    pub outbox: Arc<dyn Outbox>,
}

impl Keepers {
    pub fn of(books: &Books) -> Self {
        Self { folios: books.folios(), outbox: books.outbox() }
    }
}

/// Nothing is kept.
impl Default for Keepers {
    fn default() -> Self {
        Self::of(&Books::new(&BooksSettings::default(), false, 1, Duration::ZERO))
    }
}

/// Amounts under one rule that no receipt had.
#[derive(Default)]
pub struct LateUsage<'a> {
    /// As the charges had it.
    pub note: &'a str,
    pub time: Millis,
    pub rule: &'a str,
    pub units: u64,
    pub credits: u64,
    pub overage: u64,
    pub is_money: bool,
    /// Of a request whose ending is known only now.
    pub status: Option<u16>,
}

type LateUsageReader = Box<dyn Fn(LateUsage) + Send + Sync>;

pub struct Bookkeeping {
    pub(super) memory: Arc<MemoryStore>,
    pub(in crate::counters) redis: Option<Arc<RedisStore>>,
    pub clock: WallClock,
    pub(super) tabs: Tabs,
    pub(super) database: Option<Database>,
    pub(super) outbox: Arc<dyn Outbox>,
    /// Whoever posts slips has this.
    pub(super) posting: tokio::sync::Mutex<()>,
    /// Whoever writes slips to the outbox has this, so that none is written after it was deleted.
    pub(super) saving: tokio::sync::Mutex<()>,
    /// The IDs of slips that have been posted, and that the outbox still has.
    pub(super) obsolete: Mutex<Vec<Vec<u8>>>,
    /// When the database was last seen to be down.
    pub(super) database_was_down: AtomicU64,
    pub granted: GrantedRules,
    pub unsettled: Unsettled,
    pub late_usage: OnceLock<LateUsageReader>,
}

impl Bookkeeping {
    pub(in crate::counters) fn new(
        memory: Arc<MemoryStore>,
        redis: Option<Arc<RedisStore>>,
        clock: WallClock,
        keepers: Keepers,
        max_keys: usize,
    ) -> Self {
        Self {
            database: keepers.folios.map(|folios| Database::new(folios, redis.is_none().then(|| clock.clone()))),
            memory,
            redis,
            clock,
            tabs: Tabs::new(max_keys),
            unsettled: Unsettled::new(keepers.outbox.clone(), max_keys),
            outbox: keepers.outbox,
            posting: Default::default(),
            saving: Default::default(),
            obsolete: Mutex::default(),
            database_was_down: 0.into(),
            granted: GrantedRules::default(),
            late_usage: OnceLock::new(),
        }
    }

    pub fn has_database(&self) -> bool {
        self.database.is_some()
    }

    pub fn is_database_down(&self) -> bool {
        self.database.as_ref().is_some_and(|database| !database.folios.is_up())
    }

    /// How many counters have charges that are overdue for the books.
    pub fn unbooked(&self) -> u64 {
        self.tabs.overdue.load(Relaxed)
    }

    /// False if the memory store is all that there is.
    pub fn is_kept(&self) -> bool {
        self.redis.is_some() || self.has_database()
    }

    pub fn is_booked(&self, tier: &Tier) -> bool {
        // Only credits can pay under a limit of 0, so until it is known better, such a rule is taken to have some.
        let may_be_prepaid = !self.granted.is_known.load(Relaxed) && tier.allowance.capacity() == 0;
        let has_credits = (may_be_prepaid || self.granted.contains(&tier.stored_as)) && !tier.is_concurrency();
        (tier.is_lasting() || has_credits) && self.is_kept() && !self.is_apart(tier)
    }

    /// Whether it is counted in this process though there is a Redis.
    pub fn is_apart(&self, tier: &Tier) -> bool {
        tier.terms.is_per_gateway && self.redis.is_some()
    }

    /// As [`Self::stamped`], in place.
    pub fn stamp_all(&self, updates: &mut [CounterUpdate]) {
        updates
            .iter_mut()
            .filter(|it| self.is_booked(&it.tier))
            .for_each(|update| update.stamp = Some(self.stamp(update)));
    }

    /// Gives each update that is booked a stamp, which has no slip yet.
    pub fn stamped<'a>(&self, updates: &'a [CounterUpdate]) -> Cow<'a, [CounterUpdate]> {
        let mut stamped = Cow::Borrowed(updates);
        for (index, update) in updates.iter().enumerate().filter(|(_, update)| self.is_booked(&update.tier)) {
            stamped.to_mut()[index].stamp = Some(self.stamp(update));
        }
        stamped
    }

    pub(super) fn stamp(&self, CounterUpdate { tier, .. }: &CounterUpdate) -> Stamp {
        let life = tier.allowance.limit().map_or(0, |limit| 2 * limit.window.length()).max(DAY);
        Stamp { tab: self.tabs.id(tier), slip: 0, life, is_copy: self.has_database(), needs_copy: false }
    }

    /// An earlier release has granted credits without noting their rules. Tells whether the database lacks any of them.
    pub fn notice_credits(&self, updates: &[CounterUpdate], standings: &[Option<Standing>]) -> bool {
        let mut has_news = false;
        for (update, standing) in updates.iter().zip(standings) {
            let rule = &update.tier.stored_as;
            if standing.is_some_and(|standing| standing.debt.is_some()) && !self.granted.contains(rule) {
                self.granted.add(GrantedRule { rule: rule.to_string(), key: String::new() });
                if self.has_database() && self.redis.is_some() {
                    self.tabs.with(update, self.clock.now(), |tab, _| tab.needs_check = true);
                    has_news = true;
                }
            }
        }
        has_news
    }

    /// Enters a cost that was served without the store. `standing` is what the share or a lease made of it.
    pub fn enter_late(&self, update: &CounterUpdate, standing: &Standing) {
        let (now, tier) = (self.clock.now(), &*update.tier);
        self.tabs.with(update, now, |tab, numbering| {
            let cost = update.cost_for(tab.has_had_grant());
            let late_beyond = match standing.source {
                _ if tier.allowance.capacity() == 0 => cost,
                Source::Share => cost.min(standing.paid_by_credits + standing.paid_by_overage),
                _ => 0,
            };
            // Of a short limit, the books know only what it has not covered.
            let late = if tier.is_lasting() { cost } else { late_beyond };
            if late > 0 {
                let run = Run { late, late_beyond, ..run_of(update, now) };
                tab.unsent_slip(update, numbering).edit().add(run, update.note.as_deref().unwrap_or_default(), false);
            }
        });
    }

    /// Leaves a lease for the next gateway to return. With a database, or under a short limit, it soon lapses by itself.
    pub fn enter_unreturned_lease(&self, update: &CounterUpdate, id: u64) {
        if update.tier.is_lasting() && !self.has_database() && self.outbox.lasts() {
            let now = self.clock.now();
            self.tabs.with(update, now, |tab, numbering| tab.unsent_slip(update, numbering).edit().leases.push(id));
        }
    }

    /// Enters the refund of what the store had charged, which it may not have heard of.
    pub fn enter_unheard_refund(&self, update: &CounterUpdate) {
        let (now, heard) = (self.clock.now(), update.heard(Operation::Refund, update.cost, (0, 0), 0));
        self.tabs.with(update, now, |tab, numbering| {
            let slip = tab.unsent_slip(update, numbering).edit();
            slip.doubt(now);
            slip.hear(heard, now);
            if self.has_database() {
                let run = Run {
                    by_limit: heard.counted,
                    credits: heard.credits,
                    expires: heard.expires,
                    ..run_of(update, now)
                };
                slip.add(run, update.note.as_deref().unwrap_or_default(), false);
            }
        });
    }

    /// Gives the share its part of what the client had left, unless it has had that since the store last answered.
    pub fn allot(&self, update: &CounterUpdate) {
        let (Some(redis), now) = (&self.redis, self.clock.now()) else { return };
        let (gateways, capacity) = (u64::from(redis.gateways.load(Relaxed)), update.tier.allowance.capacity());
        self.tabs.with(update, now, |tab, _| {
            let ((untold, spent_earlier), is_lasting) = (tab.untold(now), update.tier.is_lasting());
            // A client that is not known has what is left of the whole share.
            if std::mem::replace(&mut tab.is_allotted, true) || (tab.known.is_none() && untold == 0) {
                return;
            }
            let known = tab.known.unwrap_or_default();
            let left = if is_lasting { capacity.saturating_sub(known.used(now)) } else { 0 };
            let room = left.div_ceil(gateways);
            // A request that the whole balance covers passes, even if a part of it would not.
            let part = |credits: u64| credits.div_ceil(gateways).max(credits.min(update.need()));
            let credits =
                known.credits.map(|credits| part(credits).saturating_sub(spent_earlier + untold.saturating_sub(room)));
            self.memory.allot(update, redis.share(), is_lasting.then(|| room.saturating_sub(untold)), credits, now);
        });
    }

    pub fn report(&self, usage: LateUsage) {
        if let Some(read) = self.late_usage.get().filter(|_| !usage.note.is_empty()) {
            read(usage);
        }
    }
}
