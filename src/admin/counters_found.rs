//! The counters that a search finds for a client, and what the store says of each now.

use futures_util::future::try_join_all;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Serialize;

use super::overrides::ShownOverride;
use super::route::AdminCall;
use super::standing::{ClientFields, Figures, RuleCounter, WhichTiers};
use super::subject::{SearchSubject, is_name};
use crate::counters::Unavailable;
use crate::counters::limiter::Verdict;
use crate::fleet::RecentRefusal;
use crate::pipeline::Snapshot;
use crate::policy::request::{Field, Identity};
use crate::policy::rules::{Assessment, IfMissing, Key, KeyPart, Rule, RuleSet};
use crate::policy::{Charge, Charges, ClientId, Mode};

const MOST_COUNTERS: usize = 200;

/// A counter that may be a client's.
#[derive(Clone)]
pub struct FoundCounter<'a> {
    rule: usize,
    id: ClientId,
    key: Option<String>,
    source: FoundBy<'a>,
    /// False if the client only shares it with others, as it does an address's.
    is_own: bool,
}

#[derive(Clone, Copy)]
enum FoundBy<'a> {
    /// Its latest.
    Refusal(&'a RecentRefusal),
    Traffic,
    ClientsValues,
    /// The client may have nothing to do with it, so it is listed only if it is in use.
    Guess,
    /// It is everyone's, so it is listed only if it refuses.
    Global,
}

/// A counter whose key is known by name.
pub struct SeenCounter {
    rule: usize,
    id: ClientId,
    key: Option<String>,
    key_parts: Vec<KeyPart>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Counter")]
pub struct ShownCounter {
    rule: Box<str>,
    shadow: bool,
    /// A client's ID, as in the access log.
    id: String,
    key: Option<String>,
    /// False if the client only shares it with others, as it does an address's or a global one.
    is_own: bool,
    /// Whether it would refuse the client's next request, if that costs what the last refused one did.
    refusing: bool,
    /// Whether it would refuse only some of the account's API keys.
    refusing_some_keys: bool,
    /// Whether the client passes beyond the limit.
    has_overage: bool,
    /// If false, tiers has every tier that the client may be in.
    limit_is_certain: bool,
    /// Empty if the client has no limit.
    tiers: Vec<ShownTier>,
    /// What an operator has made of the limit. The tiers include it.
    overridden: Option<ShownOverride>,
}

#[derive(Serialize, JsonSchema)]
struct ShownTier {
    r#override: Option<usize>,
    /// Whether the client's latest refusal was in this tier.
    last_refused: bool,
    /// Whether a request of this cost would be refused now.
    refuses: bool,
    cost: u64,
    #[serde(flatten)]
    figures: Figures,
}

/// The busiest, and those under a ban.
pub async fn counters_seen(AdminCall { gateway, snapshot, .. }: AdminCall<'_>) -> Vec<SeenCounter> {
    let busiest = gateway.top.counters(snapshot.rules.rules()).await.into_iter();
    let busiest = busiest.filter_map(|it| {
        Some(SeenCounter { rule: it.rule, id: it.id.parse().ok()?, key: Some(it.key), key_parts: it.key_parts })
    });
    // While Redis is down, the search goes on with what this gateway knows.
    let banned = gateway.bans.by_rule().await.unwrap_or_default().into_iter().filter_map(|it| {
        let (rule, _) = snapshot.rules.stored_under(&it.rule)?;
        Some(SeenCounter { rule, id: it.id.parse().ok()?, key: it.key, key_parts: it.key_parts })
    });
    busiest.chain(banned).collect()
}

/// Those that have refused the client, those that are known to be its own, and those that its values lead to.
/// `variants` are the client as each of its keys has it.
pub fn counters_of<'a>(
    subject: &SearchSubject,
    variants: &[&ClientFields],
    refusals: &'a [RecentRefusal],
    seen: &[SeenCounter],
    Snapshot { rules, settings, .. }: &Snapshot,
) -> Vec<FoundCounter<'a>> {
    let is_own = |id, key: &[KeyPart]| subject.id == Some(id) || subject.is_in(key);
    let refused = refusals.iter().filter_map(|refusal| {
        let (rule, id) = (rules.find(refusal.rule.as_deref()?)?.0, refusal.id.as_deref()?.parse().ok()?);
        let is_own = is_own(id, &refusal.key_parts);
        has_same_key(rules, rule, refusal).then(|| FoundCounter {
            rule,
            id,
            key: refusal.key.clone(),
            source: FoundBy::Refusal(refusal),
            is_own,
        })
    });
    let seen = seen.iter().filter(|it| is_own(it.id, &it.key_parts));
    let seen = seen.map(|it| FoundCounter {
        rule: it.rule,
        id: it.id,
        key: it.key.clone(),
        source: FoundBy::Traffic,
        is_own: true,
    });
    let derived = variants.iter().flat_map(|client| {
        rules
            .rules()
            .iter()
            .enumerate()
            .filter_map(|(index, rule)| derive(subject, client, index, rule, &settings.identity))
    });

    let mut counters = Vec::<FoundCounter>::new();
    for counter in refused.chain(seen).chain(derived) {
        if let Some(known) = counters.iter_mut().find(|it| (it.rule, it.id) == (counter.rule, counter.id)) {
            // A refusal does not tell that a team's counter is its member's own.
            known.is_own |= counter.is_own;
        } else if counters.len() < MOST_COUNTERS {
            counters.push(counter);
        }
    }
    counters
}

/// False if the rule has been edited since, so that the refusal's counter is nobody's.
fn has_same_key(rules: &RuleSet, rule: usize, RecentRefusal { key, key_parts, .. }: &RecentRefusal) -> bool {
    rules.rules()[rule].limiting().is_some_and(|limiting| {
        let fits = |(field, part): (&Field, &KeyPart)| part.stands_in || part.field == field.to_string();
        key.is_none()
            || (limiting.key.fields().count() == key_parts.len() && limiting.key.fields().zip(key_parts).all(fits))
    })
}

fn derive<'a>(
    subject: &SearchSubject,
    client: &ClientFields,
    index: usize,
    rule: &Rule,
    identity: &Identity,
) -> Option<FoundCounter<'a>> {
    let (key, facts) = (&rule.limiting()?.key, client.facts(identity));
    let counter = |id, key, source| {
        Some(FoundCounter { rule: index, id, key, source, is_own: !matches!(source, FoundBy::Global) })
    };
    if let Some(id) = subject.id {
        return counter(id, None, FoundBy::Guess);
    }
    let fits_range = subject.range.is_none_or(|range| is_one_client(range, key, identity));
    if !fits_range || !rule.concerns(&facts, |field| client.knows(field)) {
        return None;
    }
    let shown = rule.shown_key(facts.resolved());
    let of_facts = |source| counter(rule.client_of(&facts)?, shown.as_ref().map(ToString::to_string), source);
    let is_whole = || shown.as_ref().is_some_and(|key| key.0.iter().all(|part| !part.stands_in));
    match key.fields().map(|field| client.value(field)).collect::<Option<Vec<_>>>() {
        Some(values) if values.is_empty() => of_facts(FoundBy::Global).filter(|_| !rule.is_for_descriptors()),
        Some(_) if key.fields().eq([&Field::Ip]) => of_facts(FoundBy::ClientsValues),
        Some(values) => {
            let shown = key.fields().zip(&values).map(|(field, it)| identity.redaction.show(field, it.as_bytes()));
            counter(
                rule.client_id(&values, identity).ok()?,
                Some(shown.collect::<Vec<_>>().join(" ")),
                FoundBy::ClientsValues,
            )
        }
        // An account stands in for the parent that it lacks, and a parent has fields too.
        None if key.fields().all(is_name) && is_whole() => of_facts(FoundBy::ClientsValues),
        // The address stands in for a caller that sends no key.
        None if subject.field == Some(Field::Ip) && subject.range.is_some() && key.if_missing == IfMissing::Ip => {
            of_facts(FoundBy::Guess)
        }
        None => None,
    }
}

/// Whether all of the range shares one counter under this key.
fn is_one_client(range: IpNet, key: &Key, identity: &Identity) -> bool {
    let counted = match range {
        IpNet::V4(_) => key.ipv4_prefix.unwrap_or(32),
        IpNet::V6(_) => key.ipv6_prefix.unwrap_or(identity.ipv6_prefix),
    };
    range.prefix_len() >= counted
}

impl FoundCounter<'_> {
    /// Whether traffic or a ban has shown it.
    pub fn was_seen(&self) -> bool {
        matches!(self.source, FoundBy::Refusal(_) | FoundBy::Traffic)
    }
}

/// Those that refuse come first, and then the others that are used up.
pub async fn show_all(
    call: AdminCall<'_>,
    found: &[FoundCounter<'_>],
    variants: &[&ClientFields],
) -> Result<Vec<ShownCounter>, Unavailable> {
    let shown = try_join_all(found.iter().map(|counter| ShownCounter::read(call, counter, variants))).await?;
    let is_listed = |(shown, found): &(ShownCounter, &FoundCounter)| match found.source {
        FoundBy::Guess => shown.is_in_use(),
        FoundBy::Global => shown.refusing,
        FoundBy::Refusal(_) | FoundBy::Traffic | FoundBy::ClientsValues => true,
    };
    let mut listed: Vec<_> = shown.into_iter().zip(found).filter(is_listed).map(|(shown, _)| shown).collect();
    let has_room =
        |counter: &ShownCounter| counter.tiers.iter().all(|tier| tier.figures.remaining > tier.figures.credits);
    listed.sort_by_cached_key(|it| (!it.refusing, it.shadow, has_room(it), it.rule.clone(), it.key.clone()));
    Ok(listed)
}

impl ShownCounter {
    async fn read(
        call: AdminCall<'_>,
        found: &FoundCounter<'_>,
        variants: &[&ClientFields],
    ) -> Result<Self, Unavailable> {
        let Snapshot { rules, settings, .. } = call.snapshot;
        let rule = &rules.rules()[found.rule];
        let counter = RuleCounter { index: found.rule, rule, id: found.id };
        let refusal = if let FoundBy::Refusal(refusal) = found.source { Some(refusal) } else { None };
        let mut shown = Self {
            rule: rule.name.clone(),
            shadow: rule.shadow,
            id: found.id.to_string(),
            key: found.key.clone(),
            is_own: found.is_own,
            refusing: !rule.shadow,
            refusing_some_keys: false,
            has_overage: true,
            limit_is_certain: true,
            tiers: Vec::new(),
            overridden: call
                .gateway
                .fleet
                .overrides
                .of(rule.stored_as(), found.id)
                .map(|it| ShownOverride::of(&it, rules)),
        };
        for client in variants {
            if !rule.concerns(&client.facts(&settings.identity), |field| client.knows(field)) {
                shown.refusing = false;
                continue;
            }
            let standing = counter.standing(call, client, WhichTiers::Possible).await?;
            // Where the request decides, only a refusal shows that the client has none.
            let overage = standing.has_overage.unwrap_or(refusal.is_none());
            let mut tiers = Vec::new();
            for (index, standing, tier) in standing.tiers {
                let last = refusal.filter(|refusal| refusal.tier == index);
                let (cost, is_exact) = last.map_or((1, false), |it| (it.cost.unwrap_or(1), it.cost_is_exact));
                let mut charge = counter.charge(&tier);
                (charge.cost, charge.overage, charge.mode) =
                    (cost, overage, if is_exact { Mode::Exact } else { Mode::Capped });
                let refuses = would_refuse(call, charge).await;
                tiers.push(ShownTier {
                    r#override: index,
                    last_refused: last.is_some(),
                    refuses,
                    cost,
                    figures: Figures::of(standing, rule),
                });
            }
            let is_out = match tiers.iter().find(|tier| tier.last_refused) {
                Some(tier) => tier.refuses,
                None => !tiers.is_empty() && tiers.iter().all(|tier| tier.refuses),
            };
            (shown.refusing, shown.refusing_some_keys) = (shown.refusing && is_out, shown.refusing_some_keys || is_out);
            shown.has_overage &= overage;
            shown.limit_is_certain &= standing.limit_is_certain;
            let kind = |tier: &ShownTier| (tier.r#override, tier.figures.limit);
            tiers.retain(|tier| shown.tiers.iter().all(|known| kind(known) != kind(tier)));
            shown.tiers.append(&mut tiers);
        }
        shown.refusing_some_keys &= !shown.refusing && !rule.shadow;
        Ok(shown)
    }

    /// Only the client's own counters tell that it exists.
    pub fn is_in_use(&self) -> bool {
        let mut figures = self.tiers.iter().map(|tier| &tier.figures);
        self.is_own
            && (self.overridden.is_some()
                || figures.any(|it| it.used > 0 || it.credits + it.debt > 0 || it.banned_for > 0))
    }
}

async fn would_refuse(call: AdminCall<'_>, charge: Charge) -> bool {
    let mut verdict = Verdict::from(Assessment::from(Charges::from_iter([charge])));
    call.limiter.look(&mut verdict).await;
    verdict.counted().any(|(_, standing)| standing.refusal.is_some())
}
