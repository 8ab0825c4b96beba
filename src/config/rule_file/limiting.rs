//! Reads the parts of a rule that limits: key, terms, overrides and costs.

use std::sync::Arc;

use super::allowance::{self, Counting};
use super::billing;
use super::fields::{CostFields, LimitingFields, OverrideFields, TierFields};
use crate::config::declaration::{Declaration, forbid_each};
use crate::config::diagnostics::{closest, quoted};
use crate::config::price_fields::{self, Backing};
use crate::config::yaml::Entry;
use crate::config::{ConfigError, MAX_COUNT, conditions, notation};
use crate::policy::pricing::{PriceTable, Pricing, Unit};
use crate::policy::request::{Field, Redaction};
use crate::policy::rules::{Condition, Cost, IfMissing, Key, Limiting, Override, OwnLimit, Repeats, TokenPrices};
use crate::policy::{Allowance, Terms, Tier};

/// `matching` is absent if it was faulty.
pub fn read(
    rule: &LimitingFields,
    name: &str,
    stored_as: &str,
    shadow: bool,
    matching: Option<&Condition>,
    redaction: &Redaction,
) -> Option<Limiting> {
    // A descriptor has no address, so without a key all share one counter.
    let for_descriptors = matching.is_some_and(|matching| matching.fields().any(|field| *field == Field::Domain));
    let default_key = if for_descriptors { Vec::new() } else { vec![Field::Ip] };
    let fields = rule.key().entry().map_or(Some(default_key), |entry| key_fields(entry, matching));
    let if_missing = rule.if_missing().get();
    let overrides = rule.overrides().read(|list| list.each(OverrideFields::record)).unwrap_or_default();
    let costs_late = |tier: &TierFields| tier.cost().entry().is_some_and(Entry::is_map);
    let unit = allowance::unit(rule);
    let terms = Terms {
        count_status: rule.count_status().get(),
        unit,
        response_costs: unit.is_money() || costs_late(rule) || overrides.iter().any(|tier| costs_late(tier)),
        ban: rule.ban().get().and_then(|ban| ban.as_millis().try_into().ok()),
        shadow,
        on_failure: rule.on_failure().get(),
        is_per_gateway: rule.scope().get(),
    };
    if terms.is_per_gateway {
        forbid_each!(rule.{on_failure, overage}, "with \"scope: gateway\"", "remove it, or count for the whole fleet");
    }
    let counting = Counting::read(rule, &overrides);
    let billing = billing::read(rule, counting.as_ref(), redaction);
    let tiers = TierReader { nodelay: rule.nodelay().get(), counting, name, stored_as, terms, redaction };
    let tier = tiers.tier(rule);
    let cost = match rule.cost().entry() {
        Some(entry) => tiers.cost(entry, tier.as_deref()),
        None if unit.is_money() => cost_in_tokens(&Default::default(), unit),
        None => Some(Cost::default()),
    };
    let overrides: Vec<_> =
        overrides.iter().map(|it| tiers.read_override(it, tier.as_deref(), cost.as_ref())).collect();
    let overrides = overrides.into_iter().collect::<Option<_>>()?;
    Some(Limiting { key: key(rule, fields?, if_missing), tier: tier?, cost: cost?, overrides, billing })
}

fn key(rule: &LimitingFields, fields: Vec<Field>, if_missing: IfMissing) -> Key {
    if !fields.contains(&Field::Ip) && (fields.is_empty() || if_missing != IfMissing::Ip) {
        let fix = "remove it, or add ip to key";
        forbid_each!(rule.{ipv4_prefix, ipv6_prefix}, "in a rule that never counts by address", fix);
    }
    let mut key = Key::new(fields, if_missing);
    key.ipv4_prefix = rule.ipv4_prefix().given();
    key.ipv6_prefix = rule.ipv6_prefix().get();
    key
}

/// None for `global`.
fn key_fields(entry: Entry, matching: Option<&Condition>) -> Option<Vec<Field>> {
    let fields = entry.one_or_more(|item| item.parse(|text| key_field(text, matching)))?;
    let distinct: foldhash::HashSet<_> = fields.iter().collect();
    if distinct.len() < fields.len() {
        return entry.fail("key names a field twice", "name each once");
    }
    if fields.len() > 1 && fields.contains(&None) {
        return entry.fail("global can't be combined with fields", "remove \"global\" to count by the others");
    }
    Some(fields.into_iter().flatten().collect())
}

fn key_field(text: &str, matching: Option<&Condition>) -> Result<Option<Field>, ConfigError> {
    match notation::field(text) {
        Ok(Field::Param(name)) if matching.is_some_and(|matching| !matching.always_captures(&name)) => {
            let fix = format!("every path pattern in the rule's match needs a {{{}}} segment", name.escape_debug());
            Err(ConfigError::new(format!("unknown parameter {}", quoted(text)), fix))
        }
        Err(_) if text.eq_ignore_ascii_case("global") => Ok(None),
        Err(flaw) if closest(text, ["global"]).is_some() => {
            Err(ConfigError::new(flaw.problem, "did you mean \"global\"?"))
        }
        field => field.map(Some),
    }
}

/// What a rule and its overrides have in common.
struct TierReader<'a> {
    /// Absent if it was faulty.
    counting: Option<Counting>,
    name: &'a str,
    stored_as: &'a str,
    terms: Terms,
    nodelay: u64,
    redaction: &'a Redaction,
}

impl TierReader<'_> {
    fn tier(&self, fields: &TierFields) -> Option<Arc<Tier>> {
        Some(Arc::new(
            Tier::new(self.stored_as, self.counting.as_ref()?.allowance(fields)?, self.terms.clone())
                .shown_as(self.name)
                .with_nodelay(self.nodelay),
        ))
    }

    fn read_override(
        &self,
        record: &OverrideFields,
        rule_tier: Option<&Tier>,
        rule_cost: Option<&Cost>,
    ) -> Option<Override> {
        let when = record.when().read(|entry| conditions::read(entry, Repeats::All, self.redaction));
        let (limit, cost) = (record.limit().entry().or(record.concurrency().entry()), record.cost().entry());
        let own = match limit {
            None if cost.is_none() => {
                return record.lacks("limit, concurrency or cost", "an override sets one of them");
            }
            None => {
                forbid_each!(record.{burst, queue}, "without a limit", "give the override its own limit too");
                None
            }
            Some(limit) if limit.name == "limit" && limit.text()?.eq_ignore_ascii_case("unlimited") => {
                forbid_each!(record.{burst, queue, concurrency, cost}, "with \"limit: unlimited\"", "remove it");
                Some(OwnLimit::Unlimited)
            }
            Some(_) => Some(OwnLimit::Tier(self.tier(record)?)),
        };
        let tier = if let Some(OwnLimit::Tier(tier)) = &own { Some(&**tier) } else { None };
        let cost = match cost {
            Some(entry) => Some(self.cost(entry, tier.or(rule_tier))?),
            None => {
                check_fit(limit?, rule_cost?, tier)?;
                None
            }
        };
        Some(Override { when: when?, limit: own, cost })
    }

    /// `tier` is absent if it was faulty.
    fn cost(&self, entry: Entry, tier: Option<&Tier>) -> Option<Cost> {
        let unit = self.terms.unit;
        let cost = if entry.is_map() {
            let record = CostFields::record(entry)?;
            let is_in_tokens = unit.is_money() || record.tokens().is_given() || record.tokens_by_model().is_given();
            let cost = if is_in_tokens { cost_in_tokens(&record, unit) } else { cost_from_response(&record) };
            if let Some(context) = self.counting.as_ref().and_then(Counting::rules_out_late_charges) {
                return entry.fail(format!("a cost from the response has no use {context}"), "give a fixed cost");
            }
            cost?
        } else if unit.is_money() {
            return entry
                .fail("a fixed cost has no use with a limit in dollars", "remove it; each call costs its price");
        } else {
            Cost::fixed(entry.number(1..=MAX_COUNT)?)
        };
        check_fit(entry, &cost, tier)?;
        Some(cost)
    }
}

fn check_fit(entry: Entry, cost: &Cost, tier: Option<&Tier>) -> Option<()> {
    // A limit of 0 refuses every cost on purpose, or leaves it to credits.
    match tier.map(|tier| &tier.allowance).map(Allowance::capacity) {
        Some(capacity) if capacity > 0 && cost.units > capacity => entry.fail(
            format!("a cost of {} is above the capacity of {capacity}", cost.units),
            "lower the cost, or raise the limit, burst or queue",
        ),
        _ => Some(()),
    }
}

fn cost_from_response(record: &CostFields) -> Option<Cost> {
    record.assume_output().forbid("without tokens", "remove it");
    let pricing = if record.response_body().is_given() {
        record.response_header().forbid("beside response_body", "keep one of them");
        record.response_body().get().map(Pricing::ResponseBody)
    } else {
        record.response_header().required("x-cost").get().map(Pricing::ResponseHeader)
    };
    let units = record.default().required("1").get();
    Some(Cost { pricing: Some(Arc::new(pricing?)), ..Cost::fixed(units?) })
}

/// Without weights, the configuration's prices apply.
fn cost_in_tokens(record: &CostFields, unit: Unit) -> Option<Cost> {
    let context = if unit.is_money() { "with a limit in dollars" } else { "with a cost in tokens" };
    forbid_each!(record.{response_header, response_body, default}, context, "remove it");
    let by_model =
        record.tokens_by_model().entry().map_or(Some(Vec::new()), |it| price_fields::table(it, Backing::Nothing));
    let default = record.tokens().read(|entry| price_fields::line("*", entry, Backing::Nothing));
    let table =
        Some(PriceTable { by_model: by_model?, default }).filter(|it| !it.by_model.is_empty() || it.default.is_some());
    let prices = TokenPrices { table: table.map(Arc::new), unit, assumed_output: record.assume_output().get() };
    Some(Cost { tokens: Some(Arc::new(prices)), ..Cost::default() })
}
