//! Refusals that Redis gave lately. Repeating them makes a flood cost Redis next to nothing, and they still stand
//! when it is down. Nothing is ever admitted from here.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::quality::RandomState;
use quick_cache::sync::Cache;

use super::CounterUpdate;
use crate::policy::algorithm::Millis;
use crate::policy::{Few, RecordId, Refusal, Standing, Standings};

/// Under a second, so that a reset or a raised limit is felt everywhere within one.
const REPEAT_FOR: Duration = Duration::from_millis(900);
const MOST_REMEMBERED: usize = 65_536;
/// After so many refusals in quick succession, a counter's refusal is repeated for requests that differ in their other
/// counters too. Until then those go to Redis, so that their answers take all of their rules into account.
const FLOOD: u32 = 16;

pub(super) struct RefusalCache {
    known: Cache<RecordId, Arc<KnownRefusal>>,
    hasher: RandomState,
}

struct KnownRefusal {
    standing: Standing,
    /// The refused update, and the whole request that it was part of.
    update: CounterUpdate,
    request: u64,
    request_outcomes: Arc<[Option<Standing>]>,
    /// Redis decided at some time between these two.
    asked: Instant,
    answered: Instant,
    streak: u32,
}

impl KnownRefusal {
    fn stands(&self, now: Instant) -> bool {
        now - self.asked < Duration::from_millis(self.standing.wait)
    }

    /// A counter that occurs twice in a request may have refused only the sum of the two.
    fn holds_alone(&self) -> bool {
        self.standing.refusal == Some(Refusal::Banned)
            || self.standing.used + self.update.need() > self.standing.capacity
    }

    fn has_limit_of(&self, update: &CounterUpdate) -> bool {
        let (then, now) = (&self.update.tier, &update.tier);
        let is_same_tier = Arc::ptr_eq(then, now) || (then.allowance == now.allowance && then.terms == now.terms);
        is_same_tier && self.update.is_like(update)
    }

    /// A standing of the same reply as it reads now. A refusal that has ended, or was due to holds, says nothing.
    fn aged(&self, standing: Standing, now: Instant) -> Option<Standing> {
        let age = (now - self.answered).as_millis() as Millis;
        let aged = Standing {
            reset: standing.reset.saturating_sub(age),
            wait: standing.wait.saturating_sub(age),
            starts_ban: false,
            ..standing
        };
        match standing.refusal {
            Some(Refusal::Held) => None,
            Some(_) if aged.wait == 0 => None,
            _ => Some(aged),
        }
    }
}

impl RefusalCache {
    pub fn new(max_keys: usize) -> Self {
        Self { known: Cache::new(max_keys.min(MOST_REMEMBERED)), hasher: RandomState::default() }
    }

    /// Fills the empty `standings` if the request need not be put to Redis, and tells whether it did.
    pub fn repeat(&self, updates: &[CounterUpdate], now: Instant, standings: &mut Few<Option<Standing>>) -> bool {
        if !updates.iter().all(can_repeat) {
            return false;
        }
        for (index, update) in updates.iter().enumerate().filter(|(_, update)| !update.tier.terms.shadow) {
            let Some(known) = self.known.get(&update.counter()) else { continue };
            let is_same = known.has_limit_of(update) && known.update.need() == update.need();
            if !is_same || !known.stands(now) || now - known.asked >= REPEAT_FOR {
                continue;
            }
            if known.request == self.fingerprint(updates) {
                standings.clear();
                standings.extend(known.request_outcomes.iter().map(|standing| known.aged((*standing)?, now)));
                break;
            }
            if known.streak >= FLOOD && known.holds_alone() {
                standings.resize(updates.len(), None);
                standings[index] = known.aged(known.standing, now);
            }
        }
        !standings.is_empty()
    }

    /// A refusal or ban that Redis gave before it went down, and that has not ended.
    pub fn in_force(&self, update: &CounterUpdate, now: Instant) -> Option<Standing> {
        let spent = self.known.get(&update.counter());
        let spent = spent
            .filter(|known| known.has_limit_of(update) && known.holds_alone() && known.update.need() <= update.need());
        let banned = update.tier.terms.ban.and_then(|_| self.known.get(&update.ban()));
        let known = spent.into_iter().chain(banned).find(|known| known.stands(now) && !update.is_forced())?;
        known.aged(known.standing, now)
    }

    /// Takes note of what Redis said to a request that was sent after `asked`.
    pub fn learn(&self, updates: &[CounterUpdate], standings: &Standings, asked: Instant) {
        let mut whole = None;
        for (update, standing) in updates.iter().zip(standings).filter(|(update, _)| can_repeat(update)) {
            let Some(standing @ Standing { refusal: Some(refusal @ (Refusal::Spent | Refusal::Banned)), .. }) =
                standing.filter(|_| !update.tier.terms.is_per_gateway)
            else {
                self.forget(update);
                continue;
            };
            let recent = self.known.peek(&update.counter()).filter(|last| asked < last.answered + 2 * REPEAT_FOR);
            let (request, request_outcomes) =
                whole.get_or_insert_with(|| (self.fingerprint(updates), Arc::from(&standings[..]))).clone();
            let known = Arc::new(KnownRefusal {
                standing,
                update: update.clone(),
                request,
                request_outcomes,
                asked,
                answered: tokio::time::Instant::now().into_std(),
                streak: recent.map_or(1, |last| last.streak.saturating_add(1)),
            });
            if refusal == Refusal::Banned {
                self.known.insert(update.ban(), known.clone());
            }
            self.known.insert(update.counter(), known);
        }
    }

    pub fn forget(&self, update: &CounterUpdate) {
        // Looking first spares the usual case a write lock.
        for id in std::iter::once(update.counter()).chain(update.tier.terms.ban.map(|_| update.ban())) {
            if self.known.contains_key(&id) {
                self.known.remove(&id);
            }
        }
    }

    fn fingerprint(&self, updates: &[CounterUpdate]) -> u64 {
        let mut hasher = self.hasher.build_hasher();
        for update in updates {
            let (allowance, terms) = (&update.tier.allowance, &update.tier.terms);
            let rate = allowance.limit().map(|limit| limit.rate);
            (update.counter(), update.need(), allowance.capacity(), rate, terms.ban, terms.shadow).hash(&mut hasher);
            (update.mode, update.overage, update.uncut).hash(&mut hasher);
        }
        hasher.finish()
    }
}

/// A forced update must reach Redis to be charged, and a look wants the current count.
fn can_repeat(update: &CounterUpdate) -> bool {
    !update.is_forced() && !update.is_look()
}
