//! What is kept of a refusal, and what it can be found by.

use std::ops::Not;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::objection::Objection;
use crate::policy::Mode;
use crate::policy::algorithm::Millis;
use crate::policy::request::{Facts, Field};
use crate::policy::rules::{KeyPart, RuleSet, cut_text};

/// In characters.
const LONGEST_TEXT: usize = 320;

/// The latest time that one gateway refused one client for one cause. Secrets are redacted.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Refusal")]
pub struct RecentRefusal {
    /// Milliseconds since 1970.
    pub time: Millis,
    /// How many requests the entry stands for.
    pub count: u64,
    /// Its name.
    pub gateway: String,
    pub rule: Option<String>,
    /// Set if this upstream had no room.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upstream: Option<String>,
    pub shadow: bool,
    pub reason: String,
    /// The method and path, or the domain.
    pub request: String,
    pub ip: Option<String>,
    pub user: Option<String>,
    pub account: Option<String>,
    /// A client's ID, as in the access log. With `key` and `override`, it tells the counter that refused, if one did.
    pub id: Option<String>,
    pub key: Option<String>,
    pub key_parts: Vec<KeyPart>,
    #[serde(rename = "override")]
    pub tier: Option<usize>,
    /// What the request would have cost that counter.
    pub cost: Option<u64>,
    /// Whether that cost was stated, and so is not cut to the limit.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub cost_is_exact: bool,
}

/// A value that a client may be looked up by.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Clue {
    pub(super) kind: ClientKind,
    pub(super) text: String,
}

/// Each kind has room of its own, so that strangers push out no customer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum ClientKind {
    Account,
    Named,
    Address,
}

impl ClientKind {
    pub const ALL: [Self; 3] = [Self::Account, Self::Named, Self::Address];
}

impl Clue {
    /// `field` is a request field, or `id`.
    pub fn new(field: &str, shown: &str) -> Self {
        let kind = match field {
            "account" => ClientKind::Account,
            "ip" | "id" => ClientKind::Address,
            _ => ClientKind::Named,
        };
        Self { kind, text: format!("{field}={}", cut_text(shown, LONGEST_TEXT)) }
    }
}

impl RecentRefusal {
    pub(super) fn new(
        objection: &Objection,
        facts: &Facts,
        rules: &RuleSet,
        gateway: &str,
        time: Millis,
        count: u64,
    ) -> Self {
        let cut = |text: &str| cut_text(text, LONGEST_TEXT);
        let show = |field: Field, value: &str| cut(&facts.identity().redaction.show(&field, value.as_bytes()));
        let charge = objection.charge();
        let limiting = charge.and_then(|charge| rules.rules().get(charge.rule)?.limiting());
        let key = charge.and_then(|charge| rules.key_of(charge, facts)).map(|key| key.cut(LONGEST_TEXT));
        Self {
            time,
            count,
            gateway: gateway.to_owned(),
            rule: objection.rule.map(str::to_owned),
            upstream: objection.upstream().map(str::to_owned),
            shadow: objection.shadow,
            reason: cut(&objection.reason()),
            request: match facts.descriptor() {
                Some(descriptor) => format!("domain {}", show(Field::Domain, descriptor.domain)),
                None => format!("{} {}", show(Field::Method, facts.method().as_str()), show(Field::Path, facts.path())),
            },
            ip: facts.has_address().then(|| show(Field::Ip, facts.ip_key().as_str())),
            user: facts.shown_user().map(|user| cut(&user)),
            account: facts.account().map(|account| show(Field::Account, account.id())),
            id: charge.map(|charge| charge.client.to_string()),
            key: key.as_ref().map(ToString::to_string),
            key_parts: key.unwrap_or_default().0,
            tier: limiting.and_then(|limiting| limiting.override_for(facts.resolved())).map(|(index, _)| index),
            cost: charge.map(|charge| charge.cost),
            cost_is_exact: charge.is_some_and(|charge| charge.mode == Mode::Exact),
        }
    }

    /// Alike for the entries that stand for repeats of one refusal.
    pub(super) fn sameness(&self) -> (bool, &str, [&Option<String>; 6]) {
        (self.shadow, &self.gateway, [&self.rule, &self.upstream, &self.id, &self.ip, &self.user, &self.account])
    }

    pub(super) fn clues(&self) -> impl Iterator<Item = Clue> {
        let callers = [("account", &self.account), ("user", &self.user), ("ip", &self.ip), ("id", &self.id)];
        let callers = callers.into_iter().filter_map(|(field, value)| Some(Clue::new(field, value.as_ref()?)));
        callers.chain(self.key_parts.iter().map(|part| Clue::new(&part.field, &part.value)))
    }
}
