//! Where a client stands under a rule. Every route that shows it asks [`RuleCounter::standing`].

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::answer::AdminError;
use super::route::AdminCall;
use crate::accounts::{KeyDigest, Lookup, NoAnswer};
use crate::counters::Unavailable;
use crate::pipeline::Snapshot;
use crate::policy::algorithm::seconds;
use crate::policy::pricing::Unit;
use crate::policy::request::{Account, Facts, Field, Identity};
use crate::policy::rules::{InvalidKeyValues, Rule};
use crate::policy::{Charge, ClientId, Standing, Tier};

/// One client's counter under one rule, in all of the rule's tiers.
#[derive(Clone, Copy)]
pub struct RuleCounter<'a> {
    pub index: usize,
    pub rule: &'a Rule,
    pub id: ClientId,
}

/// Which of a rule's tiers to read.
#[derive(Clone, Copy)]
pub enum WhichTiers {
    /// That of the override with this index, or the rule's own.
    Numbered(Option<usize>),
    /// The one that the client's known fields lead to.
    Likeliest,
    /// The client's own if its fields tell it for certain, and else all.
    Possible,
}

pub struct ClientStanding {
    /// The index of the override that the client's known fields lead to.
    pub override_index: Option<usize>,
    /// False if the limit depends on fields that only a request has.
    pub limit_is_certain: bool,
    /// Whether the client passes beyond the limit. `None` if that depends on the request.
    pub has_overage: Option<bool>,
    /// By the index of the override, or `None` for the rule's own limit. Empty if the client has no limit.
    pub tiers: Vec<(Option<usize>, Standing, Arc<Tier>)>,
}

impl<'a> RuleCounter<'a> {
    /// The client is named by its `id`, or else by the values of the rule's `key`.
    pub fn named(call: AdminCall<'a>, rule: &str, key: &[String], id: Option<ClientId>) -> Result<Self, AdminError> {
        if id.is_some() && !key.is_empty() {
            return Err(AdminError::bad_request("Give key or the client's ID, not both."));
        }
        let (index, rule) = call.rule(rule)?;
        rule.limiting().ok_or(InvalidKeyValues::NoCounter)?;
        let key: Vec<_> = key.iter().map(String::as_str).collect();
        let id = id.map_or_else(|| rule.client_id(&key, &call.snapshot.settings.identity), Ok)?;
        Ok(Self { index, rule, id })
    }

    pub fn charge(self, tier: &Arc<Tier>) -> Charge {
        Charge::new(self.index, tier.clone(), self.id, 1)
    }

    /// Nothing is charged.
    pub async fn standing(
        self,
        call: AdminCall<'_>,
        client: &ClientFields,
        which: WhichTiers,
    ) -> Result<ClientStanding, Unavailable> {
        let mut tiers = Vec::new();
        for (index, tier) in self.tiers(call, client, which) {
            tiers.push((index, call.limiter.standing(self.charge(&tier)).await?, tier));
        }
        let facts = client.facts(&call.snapshot.settings.identity);
        let limit = self.rule.client_limit(&facts, |field| client.knows(field));
        let has_overage = match self.rule.limiting().and_then(|limiting| limiting.billing.overage.as_ref()) {
            Some(when) => when.fields().all(|field| client.knows(field)).then(|| when.matches(&facts)),
            None => Some(false),
        };
        Ok(ClientStanding {
            override_index: limit.as_ref().and_then(|limit| limit.override_index),
            limit_is_certain: limit.is_some_and(|limit| limit.is_certain),
            has_overage,
            tiers,
        })
    }

    /// Each with the index of its override, and as an operator may have changed it. Those without a limit are left out.
    pub fn tiers(self, call: AdminCall, client: &ClientFields, which: WhichTiers) -> Vec<(Option<usize>, Arc<Tier>)> {
        let changed = |(index, tier)| Some((index, call.gateway.fleet.overrides.tier(tier, self.id)?));
        self.tiers_by_rule(call, client, which).into_iter().filter_map(changed).collect()
    }

    fn tiers_by_rule(
        self,
        call: AdminCall,
        client: &ClientFields,
        which: WhichTiers,
    ) -> Vec<(Option<usize>, Arc<Tier>)> {
        let numbered = |index| Some((index, self.rule.tier(index)?.clone()));
        let limit =
            self.rule.client_limit(&client.facts(&call.snapshot.settings.identity), |field| client.knows(field));
        match (which, limit) {
            (WhichTiers::Numbered(index), _) => Vec::from_iter(numbered(index)),
            (_, Some(limit)) if limit.is_certain || matches!(which, WhichTiers::Likeliest) => {
                Vec::from_iter(limit.tier.map(|tier| (limit.override_index, tier)))
            }
            _ => {
                let overrides = self.rule.limiting().into_iter().flat_map(|it| it.overrides.iter().enumerate());
                let with_limit = overrides.filter(|(_, it)| it.limit.is_some()).map(|(index, _)| Some(index));
                [None].into_iter().chain(with_limit).filter_map(numbered).collect()
            }
        }
    }
}

/// Where a client stands in one tier.
#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "Usage")]
pub struct Figures<N = u64> {
    pub used: N,
    /// The capacity.
    pub limit: N,
    pub remaining: N,
    /// Seconds until nothing is used.
    pub reset: N,
    pub credits: N,
    /// What the next grant will pay first.
    pub debt: N,
    /// Seconds left of the rule's ban, or 0.
    pub banned_for: N,
    /// Of the amounts.
    #[serde(skip_serializing_if = "Unit::is_plain")]
    pub unit: Unit,
}

impl<N: From<u64>> Figures<N> {
    pub fn of(standing: Standing, rule: &Rule) -> Self {
        Self {
            unit: rule.unit(),
            used: standing.used.into(),
            limit: standing.capacity.into(),
            remaining: standing.remaining().into(),
            reset: seconds(standing.reset).into(),
            credits: standing.credits.into(),
            debt: standing.debt.unwrap_or(0).into(),
            banned_for: seconds(standing.wait).into(),
        }
    }
}

/// What an operator has said about a client, and what follows from that.
#[derive(Default)]
pub struct ClientFields {
    pub values: Vec<(Field, String)>,
    pub account: Option<Account>,
    /// A request that has the headers among the values.
    request: (Method, Uri, HeaderMap),
}

impl ClientFields {
    /// Finds the account too, if the values name one or hold an API key.
    pub async fn with(values: Vec<(Field, String)>, snapshot: &Snapshot) -> Result<Self, AdminError> {
        let value = |wanted: &Field| values.iter().find(|(field, _)| field == wanted).map(|(_, value)| value);
        let key_fields = snapshot.settings.accounts.iter().flat_map(|accounts| &accounts.key);
        let keys: Vec<_> = key_fields.filter_map(|field| KeyDigest::of(value(field)?.as_bytes())).collect();
        // A team's counter has the limit that its members have.
        let team = || value(&Field::AccountColumn(Account::PARENT.into()));
        let id = value(&Field::Account).or_else(team).filter(|_| keys.is_empty()).map(|id| Lookup::Account(id));
        let mut account = None;
        for question in keys.iter().map(Lookup::Key).chain(id) {
            account = find_account(snapshot, question).await?;
            if account.is_some() {
                break;
            }
        }
        if let Some(team) = account.take_if(|_| keys.is_empty() && value(&Field::Account).is_none()) {
            let member = Account::with_columns("", [(Account::PARENT, team.id())]);
            let account = Some(member.with_ancestors(|id| (id == team.id()).then(|| team.clone())));
            return Ok(Self { account, ..Self::new(values, None) });
        }
        Ok(Self::new(values, account))
    }

    pub fn new(mut values: Vec<(Field, String)>, account: Option<Account>) -> Self {
        let header = |(field, value): &(Field, String)| match field {
            Field::Header(name) => Some((name.clone(), HeaderValue::from_str(value).ok()?)),
            _ => None,
        };
        let request = (Method::GET, Uri::default(), values.iter().filter_map(header).collect());
        if let Some(account) = &account {
            values.push((Field::Account, account.id().to_owned()));
            values.extend(account.columns().map(|(name, value)| (Field::AccountColumn(name.into()), value.to_owned())));
        }
        Self { values, account, request }
    }

    /// The same client, as one of its account's keys has it.
    pub fn with_account(&self, account: Account) -> Self {
        let others = self.values.iter().filter(|(field, _)| !matches!(field, Field::Account | Field::AccountColumn(_)));
        Self::new(others.cloned().collect(), Some(account))
    }

    pub fn value(&self, field: &Field) -> Option<&str> {
        self.values.iter().find(|(known, _)| known == field).map(|(_, value)| value.as_str())
    }

    /// As [`Self::value`], where an account stands in for the parent that it lacks if the rule lets it.
    pub fn key_value(&self, rule: &Rule, field: &Field) -> Option<&str> {
        self.value(field).or_else(|| match field {
            Field::AccountColumn(name) => rule.limiting()?.key.account_column(self.account.as_ref(), name),
            _ => None,
        })
    }

    /// Whether [`Self::facts`] has the field as the client's own requests do.
    pub fn knows(&self, field: &Field) -> bool {
        match field {
            Field::Account | Field::AccountColumn(_) => self.account.is_some(),
            Field::Ip | Field::User | Field::Header(_) => self.value(field).is_some(),
            _ => false,
        }
    }

    pub fn facts<'a>(&'a self, identity: &'a Identity) -> Facts<'a> {
        let address = self.value(&Field::Ip).and_then(|range| range.split('/').next()?.parse::<IpAddr>().ok());
        let (method, uri, headers) = &self.request;
        let address = address.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        let mut facts = Facts::from_client(method, uri, headers, address, identity).with_user(self.value(&Field::User));
        facts.account = Ok(self.account.clone());
        facts
    }

    pub fn shown_account(&self, identity: &Identity) -> Option<ShownAccount> {
        let account = self.account.as_ref().filter(|account| !account.id().is_empty())?;
        let show = |field, value: &str| identity.redaction.show(&field, value.as_bytes()).into_owned();
        let fields =
            account.columns().map(|(name, it)| (name.to_owned(), show(Field::AccountColumn(name.into()), it).into()));
        Some(ShownAccount { id: show(Field::Account, account.id()), fields: fields.collect() })
    }
}

/// A secret is shown as its fingerprint.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Account")]
pub struct ShownAccount {
    id: String,
    #[schemars(with = "std::collections::BTreeMap<String, String>")]
    fields: Map<String, Value>,
}

pub async fn find_account(snapshot: &Snapshot, question: Lookup<'_>) -> Result<Option<Account>, AdminError> {
    let Some(accounts) = &snapshot.accounts else { return Ok(None) };
    let failed = |NoAnswer| {
        AdminError::new(StatusCode::SERVICE_UNAVAILABLE, "The accounts service or the database gave no answer.")
    };
    // People do give an API key in place of a name, and a look-up service must not be sent one that it knows.
    if let Lookup::Account(name) = question
        && accounts.has_cache()
        && !is_cached_name(snapshot, name).await
        && let Some(key) = KeyDigest::of(name.as_bytes())
        && let Some(owner) = accounts.find(Lookup::Key(&key)).await.map_err(failed)?
    {
        return Ok(Some(owner).filter(|owner| owner.id() == name));
    }
    accounts.find(question).await.map_err(failed)
}

/// Whether a look-up service has lately named an account so.
pub async fn is_cached_name(snapshot: &Snapshot, text: &str) -> bool {
    let (Some(accounts), text) = (snapshot.accounts.as_ref().filter(|it| it.has_cache()), text.to_owned()) else {
        return false;
    };
    accounts.search(move |name| name == text).await.is_some()
}

pub const COUNTED_BY_TEAM: &str = "The rule counts that account under its team, so key takes the team's name.";

/// Whether `key` has a member's name where the rule has that of its team, so that no request reaches this counter.
pub async fn names_member_for_team(snapshot: &Snapshot, rule: &Rule, key: &[String]) -> bool {
    let team = key_fields(rule).zip(key).find(|(field, _)| **field == Field::AccountColumn(Account::PARENT.into()));
    let Some(((_, name), accounts)) = team.zip(snapshot.accounts.as_ref()) else { return false };
    let account = find_account(snapshot, Lookup::Account(name)).await.ok().flatten();
    account.is_some_and(|it| it.column(Account::PARENT).is_some()) && !accounts.may_have_members(name).await
}

/// The fields of the rule's key, in order. None for a rule that blocks or exempts.
pub fn key_fields(rule: &Rule) -> impl Iterator<Item = &Field> {
    rule.limiting().into_iter().flat_map(|limiting| limiting.key.fields())
}
