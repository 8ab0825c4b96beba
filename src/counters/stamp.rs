//! What a gateway tells a store so that each unit of a lasting counter, and each credit, is paid exactly once.
//!
//! A gateway notes what it charges a client on a numbered slip (see `bookkeeping`), and stamps each update with that
//! number. The store adds what it charges under a stamp to the slip's *mark*. So whatever became of single calls, the
//! difference between slip and mark is what the store has got wrong, and telling it the slip twice does no harm.

use super::credits::Credits;
use crate::policy::algorithm::Millis;

/// Stands for one counter at one gateway process. Its last 16 bits are the same for that counter at every gateway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TabId(pub u64);

impl TabId {
    pub(super) fn is_for_counter_of(self, other: Self) -> bool {
        self.0 as u16 == other.0 as u16
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    pub tab: TabId,
    /// Counts up. A tab has two slips in use at most, one odd and one even. 0 if nothing is charged.
    pub slip: u64,
    /// How long the marks of a client that has had no grant must last.
    pub life: Millis,
    /// The database has the truth, and the store only a copy, under names of its own.
    pub is_copy: bool,
    /// A store that lacks its copy, or a part of it, answers [`crate::policy::Refusal::Unknown`] and does nothing.
    pub needs_copy: bool,
}

/// What a store has charged under one slip. Refunds count negatively.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Heard {
    /// What a lasting counter gained.
    pub counted: i64,
    pub credits: i64,
    pub overage: u64,
    /// When the last of those credits would have expired.
    pub expires: Millis,
}

impl Heard {
    pub(super) fn is_nothing(&self) -> bool {
        (self.counted, self.credits, self.overage) == (0, 0, 0)
    }
}

impl std::ops::Add for Heard {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            counted: self.counted.saturating_add(other.counted),
            credits: self.credits.saturating_add(other.credits),
            overage: self.overage.saturating_add(other.overage),
            expires: self.expires.max(other.expires),
        }
    }
}

/// What some operations take besides amounts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detail {
    Posting(Posting),
    Copy(FolioCopy),
    Lease(LeaseRequest),
    /// Makes a settlement happen once. Repeating it with the same token tells what it paid.
    Claim {
        token: u64,
        life: Millis,
    },
}

/// What a gateway says of its lease. Saying it twice does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseRequest {
    pub id: u64,
    /// Otherwise a lease that the store has lost, as in a reset, stays lost.
    pub is_new: bool,
    /// Since it was taken.
    pub spent: u64,
    /// What stays set aside even if nothing is granted.
    pub keep: u64,
    /// It asks for `want` in all, and has no use for less than `least`. It returns the lease by wanting 0.
    pub least: u64,
    pub want: u64,
}

impl LeaseRequest {
    /// Gives back all of a lease on a lasting counter, which learns from the books what was served.
    pub fn returning(id: u64) -> Self {
        Self { id, is_new: false, spent: 0, keep: 0, least: 0, want: 0 }
    }
}

/// The truth about a slip. The default tells nothing, and only keeps its mark fresh.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Posting {
    /// What the store should have charged. `None` if it must not be corrected by that.
    pub heard: Option<Heard>,
    /// Whether what it counted then is still on the counter.
    pub still_counts: bool,
    /// Whether the slip is complete. Calls under it that are still on their way will then be ignored.
    pub closes: bool,
    /// The units that were served without the store.
    pub late: u64,
    /// The first of those, whose window is over, and how many of them their limit did not cover.
    pub stale: u64,
    pub stale_beyond: u64,
}

/// What the database has of a client under a rule.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FolioCopy {
    /// A store keeps a later one that it has.
    pub version: u64,
    pub credits: Credits,
    /// Under a limit that is lasting.
    pub counter: Option<CounterCopy>,
    /// The last slip that the database has of each tab. The marks of later ones are added to the copy.
    pub posted: Vec<(TabId, u64)>,
    /// Whether to look for credits and for a counter from before there was a database. If there are any, the answer
    /// is [`crate::policy::Refusal::Unknown`].
    pub seeks_earlier: [bool; 2],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CounterCopy {
    /// As [`crate::policy::algorithm::Counter::numbers`] gives them.
    pub numbers: Vec<u64>,
    /// A counter whose usage is within these is right, and may be more exact than the copy.
    pub least: u64,
    pub most: u64,
    /// What was charged before this no longer counts.
    pub since: Millis,
}

/// How long a mark that the database has not caught up with is kept.
pub(super) const PENDING_MARK_LASTS: Millis = crate::policy::algorithm::HOUR;
/// A gateway that can't post a slip keeps its mark fresh. So one this old is of a gateway that has died, and is left out.
pub(super) const ABANDONED_AFTER: Millis = 8_000;
/// Without a database, how long a mark is kept, and one that has paid for late units.
pub(super) const MARK_LASTS: Millis = crate::policy::algorithm::DAY;
pub(super) const LATE_MARK_LASTS: Millis = 90 * MARK_LASTS;
/// How long a store keeps a copy on which nothing has been charged.
pub(super) const COPY_LASTS: Millis = 60_000;
