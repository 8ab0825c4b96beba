//! `/api/accounts`: the accounts that Penstock keeps, and what it has cached of others.

use std::collections::BTreeMap;

use http::StatusCode;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};
use tokio::task::spawn_blocking;

use super::answer::{AdminError, Done};
use super::audit::{Details, PendingChange};
use super::input::{Shape, input, page_size, text};
use super::route::AdminCall;
use crate::accounts::{AccountChange, Directory, Fields, KeptAccount, Registrar};
use crate::counters::Unavailable;
use crate::policy::algorithm::Millis;

input! {
    struct AccountBody in Body {
        /// What rules read as account.NAME. A null takes a field away.
        fields: Map<String, Value> = fields(),
        /// The name of the account above this one.
        parent: Option<Option<String>> = text("the name of an account").or_null(),
    }
}

input! {
    struct AccountsQuery in Query {
        /// A part of the name, in any letter case.
        search: Option<String> = text("a text").optional(),
        /// Only the members of this account.
        parent: Option<String> = text("a text").optional(),
        /// The next of the page before.
        after: Option<String> = text("a text").optional(),
        limit: usize = page_size(),
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "KeptAccount")]
pub struct ShownKeptAccount {
    id: String,
    parent: Option<String>,
    /// A secret is shown as its fingerprint.
    fields: BTreeMap<String, String>,
    created: String,
}

#[derive(Serialize, JsonSchema)]
pub struct AccountPage {
    /// In the order of their names.
    accounts: Vec<ShownKeptAccount>,
    /// Null on the last page.
    next: Option<String>,
}

impl From<KeptAccount> for ShownKeptAccount {
    fn from(KeptAccount { id, parent, fields, created }: KeptAccount) -> Self {
        Self { id, parent, fields: fields.0, created: shown_time(created) }
    }
}

pub async fn replace(call: AdminCall<'_>, body: AccountBody) -> Result<ShownKeptAccount, AdminError> {
    write(call, AccountBody { parent: body.parent.or(Some(None)), ..body }, true).await
}

pub async fn change(call: AdminCall<'_>, body: AccountBody) -> Result<ShownKeptAccount, AdminError> {
    write(call, body, false).await
}

async fn write(call: AdminCall<'_>, body: AccountBody, replaces: bool) -> Result<ShownKeptAccount, AdminError> {
    let (registrar, fields) = (registrar(call)?, read_fields(&body.fields)?);
    let parent = body.parent.map(|parent| parent.map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()));
    let details = Details {
        fields: Some(Vec::from_iter(fields.0.keys().cloned()).join(",")).filter(|names| !names.is_empty()),
        parent: parent.as_ref().and_then(|parent| Details::of_account(call, parent.as_ref()?).account),
        ..Details::of_account(call, call.id)
    };
    let change = registrar.change_account(call.id.to_owned(), AccountChange { fields, parent, replaces });
    let outcome = if replaces { "an account was made or replaced" } else { "an account was changed" };
    Ok(PendingChange::new("a change to an account", details).of_registrar(change, outcome, |_, _| {}).await?.into())
}

pub async fn read(call: AdminCall<'_>, (): ()) -> Result<ShownKeptAccount, AdminError> {
    Ok(registrar(call)?.account(call.id.to_owned()).await?.into())
}

pub async fn list(call: AdminCall<'_>, query: AccountsQuery) -> Result<AccountPage, AdminError> {
    let (after, search) = (query.after.unwrap_or_default(), query.search.unwrap_or_default());
    let mut accounts =
        registrar(call)?.accounts(after, search.trim().to_owned(), query.parent, query.limit + 1).await?;
    let next = cut_page(&mut accounts, query.limit).map(|last| last.id.clone());
    Ok(AccountPage { accounts: accounts.into_iter().map(Into::into).collect(), next })
}

pub async fn delete(call: AdminCall<'_>, (): ()) -> Result<Done, AdminError> {
    let registrar = registrar(call)?;
    let change = PendingChange::new("the deletion of an account", Details::of_account(call, call.id));
    change
        .of_registrar(registrar.delete_account(call.id.to_owned()), "an account and its keys were deleted", |_, _| {})
        .await?;
    Ok(Done)
}

/// Other sources of accounts have nothing to forget.
pub async fn forget(call: AdminCall<'_>, (): ()) -> Result<Done, AdminError> {
    if call.snapshot.accounts.as_ref().is_some_and(Directory::has_cache) {
        let change = PendingChange::new("that all gateways forget an account", Details::of_account(call, call.id));
        let (snapshot, name) = (call.gateway.live.snapshot(), call.id.to_owned());
        _ = spawn_blocking(move || snapshot.accounts.iter().for_each(|accounts| accounts.forget(|id| id == name)))
            .await;
        call.gateway.fleet.stale_accounts.announce(call.id).await.map_err(|Unavailable| {
            AdminError::new(
                StatusCode::SERVICE_UNAVAILABLE,
                "Redis is unavailable, so only this gateway has forgotten it.",
            )
        })?;
        change.confirm("an account was dropped from the caches");
    }
    Ok(Done)
}

pub fn registrar(call: AdminCall) -> Result<Registrar, AdminError> {
    call.snapshot.accounts.as_ref().and_then(Directory::registrar).ok_or_else(|| {
        let detail =
            "Penstock does not keep the accounts. For that, give identity.accounts a key, and neither file nor url.";
        AdminError::new(StatusCode::CONFLICT, detail)
    })
}

pub fn fields() -> Shape<Map<String, Value>> {
    let schema = json!({"type": "object", "additionalProperties": true});
    Shape::new(schema, "an object, as in {\"plan\": \"pro\"}", |value| value.as_object().cloned()).or(json!({}))
}

pub fn read_fields(given: &Map<String, Value>) -> Result<Fields, AdminError> {
    Fields::from_json(given).map_err(|problem| AdminError::bad_request(format!("fields {problem}.")))
}

/// Takes one item more than fits. Gives the last that does, if another page follows.
pub fn cut_page<T>(items: &mut Vec<T>, limit: usize) -> Option<&T> {
    let has_more = items.len() > limit;
    items.truncate(limit);
    items.last().filter(|_| has_more)
}

pub fn shown_time(time: Millis) -> String {
    format!("{:.3}", Timestamp::from_millisecond(time as i64).unwrap_or(Timestamp::MAX))
}
