//! A call about several descriptors. They are assessed as one, so that they pass or fail together in one round trip.

use std::ops::Range;
use std::sync::Arc;

use super::door_options::DoorOptions;
use crate::counters::limiter::Verdict;
use crate::policy::algorithm::{Algorithm, Limit, Millis, Window};
use crate::policy::request::{Descriptor, Facts, Identity};
use crate::policy::rules::{Assessment, Rule, RuleSet};
use crate::policy::{Allowance, Charge, Charges, ClientId, Mode, Standing, Terms, Tier};

/// Stands for the rule of a limit that a caller brought. No rule can have this name, and none has this index.
pub const CALLERS_LIMIT: &str = "limit@caller";
const NO_RULE: usize = usize::MAX;

pub struct DescriptorAsk<'a> {
    pub descriptor: Descriptor<'a>,
    /// The caller's own limit, as requests per window, in place of the rules'.
    pub limit: Option<(u64, Millis)>,
    /// Units that are spent already, and so are charged even past the limit. 0 only looks.
    pub hits: Option<u64>,
    /// Its cost is given back, and not charged.
    pub is_refund: bool,
}

impl<'a> DescriptorAsk<'a> {
    /// The facts that stand for a whole call, in the log and before the bans: those of the descriptor with an address.
    pub fn leading_facts(asks: &'a [Self], identity: &'a Identity) -> Option<Facts<'a>> {
        let leading = asks.iter().find(|ask| ask.descriptor.address().is_some()).or(asks.first())?;
        Some(Facts::of_descriptor(&leading.descriptor, identity))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DescriptorVerdict {
    NoRule,
    Unlimited,
    Blocked,
    /// Under the rule that matters most, if several apply.
    Counted {
        rule: usize,
        rate: u64,
        window: Millis,
        remaining: u64,
        reset: Millis,
        over: bool,
    },
}

/// Remembers which of a call's charges belong to which descriptor.
#[derive(Default)]
pub struct DescriptorPlan(Vec<Part>);

struct Part {
    charges: Range<usize>,
    /// Its status if no counter speaks for it.
    otherwise: DescriptorVerdict,
}

pub fn assess_descriptors(
    rules: &RuleSet,
    asks: &[DescriptorAsk],
    identity: &Identity,
    options: DoorOptions,
) -> (Assessment, DescriptorPlan) {
    let assessments: Vec<_> = asks.iter().map(|ask| assess_one(rules, ask, identity, options)).collect();
    let rule_at = |index: usize| rules.rules().get(index);
    let applying = assessments
        .iter()
        .flat_map(|assessment| assessment.charges.iter().map(|charge| &charge.rule).chain(&assessment.exempting));
    let replaced: foldhash::HashSet<&str> =
        applying.filter_map(|&index| rule_at(index)).flat_map(|rule| &rule.replaces).map(AsRef::as_ref).collect();
    let is_replaced = |rule: &Rule| {
        [Some(&rule.name), rule.label.as_ref()].into_iter().flatten().any(|name| replaced.contains(&**name))
    };

    let (mut whole, mut parts) = (Assessment::default(), Vec::with_capacity(asks.len()));
    for assessment in assessments {
        let otherwise = match &assessment {
            Assessment { denial: Some(_), .. } => DescriptorVerdict::Blocked,
            _ if assessment.exempting.is_empty() && assessment.unlimited.is_empty() => DescriptorVerdict::NoRule,
            _ => DescriptorVerdict::Unlimited,
        };
        let first = whole.charges.len();
        whole
            .charges
            .extend(assessment.charges.into_iter().filter(|charge| !rule_at(charge.rule).is_some_and(is_replaced)));
        parts.push(Part { charges: first..whole.charges.len(), otherwise });
        whole.denial = whole.denial.or(assessment.denial);
        whole.exempting.extend(assessment.exempting);
        whole.shadowed.extend(assessment.shadowed);
        whole.unlimited.extend(assessment.unlimited);
    }
    let is_quota =
        |charge: &Charge| charge.mode != Mode::Refund && rule_at(charge.rule).is_some_and(|rule| rule.quota_mode);
    if whole.charges.iter().filter(|charge| is_quota(charge)).nth(1).is_some() {
        whole.charges.iter_mut().for_each(|charge| charge.is_alternative = is_quota(charge));
    }
    if whole.denial.is_some() {
        whole.charges.clear();
        whole.unlimited.clear();
    }
    (whole, DescriptorPlan(parts))
}

fn assess_one(rules: &RuleSet, ask: &DescriptorAsk, identity: &Identity, options: DoorOptions) -> Assessment {
    let options = DoorOptions { cost: ask.hits.or(options.cost), ..options };
    let mut assessment = options.assess(rules, &Facts::of_descriptor(&ask.descriptor, identity));
    if let Some(limit) = ask.limit.filter(|_| assessment.denial.is_none() && rules.knows_domain(ask.descriptor.domain))
    {
        let mut charges = Charges::from_iter([under_callers_limit(&ask.descriptor, limit, &assessment.charges)]);
        options.apply(&mut charges);
        assessment = charges.into();
    }
    if ask.is_refund || ask.hits.is_some() {
        let mode = if ask.is_refund { Mode::Refund } else { Mode::Forced };
        assessment.charges.iter_mut().for_each(|charge| charge.mode = mode);
    }
    if ask.is_refund {
        assessment.unlimited.clear();
    }
    assessment
}

/// Where a rule counts the descriptor over the same window, the caller's limit is another tier of that counter.
fn under_callers_limit(descriptor: &Descriptor, (rate, window): (u64, Millis), ruled: &Charges) -> Charge {
    let limit = Limit { algorithm: Algorithm::FixedWindow, window: Window::Span(window), rate, capacity: rate };
    let counts_alike = |theirs: &Limit| (theirs.algorithm, &theirs.window) == (limit.algorithm, &limit.window);
    let same_counter = ruled.iter().find(|charge| charge.tier.allowance.limit().is_some_and(counts_alike));
    let tier = |stored_as| Tier::new(stored_as, Allowance::Rate(limit.clone()), Terms::default());
    let (rule, tier, client) = match same_counter {
        Some(charge) => (charge.rule, tier(&charge.tier.stored_as).shown_as(&charge.tier.rule), charge.client),
        None => {
            let key = [("domain", descriptor.domain)].into_iter().chain(descriptor.entries.iter().copied());
            (NO_RULE, tier(CALLERS_LIMIT), ClientId::of(key))
        }
    };
    Charge::new(rule, Arc::new(tier), client, 1)
}

impl DescriptorPlan {
    /// One for each descriptor, in order. A call that was denied before the rules were asked is blocked as a whole.
    pub fn verdicts(&self, verdict: &Verdict) -> impl Iterator<Item = DescriptorVerdict> {
        let entries: Vec<_> = verdict.entries().collect();
        let counted = move |part: &Part| {
            let entries = entries.get(part.charges.clone())?.iter();
            let urgency = |(charge, standing): &(&Charge, &Standing)| {
                (charge.tier.terms.shadow, standing.refusal.is_none(), standing.remaining())
            };
            let (charge, standing) =
                entries.filter_map(|&(charge, standing)| Some((charge, standing?))).min_by_key(urgency)?;
            Some(counted_under(charge, standing))
        };
        let planned = self.0.iter().map(move |part| counted(part).unwrap_or(part.otherwise));
        planned.chain(std::iter::repeat(DescriptorVerdict::Blocked))
    }
}

fn counted_under(charge: &Charge, standing: &Standing) -> DescriptorVerdict {
    let allowance = &charge.tier.allowance;
    let (rate, window) =
        allowance.limit().map_or((allowance.capacity(), 0), |limit| (limit.rate, limit.window.length()));
    let refused = standing.refusal.is_some();
    let reset = standing.reset;
    let remaining = if refused { 0 } else { standing.remaining() };
    DescriptorVerdict::Counted {
        rule: charge.rule,
        rate,
        window,
        remaining,
        reset,
        over: refused && !charge.tier.terms.shadow,
    }
}
