//! One thread's calls to the store. An update that is booked gets a slip, and finds the store put right for it.

use std::rc::Rc;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::task::spawn_local;
use tokio::time::{Instant, timeout_at};

use super::database::{Transaction, key_of};
use super::earlier;
use super::folio::{Earlier, Folio};
use super::shared::Bookkeeping;
use super::slip::{Slip, Split};
use super::tab::{Entry, Known, Stage};
use crate::books::{BooksError, GrantedRule};
use crate::counters::memory::Scope;
use crate::counters::redis::{Commands, FailureCause, ScriptClient, ScriptFailure, Urgency};
use crate::counters::stamp::{Detail, FolioCopy, LeaseRequest, Posting, Stamp, TabId};
use crate::counters::{CounterUpdate, HoldId, Operation};
use crate::policy::algorithm::Millis;
use crate::policy::{Few, Refusal, Standing, Standings};

/// A database that takes longer is not waited for.
const LONGEST_READ: Duration = Duration::from_secs(1);
/// A gateway that has not heard of a client for this long asks the database when Redis fails.
const LATELY: Millis = 2_000;
/// A failover can lose a grant without any call failing. So what Redis refuses, or is asked about, is checked this often.
const CHECK_REFUSED: Millis = 5_000;
const CHECK_ASKED: Millis = 1_000;
/// By then every gateway has noticed that the database is back, and has posted both of a tab's slips.
const CATCHING_UP: Millis = 4_000;

#[derive(Clone)]
pub struct Clerk {
    pub books: Arc<Bookkeeping>,
    /// None on the memory store.
    pub redis: Option<Rc<RedisClients>>,
}

pub struct RedisClients {
    pub script: Rc<ScriptClient>,
    pub commands: Commands,
}

/// Why the store could not be given its copy.
pub(super) enum NotAligned {
    Store(ScriptFailure),
    Database,
}

impl Clerk {
    pub fn new(books: Arc<Bookkeeping>) -> Self {
        let redis = books.redis.as_ref().map(|redis| RedisClients {
            script: Rc::new(ScriptClient::new(redis.servers.clone())),
            commands: Commands::new(redis.servers.clone()),
        });
        Self { books, redis: redis.map(Rc::new) }
    }

    /// The updates come from [`Bookkeeping::stamped`]. What they are charged is entered on their tabs.
    pub async fn call(
        &self,
        urgency: Urgency,
        operation: Operation,
        hold: HoldId,
        updates: &mut [CounterUpdate],
    ) -> Result<Standings, ScriptFailure> {
        let not_run = |failure: ScriptFailure| ScriptFailure::not_run(failure.cause);
        if self.redis.is_some() && self.needs_preparation(operation, updates) {
            Box::pin(self.prepare(urgency, operation, updates)).await.map_err(not_run)?;
        }
        for is_last in [false, false, true] {
            // The memory store has no fallback, and a small one may evict one update's copy for the next one's.
            let underway = Underway::begin(&self.books, operation, updates, !is_last || self.redis.is_some());
            let answer = self.send(urgency, operation, hold, underway.updates).await;
            let standings = underway.end(answer)?;
            if !standings.iter().flatten().any(|standing| standing.refusal == Some(Refusal::Unknown)) {
                return Ok(standings);
            } else if !is_last {
                let booked = updates.iter().filter(|update| update.stamp.is_some());
                Box::pin(try_join_all(booked.map(|update| self.supply(urgency, operation, update))))
                    .await
                    .map_err(not_run)?;
            }
        }
        Err(ScriptFailure::not_run(FailureCause::Books))
    }

    /// On a lasting counter, Redis is first told what the lease has served.
    pub async fn ask_about_lease(
        &self,
        urgency: Urgency,
        update: &CounterUpdate,
        request: LeaseRequest,
    ) -> Result<Standing, ScriptFailure> {
        let (blank, detail) = (CounterUpdate::on(update.tier.clone(), update.client), Detail::Lease(request));
        let mut updates = [CounterUpdate { is_account: update.is_account, detail: Some(detail.into()), ..blank }];
        self.books.stamp_all(&mut updates);
        let mut standings = self.call(urgency, Operation::Lease, HoldId::default(), &mut updates).await?;
        Ok(standings.pop().flatten().unwrap_or_default())
    }

    /// As [`Self::call`], for a decision on the memory store. False if that lacks a copy of the books, and did nothing.
    pub fn decide_in_memory(
        &self,
        hold: HoldId,
        updates: &mut [CounterUpdate],
        standings: &mut Few<Option<Standing>>,
    ) -> bool {
        let (books, now) = (&*self.books, self.books.clock.now());
        if updates.iter().all(|update| update.stamp.is_none()) {
            books.memory.apply_into(standings, Operation::Decide, hold, updates, Scope::Whole, now);
            return true;
        }
        let mut underway = Underway::begin(books, Operation::Decide, updates, true);
        books.memory.apply_into(standings, Operation::Decide, hold, underway.updates, Scope::Whole, now);
        underway.enter(standings, false);
        standings.retain(|standing| standing.is_none_or(|it| it.refusal != Some(Refusal::Unknown)));
        !standings.is_empty()
    }

    pub(super) async fn send(
        &self,
        urgency: Urgency,
        operation: Operation,
        hold: HoldId,
        updates: &[CounterUpdate],
    ) -> Result<Standings, ScriptFailure> {
        match self.redis.as_ref().filter(|_| !updates.iter().any(|update| update.tier.terms.is_per_gateway)) {
            Some(redis) => redis.script.call(urgency, operation, hold, updates).await,
            None => Ok(self.books.memory.apply(operation, hold, updates, Scope::Whole, self.books.clock.now())),
        }
    }

    pub(super) fn can_reach_store(&self, update: &CounterUpdate) -> bool {
        self.books.redis.as_ref().is_none_or(|redis| redis.servers.is_up_for(update))
    }

    pub(super) fn is_aligned(&self, update: &CounterUpdate) -> bool {
        self.books.tabs.with_existing(update.counter(), |tab| tab.aligned_in.is_some()) == Some(true)
    }

    fn outages(&self) -> u64 {
        self.books.redis.as_ref().map_or(0, |redis| redis.servers.outages())
    }

    /// Whether Redis may have lost something since it was aligned, and whether a slip has news for it.
    fn lacks(&self, operation: Operation, update: &CounterUpdate) -> (bool, bool) {
        let (now, has_database) =
            (self.books.clock.now(), self.books.database.as_ref().is_some_and(|it| it.folios.is_up()));
        self.books.tabs.with(update, now, |tab, _| {
            let is_old = tab.aligned_in != Some(self.outages())
                || (operation == Operation::Peek && tab.read_at + CHECK_ASKED <= now);
            let has_doubt =
                tab.slips.iter().any(|kept| kept.slip.has_doubt && kept.stage == Stage::Open && kept.calls == 0);
            if has_doubt {
                tab.seal();
            }
            (has_database && is_old, tab.is_stranded || tab.slips.iter().any(|kept| kept.has_news()))
        })
    }

    fn needs_preparation(&self, operation: Operation, updates: &[CounterUpdate]) -> bool {
        updates.iter().any(|update| reads_counter(operation, update) && self.lacks(operation, update) != (false, false))
    }

    /// So that a client gains nothing by returning before its tab's turn.
    async fn prepare(
        &self,
        urgency: Urgency,
        operation: Operation,
        updates: &[CounterUpdate],
    ) -> Result<(), ScriptFailure> {
        let prepare = async |update| {
            let is_old = self.lacks(operation, update).0;
            if matches!(operation, Operation::Decide | Operation::Lease)
                && (self.is_stranded(update) || (is_old && self.books_lag() && self.strand(update)))
            {
                return Err(ScriptFailure::not_run(FailureCause::Books));
            }
            if is_old && let Err(NotAligned::Store(failure)) = self.align(urgency, update).await {
                return Err(failure);
            }
            self.tell_news(urgency, update).await
        };
        try_join_all(updates.iter().filter(|update| reads_counter(operation, update)).map(prepare)).await.map(drop)
    }

    /// Whether the database may lack what gateways have charged while it was down.
    fn books_lag(&self) -> bool {
        let books = &*self.books;
        books.is_database_down() || books.clock.now() < books.database_was_down.load(Relaxed) + CATCHING_UP
    }

    fn is_stranded(&self, update: &CounterUpdate) -> bool {
        let books_lag = self.books_lag();
        self.books.tabs.with(update, self.books.clock.now(), |tab, _| {
            tab.is_stranded &= books_lag;
            tab.is_stranded
        })
    }

    /// Leaves a client to its share, if this gateway knows of usage or credits that an old folio would renew.
    fn strand(&self, update: &CounterUpdate) -> bool {
        let now = self.books.clock.now();
        let has_much_to_gain =
            |known: Known| known.credits.is_some() || (known.used(now) > 0 && update.tier.is_lasting());
        self.books.tabs.with(update, now, |tab, _| {
            tab.is_stranded |= self.redis.is_some() && tab.known.is_some_and(has_much_to_gain);
            tab.is_stranded
        })
    }

    /// Tells Redis what the tab's slips have that it has not heard.
    async fn tell_news(&self, urgency: Urgency, update: &CounterUpdate) -> Result<(), ScriptFailure> {
        let (books, now) = (&*self.books, self.books.clock.now());
        let news = books.tabs.with(update, now, |tab, _| {
            let on_tab = tab.update();
            let with_news = tab.slips.iter_mut().filter(|kept| kept.has_news());
            Vec::from_iter(with_news.map(|kept| {
                if kept.is_complete() {
                    kept.stage = Stage::Sent;
                }
                let posting = kept.slip.posting(&on_tab.tier, kept.stage == Stage::Sent, now);
                (on_tab.clone(), (kept.slip.tab, kept.slip.number), Posting { late: kept.late_to_tell(), ..posting })
            }))
        });
        for (on_tab, slip, posting) in news {
            if self.post_to_redis(urgency, on_tab, slip, posting).await?.is_some() {
                books.tabs.with_existing(update.counter(), |tab| {
                    for kept in tab.slips.iter_mut().filter(|kept| (kept.slip.tab, kept.slip.number) == slip) {
                        (kept.told, kept.is_closed) = (kept.told.max(posting.late), kept.is_closed || posting.closes);
                    }
                });
            }
        }
        Ok(())
    }

    /// Tells how the slip's late units were paid. `None` if Redis can't work with the client's keys just now.
    pub(super) async fn post_to_redis(
        &self,
        urgency: Urgency,
        update: CounterUpdate,
        (tab, slip): (u64, u64),
        posting: Posting,
    ) -> Result<Option<Split>, ScriptFailure> {
        let stamp = Stamp { tab: TabId(tab), slip, needs_copy: self.books.has_database(), ..self.books.stamp(&update) };
        let standing = self.mend(urgency, Operation::Post, update.with(stamp, Detail::Posting(posting))).await?;
        Ok(standing.ok().map(|standing| Split { credits: standing.paid_by_credits, overage: standing.paid_by_overage }))
    }

    async fn mend(
        &self,
        urgency: Urgency,
        operation: Operation,
        update: CounterUpdate,
    ) -> Result<Result<Standing, Refusal>, ScriptFailure> {
        let standing =
            self.send(urgency, operation, HoldId::default(), slice::from_ref(&update)).await?.pop().flatten();
        Ok(match standing.unwrap_or_default() {
            Standing { refusal: Some(refusal @ (Refusal::Unknown | Refusal::Unavailable)), .. } => Err(refusal),
            standing => Ok(standing),
        })
    }

    /// For a store that has said that it lacks its copy.
    async fn supply(
        &self,
        urgency: Urgency,
        operation: Operation,
        update: &CounterUpdate,
    ) -> Result<(), ScriptFailure> {
        match self.align(urgency, update).await {
            Ok(_) => return Ok(()),
            Err(NotAligned::Store(failure)) => return Err(failure),
            Err(NotAligned::Database) => {}
        }
        // Nothing tells a new client from one that the store has lost, and new ones must go on being served. What this
        // gateway knows of a client is better than nothing, though, and its share goes by that.
        let now = self.books.clock.now();
        self.books.tabs.with(update, now, |tab, _| tab.needs_check = true);
        if self.strand(update) || operation == Operation::Peek {
            return Err(ScriptFailure::not_run(FailureCause::Books));
        }
        let mut blank = Folio::default();
        if let Some(redis) = &self.redis {
            let earlier = earlier::read(&redis.commands, update).await;
            blank.take_in(&update.tier, &earlier.map_err(|_| ScriptFailure::not_run(FailureCause::Server))?, now);
        }
        let mut copy = blank.copy(&update.tier, now);
        copy.version = 0;
        copy.counter.iter_mut().for_each(|counter| (counter.least, counter.most) = (0, 1 << 48));
        self.give_copy(urgency, update, copy).await.map(drop)
    }

    /// Gives the store a copy of the update's folio, and tells where the client stands then.
    pub(super) async fn align(&self, urgency: Urgency, update: &CounterUpdate) -> Result<Option<Standing>, NotAligned> {
        let outages = self.outages();
        let (mut folio, now) = self.read(urgency, update).await?;
        let mut given =
            self.give_copy(urgency, update, folio.copy(&update.tier, now)).await.map_err(NotAligned::Store)?;
        if let (Err(Refusal::Unknown), Some(redis)) = (given, &self.redis) {
            let earlier = earlier::read(&redis.commands, update).await;
            let earlier = earlier.map_err(|_| NotAligned::Store(ScriptFailure::not_run(FailureCause::Server)))?;
            folio.take_in(&update.tier, &earlier, now);
            let (clerk, on_tab) = (self.clone(), update.clone());
            spawn_local(async move { clerk.take_in(on_tab, earlier).await });
            given = self.give_copy(urgency, update, folio.copy(&update.tier, now)).await.map_err(NotAligned::Store)?;
        }
        self.note_aligned(update, outages, folio.ledger.grants(), given.ok());
        Ok(given.ok())
    }

    pub(super) fn note_aligned(&self, update: &CounterUpdate, outages: u64, grants: u64, standing: Option<Standing>) {
        let now = self.books.clock.now();
        self.books.tabs.with_existing(update.counter(), |tab| {
            (tab.aligned_in, tab.read_at, tab.grants, tab.needs_check) = (Some(outages), now, grants, false);
            // Or the next outage would go on with the share of the last.
            if let Some(standing) = standing.filter(|_| tab.is_allotted && !tab.is_stranded) {
                (tab.known, tab.is_allotted) = (Some(Known::of(&standing, now)), false);
            }
        });
    }

    /// As [`Self::align`], with a copy from a transaction that may have posted a slip. It has the count of grants.
    pub(super) async fn align_with(
        &self,
        urgency: Urgency,
        update: &CounterUpdate,
        posted: Option<&Slip>,
        copy: (FolioCopy, u64),
    ) -> Option<Standing> {
        let (outages, (copy, grants)) = (self.outages(), copy);
        let own = self.books.stamp(update);
        let stamp = posted.map_or(own, |slip| Stamp { tab: TabId(slip.tab), slip: slip.number, ..own });
        let given = self.mend(urgency, Operation::Align, self.with_copy(update, stamp, copy)).await;
        if let Ok(Ok(standing)) = given {
            self.note_aligned(update, outages, grants, Some(standing));
            return Some(standing);
        }
        self.books.tabs.with(update, self.books.clock.now(), |tab, _| (tab.needs_check, tab.aligned_in) = (true, None));
        None
    }

    pub(super) async fn give_copy(
        &self,
        urgency: Urgency,
        update: &CounterUpdate,
        copy: FolioCopy,
    ) -> Result<Result<Standing, Refusal>, ScriptFailure> {
        self.mend(urgency, Operation::Align, self.with_copy(update, self.books.stamp(update), copy)).await
    }

    fn with_copy(&self, update: &CounterUpdate, stamp: Stamp, mut copy: FolioCopy) -> CounterUpdate {
        copy.seeks_earlier = copy.seeks_earlier.map(|seeks| seeks && self.redis.is_some());
        let blank = CounterUpdate::on(update.tier.clone(), update.client);
        CounterUpdate { is_account: update.is_account, ..blank }.with(stamp, Detail::Copy(copy))
    }

    /// Stores what Redis had before there was a database. If that fails, the next alignment finds it again.
    pub(super) async fn take_in(&self, update: CounterUpdate, earlier: Earlier) -> Result<(), BooksError> {
        let Some(database) = &self.books.database else { return Ok(()) };
        let rule = GrantedRule { rule: update.tier.stored_as.to_string(), key: String::new() };
        let granted = earlier.credits.has_had_grant().then(|| self.books.granted.add(rule));
        let key = key_of(&update);
        let take_in = move |transaction: &mut Transaction| {
            granted.into_iter().for_each(|granted| transaction.note_granted(granted));
            let now = transaction.now;
            transaction.folio(&update).map(|folio| folio.take_in(&update.tier, &earlier, now))
        };
        database.change(vec![key], None, take_in).await?
    }

    async fn read(&self, urgency: Urgency, update: &CounterUpdate) -> Result<(Folio, Millis), NotAligned> {
        let not_run = |cause| NotAligned::Store(ScriptFailure::not_run(cause));
        let database = self.books.database.as_ref().ok_or(not_run(FailureCause::Books))?;
        let read = async { database.read(update).await.map_err(|_| NotAligned::Database) };
        // Without Redis there is no share to go on with, and a guess would be a fresh allowance.
        if self.redis.is_none() {
            return read.await;
        }
        let give_up = Instant::now() + LONGEST_READ;
        match urgency.deadline().filter(|&deadline| deadline < give_up) {
            Some(deadline) => timeout_at(deadline, read).await.unwrap_or(Err(not_run(FailureCause::Deadline))),
            None => timeout_at(give_up, read).await.unwrap_or(Err(NotAligned::Database)),
        }
    }

    /// Finds out what a client has left, for a share that is about to decide, unless that is known well enough.
    pub async fn inform_share(&self, urgency: Urgency, update: &CounterUpdate) {
        let (books, now) = (&*self.books, self.books.clock.now());
        let (is_allotted, known) = books.tabs.with(update, now, |tab, _| (tab.is_allotted, tab.known));
        if is_allotted || known.is_some_and(|known| now < known.time + LATELY) {
            return;
        }
        let found = match &self.redis {
            _ if books.has_database() => self.read(urgency, update).await.ok(),
            // A Cluster that is moving the slot still answers for one key at a time.
            Some(redis) if known.is_none() && urgency.deadline().is_none() && self.can_reach_store(update) => {
                earlier::read(&redis.commands, update).await.ok().map(|earlier| {
                    let mut folio = Folio::default();
                    folio.take_in(&update.tier, &earlier, now);
                    (folio, now)
                })
            }
            _ => None,
        };
        if let Some((folio, its_now)) = found {
            books.tabs.with(update, now, |tab, _| {
                if !tab.is_allotted {
                    tab.learn(&folio, its_now, now);
                }
            });
        }
    }

    /// Has upkeep look whether a client that was just refused has been given credits.
    pub fn note_refusal(&self, update: &CounterUpdate) {
        let now = self.books.clock.now();
        if self.books.has_database() {
            self.books.tabs.with(update, now, |tab, _| (tab.needs_check, tab.was_refused) = (true, true));
        }
    }

    /// Aligns the store, or while it is down, gives the share its part of a new grant.
    pub async fn check(&self, update: &CounterUpdate) {
        let (books, now) = (&*self.books, self.books.clock.now());
        if self.can_reach_store(update) {
            let _ = self.align(Urgency::Background, update).await;
        } else if let (Ok((folio, its_now)), Some(redis)) = (self.read(Urgency::Background, update).await, &books.redis)
        {
            books.tabs.with(update, now, |tab, _| {
                if tab.grants != folio.ledger.grants() {
                    tab.learn(&folio, its_now, now);
                    redis.refusals.forget(update);
                }
                tab.read_at = now;
            });
        }
    }
}

/// Giving a hold back and renewing it need nothing of the books.
fn reads_counter(operation: Operation, update: &CounterUpdate) -> bool {
    update.stamp.is_some() && operation != Operation::Renew && (operation != Operation::Settle || update.cost > 0)
}

/// A call whose updates have slips. If it is dropped, nobody will learn what it has charged.
struct Underway<'a> {
    books: &'a Bookkeeping,
    operation: Operation,
    updates: &'a [CounterUpdate],
    asked: Millis,
}

impl<'a> Underway<'a> {
    fn begin(books: &'a Bookkeeping, operation: Operation, updates: &'a mut [CounterUpdate], needs_copy: bool) -> Self {
        let now = books.clock.now();
        for update in updates.iter_mut().filter(|update| reads_counter(operation, update)) {
            let has_amounts = update.cost + update.returned_credits.0 > 0;
            // With Redis alone, a claim is what makes a settlement happen once.
            let charges = matches!(operation, Operation::Decide | Operation::Settle | Operation::Refund)
                && has_amounts
                && (update.claim().is_none() || books.has_database());
            let slip = charges.then(|| {
                books.tabs.with(update, now, |tab, numbering| {
                    let kept = tab.open_slip(update, numbering);
                    kept.calls += 1;
                    (TabId(kept.slip.tab), kept.slip.number)
                })
            });
            if let Some(stamp) = &mut update.stamp {
                (stamp.tab, stamp.slip) = slip.unwrap_or((stamp.tab, 0));
                stamp.needs_copy = needs_copy && books.has_database();
            }
        }
        Self { books, operation, updates, asked: now }
    }

    fn end(mut self, mut answer: Result<Standings, ScriptFailure>) -> Result<Standings, ScriptFailure> {
        let has_doubt = answer.as_ref().is_err_and(|failure| failure.may_have_run);
        self.enter(answer.as_deref_mut().unwrap_or_default(), has_doubt);
        answer
    }

    fn enter(&mut self, standings: &mut [Option<Standing>], has_doubt: bool) {
        let (books, operation, updates) = (self.books, self.operation, std::mem::take(&mut self.updates));
        let entry = Entry { asked: self.asked, now: books.clock.now(), has_database: books.has_database() };
        for (index, update) in updates.iter().enumerate().filter(|(_, update)| reads_counter(operation, update)) {
            let number = update.stamp.map_or(0, |stamp| stamp.slip);
            // Only a share needs to know where a client stood.
            if number == 0 && books.redis.is_none() {
                continue;
            }
            let standing = standings.get_mut(index).and_then(Option::as_mut);
            let standing = standing.filter(|it| !matches!(it.refusal, Some(Refusal::Unknown | Refusal::Unavailable)));
            books.tabs.with(update, entry.now, |tab, _| {
                if let Some(standing) = standing {
                    tab.hear(number, operation, update, standing, entry);
                    let is_doubtful =
                        standing.refusal == Some(Refusal::Spent) && entry.has_database && books.redis.is_some();
                    tab.needs_check |= is_doubtful && tab.read_at + CHECK_REFUSED <= entry.now;
                }
                if let Some(kept) = tab.own_slip(number) {
                    kept.calls -= 1;
                    if has_doubt {
                        kept.edit().doubt(entry.asked);
                        kept.doubted = kept.doubted.saturating_add(update.cost);
                    }
                }
            });
        }
    }
}

impl Drop for Underway<'_> {
    fn drop(&mut self) {
        if !self.updates.is_empty() {
            self.enter(&mut [], true);
        }
    }
}
