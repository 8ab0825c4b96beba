//! `/api/overrides`: gives one client another limit under one rule, for a while.

use std::cmp::Reverse;

use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::accounts::shown_time;
use super::answer::{AdminError, Done};
use super::audit::{Details, PendingChange};
use super::input::{Shape, client_id, input, key_values, length_of_time, reason, text, texts_as};
use super::route::AdminCall;
use super::standing::{COUNTED_BY_TEAM, ClientFields, RuleCounter, key_fields, names_member_for_team};
use crate::counters::wall_clock;
use crate::fleet::{ClientOverride, LimitChange, MOST_DECREES, NotDecreed};
use crate::policy::ClientId;
use crate::policy::algorithm::{Millis, seconds};
use crate::policy::request::Field;
use crate::policy::rules::RuleSet;

const LONGEST_LIMIT: usize = 100;
const LARGEST_FACTOR: f64 = 1e6;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Override")]
pub struct ShownOverride {
    rule: String,
    /// A secret is shown as its fingerprint. Null if only the ID is known.
    key: Option<String>,
    /// A client's ID, as in the access log.
    id: String,
    limit: Option<String>,
    times: Option<f64>,
    reason: Option<String>,
    /// In RFC 3339.
    ends: String,
    /// Seconds left.
    ends_in: u64,
    /// False if the rule has been removed since, or no longer takes this limit.
    in_force: bool,
}

impl ShownOverride {
    pub fn of(ClientOverride { rule, id, key, change, reason, ends }: &ClientOverride, rules: &RuleSet) -> Self {
        let live = rules.stored_under(rule).map(|(_, rule)| rule);
        Self {
            rule: live.map_or_else(|| rule.clone(), |rule| rule.name.to_string()),
            key: Some(key.clone()).filter(|key| !key.is_empty()),
            id: id.clone(),
            limit: if let LimitChange::Limit(limit) = change { Some(limit.clone()) } else { None },
            times: if let LimitChange::Times(factor) = change { Some(*factor) } else { None },
            reason: reason.clone(),
            ends: shown_time(*ends),
            ends_in: seconds(ends.saturating_sub(wall_clock())),
            in_force: live.is_some_and(|rule| rule.tiers().any(|tier| change.of(tier).is_ok())),
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct OverrideList {
    /// Those that end last come first.
    overrides: Vec<ShownOverride>,
}

pub async fn list(call: AdminCall<'_>, (): ()) -> Result<OverrideList, AdminError> {
    let mut all = call.gateway.fleet.overrides.list().await?;
    all.sort_by_key(|it| Reverse(it.ends));
    Ok(OverrideList { overrides: all.iter().map(|it| ShownOverride::of(it, &call.snapshot.rules)).collect() })
}

input! {
    struct NewOverride in Body {
        rule: String = text("the name of a rule"),
        /// A list for a key of several fields.
        key: Option<Vec<String>> = key_values().optional(),
        /// In place of key: the client's ID from the access log.
        id: Option<ClientId> = client_id().optional(),
        /// A number, a limit such as "50/second" or "$80/month", or "unlimited". For concurrency, a number.
        limit: Option<String> = limit().optional(),
        /// In place of limit: what the client's own limit is multiplied by.
        times: Option<f64> = factor().optional(),
        /// A length of time, or seconds. At most 366 days.
        r#for: Millis = length_of_time(),
        reason: Option<String> = reason().optional(),
    }
}

pub async fn add(call: AdminCall<'_>, body: NewOverride) -> Result<ShownOverride, AdminError> {
    let NewOverride { rule, key, id, limit, times, r#for, reason } = body;
    let (key, ends) = (key.unwrap_or_default(), wall_clock() + r#for);
    let counter = RuleCounter::named(call, &rule, &key, id)?;
    let change = match (limit.clone(), times) {
        (Some(limit), None) => LimitChange::Limit(limit),
        (None, Some(factor)) => LimitChange::Times(factor),
        _ => return Err(AdminError::bad_request("Give either limit or times.")),
    };
    let unfit = |problem| AdminError::bad_request(format!("The rule can't take that limit: {problem}."));
    counter.rule.tiers().try_for_each(|tier| change.of(tier).map(drop)).map_err(unfit)?;

    let whose = Details::of_counter(call, counter, &key).await;
    check_client(call, counter, &key, &whose).await?;
    let (rule, id) = (counter.rule.stored_as().to_owned(), counter.id.to_string());
    let terms =
        ClientOverride { rule, id, key: whose.key.clone().unwrap_or_default(), change, reason: reason.clone(), ends };
    let pending = PendingChange::new("an override", Details { limit, times, reason, ends: Some(ends), ..whose });
    match call.gateway.fleet.overrides.add(terms.clone()).await {
        Ok(()) => pending.confirm("a limit was overridden"),
        Err(NotDecreed::Unreachable(cause)) => return Err(cause.into()),
        Err(NotDecreed::TooMany) => {
            pending.withdraw();
            let detail = format!("There are {MOST_DECREES} overrides already. End some, or use limit_from.");
            return Err(AdminError::new(StatusCode::CONFLICT, detail));
        }
    }
    Ok(ShownOverride::of(&terms, &call.snapshot.rules))
}

/// Fails where it is known that an override would change nothing.
async fn check_client(
    call: AdminCall<'_>,
    counter: RuleCounter<'_>,
    key: &[String],
    whose: &Details,
) -> Result<(), AdminError> {
    let (settings, values) = (&call.snapshot.settings, key_fields(counter.rule).cloned().zip(key.iter().cloned()));
    let names_account = !key.is_empty() && key_fields(counter.rule).any(|field| *field == Field::Account);
    // What may be an API key is logged as a fingerprint, and with no account.
    let may_be_key = names_account && whose.account.is_none() && !settings.identity.redaction.hides(&Field::Account);
    if names_member_for_team(call.snapshot, counter.rule, key).await {
        return Err(AdminError::bad_request(COUNTED_BY_TEAM));
    }
    let client = match ClientFields::with(values.collect(), call.snapshot).await {
        Ok(client) => client,
        Err(no_answer) => return if may_be_key { Err(no_answer) } else { Ok(()) },
    };
    if names_account && client.account.is_none() {
        return Err(match may_be_key {
            true => AdminError::bad_request("key takes an account's name, and not its API key."),
            false => AdminError::not_found("There is no such account."),
        });
    }
    let limit = counter.rule.client_limit(&client.facts(&settings.identity), |field| client.knows(field));
    if limit.is_some_and(|limit| limit.is_certain && limit.tier.is_none()) {
        return Err(AdminError::new(
            StatusCode::CONFLICT,
            "The rule gives this client no limit, so there is none to change.",
        ));
    }
    Ok(())
}

input! {
    struct OverrideQuery in Query {
        /// The name of a rule.
        rule: String = text("a text").if_missing("Name a rule with rule=NAME."),
        /// One value for each field of the rule's key, in order.
        key: Option<Vec<String>> = texts_as("a text", |value| Some(value.to_owned())).optional(),
        /// In place of key: the client's ID, as the list has it.
        id: Option<ClientId> = client_id().optional(),
    }
}

pub async fn end(call: AdminCall<'_>, OverrideQuery { rule, key, id }: OverrideQuery) -> Result<Done, AdminError> {
    let key = key.unwrap_or_default();
    let (stored_as, id) = match (RuleCounter::named(call, &rule, &key, id), id.filter(|_| key.is_empty())) {
        (Ok(counter), _) => (counter.rule.stored_as(), counter.id),
        // Its rule may be gone.
        (Err(_), Some(id)) => (&*rule, id),
        (Err(error), None) => return Err(error),
    };
    let mut pending = PendingChange::new("the end of an override", Details { id: Some(id), ..Details::default() });
    let is_it = |other: &ClientOverride| other.rule == stored_as && other.id == id.to_string();
    let Some(ended) = call.gateway.fleet.overrides.lift(is_it).await? else {
        pending.withdraw();
        return Err(AdminError::not_found("That client has no override under that rule."));
    };
    let ShownOverride { rule, key, reason, .. } = ShownOverride::of(&ended, &call.snapshot.rules);
    pending.details = Details { rule: Some(rule), key, id: Some(id), reason, ..Details::default() };
    pending.confirm("an override was ended");
    Ok(Done)
}

fn limit() -> Shape<String> {
    Shape::new(
        json!({"type": ["string", "integer"]}),
        "a number, a limit such as \"50/second\", or \"unlimited\"",
        |value| {
            let text = value.as_str().map(|text| text.trim().to_owned()).or_else(|| Some(value.as_u64()?.to_string()));
            text.filter(|text| (1..=LONGEST_LIMIT).contains(&text.len()))
        },
    )
}

fn factor() -> Shape<f64> {
    Shape::new(json!({"type": "number"}), "a number above 0, and at most a million", |value| {
        value.as_f64().filter(|&factor| factor > 0. && factor <= LARGEST_FACTOR)
    })
}
