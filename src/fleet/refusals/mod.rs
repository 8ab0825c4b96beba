//! Who was refused, where and why, in bounded memory.
//!
//! Each worker has its `recent` refusals. Twice a second the gateway posts the latest of those for the others to read, and
//! files each in the `archive`, where a client's latest can be found for a day.

mod archive;
mod entry;
mod objection;
mod recent;

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use self::archive::Archive;
use self::entry::ClientKind;
pub use self::entry::{Clue, RecentRefusal};
pub(super) use self::objection::Objection;
use self::recent::Recent;
use super::link::Link;
use crate::counters::{Unavailable, wall_clock};
use crate::policy::algorithm::{DAY, Millis};
use crate::policy::request::Facts;
use crate::policy::rules::RuleSet;

pub(super) const FLUSH_INTERVAL: Duration = Duration::from_millis(500);
/// Workers beyond this many share their notes, so that memory does not grow with them.
pub(super) const LANES: usize = 32;
const BOARD: &str = "refusals";
/// A post is renewed without news too, in case Redis has restarted empty.
const REPOST_AFTER: Millis = 20_000;
const POST_LASTS: Duration = Duration::from_secs(60);
/// A post has the latest in earnest, and beyond those a few of each cause, so that a rare one shows too.
const LATEST_POSTED: usize = 200;
const POSTED_PER_CAUSE: usize = 10;
const MOST_POSTED: usize = 400;

pub struct Refusals {
    gateway: Box<str>,
    link: Link,
    lanes: [Lane; LANES],
    archives: [Archive; ClientKind::ALL.len()],
    /// When the next post is due. `None` until there has been a refusal.
    next_post: Mutex<Option<Millis>>,
}

/// A worker's refusals in earnest and in shadow, on cache lines of their own.
#[derive(Default)]
#[repr(align(128))]
struct Lane(Mutex<[Recent; 2]>);

impl Refusals {
    pub(super) fn new(gateway: &str, link: Link) -> Arc<Self> {
        let archives = ClientKind::ALL.map(Archive::new);
        Arc::new(Self {
            gateway: gateway.into(),
            link,
            lanes: Default::default(),
            archives,
            next_post: Mutex::default(),
        })
    }

    pub(super) fn note(&self, lane: usize, objection: &Objection, facts: &Facts, rules: &RuleSet) {
        let now = wall_clock();
        let describe = |count| RecentRefusal::new(objection, facts, rules, &self.gateway, now, count);
        self.lanes[lane].0.lock()[usize::from(objection.shadow)].note(objection, facts, now, describe);
    }

    /// This gateway's recent ones that are `wanted`, the latest first.
    pub fn own(&self, wanted: impl Fn(&RecentRefusal) -> bool) -> Vec<RecentRefusal> {
        let mut all = HashMap::default();
        self.lanes.iter().for_each(|lane| lane.0.lock().iter().for_each(|recent| recent.add_to(&mut all, &wanted)));
        latest_first(all.into_values())
    }

    /// The recent ones of the other gateways that run.
    pub async fn of_others(&self) -> Result<Vec<RecentRefusal>, Unavailable> {
        let link = self.link.clone();
        let posts = self.link.run(async move { link.posts::<Vec<RecentRefusal>>(BOARD).await }).await;
        Ok(posts.ok_or(Unavailable)??.into_iter().flatten().flatten().collect())
    }

    /// The latest of the last day under each clue. While Redis is down, only this gateway's.
    pub async fn filed_under(&self, clues: impl IntoIterator<Item = Clue>) -> Vec<RecentRefusal> {
        let mut found = Vec::new();
        for clue in clues {
            let archive = &self.archives[clue.kind as usize];
            found.extend(archive.own(&clue));
            if self.link.has_redis() {
                found.extend(archive.of_fleet(&self.link, &clue).await.ok().flatten());
            }
        }
        found.retain(is_of_last_day);
        found
    }

    /// Joins lists that may overlap.
    pub fn merged(refusals: impl IntoIterator<Item = RecentRefusal>) -> Vec<RecentRefusal> {
        let (all, mut seen) = (latest_first(refusals), HashSet::default());
        all.iter().filter(|refusal| seen.insert(refusal.sameness())).cloned().collect()
    }

    pub(super) async fn flush(&self) {
        let (now, mut has_news) = (wall_clock(), false);
        for lane in &self.lanes {
            let news = lane.0.lock().each_mut().map(Recent::take_news);
            has_news |= news.iter().any(Option::is_some);
            for refusal in news.into_iter().flatten().flatten().map(Arc::new) {
                refusal
                    .clues()
                    .for_each(|clue| self.archives[clue.kind as usize].file(clue, &refusal, self.link.has_redis()));
            }
        }
        if has_news {
            *self.next_post.lock() = Some(0);
        }
        if self.link.has_redis() {
            let _ = self.send(now).await;
        }
    }

    async fn send(&self, now: Millis) -> Result<(), Unavailable> {
        for archive in &self.archives {
            archive.send(&self.link, now).await?;
        }
        if self.next_post.lock().is_some_and(|due| due <= now) {
            self.link.post(BOARD, &worth_posting(&self.own(|_| true)), POST_LASTS).await?;
            *self.next_post.lock() = Some(now + REPOST_AFTER);
        }
        Ok(())
    }
}

fn is_of_last_day(refusal: &RecentRefusal) -> bool {
    refusal.time + DAY > wall_clock()
}

/// On a quiet gateway nothing pushes old ones out, so they are left out here.
fn latest_first(refusals: impl IntoIterator<Item = RecentRefusal>) -> Vec<RecentRefusal> {
    let mut all = Vec::from_iter(refusals.into_iter().filter(is_of_last_day));
    all.sort_by(|a, b| (b.time, &a.rule, b.count).cmp(&(a.time, &b.rule, a.count)));
    all
}

fn worth_posting(latest_first: &[RecentRefusal]) -> Vec<&RecentRefusal> {
    let (mut in_earnest, mut by_cause) = (0, HashMap::<_, usize>::default());
    let worth = latest_first.iter().filter(|refusal| {
        let of_cause = by_cause.entry((refusal.shadow, &refusal.rule, &refusal.upstream)).or_default();
        (in_earnest, *of_cause) = (in_earnest + usize::from(!refusal.shadow), *of_cause + 1);
        (!refusal.shadow && in_earnest <= LATEST_POSTED) || *of_cause <= POSTED_PER_CAUSE
    });
    worth.take(MOST_POSTED).collect()
}
