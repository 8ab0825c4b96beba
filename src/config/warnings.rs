//! What is valid in a set of rules, but probably not what was meant.

use std::cmp::Reverse;

use super::{Settings, UpstreamSettings};
use crate::policy::Allowance;
use crate::policy::pricing::PriceTable;
use crate::policy::request::Field;
use crate::policy::rules::{Effect, Limiting, Overlaps, Rule, RuleSet};

/// `settings` is absent if the rules are checked on their own.
pub fn about(rules: &RuleSet, settings: Option<&Settings>) -> Vec<String> {
    let mut warnings: Vec<_> = rules.rules().iter().filter_map(sweeping).collect();
    warnings.extend(rules.rules().iter().flat_map(costs_above_tiers));
    warnings.extend(settings.into_iter().flat_map(|settings| unreachable_upstreams(&settings.upstreams)));
    warnings.extend(rules.rules().iter().flat_map(unreachable_prices));
    let own_prices = settings.and_then(|settings| settings.prices.as_ref()).map(|prices| &*prices.models);
    warnings
        .extend(own_prices.into_iter().flat_map(unreachable_lines).map(|warning| format!("prices.models: {warning}")));
    let (for_descriptors, for_requests): (Vec<_>, Vec<_>) =
        rules.rules().iter().partition(|rule| rule.is_for_descriptors());
    match settings.map(|settings| &settings.decisions) {
        Some(Some(_)) => warnings.extend(for_requests.into_iter().filter_map(changed_by_deciding_blind)),
        Some(None) => warnings.extend(for_descriptors.first().map(|rule| {
            format!("rule {} reads a domain, but no caller can send one until decisions is set", rule.name)
        })),
        None => {}
    }
    warnings
}

/// A `match` that was forgotten, or lost to a wrong indentation, would do this. An `unless` shows that it is meant.
fn sweeping(rule: &Rule) -> Option<String> {
    let effect = match &rule.effect {
        _ if !rule.matching.is_always() || rule.unless.is_some() || rule.shadow => return None,
        Effect::Block => "blocks every request",
        Effect::Exempt => "frees every request from all limits",
        Effect::Limit(limiting) if limiting.tier.allowance.capacity() == 0 => "puts every request under a limit of 0",
        Effect::Limit(_) => return None,
    };
    let (place, name) = (rule.location(), &rule.name);
    Some(format!("{place}: rule {name} has no match, so it {effect}; if that is meant, add \"match: {{path: /*}}\""))
}

fn unreachable_upstreams(upstreams: &[UpstreamSettings]) -> impl Iterator<Item = String> {
    let api_by_model = |upstream: &UpstreamSettings| {
        let reads_model = upstream.condition.fields().any(|field| *field == Field::Model);
        upstream.model_api.as_ref().filter(|_| reads_model).map(|it| it.api)
    };
    upstreams.iter().enumerate().filter_map(move |(index, upstream)| {
        // One that is chosen by model leaves the calls of other APIs to those after it.
        let is_rival = |earlier: &&UpstreamSettings| [None, api_by_model(upstream)].contains(&api_by_model(earlier));
        let rivals: Vec<_> = upstreams[..index].iter().filter(is_rival).collect();
        let conditions: Vec<_> = rivals.iter().map(|rival| &rival.condition).collect();
        upstream.condition.implies_any(&conditions).then(|| {
            let alone = rivals.iter().find(|rival| upstream.condition.implies_any(&[&rival.condition]));
            let cause = alone.map_or("those before it take".into(), |it| format!("{} comes first and takes", it.name));
            format!("upstream {} can never be reached, since {cause} all of its requests; move it up", upstream.name)
        })
    })
}

/// The limit and the cost of a request may come from different overrides, and such a cost is cut to the capacity.
fn costs_above_tiers(rule: &Rule) -> Vec<String> {
    /// Thousands of overrides can make millions of such pairs.
    const MOST_NAMED: usize = 100;
    let Some(Limiting { overrides, .. }) = rule.limiting() else { return Vec::new() };
    let mut costs: Vec<_> =
        overrides.iter().enumerate().filter_map(|(index, it)| Some((index, it.cost.as_ref()?.units))).collect();
    costs.sort_by_key(|&(_, units)| Reverse(units));
    let with_overlaps = |costs: Vec<(usize, u64)>| {
        (Overlaps::new(costs.iter().map(|&(index, _)| &overrides[index].when).collect(), overrides.len()), costs)
    };
    let mut bare_costs =
        with_overlaps(costs.iter().copied().filter(|&(index, _)| overrides[index].limit.is_none()).collect());
    let mut all_costs = with_overlaps(costs);

    let mut warnings = Vec::new();
    for (tier, chosen) in overrides.iter().enumerate() {
        let Some(capacity) = chosen.tier().map(|tier| tier.allowance.capacity()).filter(|&it| it > 0) else { continue };
        // An earlier override with a limit would have been the tier, and the tier's own cost beats later ones.
        let is_rival = |&(index, _): &(usize, u64)| {
            if index < tier { overrides[index].limit.is_none() } else { chosen.cost.is_none() }
        };
        let (overlaps, costs) = if chosen.cost.is_some() { &mut bare_costs } else { &mut all_costs };
        let too_high = costs.partition_point(|&(_, units)| units > capacity);
        let Some(positions) = overlaps.with(&chosen.when, too_high) else { break };
        let mut rivals: Vec<_> = positions.into_iter().map(|position| costs[position]).filter(is_rival).collect();
        rivals.sort_unstable();
        for (index, units) in rivals {
            if warnings.len() == MOST_NAMED {
                warnings
                    .push(format!("rule {}: more of its overrides have a cost above another's capacity", rule.name));
                return warnings;
            }
            warnings.push(format!(
                "rule {}: a request can get its capacity of {capacity} from override {tier} and its cost of {units} from override {index}; it is then charged only {capacity}",
                rule.name
            ));
        }
    }
    warnings
}

fn unreachable_prices(rule: &Rule) -> impl Iterator<Item = String> {
    let costs = rule.limiting().into_iter().flat_map(Limiting::costs);
    let tables = costs.filter_map(|cost| cost.tokens.as_ref()?.table.as_deref());
    tables.flat_map(unreachable_lines).map(|warning| format!("rule {}: {warning}", rule.name))
}

fn unreachable_lines(table: &PriceTable) -> impl Iterator<Item = String> {
    table.unreachable().map(|(pattern, earlier)| {
        format!("the price of {pattern:?} never applies, since {earlier:?} comes first; move it up")
    })
}

fn changed_by_deciding_blind(rule: &Rule) -> Option<String> {
    let mut changes = Vec::new();
    if let Some(limiting) = rule.limiting() {
        if matches!(limiting.tier.allowance, Allowance::Concurrency(_)) {
            changes.push("concurrency is skipped");
        }
        if !limiting.tier.terms.count_status.is_empty() {
            changes.push("count_status charges every request");
        }
        if limiting.tier.terms.response_costs {
            changes.push("a cost from the response is its default");
        }
    }
    if rule.fields().any(|field| matches!(field, Field::Body(_) | Field::Model)) {
        changes.push("body fields are missing unless the caller sends the body");
    }
    if rule.fields().any(|field| matches!(field, Field::CertSubject | Field::CertSan)) {
        changes.push("cert fields are missing unless the caller sends the certificate");
    }
    let doors = "forward-auth, auth-request and ext_authz, which never see the response";
    (!changes.is_empty())
        .then(|| format!("rule {} works differently through {doors}: {}", rule.name, changes.join("; ")))
}
