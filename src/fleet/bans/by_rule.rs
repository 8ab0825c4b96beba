//! Notes of the bans that rules have started.

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::fleet::decrees::MOST_DECREES;
use crate::policy::Charge;
use crate::policy::algorithm::Millis;
use crate::policy::rules::{KeyPart, ShownKey};

/// In characters. The client chooses its key, and could make it as long as a header.
const LONGEST_KEY: usize = 200;

/// Its JSON is a stored format: see `docs/stored-format.md`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RuleBan {
    /// The name under which the rule's records are stored.
    pub rule: String,
    /// The client's ID.
    pub id: String,
    /// As the logs show it.
    pub key: Option<String>,
    #[serde(default)]
    pub key_parts: Vec<KeyPart>,
}

impl RuleBan {
    pub(super) fn new(charge: &Charge, key: Option<ShownKey>) -> Self {
        let (key, key_parts) = key.map(|key| key.cut(LONGEST_KEY)).map(|key| (key.to_string(), key.0)).unzip();
        Self {
            rule: charge.tier.stored_as.to_string(),
            id: charge.client.to_string(),
            key,
            key_parts: key_parts.unwrap_or_default(),
        }
    }
}

/// When each ends. A ban for which there is no room is enforced all the same.
#[derive(Clone, Default)]
pub(super) struct RuleBans(HashMap<RuleBan, Millis>);

impl RuleBans {
    pub fn insert(&mut self, ban: RuleBan, ends: Millis) {
        if self.0.len() < MOST_DECREES {
            self.0.insert(ban, ends);
        }
    }

    pub fn bans(&self) -> impl Iterator<Item = &RuleBan> {
        self.0.keys()
    }

    pub fn with_ends(&self) -> impl ExactSizeIterator<Item = (&RuleBan, &Millis)> {
        self.0.iter()
    }

    pub fn remove(&mut self, others: &Self) {
        self.0.retain(|ban, ends| others.0.get(ban) != Some(ends));
    }

    pub fn drop_ended(&mut self, now: Millis) {
        self.0.retain(|_, ends| *ends > now);
    }
}
