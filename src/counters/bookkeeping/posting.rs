//! Takes slips to the database, or with none to Redis. Those that have to wait are saved in the outbox.

use std::sync::Arc;

use futures_util::future::join_all;

use super::clerk::Clerk;
use super::database::{Database, Transaction, key_of};
use super::shared::LateUsage;
use super::slip::{Slip, Split};
use super::tab::{Saved, Stage, Tab};
use crate::books::{BooksError, ItemKind};
use crate::counters::CounterUpdate;
use crate::counters::redis::Urgency;
use crate::counters::stamp::{LeaseRequest, Posting};
use crate::policy::RecordId;
use crate::policy::algorithm::Millis;

/// The most slips in one transaction, or in one write to the outbox.
const SLIPS_AT_ONCE: usize = 5_000;
/// Small enough to leave Redis to live requests.
pub(super) const CALLS_AT_ONCE: usize = 512;

/// A slip that has been charged since then has a fresh mark anyway.
const QUIET: Millis = 2_000;

/// A copy of a slip that is being posted, with an update on its counter.
struct Due {
    update: CounterUpdate,
    slip: Slip,
}

fn item_id(tab: RecordId, slip: &Slip) -> Vec<u8> {
    [&tab.0[..], &slip.tab.to_be_bytes(), &slip.number.to_be_bytes()].concat()
}

impl Clerk {
    /// Posts the oldest slip of each of these tabs, if it is complete. Returns how many were posted.
    pub(super) async fn post(&self, urgency: Urgency, tabs: &[RecordId]) -> usize {
        let mut posted = 0;
        for tabs in tabs.chunks(SLIPS_AT_ONCE) {
            let _alone = self.books.posting.lock().await;
            let due: Vec<Due> =
                tabs.iter().filter_map(|&id| self.books.tabs.with_existing(id, |tab| self.take_due(tab))?).collect();
            posted += match &self.books.database {
                _ if due.is_empty() => 0,
                Some(database) => self.post_to_database(urgency, database, due).await,
                None => self.post_all_to_redis(urgency, due).await,
            };
        }
        posted
    }

    /// Posts all that this gateway has charged on these counters so far, as far as it can.
    pub async fn post_now(&self, updates: &[CounterUpdate]) {
        let booked = updates.iter().filter(|update| self.books.is_booked(&update.tier));
        let tabs: Vec<RecordId> = booked.map(CounterUpdate::counter).collect();
        for _ in 0..2 {
            tabs.iter().for_each(|&id| _ = self.books.tabs.with_existing(id, Tab::seal));
            self.post(Urgency::FOREGROUND, &tabs).await;
        }
    }

    fn take_due(&self, tab: &mut Tab) -> Option<Due> {
        tab.slips.first().filter(|kept| kept.is_complete() && kept.slip.needs_posting())?;
        let update = tab.update();
        let can_post =
            self.books.database.as_ref().map_or_else(|| self.can_reach_store(&update), |it| it.folios.is_up());
        let kept = tab.slips.first_mut().filter(|_| can_post)?;
        kept.stage = Stage::Sent;
        Some(Due { update, slip: kept.slip.clone() })
    }

    async fn post_to_database(&self, urgency: Urgency, database: &Database, due: Vec<Due>) -> usize {
        let (due, asked) = (Arc::<[Due]>::from(due), self.books.clock.now());
        let (keys, to_post) = (due.iter().map(|due| key_of(&due.update)).collect(), due.clone());
        let post_all = move |transaction: &mut Transaction| {
            let (now, on_own_clock) = (transaction.now, transaction.on_own_clock(asked));
            let post = |Due { update, slip }: &Due| {
                let folio = transaction
                    .folio(update)
                    .inspect_err(|error| tracing::error!(%error, "a charge can't be booked"))
                    .ok()?;
                Some((
                    folio.post(&update.tier, slip, on_own_clock, now),
                    (folio.copy(&update.tier, now), folio.ledger.grants()),
                ))
            };
            to_post.iter().map(post).collect::<Vec<_>>()
        };
        let Ok(outcomes) = database.change(keys, None, post_all).await else { return 0 };
        let (splits, copies): (Vec<_>, Vec<_>) = due
            .iter()
            .zip(outcomes)
            .filter_map(|(due, outcome)| outcome.map(|(split, copy)| ((due, split), (due, copy))))
            .unzip();
        self.finish(&splits).await;

        let mut copies = copies.into_iter().peekable();
        while copies.peek().is_some() {
            let some = copies.by_ref().take(CALLS_AT_ONCE);
            join_all(some.map(|(due, copy)| self.align_with(urgency, &due.update, Some(&due.slip), copy))).await;
        }
        splits.len()
    }

    async fn post_all_to_redis(&self, urgency: Urgency, due: Vec<Due>) -> usize {
        let mut splits = Vec::new();
        for due in due.chunks(CALLS_AT_ONCE) {
            let post = async |Due { update, slip }: &Due| {
                for &id in &slip.leases {
                    self.ask_about_lease(urgency, update, LeaseRequest::returning(id)).await.ok()?;
                }
                let posting = slip.posting(&update.tier, true, self.books.clock.now());
                self.post_to_redis(urgency, update.clone(), (slip.tab, slip.number), posting).await.ok()?
            };
            let posted = join_all(due.iter().map(post)).await;
            splits.extend(due.iter().zip(posted).filter_map(|(due, split)| Some((due, split?))));
        }
        self.finish(&splits).await;
        splits.len()
    }

    /// Shows Redis that the slips which wait for the database still have a gateway that will post them.
    pub(super) async fn keep_marks_fresh(&self) {
        let (books, now) = (&*self.books, self.books.clock.now());
        let waiting = |tab: &mut Tab| {
            let (update, since) = (tab.update(), tab.counts_since(now));
            let slips = tab.slips.iter().map(|kept| &kept.slip);
            Vec::from_iter(slips.filter(|slip| slip.needs_posting() && slip.time + QUIET < now).map(|slip| {
                (
                    update.clone(),
                    (slip.tab, slip.number),
                    Posting { still_counts: slip.time >= since, ..Posting::default() },
                )
            }))
        };
        for tabs in books.tabs.listed().chunks(CALLS_AT_ONCE) {
            let waiting = tabs.iter().filter_map(|&id| books.tabs.with_existing(id, waiting)).flatten();
            let reachable = waiting.filter(|(update, ..)| self.can_reach_store(update));
            join_all(
                reachable.map(|(update, slip, posting)| self.post_to_redis(Urgency::Background, update, slip, posting)),
            )
            .await;
        }
    }

    /// The usage records hear of a slip only once the outbox has lost it, so that no restart tells them again.
    async fn finish(&self, posted: &[(&Due, Split)]) {
        let (books, mut news) = (&*self.books, Vec::with_capacity(posted.len()));
        let saving = books.saving.lock().await;
        for &(due, split) in posted {
            let id = due.update.counter();
            let kept = books.tabs.with_existing(id, |tab| {
                let index = tab
                    .slips
                    .iter()
                    .position(|kept| (kept.slip.tab, kept.slip.number) == (due.slip.tab, due.slip.number))?;
                let kept = tab.slips.remove(index);
                // The next request must not be decided before Redis has what it has not been told.
                tab.aligned_in = tab.aligned_in.filter(|_| !kept.has_news());
                Some(kept.saved)
            });
            if let Some(saved) = kept.flatten() {
                books.obsolete.lock().extend((saved != Saved::Nothing).then(|| item_id(id, &due.slip)));
                news.push((due, split));
            }
        }
        let _ = self.delete_obsolete().await;
        drop(saving);
        for (Due { update, slip }, split) in news.into_iter().filter(|(_, split)| *split != Split::default()) {
            for (run, Split { credits, overage }) in slip.spread(split) {
                let (note, rule, is_money) = (&*run.note, &*update.tier.rule, update.tier.terms.unit.is_money());
                books.report(LateUsage {
                    note,
                    time: run.time,
                    rule,
                    credits,
                    overage,
                    is_money,
                    ..Default::default()
                });
            }
        }
    }

    async fn delete_obsolete(&self) -> Result<(), BooksError> {
        let ids = self.books.obsolete.lock().clone();
        if !ids.is_empty() {
            self.books.outbox.write(ItemKind::Slip, ids.iter().map(|id| (id.clone(), None)).collect()).await?;
            self.books.obsolete.lock().drain(..ids.len());
        }
        Ok(())
    }

    /// Writes the slips that have been waiting since the last turn to the outbox. Fails with how many are not in it.
    pub(super) async fn save(&self) -> Result<(), (usize, BooksError)> {
        let (books, mut failure) = (&*self.books, None);
        for tabs in books.tabs.listed().chunks(SLIPS_AT_ONCE) {
            let _alone = books.saving.lock().await;
            let mut items = Vec::new();
            tabs.iter().for_each(|&id| _ = books.tabs.with_existing(id, |tab| self.take_unsaved(id, tab, &mut items)));
            let count = items.len();
            let written = match count {
                0 => continue,
                _ if !books.outbox.lasts() => Err(BooksError("there is no data folder to keep them in".to_owned())),
                _ => books.outbox.write(ItemKind::Slip, items).await,
            };
            if let Err(error) = written {
                let unsave = |tab: &mut Tab| tab.slips.iter_mut().for_each(|kept| _ = kept.edit());
                tabs.iter().for_each(|&id| _ = books.tabs.with_existing(id, unsave));
                failure = Some((failure.map_or(0, |(earlier, _)| earlier) + count, error));
            }
        }
        let _alone = books.saving.lock().await;
        let _ = self.delete_obsolete().await;
        failure.map_or(Ok(()), Err)
    }

    fn take_unsaved(&self, id: RecordId, tab: &mut Tab, items: &mut Vec<(Vec<u8>, Option<Vec<u8>>)>) {
        for index in 0..tab.slips.len() {
            let kept = &tab.slips[index];
            if kept.is_due && kept.saved != Saved::All && kept.slip.needs_posting() {
                let lasts = self.books.outbox.lasts();
                items.push((item_id(id, &kept.slip), lasts.then(|| tab.save(&kept.slip))));
                tab.slips[index].saved = if lasts { Saved::All } else { Saved::Nothing };
            }
        }
    }

    /// Puts slips from the outbox back on their tabs.
    pub(super) fn recover(&self, mut items: Vec<(Vec<u8>, Vec<u8>)>) {
        items.sort_unstable();
        for (_, saved) in items.iter().rev() {
            let Some(mut recovered) = Tab::recover(saved) else {
                tracing::error!("the outbox has a charge that this release can't read, and that stays there");
                continue;
            };
            self.books.tabs.with(&recovered.update(), self.books.clock.now(), |tab, _| {
                let is_new = |slip: &Slip| {
                    tab.slips.iter().all(|kept| (kept.slip.tab, kept.slip.number) != (slip.tab, slip.number))
                };
                recovered.slips.retain(|kept| is_new(&kept.slip));
                tab.slips.splice(..0, recovered.slips);
                tab.known = tab.known.or(recovered.known);
            });
        }
    }
}
