//! What is answered only once the database has it: grants, resets and settlements. And a client's statement.

use std::slice;
use std::sync::Arc;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::clerk::Clerk;
use super::database::{Database, Transaction, key_of};
use super::earlier;
use super::granted::GrantedRules;
use super::slip::{Run, Split};
use super::tab::run_of;
use super::upkeep::TURN;
use crate::books::{BooksError, ClaimId, GrantedRule, LedgerEntry};
use crate::counters::credits::{Balance, GRANT_ID_LASTS, Grant, Granted};
use crate::counters::redis::{NotKept, Unavailable, Urgency, script};
use crate::counters::stamp::FolioCopy;
use crate::counters::{CounterUpdate, HoldId, Operation};
use crate::policy::algorithm::Millis;
use crate::policy::{Refusal, Standing};

/// Why a change is not confirmed.
#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    /// Nothing was changed.
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error(transparent)]
    NotKept(#[from] NotKept),
    /// The change may have been made.
    #[error(transparent)]
    Database(#[from] BooksError),
}

/// A client's credits, and what led to them.
pub struct Statement {
    pub balance: Balance,
    /// Newest first. `None` without a database.
    pub entries: Option<Vec<LedgerEntry>>,
}

/// Each with the count of grants that its folio has had.
type Copies = Vec<(FolioCopy, u64)>;

impl Clerk {
    /// Changes a client's credits under a rule. Takes an update for each of the rule's counters, and what describes its key.
    pub async fn grant(&self, updates: &[CounterUpdate], grant: &Grant, key: String) -> Result<Granted, ChangeError> {
        let (books, first) = (&*self.books, updates.first().ok_or(Unavailable)?);
        let is_news = !first.tier.is_lasting() && !books.granted.contains(&first.tier.stored_as);
        let rule = GrantedRule { rule: first.tier.stored_as.to_string(), key };
        let granted = match (&books.database, &self.redis) {
            (Some(database), _) => self.grant_in_database(database, updates, grant, &rule).await?,
            (None, Some(redis)) => {
                let clock = script::ScriptClock::Redis { estimate: books.clock.now() };
                let (key, command) = script::grant(redis.commands.prefix(), clock, &first.tier, first.client, grant);
                script::granted(&redis.commands.query_durably(&key, command).await?).ok_or(NotKept::Unconfirmed)?
            }
            (None, None) => books.memory.grant(&first.tier, first.client, grant, books.clock.now()),
        };
        books.granted.add(rule.clone());
        if let Some(redis) = &self.redis {
            let _ = GrantedRules::announce(&redis.commands, &rule).await;
            // The share of an outage that comes next should know of it.
            join_all(updates.iter().map(|update| self.peek(update))).await;
            // Other gateways look for a short rule's credits among the copies only once they have heard of the rule.
            if is_news && books.has_database() {
                sleep(TURN + TURN / 4).await;
            }
        }
        Ok(granted)
    }

    async fn grant_in_database(
        &self,
        database: &Database,
        updates: &[CounterUpdate],
        grant: &Grant,
        rule: &GrantedRule,
    ) -> Result<Granted, ChangeError> {
        let first = updates.first().ok_or(Unavailable)?;
        self.post_now(updates).await;
        let is_earlier = match self.take_in_now(database, first, Some(grant)).await {
            Err(ChangeError::Unavailable(_)) if grant.id.is_none() || database.read(first).await?.0.began_here() => {
                false
            }
            outcome => outcome?,
        };
        let claim = grant.id.as_ref().map(|id| ClaimId(first.tier.grant(id).of(first.client).0));
        let (all, grant, rule) = (Arc::<[_]>::from(updates), grant.clone(), rule.clone());
        let apply = move |transaction: &mut Transaction| {
            let (now, is_repeated) =
                (transaction.now, is_earlier || claim.is_some_and(|id| transaction.claimed(id).is_some()));
            let ledger = &mut transaction.folio(&all[0])?.ledger;
            let granted = if is_repeated { Granted::Repeated(ledger.balance(now)) } else { ledger.grant(&grant, now) };
            if is_earlier || matches!(granted, Granted::Applied(..)) {
                if let Some(id) = claim.filter(|&id| transaction.claimed(id).is_none()) {
                    transaction.claim(id, GRANT_ID_LASTS, Vec::new());
                }
                transaction.note_granted(rule);
            }
            Ok::<_, BooksError>((granted, copies(transaction, &all)?))
        };
        let (granted, copies) = database.change(vec![key_of(first)], claim, apply).await??;
        // The store also knows what other gateways have spent in the last second.
        let in_store =
            self.align_all(updates, copies).await.map(|it| Balance { credits: it.credits, debt: it.debt.unwrap_or(0) });
        if in_store.is_none() {
            join_all(updates.iter().map(|update| self.check(update))).await;
        }
        Ok(match granted {
            Granted::Applied(amount, balance) => Granted::Applied(amount, in_store.unwrap_or(balance)),
            Granted::Repeated(balance) => Granted::Repeated(in_store.unwrap_or(balance)),
            Granted::TooMany => Granted::TooMany,
        })
    }

    /// Makes sure that the folio has what Redis had before there was a database. Tells whether that includes `grant`.
    async fn take_in_now(
        &self,
        database: &Database,
        update: &CounterUpdate,
        grant: Option<&Grant>,
    ) -> Result<bool, ChangeError> {
        let Some(redis) = &self.redis else { return Ok(false) };
        let earlier = earlier::read(&redis.commands, update).await?;
        if earlier.credits.has_had_grant() {
            let (folio, now) = database.read(update).await?;
            if folio.copy(&update.tier, now).seeks_earlier[0] {
                self.take_in(update.clone(), earlier).await?;
            }
        }
        let Some(grant) = grant else { return Ok(false) };
        Ok(earlier::has_grant(&redis.commands, update, grant, self.books.clock.now()).await?)
    }

    /// Forgets what a client has used of these counters. The caller sees to what is not booked.
    pub async fn clear(&self, updates: &[CounterUpdate]) -> Result<(), BooksError> {
        let lasting: Arc<[_]> =
            updates.iter().filter(|it| it.tier.is_lasting() && !self.books.is_apart(&it.tier)).cloned().collect();
        self.post_now(&lasting).await;
        if let Some((database, first)) = self.books.database.as_ref().zip(lasting.first()) {
            let all = lasting.clone();
            let clear = move |transaction: &mut Transaction| {
                let now = transaction.now;
                all.iter()
                    .try_for_each(|update| transaction.folio(update).map(|folio| folio.clear(&update.tier, now)))?;
                copies(transaction, &all)
            };
            self.align_all(&lasting, database.change(vec![key_of(first)], None, clear).await??).await;
        }
        lasting.iter().for_each(|update| _ = self.books.tabs.with_existing(update.counter(), |tab| tab.known = None));
        Ok(())
    }

    /// Charges the updates' costs if the claim is free. Returns how each was paid if it is this `token`'s, now or before.
    pub async fn settle_in_database(
        &self,
        updates: &[CounterUpdate],
        claim: ClaimId,
        token: u64,
        life: Millis,
    ) -> Result<Option<Vec<Split>>, BooksError> {
        let database = self.books.database.as_ref().ok_or_else(|| BooksError("there is no database".to_owned()))?;
        // What Redis had before must be there to pay.
        join_all(updates.iter().map(async |update| {
            if !self.is_aligned(update) {
                let _ = self.take_in_now(database, update, None).await;
            }
        }))
        .await;
        let all = Arc::<[_]>::from(updates);
        let settle = move |transaction: &mut Transaction| {
            if transaction.claimed(claim).is_none() {
                all.iter().try_for_each(|update| transaction.folio(update).map(drop))?;
                let (now, mut outcome) = (transaction.now, vec![token]);
                for update in all.iter() {
                    let folio = transaction.folio(update)?;
                    let late = update.cost_for(folio.ledger.credits.has_had_grant());
                    let Split { credits, overage } =
                        folio.charge(&update.tier, &Run { late, late_beyond: late, ..run_of(update, now) }, now);
                    outcome.extend([credits, overage]);
                }
                transaction.claim(claim, life, outcome.into_iter().flat_map(u64::to_be_bytes).collect());
            }
            let outcome = transaction.claimed(claim).unwrap_or_default().as_chunks().0;
            let outcome: Vec<u64> = outcome.iter().copied().map(u64::from_be_bytes).collect();
            let Some(amounts) = outcome.strip_prefix(&[token]) else { return Ok(None) };
            let splits = amounts.as_chunks().0.iter().map(|&[credits, overage]| Split { credits, overage }).collect();
            Ok::<_, BooksError>(Some((splits, copies(transaction, &all)?)))
        };
        let settled = database.change(updates.iter().map(key_of).collect(), Some(claim), settle).await??;
        let Some((splits, copies)) = settled else { return Ok(None) };
        self.align_all(updates, copies).await;
        Ok(Some(splits))
    }

    pub fn can_reach_database(&self) -> bool {
        self.books.database.as_ref().is_some_and(|database| database.folios.is_up())
    }

    /// Takes an update for each of the rule's counters. The entries are those whose numbers are below `before`.
    pub async fn statement(
        &self,
        updates: &[CounterUpdate],
        before: u64,
        most: usize,
    ) -> Result<Statement, ChangeError> {
        let first = updates.first().ok_or(Unavailable)?;
        let Some(database) = &self.books.database else {
            let standing = self.peek(first).await.ok_or(Unavailable)?;
            return Ok(Statement {
                balance: Balance { credits: standing.credits, debt: standing.debt.unwrap_or(0) },
                entries: None,
            });
        };
        self.post_now(updates).await;
        if let Err(ChangeError::Database(error)) = self.take_in_now(database, first, None).await {
            return Err(error.into());
        }
        // The table may have moved on since the folio was read, and lacks the expiries that no change has followed.
        let (mut folio, now) = database.read(first).await?;
        let (last, open) = (folio.ledger.last_number(), folio.ledger.open_entry());
        folio.ledger.write_off(now);
        let stored = database.folios.entries(key_of(first), before.min(last + 1), most).await?;
        let stored =
            stored.into_iter().map(|entry| open.clone().filter(|open| open.number == entry.number).unwrap_or(entry));
        let unwritten = folio.ledger.entries.iter().rev().filter(|entry| entry.number < before).cloned();
        Ok(Statement {
            balance: folio.ledger.balance(now),
            entries: Some(unwritten.chain(stored).take(most).collect()),
        })
    }

    async fn peek(&self, update: &CounterUpdate) -> Option<Standing> {
        let mut updates = self.books.stamped(slice::from_ref(update)).into_owned();
        let standing =
            self.call(Urgency::FOREGROUND, Operation::Peek, HoldId::default(), &mut updates).await.ok()?.pop()??;
        (standing.refusal != Some(Refusal::Unavailable)).then_some(standing)
    }

    /// Tells where the client stands under the first, if the store could be reached.
    async fn align_all(&self, updates: &[CounterUpdate], copies: Copies) -> Option<Standing> {
        let align = |(update, copy)| self.align_with(Urgency::FOREGROUND, update, None, copy);
        join_all(updates.iter().zip(copies).map(align)).await.into_iter().next()?
    }
}

fn copies(transaction: &mut Transaction, updates: &[CounterUpdate]) -> Result<Copies, BooksError> {
    let now = transaction.now;
    let copy = |update: &CounterUpdate| {
        transaction.folio(update).map(|folio| (folio.copy(&update.tier, now), folio.ledger.grants()))
    };
    updates.iter().map(copy).collect()
}
