//! `/api/usage` and `/api/client`: one client under one rule, and under every rule that counts it.

use futures_util::future::try_join_all;
use http::StatusCode;
use schemars::JsonSchema;
use serde::Serialize;

use super::answer::{AdminError, Done};
use super::audit::{Details, PendingChange};
use super::bans::ShownBan;
use super::input::{client_id, input, text, texts_as, whole_number};
use super::route::AdminCall;
use super::standing::{ClientFields, Figures, RuleCounter, ShownAccount, WhichTiers, find_account, key_fields};
use crate::accounts::{KeyDigest, Lookup};
use crate::pipeline::Snapshot;
use crate::policy::ClientId;
use crate::policy::request::Field;
use crate::policy::rules::Rule;

const NO_TIER: &str = "The rule has no such override, or that override is unlimited.";
const NO_CLIENT: &str = "Name a client with field and value, as in field=account&value=acme.";

input! {
    struct CounterQuery in Query {
        /// The name of a rule.
        rule: String = text("a text").if_missing("Name a rule with rule=NAME."),
        /// One value for each field of the rule's key, in order.
        key: Option<Vec<String>> = texts_as("a text", |value| Some(value.to_owned())).optional(),
        /// In place of key: the client's ID from the access log.
        id: Option<ClientId> = client_id().optional(),
        /// The index of the override whose limit to use.
        r#override: Option<usize> = whole_number(0, "an index, counted from 0").optional(),
        /// The account whose limit and billing day apply, where key does not tell it.
        account: Option<String> = text("a text").optional(),
    }
}

pub async fn under_one_rule(call: AdminCall<'_>, query: CounterQuery) -> Result<Figures, AdminError> {
    let (counter, client, which) = query.resolve(call).await?;
    let is_unlimited = || AdminError::new(StatusCode::CONFLICT, "An override has taken this client's limit away.");
    let (_, standing, _) = counter.standing(call, &client, which).await?.tiers.pop().ok_or_else(is_unlimited)?;
    Ok(Figures::of(standing, counter.rule))
}

pub async fn reset(call: AdminCall<'_>, query: CounterQuery) -> Result<Done, AdminError> {
    let key = query.key.clone().unwrap_or_default();
    let (counter, client, which) = query.resolve(call).await?;
    let own = counter.tiers(call, &client, which).pop().map(|(_, tier)| tier);
    let change = PendingChange::new("a reset", Details::of_counter(call, counter, &key).await);
    call.limiter.clear(counter.rule.tiers().chain(&own).map(|tier| counter.charge(tier)).collect()).await?;
    change.confirm("a client was reset");
    Ok(Done)
}

impl CounterQuery {
    /// Without `override`, the tier is the rule's own, unless an account or a billing day gives the client another.
    async fn resolve(self, call: AdminCall<'_>) -> Result<(RuleCounter<'_>, ClientFields, WhichTiers), AdminError> {
        let key = self.key.unwrap_or_default();
        let counter = RuleCounter::named(call, &self.rule, &key, self.id)?;
        let rule = counter.rule;
        if self.r#override.is_some() && rule.tier(self.r#override).is_none() {
            return Err(AdminError::bad_request(NO_TIER));
        }
        let has_billing_day = rule.limiting().is_some_and(|limiting| limiting.billing.resets_on.is_some());
        let reads_account = rule.fields().any(|field| matches!(field, Field::Account | Field::AccountColumn(_)));
        if self.r#override.is_none() && (has_billing_day || reads_account) {
            let values = key_fields(rule).cloned().zip(key).chain(self.account.map(|id| (Field::Account, id)));
            let client = ClientFields::with(values.collect(), call.snapshot).await?;
            if !counter.tiers(call, &client, WhichTiers::Likeliest).is_empty() {
                return Ok((counter, client, WhichTiers::Likeliest));
            }
        }
        Ok((counter, ClientFields::default(), WhichTiers::Numbered(self.r#override)))
    }
}

input! {
    struct ClientQuery in Query {
        /// A request field, or key or key_sha256.
        field: String = text("a text").if_missing(NO_CLIENT),
        /// Its value.
        value: String = text("a text").if_missing(NO_CLIENT),
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Client")]
pub struct ShownClient {
    field: String,
    /// A secret is shown as its fingerprint.
    value: String,
    account: Option<ShownAccount>,
    rules: Vec<UnderRule>,
    /// The bans by hand.
    bans: Vec<ShownBan>,
}

/// Where a client stands under one rule. The figures are null if it has no limit.
#[derive(Serialize, JsonSchema)]
struct UnderRule {
    rule: Box<str>,
    shadow: bool,
    #[serde(flatten)]
    counted: Option<CountedUnderRule>,
    /// In place of the figures: the other fields of the rule's key.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    needs: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct CountedUnderRule {
    /// A client's ID, as in the access log.
    id: String,
    r#override: Option<usize>,
    limit_is_certain: bool,
    #[serde(flatten)]
    figures: Figures<Option<u64>>,
}

pub async fn under_every_rule(call: AdminCall<'_>, query: ClientQuery) -> Result<ShownClient, AdminError> {
    let client = query.resolve(call.snapshot).await?;
    let identity = &call.snapshot.settings.identity;
    let facts = client.facts(identity);
    let counts_it = |rule: &Rule| {
        key_fields(rule).any(|field| client.key_value(rule, field).is_some())
            && rule.concerns(&facts, |field| client.knows(field))
    };
    let rules = call.snapshot.rules.rules().iter().enumerate().filter(|(_, rule)| counts_it(rule));
    let (field, value) = &client.values[0];
    Ok(ShownClient {
        field: field.to_string(),
        value: identity.redaction.show(field, value.as_bytes()).into_owned(),
        account: client.shown_account(identity),
        rules: try_join_all(rules.map(|(index, rule)| under_rule(call, &client, index, rule))).await?,
        bans: call.gateway.bans.against(&facts).iter().map(|ban| ShownBan::by_hand(ban)).collect(),
    })
}

async fn under_rule(
    call: AdminCall<'_>,
    client: &ClientFields,
    index: usize,
    rule: &Rule,
) -> Result<UnderRule, AdminError> {
    let needs =
        key_fields(rule).filter(|field| client.key_value(rule, field).is_none()).map(Field::to_string).collect();
    let mut shown = UnderRule { rule: rule.name.clone(), shadow: rule.shadow, counted: None, needs };
    if let Some(values) = key_fields(rule).map(|field| client.key_value(rule, field)).collect::<Option<Vec<_>>>() {
        let id = rule.client_id(&values, &call.snapshot.settings.identity)?;
        let standing = RuleCounter { index, rule, id }.standing(call, client, WhichTiers::Likeliest).await?;
        shown.counted = Some(CountedUnderRule {
            id: id.to_string(),
            r#override: standing.override_index,
            limit_is_certain: standing.limit_is_certain,
            figures: standing.tiers.first().map(|&(_, standing, _)| Figures::of(standing, rule)).unwrap_or_default(),
        });
    }
    Ok(shown)
}

impl ClientQuery {
    /// The client has at least one value.
    async fn resolve(self, snapshot: &Snapshot) -> Result<ClientFields, AdminError> {
        let invalid =
            || AdminError::bad_request("field must be a request field such as account, or key or key_sha256.");
        let no_key =
            || AdminError::bad_request("value must be an API key, or for key_sha256 its 64 hexadecimal digits.");
        let no_account = || AdminError::not_found("There is no such account.");
        let key = match &*self.field {
            _ if self.value.is_empty() => return Err(AdminError::bad_request(NO_CLIENT)),
            "key" => KeyDigest::of(self.value.as_bytes()).ok_or_else(no_key)?,
            "key_sha256" => KeyDigest::from_hex(&self.value).ok_or_else(no_key)?,
            field => {
                let field: Field = field.parse().map_err(|_| invalid())?;
                let is_account = field == Field::Account;
                let client = ClientFields::with(vec![(field, self.value)], snapshot).await?;
                return if is_account && client.account.is_none() { Err(no_account()) } else { Ok(client) };
            }
        };
        let account = find_account(snapshot, Lookup::Key(&key)).await?.ok_or_else(no_account)?;
        Ok(ClientFields::new(Vec::new(), Some(account)))
    }
}
