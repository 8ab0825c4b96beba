//! What this gateway knows of one counter: its slips that are not yet posted, and where its client last stood.

use std::sync::Arc;

use prost::Message;

use super::folio::Folio;
use super::slip::{Run, Slip};
use crate::counters::stamp::TabId;
use crate::counters::written_limit::WrittenLimit;
use crate::counters::{CounterUpdate, Operation};
use crate::policy::algorithm::Millis;
use crate::policy::{Allowance, ClientId, Source, Standing, Terms, Tier};

const FORMAT: u8 = 1;

pub struct Tab {
    pub tier: Arc<Tier>,
    pub client: ClientId,
    pub is_account: bool,
    pub has_overage: bool,
    pub known: Option<Known>,
    /// Whether the share has been given its part of what is `known`.
    pub is_allotted: bool,
    /// The count of Redis's outages when it was last aligned, and when the database was last read.
    pub aligned_in: Option<u64>,
    pub read_at: Millis,
    /// How many grants the database had then.
    pub grants: u64,
    /// The store may differ from the database, and no slip is going to mend that.
    pub needs_check: bool,
    /// Redis lost it while the database was down, so its share decides until the books have caught up.
    pub is_stranded: bool,
    /// Its share has refused it since it was last checked.
    pub was_refused: bool,
    /// Whether it is on the list of those that upkeep looks at.
    pub is_listed: bool,
    /// Oldest first. Those from the outbox come before this process's own, of which there are two at most under one ID.
    pub slips: Vec<KeptSlip>,
    last_number: u64,
    /// Changes its ID when a window ends while both slips wait.
    salt: u64,
}

/// Where a client stood when the store or the database last said.
#[derive(Clone, Copy, Message)]
pub struct Known {
    #[prost(uint64, tag = "1")]
    pub time: Millis,
    /// Without holds, and until when it counts.
    #[prost(uint64, tag = "2")]
    used: u64,
    #[prost(uint64, tag = "3")]
    until: Millis,
    /// `None` unless it has had a grant.
    #[prost(uint64, optional, tag = "4")]
    pub credits: Option<u64>,
}

impl Known {
    pub fn of(standing: &Standing, now: Millis) -> Self {
        let used = standing.used.saturating_sub(standing.held);
        Self { time: now, used, until: now + standing.reset, credits: standing.debt.map(|_| standing.credits) }
    }

    pub fn used(&self, now: Millis) -> u64 {
        if now < self.until { self.used } else { 0 }
    }
}

pub struct KeptSlip {
    pub slip: Slip,
    pub stage: Stage,
    /// Calls under its stamp that have not been answered.
    pub calls: u32,
    /// How many of its late units Redis has been told of, and whether it has been closed there.
    pub told: u64,
    pub is_closed: bool,
    /// The costs of the calls under its stamp that may have been charged unheard.
    pub doubted: u64,
    /// It has seen a turn, and so must soon be somewhere safe.
    pub is_due: bool,
    pub saved: Saved,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Open,
    /// No further call gets its stamp.
    Sealed,
    /// It may have been posted, so nothing is added to it.
    Sent,
}

/// What the outbox has of a slip.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Saved {
    Nothing,
    Part,
    All,
}

impl KeptSlip {
    fn new(slip: Slip, stage: Stage, saved: Saved) -> Self {
        Self { slip, stage, calls: 0, told: 0, is_closed: false, doubted: 0, is_due: false, saved }
    }

    pub fn edit(&mut self) -> &mut Slip {
        if self.saved == Saved::All {
            self.saved = Saved::Part;
        }
        &mut self.slip
    }

    pub fn is_complete(&self) -> bool {
        self.stage > Stage::Open && self.calls == 0
    }

    /// Until it can be closed, what Redis may have charged already is kept back. Counted twice, even for a moment, it
    /// would push other requests into credits or overage.
    pub fn late_to_tell(&self) -> u64 {
        self.slip.late().saturating_sub(if self.is_complete() { 0 } else { self.doubted })
    }

    /// Whether Redis would decide better if it were told of this slip now.
    pub fn has_news(&self) -> bool {
        !self.is_closed && (self.late_to_tell() > self.told || (self.slip.has_doubt && self.is_complete()))
    }
}

/// Gives numbers to a tab's new slips.
pub struct Numbering<'a> {
    pub tab: TabId,
    pub next: &'a dyn Fn() -> u64,
    pub now: Millis,
}

impl Tab {
    pub fn new(update: &CounterUpdate) -> Self {
        Self {
            tier: update.tier.clone(),
            client: update.client,
            is_account: update.is_account,
            has_overage: update.overage,
            known: None,
            is_allotted: false,
            aligned_in: None,
            read_at: 0,
            grants: 0,
            needs_check: false,
            is_stranded: false,
            was_refused: false,
            is_listed: false,
            slips: Vec::new(),
            last_number: 0,
            salt: 0,
        }
    }

    /// An update on its counter that charges nothing.
    pub fn update(&self) -> CounterUpdate {
        let (is_account, overage) = (self.is_account, self.has_overage);
        CounterUpdate { is_account, overage, ..CounterUpdate::on(self.tier.clone(), self.client) }
    }

    /// Goes by the database from now on, whose clock said `its_now`.
    pub fn learn(&mut self, folio: &Folio, its_now: Millis, now: Millis) {
        self.known = Some(Known::of(&folio.standing(&self.tier, its_now), now));
        (self.is_allotted, self.read_at, self.grants) = (false, now, folio.ledger.grants());
    }

    pub fn has_had_grant(&self) -> bool {
        self.known.is_some_and(|known| known.credits.is_some())
    }

    /// The slip for a call that is about to be made.
    pub fn open_slip(&mut self, update: &CounterUpdate, numbering: &Numbering) -> &mut KeptSlip {
        self.slip_up_to(Stage::Open, update, numbering)
    }

    /// The slip for what the store has not heard. It joins the one that is in doubt if it can, since those are often
    /// the same requests.
    pub fn unsent_slip(&mut self, update: &CounterUpdate, numbering: &Numbering) -> &mut KeptSlip {
        self.slip_up_to(Stage::Sealed, update, numbering)
    }

    fn slip_up_to(&mut self, stage: Stage, update: &CounterUpdate, numbering: &Numbering) -> &mut KeptSlip {
        if !Arc::ptr_eq(&self.tier, &update.tier) {
            self.tier = update.tier.clone();
        }
        (self.is_account, self.has_overage) = (self.is_account || update.is_account, update.overage);
        // A mark has one time, so what it counts must all be of one window.
        let since = self.counts_since(numbering.now);
        let takes_more = |kept: &KeptSlip| kept.stage <= stage && kept.slip.time >= since;
        let in_doubt = self.slips.iter().rposition(|kept| takes_more(kept) && kept.slip.has_doubt);
        let index = in_doubt.or_else(|| self.slips.iter().position(takes_more));
        let index = index.unwrap_or_else(|| self.add_slip(numbering));
        &mut self.slips[index]
    }

    fn add_slip(&mut self, numbering: &Numbering) -> usize {
        self.last_number = 2 * (numbering.next)() + (self.last_number + 1) % 2;
        if self.slips.iter().filter(|kept| kept.slip.tab == numbering.tab.0 ^ self.salt).count() > 1 {
            self.salt = self.last_number << 16;
        }
        self.slips.iter_mut().for_each(|kept| kept.stage = kept.stage.max(Stage::Sealed));
        let slip = Slip::new(numbering.tab.0 ^ self.salt, self.last_number, numbering.now);
        self.slips.reserve_exact(1);
        self.slips.push(KeptSlip::new(slip, Stage::Open, Saved::Nothing));
        self.slips.len() - 1
    }

    /// What was charged before this takes nothing of a lasting limit.
    pub fn counts_since(&self, now: Millis) -> Millis {
        self.tier.lasting_limit().map_or(0, |limit| limit.counts_since(now))
    }

    /// Seals the open slip, unless the one before it has yet to be posted. Forgets those that need no posting.
    pub fn seal(&mut self) {
        for _ in 0..2 {
            self.slips.retain(|kept| !kept.is_complete() || kept.slip.needs_posting());
            if let Some((last, earlier)) = self.slips.split_last_mut()
                && earlier.iter().all(|kept| kept.slip.tab != last.slip.tab)
            {
                last.stage = last.stage.max(Stage::Sealed);
            }
        }
    }

    /// Notes what the store has done with an update that had the stamp of slip `number`.
    pub fn hear(
        &mut self,
        number: u64,
        operation: Operation,
        update: &CounterUpdate,
        standing: &mut Standing,
        entry: Entry,
    ) {
        let before = self.known.replace(Known::of(standing, entry.now));
        self.is_allotted = false;
        let Standing { counted, paid_by_credits, credits_expire, paid_by_overage, capacity, .. } = *standing;
        let heard = update.heard(operation, counted, (paid_by_credits, credits_expire), paid_by_overage);
        let undone = Some(update.cost).filter(|_| update.is_undoing && update.tier.is_lasting());
        let is_charged =
            !heard.is_nothing() || undone.is_some() || (operation == Operation::Settle && update.claim().is_none());
        let Some(kept) = self.own_slip(number).filter(|_| is_charged) else { return };
        kept.edit().hear(heard, entry.asked);
        if !entry.has_database {
            return;
        }

        let (used, mut run) = (standing.used.saturating_sub(standing.held), run_of(update, entry.now));
        (run.by_limit, run.credits, run.expires) = (heard.counted, heard.credits, heard.expires);
        if let Some(undone) = undone {
            run.by_limit = -(undone as i64);
        } else if operation != Operation::Refund {
            let excess = used.saturating_sub(capacity).min(counted);
            let unpaid = update.cost_for(standing.debt.is_some()).saturating_sub(counted - excess + paid_by_credits);
            run.by_limit = (heard.counted - excess as i64).max(0);
            // In a fault the store can be wrong about what is left. The database is not, so it has the last word.
            match (update.overage, update.is_final) {
                (true, true) => {
                    (run.undivided, run.credits) = (paid_by_credits + unpaid, 0);
                    standing.source = if run.undivided > 0 { Source::Provisional } else { Source::Store };
                }
                (false, true) => run.undivided = unpaid,
                (_, false) => run.excess = excess.min(heard.counted as u64),
            }
        }
        if (run.by_limit, run.credits, run.excess, run.undivided) == (0, 0, 0, 0) {
            return;
        }
        let was_reset = operation != Operation::Refund && before.is_some_and(|before| before.used > used);
        kept.slip.add(run, update.note.as_deref().unwrap_or_default(), was_reset);
    }

    pub fn own_slip(&mut self, number: u64) -> Option<&mut KeptSlip> {
        self.slips.iter_mut().rev().find(|kept| kept.slip.number == number && kept.stage < Stage::Sent)
    }

    /// The late units that are not part of what is `known`: those of this window, and what credits paid of earlier ones.
    pub fn untold(&self, now: Millis) -> (u64, u64) {
        let since = self.counts_since(now);
        let sum = |part: &dyn Fn(&Run) -> u64| {
            let of_slip = |kept: &KeptSlip| {
                let units = kept.slip.runs.iter().fold(0, |sum, run| part(run).saturating_add(sum));
                units.min(kept.slip.late().saturating_sub(kept.told))
            };
            self.slips.iter().map(of_slip).sum()
        };
        (
            sum(&|run| if run.time >= since { run.late } else { 0 }),
            sum(&|run| if run.time < since { run.late_beyond } else { 0 }),
        )
    }

    pub fn save(&self, slip: &Slip) -> Vec<u8> {
        let saved = SavedSlip {
            rule: self.tier.rule.to_string(),
            stored_as: self.tier.stored_as.to_string(),
            client: self.client.0.to_vec(),
            limit: self.tier.allowance.limit().map(WrittenLimit::new),
            capacity: self.tier.allowance.capacity(),
            is_account: self.is_account,
            has_overage: self.has_overage,
            known: self.known,
            slip: Some(slip.clone()),
        };
        [&[FORMAT][..], &saved.encode_to_vec()].concat()
    }

    /// A tab with the one slip that [`Self::save`] was given.
    pub fn recover(saved: &[u8]) -> Option<Self> {
        let saved = SavedSlip::decode(saved.strip_prefix(&[FORMAT])?).ok()?;
        let allowance = Allowance::Rate(saved.limit?.read(saved.capacity)?);
        let tier = Tier::new(&saved.stored_as, allowance, Terms::default()).shown_as(&saved.rule);
        let update = CounterUpdate::on(tier.into(), ClientId(saved.client.try_into().ok()?));
        Some(Self {
            is_account: saved.is_account,
            has_overage: saved.has_overage,
            known: saved.known,
            slips: vec![KeptSlip::new(saved.slip?, Stage::Sent, Saved::All)],
            ..Self::new(&update)
        })
    }
}

/// When and where something is entered on a tab.
#[derive(Clone, Copy)]
pub struct Entry {
    /// When the call was made.
    pub asked: Millis,
    pub now: Millis,
    pub has_database: bool,
}

/// A run on the update's terms, with no amounts.
pub fn run_of(update: &CounterUpdate, time: Millis) -> Run {
    Run { time, capacity: update.tier.allowance.capacity(), has_overage: update.overage, ..Run::default() }
}

#[derive(Message)]
struct SavedSlip {
    #[prost(string, tag = "1")]
    rule: String,
    #[prost(string, tag = "2")]
    stored_as: String,
    #[prost(bytes, tag = "3")]
    client: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    limit: Option<WrittenLimit>,
    #[prost(uint64, tag = "5")]
    capacity: u64,
    #[prost(bool, tag = "6")]
    is_account: bool,
    #[prost(bool, tag = "7")]
    has_overage: bool,
    #[prost(message, optional, tag = "8")]
    known: Option<Known>,
    #[prost(message, optional, tag = "9")]
    slip: Option<Slip>,
}
