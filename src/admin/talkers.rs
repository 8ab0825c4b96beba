//! `/api/top`, `/api/refusals` and `/api/spending`: who is behind the traffic.

use std::cmp::Reverse;

use schemars::JsonSchema;
use serde::Serialize;

use super::answer::AdminError;
use super::fleet::of_others;
use super::input::{Shape, input, one_of, text, whole_number};
use super::route::AdminCall;
use crate::fleet::{By, Lookback, Ranking, RecentRefusal, Refusals, Selection, SpendingRow};

const GROUPINGS: [By; 6] = [By::Account, By::Range, By::Key, By::Ip, By::User, By::Path];

input! {
    struct TopQuery in Query {
        /// What to group by. key is the key of the rule.
        by: By = one_of(GROUPINGS.map(|by| (by.name(), by))).or("ip"),
        /// How far to look back.
        window: Lookback = one_of(Lookback::ALL.map(|window| (window.name(), window))).or("1m"),
        /// How many to list.
        k: usize = how_many(),
        /// Requests that were refused, that a shadow rule would have refused, or, with rule and by=key, all that the
        /// rule counted.
        only: Option<&'static str> = one_of(["limited", "shadowed", "counted"].map(|it| (it, it))).optional(),
        /// Only the requests that this rule refused, or would have.
        rule: Option<String> = text("a text").optional(),
    }
}

pub async fn rank(call: AdminCall<'_>, query: TopQuery) -> Result<Ranking, AdminError> {
    let TopQuery { by, window, k, only, rule } = query;
    let rule = rule.map(|name| call.rule(&name)).transpose()?.map(|(_, rule)| rule);
    let scope = match (rule, only) {
        (Some(rule), Some("counted")) if by == By::Key => Selection::CountedBy(rule),
        (_, Some("counted")) => return Err(AdminError::bad_request("only=counted needs rule=NAME and by=key.")),
        (Some(rule), Some(only)) if rule.shadow != (only == "shadowed") => {
            return Ok(Ranking { top: Vec::new(), partial: false });
        }
        (Some(rule), _) => Selection::RefusedBy(rule),
        (None, _) if by == By::Key => return Err(AdminError::bad_request("by=key needs rule=NAME.")),
        (None, Some("shadowed")) => Selection::Shadowed,
        (None, Some(_)) => Selection::Limited,
        (None, None) => Selection::All,
    };
    Ok(call.gateway.top.ranking(by, scope, window, k).await)
}

input! {
    struct RefusalQuery in Query {
        /// This gateway's, or every gateway's.
        scope: bool = one_of([("gateway", false), ("fleet", true)]).or("gateway"),
        /// Only those of this rule.
        rule: Option<String> = text("a text").optional(),
        /// Only those that this upstream had no room for.
        upstream: Option<String> = text("a text").optional(),
        /// Only those in earnest, or only those of a shadow rule.
        only: Option<bool> = one_of([("limited", false), ("shadowed", true)]).optional(),
        /// How many to list.
        k: usize = how_many(),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct RefusalList {
    refusals: Vec<RecentRefusal>,
    /// Redis could not be read, so the other gateways' are missing.
    partial: bool,
}

pub async fn refusals(call: AdminCall<'_>, query: RefusalQuery) -> Result<RefusalList, AdminError> {
    let RefusalQuery { scope: is_of_fleet, rule, upstream, only: in_shadow, k } = query;
    rule.as_deref().map(|name| call.rule(name)).transpose()?;
    let is_wanted = |refusal: &RecentRefusal| {
        (rule.is_none() || refusal.rule == rule)
            && (upstream.is_none() || refusal.upstream == upstream)
            && in_shadow.is_none_or(|in_shadow| refusal.shadow == in_shadow)
    };
    let known = &call.gateway.fleet.refusals;
    let others = if is_of_fleet { of_others(known.of_others()).await } else { Some(Vec::new()) };
    let partial = others.is_none();
    let mut refusals = Refusals::merged(others.into_iter().flatten().filter(is_wanted).chain(known.own(is_wanted)));
    refusals.truncate(k);
    Ok(RefusalList { refusals, partial })
}

#[derive(Serialize, JsonSchema)]
pub struct SpendingList {
    spending: Vec<SpendingRow>,
}

pub async fn spending(call: AdminCall<'_>, (): ()) -> Result<SpendingList, AdminError> {
    let mut spending = call.gateway.top.spending();
    spending.sort_by_key(|row| Reverse(row.tokens.into_iter().fold(0, u64::saturating_add)));
    Ok(SpendingList { spending })
}

fn how_many() -> Shape<usize> {
    whole_number(1, "a whole number above 0").or(200)
}
