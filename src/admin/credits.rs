//! `/api/credits`: adds units that a client spends once its limit is used up, and tells what has become of them.

use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::accounts::shown_time;
use super::answer::AdminError;
use super::audit::{Details, PendingChange};
use super::input::{LONGEST_PAGE, Shape, client_id, expiry, input, key_values, reason, text, texts_as, whole_number};
use super::route::AdminCall;
use super::standing::{COUNTED_BY_TEAM, RuleCounter, find_account, key_fields, names_member_for_team};
use crate::accounts::Lookup;
use crate::books::{EntryKind, LedgerEntry};
use crate::counters::limiter::Limiter;
use crate::counters::{Balance, ChangeError, Grant, Granted, MOST_CREDITS, MOST_EXPIRIES, NotKept, Statement};
use crate::policy::algorithm::Millis;
use crate::policy::pricing::{Dollars, Unit};
use crate::policy::request::Field;
use crate::policy::{Charges, ClientId};

const LONGEST_ID: usize = 256;

input! {
    struct NewCredits in Body {
        rule: String = text("the name of a rule"),
        /// A list for a key of several fields.
        key: Option<Vec<String>> = key_values().optional(),
        /// Whole units, or for a budget also dollars, as in "$12.50". A negative one takes credits back.
        amount: (i64, Unit) = amount(),
        /// A time, a date or a length of time.
        expires: Option<Millis> = expiry().optional(),
        /// The same id twice adds once.
        id: Option<String> = grant_id().optional(),
        /// Why, for the log and the ledger.
        reason: Option<String> = reason().optional(),
        /// In place of key: the client's ID from the access log.
        client: Option<ClientId> = client_id().optional(),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct CreditsChanged {
    /// What the client has now.
    credits: u64,
    /// What it owes, and the next grant will pay first.
    debt: u64,
    /// What was really added or taken.
    amount: i64,
    #[serde(skip_serializing_if = "Unit::is_plain")]
    unit: Unit,
    /// False if the id was seen before.
    applied: bool,
    #[serde(skip_serializing_if = "String::is_empty")]
    warning: String,
}

pub async fn add(call: AdminCall<'_>, body: NewCredits) -> Result<CreditsChanged, AdminError> {
    let NewCredits { rule, key, amount: (amount, written_in), expires, id, reason, client } = body;
    if amount < 0 && expires.is_some() {
        return Err(AdminError::bad_request("expires has no use with a negative amount."));
    }
    let (key, grant) = (key.unwrap_or_default(), Grant { amount, expires, id, reason: reason.clone() });
    let (counter, charges) = charges(call, &rule, &key, client)?;

    let unit = counter.rule.unit();
    if written_in.is_money() && unit.is_plain() {
        return Err(AdminError::bad_request("amount is in dollars, but the rule's limit is not. Give a whole number."));
    }

    let whose = Details::of_counter(call, counter, &key).await;
    let details = Details { amount: Some(amount), unit, expires, grant: grant.id.clone(), reason, ..whose };
    let mut change = PendingChange::new("a change of credits", details);
    let described = counter.rule.limiting().map(|it| it.key.description(&call.snapshot.settings.identity));
    let granted = call.limiter.add_credits(&charges, &grant, described.unwrap_or_default()).await;
    let (amount, Balance { credits, debt }, applied) = match granted {
        Ok(Granted::Applied(amount, balance)) => (amount, balance, true),
        Ok(Granted::Repeated(balance)) => (0, balance, false),
        Ok(Granted::TooMany) => {
            change.withdraw();
            return Err(too_many(call.limiter, unit));
        }
        Err(ChangeError::NotKept(NotKept::Unfit(detail))) => {
            change.withdraw();
            return Err(AdminError::new(StatusCode::CONFLICT, detail));
        }
        Err(error) => {
            let cause = match error {
                ChangeError::Database(error) => format!("The database did not confirm the change ({error})"),
                _ => "Redis did not confirm the change".to_owned(),
            };
            let detail = format!("{cause}, which may have been made. Send it again with the same id.");
            return Err(AdminError::new(StatusCode::SERVICE_UNAVAILABLE, detail));
        }
    };
    change.details.credits = Some(credits);
    change.confirm(if applied { "credits were changed" } else { "a grant that had been made already was sent again" });
    let mut warnings = Vec::new();
    // Not an error, since credits may be bought before their account is listed.
    if let Some((_, name)) = key_fields(counter.rule).zip(&key).find(|(field, _)| **field == Field::Account)
        && call.snapshot.accounts.is_some()
        && let Ok(None) = find_account(call.snapshot, Lookup::Account(name)).await
    {
        warnings.push("No account has that name. key takes an account's name, and not its API key.");
    }
    if names_member_for_team(call.snapshot, counter.rule, &key).await {
        warnings.push(COUNTED_BY_TEAM);
    }
    if !call.limiter.keeps_books() {
        warnings.push("With data: none and no Redis, credits last only until a restart.");
    }
    Ok(CreditsChanged { credits, debt, amount, unit, applied, warning: warnings.join(" ") })
}

/// One for each of the rule's tiers.
fn charges<'a>(
    call: AdminCall<'a>,
    rule: &str,
    key: &[String],
    client: Option<ClientId>,
) -> Result<(RuleCounter<'a>, Charges), AdminError> {
    let counter = RuleCounter::named(call, rule, key, client)?;
    let charges: Charges = counter.rule.tiers().map(|tier| counter.charge(tier)).collect();
    if charges.iter().any(|charge| charge.tier.is_concurrency()) {
        return Err(AdminError::bad_request("The rule limits concurrency, which takes no credits."));
    } else if charges.iter().any(|charge| charge.tier.terms.is_per_gateway) {
        return Err(AdminError::bad_request("The rule has scope: gateway, and credits belong to the whole fleet."));
    }
    Ok((counter, charges))
}

input! {
    struct CreditsQuery in Query {
        /// The name of a rule.
        rule: String = text("a text").if_missing("Name a rule with rule=NAME."),
        /// One value for each field of the rule's key, in order.
        key: Option<Vec<String>> = texts_as("a text", |value| Some(value.to_owned())).optional(),
        /// In place of key: the client's ID from the access log.
        client: Option<ClientId> = client_id().optional(),
        /// How many entries at most, up to 1000.
        limit: usize = whole_number(1, "a number from 1 up").or(100),
        /// The value of next in the page before.
        after: Option<usize> = whole_number(0, "the value of next in the page before").optional(),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct CreditStatement {
    credits: u64,
    debt: u64,
    #[serde(skip_serializing_if = "Unit::is_plain")]
    unit: Unit,
    /// Newest first. The amounts of all pages add up to credits less debt.
    entries: Vec<ShownEntry>,
    /// Null on the last page.
    next: Option<u64>,
    /// Why there are no entries.
    #[serde(skip_serializing_if = "str::is_empty")]
    note: &'static str,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "LedgerEntry")]
struct ShownEntry {
    /// In RFC 3339. For spending, the last of that day's.
    time: String,
    kind: EntryKind,
    amount: i64,
    /// The credits less the debt, after it.
    balance: i64,
    id: Option<String>,
    reason: Option<String>,
}

pub async fn statement(call: AdminCall<'_>, query: CreditsQuery) -> Result<CreditStatement, AdminError> {
    let (counter, charges) = charges(call, &query.rule, &query.key.unwrap_or_default(), query.client)?;
    let before = query.after.map_or(u64::MAX, |after| after as u64);
    let Statement { balance, entries } =
        call.limiter.statement(&charges, before, query.limit.min(LONGEST_PAGE)).await?;
    let note = match entries {
        Some(_) => "",
        None if call.limiter.keeps_books() => "Redis alone keeps no ledger. Set database to have one.",
        None => "With data: none there is no ledger. Set data or database to have one.",
    };
    let entries = entries.unwrap_or_default();
    let next = entries.last().map(|oldest| oldest.number).filter(|&number| number > 1);
    let show = |LedgerEntry { time, kind, amount, balance, id, reason, .. }| ShownEntry {
        time: shown_time(time),
        kind,
        amount,
        balance,
        id,
        reason,
    };
    let Balance { credits, debt } = balance;
    Ok(CreditStatement {
        credits,
        debt,
        unit: counter.rule.unit(),
        entries: entries.into_iter().map(show).collect(),
        next,
        note,
    })
}

fn amount() -> Shape<(i64, Unit)> {
    let expected = format!("a whole number up to {MOST_CREDITS} either way, and not 0; or dollars, as in \"$12.50\"");
    Shape::new(json!({"type": ["integer", "string"]}), expected, |value| {
        let amount = match value.as_str() {
            Some(text) => (signed_dollars(text)?, Unit::UsdMicro),
            None => (value.as_i64()?, Unit::Plain),
        };
        (1..=MOST_CREDITS).contains(&amount.0.unsigned_abs()).then_some(amount)
    })
}

/// The minus may stand on either side of the dollar sign.
fn signed_dollars(text: &str) -> Option<i64> {
    let taken = text.strip_prefix("-$").or(text.strip_prefix("$-")).map(|amount| format!("${amount}"));
    let millionths = i64::try_from(Dollars::read(taken.as_deref().unwrap_or(text))?.0).ok()?;
    Some(if taken.is_some() { -millionths } else { millionths })
}

fn grant_id() -> Shape<String> {
    Shape::new(json!({"type": "string"}), format!("a text of 1 to {LONGEST_ID} bytes"), |value| {
        let id = value.as_str().map(str::to_owned).or_else(|| Some(value.as_u64()?.to_string()));
        id.filter(|id| (1..=LONGEST_ID).contains(&id.len()))
    })
}

fn too_many(limiter: &Limiter, unit: Unit) -> AdminError {
    let or_full = if limiter.keeps_books() { "" } else { ", or this gateway's memory is full: raise store.max_keys" };
    let most = unit.show(MOST_CREDITS);
    let detail = format!(
        "The client would have more than {most} credits, or more than {MOST_EXPIRIES} times of expiry{or_full}."
    );
    AdminError::new(StatusCode::CONFLICT, detail)
}
