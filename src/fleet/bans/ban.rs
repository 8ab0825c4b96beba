//! Bans by hand.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Serialize};

use crate::books::{DecreeKind, StoredDecree};
use crate::fleet::decrees::Decree;
use crate::policy::algorithm::Millis;
use crate::policy::request::{Facts, Field};
use crate::policy::{ClientId, InvalidClientId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ban {
    pub target: BanTarget,
    /// `ip`, `user` or `account`.
    pub field: String,
    /// As the logs show it, so a secret is a fingerprint.
    pub value: String,
    pub reason: Option<String>,
    pub ends: Millis,
}

impl Decree for Ban {
    const KIND: DecreeKind = DecreeKind::Ban;
    type Index = BanIndex;

    fn target(&self) -> String {
        self.target.to_string()
    }

    fn ends(&self) -> Millis {
        self.ends
    }

    fn lifted(&self) -> Self {
        Self { ends: 0, ..self.clone() }
    }

    fn to_stored(&self) -> StoredDecree {
        let Self { field, value, reason, ends, .. } = self.clone();
        StoredDecree { target: self.target(), terms: [field, value], reason, ends }
    }

    fn from_stored(StoredDecree { target, terms: [field, value], reason, ends }: StoredDecree) -> Option<Self> {
        Some(Self { target: target.parse().ok()?, field, value, reason, ends })
    }
}

/// Whom a ban is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum BanTarget {
    Range(IpNet),
    /// A user or an account. It is a hash, since a user's name may be an API key.
    Named(ClientId),
}

impl BanTarget {
    /// Gives each range one spelling: no bits after the prefix, and IPv4 for addresses that only look like IPv6.
    pub fn range(range: IpNet) -> Self {
        let as_ipv4 = match range {
            IpNet::V6(range) => range.addr().to_ipv4_mapped().zip(range.prefix_len().checked_sub(96)),
            IpNet::V4(_) => None,
        };
        let as_ipv4 = as_ipv4.and_then(|(address, prefix)| Ipv4Net::new(address, prefix).ok());
        Self::Range(as_ipv4.map_or(range, IpNet::V4).trunc())
    }

    pub fn named(field: &Field, value: &[u8]) -> Self {
        Self::Named(ClientId::of([(field.to_string(), value)]))
    }
}

impl fmt::Display for BanTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) if range.prefix_len() == range.max_prefix_len() => range.addr().fmt(f),
            Self::Range(range) => range.fmt(f),
            Self::Named(id) => id.fmt(f),
        }
    }
}

impl FromStr for BanTarget {
    type Err = InvalidClientId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = text.parse().or_else(|_| text.parse::<std::net::IpAddr>().map(IpNet::from));
        range.map(Self::range).or_else(|_| text.parse().map(Self::Named))
    }
}

impl From<BanTarget> for String {
    fn from(target: BanTarget) -> Self {
        target.to_string()
    }
}

impl TryFrom<String> for BanTarget {
    type Error = InvalidClientId;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

#[derive(Default)]
pub struct BanIndex {
    bans: HashMap<BanTarget, Arc<Ban>>,
    /// The sizes of the banned ranges. An address takes one look-up for each.
    prefixes: BTreeSet<u8>,
    /// The other fields that have a ban, so that no value is hashed in vain.
    fields: HashSet<Field>,
}

impl BanIndex {
    /// Every value of a field counts, so that a client gains nothing by naming a second user.
    pub fn against(&self, facts: &Facts, now: Millis) -> Vec<Arc<Ban>> {
        let address = Some(facts.ip().to_canonical()).filter(|address| !address.is_unspecified());
        let ranges = self.prefixes.iter().filter_map(|&prefix| IpNet::new(address?, prefix).ok()).map(BanTarget::range);
        let named = |field| facts.values(field).into_iter().map(move |value| BanTarget::named(field, &value));
        let targets = ranges.chain(self.fields.iter().flat_map(named));
        let mut bans: Vec<_> =
            targets.filter_map(|it| self.bans.get(&it)).filter(|ban| ban.ends > now).cloned().collect();
        bans.sort_by_key(|ban| Reverse(ban.ends));
        bans
    }
}

impl FromIterator<Arc<Ban>> for BanIndex {
    fn from_iter<I: IntoIterator<Item = Arc<Ban>>>(bans: I) -> Self {
        let mut index = Self::default();
        for ban in bans {
            match ban.target {
                BanTarget::Range(range) => index.prefixes.extend([range.prefix_len()]),
                BanTarget::Named(_) => index.fields.extend(ban.field.parse::<Field>()),
            }
            index.bans.insert(ban.target, ban);
        }
        index
    }
}
