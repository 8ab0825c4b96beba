//! `/api/search`: finds the clients that a text can stand for, with all that is known about each.

use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::answer::AdminError;
use super::bans::ShownBan;
use super::counters_found::{SeenCounter, ShownCounter, counters_of, counters_seen, show_all};
use super::fleet::of_others;
use super::input::{input, text, trimmed_text};
use super::route::AdminCall;
use super::standing::{ClientFields, ShownAccount, is_cached_name};
use super::subject::{SearchSubject, field_name, is_name};
use crate::counters::Unavailable;
use crate::fleet::{RecentRefusal, Refusals};
use crate::policy::request::Field;
use crate::policy::rules::{Effect, Rule};

const LONGEST_TEXT: usize = 8_192;
const MOST_REFUSALS: usize = 50;

input! {
    struct SearchBody in Body {
        /// An address, a range, a user, an account, an API key, a fingerprint or an ID.
        text: String = trimmed_text(LONGEST_TEXT),
        /// Reads the text as this request field, or as id, and as nothing else.
        field: Option<String> = text("a text").optional(),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct SearchResult {
    clients: Vec<FoundClient>,
}

#[derive(Serialize, JsonSchema)]
struct FoundClient {
    field: String,
    read_as: ReadAs,
    /// A secret is shown as its fingerprint.
    value: String,
    is_known: bool,
    account: Option<ShownAccount>,
    /// The look-up service or the database did not say whether it has an account.
    lookup_failed: bool,
    /// The rules that block all of its requests.
    blocked_by: Vec<Box<str>>,
    /// Those that refuse come first. Null while Redis is down.
    counters: Option<Vec<ShownCounter>>,
    /// The bans by hand.
    bans: Vec<ShownBan>,
    /// Every gateway's. The latest is kept for a day.
    refusals: Vec<RecentRefusal>,
}

/// What the text was read as, and what was put before it.
#[derive(Serialize, JsonSchema)]
struct ReadAs {
    field: String,
    prefix: &'static str,
}

/// What the gateways have seen lately, of anyone.
struct Sightings {
    counters: Vec<SeenCounter>,
    refusals_elsewhere: Vec<RecentRefusal>,
}

pub async fn search(call: AdminCall<'_>, SearchBody { text, field }: SearchBody) -> Result<SearchResult, AdminError> {
    let subjects = match field.as_deref() {
        None => SearchSubject::guesses(&text, call.snapshot).await?,
        Some("id") => vec![
            SearchSubject::of_id(&text).ok_or_else(|| AdminError::bad_request("An ID is 32 hexadecimal digits."))?,
        ],
        Some(field) => {
            let invalid = |_| AdminError::bad_request("field must be a request field such as user, or id.");
            vec![SearchSubject::named(field.parse().map_err(invalid)?, &text, call.snapshot).await?]
        }
    };
    let (counters, refusals) = tokio::join!(counters_seen(call), of_others(call.gateway.fleet.refusals.of_others()));
    let seen = Sightings { counters, refusals_elsewhere: refusals.unwrap_or_default() };
    let (mut clients, lookup_failed) = (Vec::new(), subjects.iter().any(|subject| subject.lookup_failed));
    for subject in subjects {
        let mut found = look_up(call, &subject, &seen).await;
        let unasked = subject.field.filter(|it| field.is_none() && is_name(it) && found.account.is_none());
        // Once it is known to be a name, and no key, a look-up service may be sent it.
        if let Some(name) = unasked
            && (found.is_known || is_cached_name(call.snapshot, &text).await)
        {
            found = look_up(call, &SearchSubject::named(name, &text, call.snapshot).await?, &seen).await;
        }
        // A text that matches nothing is never repeated, since it may be a mistyped key.
        if field.is_some() || found.is_known {
            clients.push(found);
        }
    }
    // A team is found as an account, with the counters of its members.
    if clients.iter().any(|client| client.field == "account") {
        clients.retain(|client| client.field != "account.parent");
    }
    match clients[..] {
        [] if !call.gateway.store.stats().up => Err(Unavailable.into()),
        [] if lookup_failed => {
            let detail = "No traffic matches that, and the accounts service or the database gave no answer.";
            Err(AdminError::new(StatusCode::SERVICE_UNAVAILABLE, detail))
        }
        _ => Ok(SearchResult { clients }),
    }
}

async fn look_up(call: AdminCall<'_>, subject: &SearchSubject, seen: &Sightings) -> FoundClient {
    let AdminCall { gateway, snapshot, .. } = call;
    let (identity, field) = (&snapshot.settings.identity, field_name(subject.field.as_ref()));
    let known = &gateway.fleet.refusals;
    let recent =
        seen.refusals_elsewhere.iter().filter(|it| subject.met(it)).cloned().chain(known.own(|it| subject.met(it)));
    let mut refusals = Refusals::merged(recent.chain(known.filed_under(subject.clues()).await));
    // Those of a rule on trial push out no real one.
    refusals.sort_by_key(|refusal| refusal.shadow);
    refusals.truncate(MOST_REFUSALS);

    let by_key = by_each_key(call, subject).await;
    let variants = if by_key.is_empty() { vec![&subject.client] } else { by_key.iter().collect() };
    let found = counters_of(subject, &variants, &refusals, &seen.counters, snapshot);
    let counters = show_all(call, &found, &variants).await.ok();
    let blocks_all = |rule: &&Rule| {
        let applies =
            |client: &&ClientFields| rule.always_applies(&client.facts(identity), |field| client.knows(field));
        matches!(rule.effect, Effect::Block) && !rule.shadow && variants.iter().all(applies)
    };

    let mut by_hand = gateway.bans.against(&subject.client.facts(identity));
    let named = gateway.bans.by_hand.list().await.unwrap_or_default();
    by_hand.extend(named.into_iter().filter(|ban| ban.field == field && ban.value == subject.shown));
    by_hand.sort_by_key(|ban| (std::cmp::Reverse(ban.ends), ban.target.to_string()));
    by_hand.dedup_by_key(|ban| ban.target);

    let is_counted = counters.iter().flatten().any(ShownCounter::is_in_use);
    let was_seen = found.iter().any(|counter| counter.was_seen());
    FoundClient {
        field,
        read_as: ReadAs { field: field_name(subject.read_as.as_ref()), prefix: subject.prefix },
        value: subject.shown.clone(),
        is_known: subject.is_certain() || is_counted || was_seen || !refusals.is_empty() || !by_hand.is_empty(),
        account: subject.client.shown_account(identity),
        lookup_failed: subject.lookup_failed,
        blocked_by: snapshot.rules.rules().iter().filter(blocks_all).map(|rule| rule.name.clone()).collect(),
        counters,
        bans: by_hand.iter().map(|ban| ShownBan::by_hand(ban)).collect(),
        refusals,
    }
}

/// An account that was asked for by its name, as each of its keys has it.
async fn by_each_key(call: AdminCall<'_>, SearchSubject { client, read_as, .. }: &SearchSubject) -> Vec<ClientFields> {
    let named = client.account.as_ref().filter(|_| *read_as == Some(Field::Account));
    let Some((accounts, account)) = call.snapshot.accounts.as_ref().zip(named) else { return Vec::new() };
    accounts.variants(account.id()).await.into_iter().map(|variant| client.with_account(variant)).collect()
}
