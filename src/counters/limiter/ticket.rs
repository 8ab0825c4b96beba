//! A request's holds as a text, which any gateway that shares the store can settle.
//!
//! A ticket describes its counters in full, so it outlives a reload of the rules and needs no account look-up. It has
//! a checksum and no signature: those who may settle are trusted to state any cost anyway.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::counters::written_limit::{HIGHEST_LIMIT, WrittenLimit, index_of};
use crate::counters::{HoldId, LONGEST_LIFETIME};
use crate::policy::algorithm::Millis;
use crate::policy::pricing::Unit;
use crate::policy::{Allowance, Charge, Mode, OnFailure, Terms, Tier};

const VERSION: u8 = 1;

/// A ticket names each of these by its index.
const MODES: [Mode; 5] = [Mode::Capped, Mode::Exact, Mode::Forced, Mode::Look, Mode::Unlimited];
const POLICIES: [Option<OnFailure>; 4] = [None, Some(OnFailure::Local), Some(OnFailure::Allow), Some(OnFailure::Deny)];
const KEEPERS: [ClaimKeeper; 3] = [ClaimKeeper::EarlierRelease, ClaimKeeper::Store, ClaimKeeper::Database];

#[derive(Debug)]
pub struct Ticket {
    pub(super) hold: HoldId,
    pub(super) issued: Millis,
    pub(super) lifetime: Millis,
    /// Each with its position in the request.
    pub(super) charges: Vec<(usize, Charge)>,
    pub(super) note: Vec<u8>,
    pub(super) keeper: ClaimKeeper,
}

/// Who remembers that a ticket has been settled. The issuer decides, so that all who settle it agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ClaimKeeper {
    /// The store does, and an earlier release may have noted it there in its own way.
    EarlierRelease,
    Store,
    Database,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("the hold is not one that a check has returned")]
pub struct DamagedTicket;

impl Ticket {
    pub(super) fn lapses(&self) -> Millis {
        self.issued.saturating_add(self.lifetime)
    }

    /// What its issuer left with it.
    pub fn note(&self) -> &[u8] {
        &self.note
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hold: HoldId(hold), issued, lifetime, .. } = *self;
        let charges = self.charges.iter().map(|(position, charge)| WrittenCharge::new(*position, charge)).collect();
        let mut bytes = vec![VERSION];
        let (note, keeper) = (self.note.clone(), index_of(&KEEPERS, &self.keeper));
        bytes.extend(WrittenTicket { hold, issued, lifetime, charges, note, keeper }.encode_to_vec());
        bytes.extend(xxh3_64(&bytes).to_be_bytes());
        f.write_str(&URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl FromStr for Ticket {
    type Err = DamagedTicket;

    fn from_str(text: &str) -> Result<Self, DamagedTicket> {
        read(text).ok_or(DamagedTicket)
    }
}

fn read(text: &str) -> Option<Ticket> {
    let bytes = URL_SAFE_NO_PAD.decode(text).ok()?;
    let (content, _) = bytes.split_last_chunk().filter(|(content, sum)| xxh3_64(content).to_be_bytes() == **sum)?;
    let WrittenTicket { hold, issued, lifetime, charges, note, keeper } =
        Message::decode(content.strip_prefix(&[VERSION])?).ok()?;
    let charges_note = Some(String::from_utf8_lossy(&note).into()).filter(|_| !note.is_empty());
    let charges = charges.into_iter().map(|charge| charge.read(charges_note.clone())).collect::<Option<_>>()?;
    let keeper = *KEEPERS.get(keeper as usize)?;
    (lifetime <= LONGEST_LIFETIME).then_some(Ticket { hold: HoldId(hold), issued, lifetime, charges, note, keeper })
}

#[derive(Message)]
struct WrittenTicket {
    #[prost(uint64, tag = "1")]
    hold: u64,
    #[prost(uint64, tag = "2")]
    issued: u64,
    #[prost(uint64, tag = "3")]
    lifetime: u64,
    #[prost(message, repeated, tag = "4")]
    charges: Vec<WrittenCharge>,
    #[prost(bytes, tag = "5")]
    note: Vec<u8>,
    #[prost(uint32, tag = "6")]
    keeper: u32,
}

#[derive(Message)]
struct WrittenCharge {
    #[prost(uint32, tag = "1")]
    position: u32,
    #[prost(uint32, tag = "2")]
    rule_index: u32,
    #[prost(string, tag = "3")]
    stored_as: String,
    #[prost(string, tag = "4")]
    client: String,
    #[prost(uint64, tag = "5")]
    cost: u64,
    #[prost(uint32, tag = "6")]
    mode: u32,
    #[prost(bool, tag = "7")]
    overage: bool,
    #[prost(uint64, tag = "8")]
    capacity: u64,
    /// Absent under `concurrency`.
    #[prost(message, optional, tag = "9")]
    limit: Option<WrittenLimit>,
    /// The first and the last status of each range.
    #[prost(uint32, repeated, tag = "10")]
    count_status: Vec<u32>,
    #[prost(uint32, tag = "11")]
    on_failure: u32,
    #[prost(bool, tag = "12")]
    shadow: bool,
    /// Absent unless the rule has been renamed.
    #[prost(string, optional, tag = "13")]
    shown_as: Option<String>,
    #[prost(bool, tag = "14")]
    is_account: bool,
    #[prost(bool, tag = "15")]
    is_per_gateway: bool,
    #[prost(bool, tag = "16")]
    is_money: bool,
}

impl WrittenCharge {
    fn new(position: usize, charge: &Charge) -> Self {
        let Tier { rule, stored_as, allowance, terms, .. } = &*charge.tier;
        Self {
            position: position as u32,
            rule_index: charge.rule as u32,
            stored_as: stored_as.to_string(),
            shown_as: charge.tier.renamed_from().map(|_| rule.to_string()),
            client: charge.client.to_string(),
            cost: charge.cost,
            mode: index_of(&MODES, &charge.mode),
            overage: charge.overage,
            capacity: allowance.capacity(),
            limit: allowance.limit().map(WrittenLimit::new),
            count_status: terms.count_status.iter().flat_map(|it| [*it.start(), *it.end()]).map(u32::from).collect(),
            on_failure: index_of(&POLICIES, &terms.on_failure),
            shadow: terms.shadow,
            is_per_gateway: terms.is_per_gateway,
            is_account: charge.is_account,
            is_money: terms.unit.is_money(),
        }
    }

    fn read(self, note: Option<Arc<str>>) -> Option<(usize, Charge)> {
        let capacity = Some(self.capacity).filter(|&capacity| capacity <= HIGHEST_LIMIT)?;
        let allowance = match self.limit {
            Some(limit) => Allowance::Rate(limit.read(capacity)?),
            None => Allowance::Concurrency(capacity),
        };
        let terms = Terms {
            count_status: self.count_status.as_chunks().0.iter().map(|&[from, to]| from as u16..=to as u16).collect(),
            response_costs: true,
            unit: if self.is_money { Unit::UsdMicro } else { Unit::Plain },
            shadow: self.shadow,
            is_per_gateway: self.is_per_gateway,
            on_failure: *POLICIES.get(self.on_failure as usize)?,
            ..Terms::default()
        };
        let shown_as = self.shown_as.as_ref().unwrap_or(&self.stored_as);
        let tier = Arc::new(Tier::new(&self.stored_as, allowance, terms).shown_as(shown_as));
        let mut charge = Charge::new(self.rule_index as usize, tier, self.client.parse().ok()?, self.cost).held();
        (charge.mode, charge.overage) = (*MODES.get(self.mode as usize)?, self.overage);
        (charge.is_account, charge.note) = (self.is_account, note);
        Some((self.position as usize, charge))
    }
}
