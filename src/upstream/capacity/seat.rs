//! One server as the queue sees it: its room, what its provider allows, and whether it should be left alone.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;

use super::claim::{Blocked, Outcome, TokenCount, mixed};
use super::decay::Seconds;
use super::division::Pause;
use super::quota::{Quota, SentMark};
use super::room::{Ask, Room};
use crate::config::{Bounds, Priority};
use crate::upstream::report::{ModelReport, ServerLoad};

/// Callers choose the names.
const MOST_MODELS: usize = 256;
const MOST_REPORTED: usize = 20;
const LONGEST_PAUSE: Seconds = 60.;
/// After a pause one call goes, and the others wait this long for its answer.
const AFTER_PAUSE: Seconds = 0.25;
const FIRST_REST: Seconds = 1.;
const LONGEST_REST: Seconds = 10.;

#[derive(Clone, Debug)]
pub struct ServerPlan {
    pub id: u64,
    pub weight: u32,
    pub is_backup: bool,
    pub bounds: Bounds,
    /// What connecting and health checks say. It is another one if the server is reached in another way.
    pub up: Arc<AtomicBool>,
}

pub struct Seat {
    pub id: u64,
    pub plan: ServerPlan,
    pub room: Room,
    rest: Rest,
    models: HashMap<u64, ModelState>,
}

/// Providers count and fail model by model. Without a model API there is only the model 0.
pub struct ModelState {
    pub quota: Quota,
    rest: Rest,
    /// Until when nothing is sent, and why.
    pause: Option<(Seconds, Paused)>,
    /// Until its first answer: since when, and how many calls have been sent.
    unheard: Option<(Seconds, u32)>,
    used: Seconds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Paused {
    Told,
    /// Another gateway was told.
    Heard,
    /// The pause is over, and one call is finding out whether the server agrees.
    Trying,
}

/// A server that has failed is used only if no other will do. Then one call tries it.
#[derive(Clone, Copy, Default)]
struct Rest {
    /// 0 while the server is well.
    length: Seconds,
    began: Seconds,
    until: Seconds,
}

impl Rest {
    /// Calls that were under way when it began tell nothing new.
    fn note(&mut self, has_failed: bool, sent: Seconds, now: Seconds) {
        if sent < self.began {
        } else if has_failed {
            let length = (2. * self.length).clamp(FIRST_REST, LONGEST_REST);
            *self = Self { length, began: now, until: now + length };
        } else {
            *self = Self::default();
        }
    }

    fn note_sent(&mut self, now: Seconds) {
        if self.length > 0. {
            self.until = now + LONGEST_PAUSE;
        }
    }

    /// The call that tried it has ended without telling anything.
    fn note_abandoned(&mut self, sent: Seconds, now: Seconds) {
        if sent >= self.began {
            self.until = self.until.min(now + self.length);
        }
    }
}

impl Seat {
    pub fn new(plan: ServerPlan) -> Self {
        let (id, room) = (plan.id, Room::new(&format!("{:x}", plan.id)));
        Self { id, plan, room, rest: Rest::default(), models: HashMap::default() }
    }

    pub fn change_to(&mut self, plan: ServerPlan, is_shared: bool, now: Seconds) {
        if !Arc::ptr_eq(&self.plan.up, &plan.up) {
            (self.rest, self.models) = Default::default();
        }
        self.room.change_to(plan.bounds, is_shared, now);
        self.plan = plan;
    }

    pub fn is_well(&self, model: u64, now: Seconds) -> bool {
        let rests = || self.rest.until.max(self.models.get(&model).map_or(0., |it| it.rest.until)) > now;
        self.plan.up.load(Relaxed) && !rests()
    }

    /// The server with the least is the key's home. Adding or removing a server moves only the keys that must move.
    pub fn distance(&self, key: u64) -> f64 {
        let draw = (mixed(key ^ self.id) >> 11) as f64 / (1_u64 << 53) as f64;
        -(1. - draw).ln() / f64::from(self.plan.weight)
    }

    pub fn check(
        &mut self,
        ask: &Ask,
        model: u64,
        expected: TokenCount,
        most: TokenCount,
        trials: &mut u32,
    ) -> Result<(), Blocked> {
        if let Some(state) = self.models.get_mut(&model) {
            match (state.pause, state.unheard) {
                (Some((until, why)), _) if until > ask.now => {
                    return Err(Blocked { until, is_certain: why != Paused::Trying });
                }
                // A batch would run into a quota that nobody knows yet.
                (_, Some((since, sent @ 2..))) if ask.priority == Priority::Low && self.room.limit().is_none() => {
                    let until = since + f64::from(sent).log2() / 2.;
                    if until > ask.now {
                        return Err(Blocked::likely_until(until));
                    }
                }
                _ => {}
            }
            state.quota.check(ask, expected, most)?;
        }
        self.room.check(ask, trials)
    }

    /// For a server that is learnt about. Call it after [`Self::check`].
    pub fn note_sent(&mut self, model: u64, tokens: TokenCount, is_cautious: bool, now: Seconds) -> SentMark {
        self.rest.note_sent(now);
        let state = self.model(model, now);
        state.rest.note_sent(now);
        state.unheard = state.unheard.filter(|_| is_cautious).map(|(since, sent)| (since, sent + 1));
        state.pause =
            state.pause.filter(|&(_, why)| why != Paused::Trying).map(|_| (now + AFTER_PAUSE, Paused::Trying));
        state.quota.take(tokens, now)
    }

    /// `may_rest` is false where failing servers are left to the health checks.
    pub fn hear(&mut self, model: u64, outcome: Outcome, sent: Seconds, may_rest: bool, now: Seconds) -> &mut Quota {
        self.rest.note(may_rest && outcome == Outcome::Unusable, sent, now);
        let state = self.model(model, now);
        let has_failed = matches!(outcome, Outcome::Failed | Outcome::Busy(None) | Outcome::Limited(None));
        state.rest.note(may_rest && has_failed, sent, now);
        state.unheard = None;
        match outcome {
            Outcome::Limited(Some(lasts)) | Outcome::Busy(Some(lasts)) => {
                state.pause_until(now + lasts.min(LONGEST_PAUSE), Paused::Told)
            }
            _ => state.pause = state.pause.filter(|&(_, why)| why != Paused::Trying),
        }
        &mut state.quota
    }

    pub fn note_abandoned(&mut self, model: u64, sent: Seconds, now: Seconds) {
        self.rest.note_abandoned(sent, now);
        self.models.get_mut(&model).into_iter().for_each(|state| state.rest.note_abandoned(sent, now));
    }

    pub fn quota(&self, model: u64) -> Option<&Quota> {
        self.models.get(&model).map(|state| &state.quota)
    }

    pub fn load(&self, name_of: impl Fn(u64) -> Option<String>, now: Seconds) -> ServerLoad {
        let mut models = Vec::from_iter(&self.models);
        models.sort_by(|(_, a), (_, b)| b.used.total_cmp(&a.used));
        let reports = models.into_iter().map(|(&model, state)| ModelReport {
            name: name_of(model),
            is_resting: state.rest.until > now,
            paused_for: state
                .pause
                .filter(|&(_, why)| why != Paused::Trying)
                .map_or(0, |(until, _)| (until - now).ceil() as u64),
            quotas: state.quota.report(now),
        });
        let worth_telling = reports.filter(|it| it.is_resting || it.paused_for > 0 || !it.quotas.is_empty());
        ServerLoad {
            in_flight: self.room.in_flight(),
            is_resting: self.rest.until > now,
            models: worth_telling.take(MOST_REPORTED).collect(),
        }
    }

    /// Those that the other gateways have yet to observe.
    pub fn own_pauses(&self, now: Seconds) -> impl Iterator<Item = Pause> {
        self.models.iter().filter_map(move |(&model, state)| match state.pause? {
            (until, Paused::Told) if until > now => Some(Pause { server: self.id, model, lasts: until - now }),
            _ => None,
        })
    }

    pub fn observe(&mut self, pause: Pause, now: Seconds) {
        if pause.server == self.id && pause.lasts > 0. {
            self.model(pause.model, now).pause_until(now + pause.lasts.min(LONGEST_PAUSE), Paused::Heard);
        }
    }

    fn model(&mut self, model: u64, now: Seconds) -> &mut ModelState {
        if self.models.len() >= MOST_MODELS && !self.models.contains_key(&model) {
            // Made-up names must not push out a pause, or a quota that is in use.
            let worth =
                |state: &ModelState| state.used.max(state.pause.map_or(0., |(until, _)| until)) + state.quota.worth();
            let least = self.models.iter().min_by(|(_, a), (_, b)| worth(a).total_cmp(&worth(b))).map(|(&key, _)| key);
            least.map(|key| self.models.remove(&key));
        }
        let new = || ModelState {
            quota: Quota::new(),
            rest: Rest::default(),
            pause: None,
            unheard: Some((now, 0)),
            used: now,
        };
        let state = self.models.entry(model).or_insert_with(new);
        state.used = now;
        state
    }
}

impl ModelState {
    fn pause_until(&mut self, until: Seconds, why: Paused) {
        if self.pause.is_none_or(|(known, was)| known < until || was == Paused::Trying) {
            self.pause = Some((until, why));
        }
    }
}
