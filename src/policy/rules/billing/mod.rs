//! The parts of a rule that follow a customer's contract.

mod client;
mod tiers;
mod values;

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_128;

use self::tiers::{ClientTiers, Contract};
use self::values::with_text;
pub use self::values::{LimitFrom, LimitReader, ResetsOn, ValueCheck};
use super::Condition;
use crate::policy::request::{Field, Reading};
use crate::policy::{Charge, Refusal, Standing, Tier};

#[derive(Debug, Default)]
pub struct Billing {
    pub limit_from: Option<LimitFrom>,
    /// The requests that pass beyond the limit.
    pub overage: Option<Condition>,
    pub notify: Option<Arc<Webhook>>,
    pub resets_on: Option<ResetsOn>,
    pub response: Option<Box<CustomResponse>>,
    pub tiers: ClientTiers,
}

/// Whom to tell when a client has used a share of its limit.
#[derive(Debug)]
pub struct Webhook {
    /// In ascending order, each once.
    pub percentages: Vec<u16>,
    pub url: Uri,
}

/// What a client gets in place of the 429.
#[derive(Debug)]
pub struct CustomResponse {
    pub status: StatusCode,
    /// With a body, they include its `Content-Type`.
    pub headers: HeaderMap,
    /// Absent: the usual problem document.
    pub body: Option<Bytes>,
}

impl Billing {
    /// The tier that this client really has. `chosen` is the one that the overrides chose, and `None` is unlimited.
    pub(super) fn tier(&self, chosen: Option<&Arc<Tier>>, own: &Arc<Tier>, reading: Reading) -> Option<Arc<Tier>> {
        let hash = |text: &str| Some(xxh3_128(text.as_bytes()));
        let limit = self.limit_from.as_ref().and_then(|it| with_text(reading.facts, &it.field, hash));
        let day = self.resets_on.as_ref().map(|resets_on| resets_on.day(reading.facts));
        if limit.is_none() && day.is_none() {
            return chosen.cloned();
        }
        self.tiers.get_or_make(Contract { chosen: chosen.map(|it| Arc::as_ptr(it).addr()), limit, day }, || {
            let base = chosen.unwrap_or(own);
            let tier = match self.limit_from.as_ref().and_then(|it| it.allowance(&base.allowance, reading.facts)) {
                Some(allowance) => Arc::new(base.with_allowance(allowance?)),
                None => Arc::clone(chosen?),
            };
            Some(day.map_or_else(|| tier.clone(), |day| Arc::new(tier.with_billing_day(day))))
        })
    }

    pub(super) fn adjust(&self, charge: &mut Charge, reading: Reading) {
        charge.overage = self.overage.as_ref().is_some_and(|overage| overage.holds(reading));
    }

    /// The rule's `response`, if the allowance is really spent, and not only held by others or shared in an outage.
    pub fn response_to(&self, standing: &Standing) -> Option<&CustomResponse> {
        self.response.as_deref().filter(|_| is_spent(standing) || standing.refusal == Some(Refusal::Banned))
    }

    /// The fields whose values must have a form, each with its check. `own` is the rule's tier.
    pub fn checks(&self, own: &Tier) -> impl Iterator<Item = (&Field, ValueCheck)> {
        let limit = self.limit_from.iter().map(|it| (&it.field, it.check(own.allowance.clone())));
        limit.chain(self.resets_on.iter().filter_map(ResetsOn::field).map(|field| (field, ValueCheck::Day)))
    }

    pub(super) fn fields(&self) -> impl Iterator<Item = &Field> {
        self.limit_fields().chain(self.overage.iter().flat_map(Condition::fields))
    }

    /// The fields that bear on a client's limit or window.
    fn limit_fields(&self) -> impl Iterator<Item = &Field> {
        self.limit_from.iter().map(|it| &it.field).chain(self.resets_on.iter().filter_map(ResetsOn::field))
    }

    /// Adds its fields as a rule file would say them.
    pub(super) fn describe(&self, rule: &mut Map<String, Value>, condition: &dyn Fn(&Condition) -> Value) {
        let Self { limit_from, overage, notify, resets_on, response, tiers: _ } = self;
        let fields = [
            ("limit_from", limit_from.as_ref().map(|it| it.field.to_string().into())),
            ("overage", overage.as_ref().map(|it| if it.is_always() { true.into() } else { condition(it) })),
            ("notify", notify.as_deref().map(Webhook::describe)),
            ("resets_on", resets_on.as_ref().map(ResetsOn::describe)),
            ("response", response.as_deref().map(CustomResponse::describe)),
        ];
        rule.extend(fields.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))));
    }
}

/// Whether a request was refused because the client has used its allowance up.
pub fn is_spent(standing: &Standing) -> bool {
    match standing.refusal {
        Some(Refusal::Spent) => true,
        // Every cost is too large for a prepaid balance that has run out.
        Some(Refusal::TooLarge) => standing.used >= standing.capacity,
        _ => false,
    }
}

impl Webhook {
    /// Only the URL's origin, since chat services put the secret in the path and others in the query.
    fn describe(&self) -> Value {
        let at: Vec<_> = self.percentages.iter().map(|percentage| format!("{percentage}%")).collect();
        let origin = self.url.scheme().zip(self.url.authority()).map(|(scheme, host)| format!("{scheme}://{host}"));
        json!({"at": at, "url": origin})
    }
}

impl CustomResponse {
    fn describe(&self) -> Value {
        let text = |bytes: &[u8]| Value::from(String::from_utf8_lossy(bytes));
        let headers: Map<_, _> =
            self.headers.iter().map(|(name, value)| (name.to_string(), text(value.as_bytes()))).collect();
        let mut described = json!({"status": self.status.as_u16(), "headers": headers});
        if let Some(body) = &self.body {
            described["body"] = text(body);
        }
        described
    }
}
