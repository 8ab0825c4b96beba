//! Limits that an operator gives one client for a while, in place of what a rule says.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::decrees::{Decree, Decrees};
use crate::books::{DecreeKind, StoredDecree};
use crate::config::{limit_in_place_of, multiplied_limit};
use crate::counters::wall_clock;
use crate::policy::algorithm::Millis;
use crate::policy::{Charge, ClientId, Mode, Tier};

pub type Overrides = Decrees<ClientOverride>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClientOverride {
    /// The name under which the rule's records are stored.
    pub rule: String,
    /// The client's ID.
    pub id: String,
    /// As the logs show it. Empty if only the ID is known.
    pub key: String,
    #[serde(flatten)]
    pub change: LimitChange,
    pub reason: Option<String>,
    pub ends: Millis,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LimitChange {
    /// As `limit_from` would read it.
    Limit(String),
    Times(f64),
}

impl LimitChange {
    /// What becomes of the tier that a client would have otherwise. `None` is unlimited.
    pub fn of(&self, tier: &Tier) -> Result<Option<Arc<Tier>>, String> {
        let allowance = match self {
            Self::Limit(text) => limit_in_place_of(tier, text)?,
            Self::Times(factor) => Some(multiplied_limit(tier, *factor)?),
        };
        Ok(allowance.map(|allowance| tier.with_allowance(allowance).into()))
    }
}

impl Decree for ClientOverride {
    const KIND: DecreeKind = DecreeKind::Override;
    type Index = OverrideIndex;

    fn target(&self) -> String {
        format!("{}:{}", self.rule, self.id)
    }

    fn ends(&self) -> Millis {
        self.ends
    }

    fn lifted(&self) -> Self {
        Self { ends: 0, ..self.clone() }
    }

    fn to_stored(&self) -> StoredDecree {
        let terms = [self.key.clone(), super::link::json(&self.change)];
        StoredDecree { target: self.target(), terms, reason: self.reason.clone(), ends: self.ends }
    }

    fn from_stored(StoredDecree { target, terms: [key, change], reason, ends }: StoredDecree) -> Option<Self> {
        let (rule, id) = target.rsplit_once(':')?;
        Some(Self { rule: rule.into(), id: id.into(), key, change: serde_json::from_str(&change).ok()?, reason, ends })
    }
}

/// A client has one entry for each rule under which it has an override.
pub struct OverrideIndex(HashMap<ClientId, Vec<Entry>>);

struct Entry {
    terms: Arc<ClientOverride>,
    /// The latest, so that a request parses nothing.
    applied: Mutex<Option<Applied>>,
}

/// A client's usual tier, and what the override makes of it.
type Applied = (Arc<Tier>, Option<Arc<Tier>>);

impl FromIterator<Arc<ClientOverride>> for OverrideIndex {
    fn from_iter<I: IntoIterator<Item = Arc<ClientOverride>>>(overrides: I) -> Self {
        let mut index = HashMap::<_, Vec<_>>::default();
        for (id, terms) in overrides.into_iter().filter_map(|terms| Some((terms.id.parse().ok()?, terms))) {
            index.entry(id).or_default().push(Entry { terms, applied: Mutex::default() });
        }
        Self(index)
    }
}

impl OverrideIndex {
    fn find(&self, rule: &str, client: ClientId) -> Option<&Entry> {
        self.0.get(&client)?.iter().find(|entry| entry.terms.rule == rule && entry.terms.ends > wall_clock())
    }
}

impl Overrides {
    /// `rule` is the name under which the rule's records are stored.
    pub fn of(&self, rule: &str, client: ClientId) -> Option<Arc<ClientOverride>> {
        Some(self.glance().index.find(rule, client)?.terms.clone())
    }

    /// The tier that the client has in place of this one. `None` is unlimited.
    pub fn tier(&self, tier: Arc<Tier>, client: ClientId) -> Option<Arc<Tier>> {
        let table = self.glance();
        let Some(Entry { terms, applied }) = table.index.find(&tier.stored_as, client) else { return Some(tier) };
        let mut applied = applied.lock();
        applied.take_if(|(base, _)| !Arc::ptr_eq(base, &tier));
        // One that no longer fits its rule, which has been edited since, changes nothing.
        applied.get_or_insert_with(|| (tier.clone(), terms.change.of(&tier).unwrap_or(Some(tier)))).1.clone()
    }

    pub fn apply(&self, charges: &mut [Charge]) {
        if self.glance().is_empty() {
            return;
        }
        for charge in charges {
            match self.tier(charge.tier.clone(), charge.client) {
                Some(tier) => charge.tier = tier,
                None => charge.mode = Mode::Unlimited,
            }
        }
    }
}
