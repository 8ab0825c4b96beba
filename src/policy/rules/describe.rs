//! Rules as they were understood, in the words of a rule file. The admin API and `check --json` get them with defaults
//! filled in and secrets redacted, and `check --yaml` as a native file that decides the same.
//!
//! The types are taken apart without `..`, so that a new field does not compile until it is described.

use std::ops::RangeInclusive;
use std::time::Duration;

use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::{Condition, Cost, Effect, IfMissing, Limiting, Override, OwnLimit, Rule, RuleSet, Test};
use crate::policy::algorithm::{Algorithm, DAY, WEEK, Window};
use crate::policy::{Allowance, OnFailure, Terms, Tier};

/// An object under construction.
#[derive(Default)]
struct Object(Map<String, Value>);

impl Object {
    /// Leaves out what is absent.
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.0.insert(name.to_owned(), value);
        }
    }
}

/// Gives the patterns of a test in one of their forms.
type Spelling = fn(&Test) -> &[String];

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.describe(|test| &test.shown).serialize(serializer)
    }
}

impl Rule {
    /// Whether it says the same as `other`, wherever the two are written.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        exported(self) == exported(other)
    }

    fn describe(&self, spelling: Spelling) -> Map<String, Value> {
        let Self { name, file, line, matching, unless, effect, shadow, message, label, replaces, quota_mode } = self;
        let mut rule = Object::default();
        rule.set("name", &**name);
        rule.set("file", &**file);
        rule.set("line", *line);
        rule.set("action", effect.name());
        rule.set("match", (!matching.is_always()).then(|| condition(matching, spelling)));
        rule.set("unless", unless.as_ref().map(|unless| condition(unless, spelling)));
        if let Effect::Limit(limiting) = effect {
            describe_limiting(&mut rule, limiting, spelling);
        }
        rule.set("shadow", *shadow);
        rule.set("message", message.as_deref());
        rule.set("quota_mode", quota_mode.then_some(true));
        rule.set("label", label.as_deref());
        rule.set("replaces", (!replaces.is_empty()).then(|| replaces.iter().map(|name| &**name).collect::<Value>()));
        rule.0
    }
}

impl Effect {
    /// The rule's `action`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Limit(_) => "limit",
            Self::Exempt => "exempt",
            Self::Block => "block",
        }
    }
}

fn describe_limiting(
    rule: &mut Object,
    Limiting { key, tier, cost, overrides, billing }: &Limiting,
    spelling: Spelling,
) {
    // The rule says `shadow` itself, and `response_costs` follows from its costs.
    let Terms { count_status: statuses, unit, ban, on_failure, is_per_gateway, shadow: _, response_costs: _ } =
        &tier.terms;
    rule.set("renamed_from", tier.renamed_from());
    rule.set("key", key.names());
    let if_missing = match key.if_missing {
        IfMissing::Ip => "ip",
        IfMissing::Skip => "skip",
        IfMissing::Deny => "deny",
    };
    rule.set("if_missing", if_missing);
    rule.set("ipv4_prefix", key.ipv4_prefix);
    rule.set("ipv6_prefix", key.ipv6_prefix);
    describe_allowance(rule, tier);
    rule.set("unit", unit.is_money().then(|| json!(unit)));
    rule.set("nodelay", Some(tier.nodelay()).filter(|&nodelay| nodelay > 1));
    rule.set("cost", cost.describe());
    rule.set(
        "overrides",
        (!overrides.is_empty()).then(|| overrides.iter().map(|it| describe_override(it, spelling)).collect::<Value>()),
    );

    rule.set("count_status", (!statuses.is_empty()).then(|| statuses.iter().map(status).collect::<Value>()));
    rule.set("ban", ban.map(|ban| humantime::format_duration(Duration::from_millis(ban)).to_string()));
    rule.set("on_failure", on_failure.map(OnFailure::name));
    rule.set("scope", is_per_gateway.then_some("gateway"));
    billing.describe(&mut rule.0, &|it| condition(it, spelling));
}

fn describe_override(Override { when, limit, cost }: &Override, spelling: Spelling) -> Value {
    let mut described = Object::default();
    described.set("when", condition(when, spelling));
    match limit {
        Some(OwnLimit::Tier(tier)) => describe_allowance(&mut described, tier),
        Some(OwnLimit::Unlimited) => described.set("limit", "unlimited"),
        None => {}
    }
    described.set("cost", cost.as_ref().map(Cost::describe));
    described.0.into()
}

fn describe_allowance(object: &mut Object, Tier { allowance, terms: Terms { unit, .. }, .. }: &Tier) {
    let Allowance::Rate(limit) = allowance else { return object.set("concurrency", allowance.capacity()) };
    object.set("limit", format!("{}/{}", unit.show(limit.rate), limit.window));
    object.set("algorithm", limit.algorithm.name());
    match (limit.algorithm, &limit.window) {
        (Algorithm::TokenBucket, _) if unit.is_money() => object.set("burst", unit.show(limit.capacity).to_string()),
        (Algorithm::TokenBucket, _) => object.set("burst", limit.capacity),
        (Algorithm::LeakyBucket, _) => object.set("queue", limit.capacity.saturating_sub(1)),
        (Algorithm::SlidingWindowRing { slots }, _) => object.set("slots", slots),
        (_, Window::Calendar(_, zone)) => object.set("timezone", zone.iana_name().unwrap_or("UTC")),
        (Algorithm::FixedWindow, Window::Span(DAY | WEEK)) => object.set("align", "epoch"),
        _ => {}
    }
}

fn status(range: &RangeInclusive<u16>) -> Value {
    if range.start() == range.end() { (*range.start()).into() } else { format!("{}xx", range.start() / 100).into() }
}

/// Always a list of alternatives, each a map from field to a list of patterns.
fn condition(condition: &Condition, spelling: Spelling) -> Value {
    let entry = |test: &Test| (test.field.to_string(), Value::from(spelling(test)));
    condition.alternatives.iter().map(|tests| tests.iter().map(entry).collect::<Value>()).collect()
}

impl RuleSet {
    /// The same for equal rules, wherever their files lie and however those are laid out.
    pub fn digest(&self) -> String {
        let mut hasher = Xxh3::new();
        hasher.update(json!(self.retired).to_string().as_bytes());
        for rule in self.rules() {
            let mut fields = exported(rule);
            fields.sort_all_objects();
            // A description has only the origin of this URL.
            let webhook = rule.limiting().and_then(|it| it.billing.notify.as_ref()).map(|it| it.url.to_string());
            hasher.update(json!([fields, webhook]).to_string().as_bytes());
        }
        format!("{:016x}", hasher.digest())
    }

    pub fn to_yaml(&self) -> Result<String, serde_yaml::Error> {
        let mut file = Object::default();
        file.set("retired", (!self.retired.is_empty()).then(|| json!(self.retired)));
        file.set("rules", self.rules().iter().map(exported).collect::<Value>());
        serde_yaml::to_string(&file.0)
    }
}

/// A description has every default filled in, and says each tier whole. A file says less.
fn exported(rule: &Rule) -> Value {
    let mut fields = rule.describe(|test| test.digested.as_deref().unwrap_or(&test.shown));
    let mut shared = Map::new();
    for tier in fields.get_mut("overrides").and_then(Value::as_array_mut).into_iter().flatten() {
        let Some(tier) = tier.as_object_mut() else { continue };
        drop_usual_burst(tier);
        // These are set on the rule for all of its tiers, even where its own window makes no use of them.
        shared.extend(["timezone", "align"].iter().filter_map(|name| tier.shift_remove_entry(*name)));
        tier.retain(|name, _| name != "algorithm" && name != "slots");
        tier.values_mut().for_each(unwrap_lone_items);
    }
    fields.extend(shared);
    drop_usual_burst(&mut fields);
    let defaults = json!({"action": "limit", "shadow": false, "if_missing": "ip", "cost": 1, "timezone": "UTC", "algorithm": "token_bucket"});
    fields
        .retain(|name, value| !["file", "line", "unit"].contains(&name.as_str()) && defaults.get(name) != Some(value));
    fields
        .iter_mut()
        .filter(|(name, _)| ["match", "unless", "key"].contains(&name.as_str()))
        .for_each(|(_, value)| unwrap_lone_items(value));
    fields.into()
}

fn drop_usual_burst(tier: &mut Map<String, Value>) {
    let rate = tier.get("limit").and_then(Value::as_str).and_then(|limit| limit.split('/').next());
    if tier.get("burst").is_some_and(|burst| Some(burst.to_string().trim_matches('"')) == rate) {
        tier.shift_remove("burst");
    }
}

/// Conditions and keys take a lone value for a list of one.
fn unwrap_lone_items(value: &mut Value) {
    match value {
        Value::Array(items) if items.len() == 1 => {
            *value = items.remove(0);
            unwrap_lone_items(value);
        }
        Value::Array(items) => items.iter_mut().for_each(unwrap_lone_items),
        Value::Object(fields) => fields.values_mut().for_each(unwrap_lone_items),
        _ => {}
    }
}
