//! Whom an edit of the rules treats differently.

use std::cmp::Reverse;

use foldhash::HashMap;
use serde::Serialize;

use super::replaying::shown_key;
use crate::pipeline::Passage;
use crate::policy::request::Field;

/// What an entry takes besides its texts, with the room that its table keeps free.
const ENTRY_BYTES: usize = 150;

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub newly_refused: Changed,
    pub newly_allowed: Changed,
}

#[derive(Debug, Serialize)]
pub struct Changed {
    pub requests: u64,
    /// Those with the most requests come first.
    pub clients: Vec<ChangedClient>,
}

#[derive(Debug, Serialize)]
pub struct ChangedClient {
    #[serde(flatten)]
    pub refused: Refused,
    pub requests: u64,
}

/// Who was refused, and by which rule.
#[derive(Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Refused {
    pub key: String,
    pub rule: String,
}

impl Refused {
    /// `None` if no rule has refused the request. Where one needs no key, clients are told apart by address.
    pub fn of(passage @ Passage { rules, facts, verdict, .. }: &Passage) -> Option<Self> {
        let (rule, key) = match verdict.refuser() {
            Some((charge, _)) => (charge.rule, shown_key(rules, charge, facts)),
            None => (*passage.refusing_rules().first()?, facts.show(&Field::Ip, facts.ip_key().as_str())),
        };
        Some(Self { key, rule: rules.rules()[rule].name.to_string() })
    }
}

#[derive(Default)]
pub struct Differences {
    newly_refused: HashMap<Refused, u64>,
    newly_allowed: HashMap<Refused, u64>,
    /// An estimate of the memory in use.
    pub bytes: usize,
}

impl Differences {
    /// Takes what the old rules and the new have made of one request.
    pub fn note(&mut self, old: Option<Refused>, new: Option<Refused>) {
        let (clients, refused) = match (old, new) {
            (None, Some(refused)) => (&mut self.newly_refused, refused),
            (Some(refused), None) => (&mut self.newly_allowed, refused),
            _ => return,
        };
        *clients.entry(refused).or_insert_with_key(|new| {
            self.bytes += ENTRY_BYTES + new.key.len() + new.rule.len();
            0
        }) += 1;
    }

    pub fn conclude(self) -> Comparison {
        let listed = |clients: HashMap<Refused, u64>| {
            let mut clients =
                Vec::from_iter(clients.into_iter().map(|(refused, requests)| ChangedClient { refused, requests }));
            clients.sort_unstable_by(|a, b| (Reverse(a.requests), &a.refused).cmp(&(Reverse(b.requests), &b.refused)));
            Changed { requests: clients.iter().map(|client| client.requests).sum(), clients }
        };
        Comparison { newly_refused: listed(self.newly_refused), newly_allowed: listed(self.newly_allowed) }
    }
}
