//! `/api/bans`: lists all bans, and makes and lifts those by hand.

use std::cmp::Reverse;
use std::net::IpAddr;

use futures_util::future::try_join_all;
use http::StatusCode;
use ipnet::IpNet;
use schemars::JsonSchema;
use serde::Serialize;

use super::answer::{AdminError, Done};
use super::audit::{Details, PendingChange, identify};
use super::input::{Shape, input, length_of_time, one_of, reason, text, trimmed_text};
use super::route::AdminCall;
use super::standing::{ClientFields, RuleCounter, WhichTiers, find_account};
use crate::accounts::{KeyDigest, Lookup, holds_own_key};
use crate::config::FieldSource;
use crate::counters::wall_clock;
use crate::fleet::{Ban, BanTarget, MOST_DECREES, NotDecreed, RuleBan};
use crate::policy::algorithm::{Millis, seconds};
use crate::policy::request::{Field, Identity, is_fingerprint};

const LONGEST_VALUE: usize = 8_192;
/// How many bans of rules are looked up in the store at once.
const LOOK_UPS: usize = 500;

const NO_ADDRESS: &str = "value must be an address or a range, as in 192.0.2.7 or 2001:db8::/32.";
const NO_BAN_NAMED: &str = "Name a ban with field and value, as in field=ip&value=192.0.2.7.";
const NO_SUCH_BAN: &str = "No ban by hand has that field and value. DELETE /api/usage lifts the ban of a rule.";

#[derive(Serialize, JsonSchema)]
pub struct BanList {
    bans: Vec<ShownBan>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Ban")]
pub struct ShownBan {
    /// The banned field, or the fields of the rule's key.
    field: String,
    /// A secret is shown as its fingerprint.
    value: Option<String>,
    reason: Option<String>,
    /// Null for a ban by hand.
    rule: Option<String>,
    /// A client's ID, as in the access log.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "String")]
    id: Option<String>,
    /// Seconds left.
    banned_for: u64,
}

impl ShownBan {
    pub fn by_hand(ban: &Ban) -> Self {
        Self {
            field: ban.field.clone(),
            value: Some(ban.value.clone()),
            reason: ban.reason.clone(),
            rule: None,
            id: None,
            banned_for: seconds(ban.ends.saturating_sub(wall_clock())),
        }
    }

    /// None if the ban is over, which only the store knows.
    async fn by_rule(call: AdminCall<'_>, ban: &RuleBan) -> Result<Option<Self>, AdminError> {
        let Some(((index, rule), id)) = call.snapshot.rules.stored_under(&ban.rule).zip(ban.id.parse().ok()) else {
            return Ok(None);
        };
        let Some(limiting) = rule.limiting().filter(|_| !rule.shadow) else { return Ok(None) };
        let counter = RuleCounter { index, rule, id };
        let standing = counter.standing(call, &ClientFields::default(), WhichTiers::Numbered(None)).await?;
        Ok(standing.tiers.first().filter(|(_, standing, _)| standing.wait > 0).map(|(_, standing, _)| Self {
            field: limiting.key.names().join(" "),
            value: ban.key.clone(),
            reason: None,
            rule: Some(rule.name.to_string()),
            id: Some(ban.id.clone()),
            banned_for: seconds(standing.wait),
        }))
    }
}

pub async fn list(call: AdminCall<'_>, (): ()) -> Result<BanList, AdminError> {
    if !call.query.is_empty() {
        return Err(AdminError::bad_request("The list of bans takes no parameters."));
    }
    let mut bans: Vec<_> = call.gateway.bans.by_hand.list().await?.iter().map(|ban| ShownBan::by_hand(ban)).collect();
    for noted in call.gateway.bans.by_rule().await?.chunks(LOOK_UPS) {
        bans.extend(try_join_all(noted.iter().map(|ban| ShownBan::by_rule(call, ban))).await?.into_iter().flatten());
    }
    bans.sort_by_key(|ban| (ban.rule.is_some(), Reverse(ban.banned_for)));
    Ok(BanList { bans })
}

input! {
    struct NewBan in Body {
        field: Field = banned_field(),
        /// For ip, an address or a range.
        value: String = trimmed_text(LONGEST_VALUE),
        /// A length of time, or seconds. At most 366 days.
        r#for: Millis = length_of_time(),
        reason: Option<String> = reason().optional(),
    }
}

pub async fn add(call: AdminCall<'_>, NewBan { field, value, r#for, reason }: NewBan) -> Result<ShownBan, AdminError> {
    let (identity, (field, value)) = (&call.snapshot.settings.identity, in_place_of_key(call, field, value).await?);
    if let Some(source) = FieldSource::missing_for(&field, &call.snapshot.settings) {
        let (lack, fix) = source.lack_and_fix();
        return Err(AdminError::bad_request(format!("A ban on {field} would stop nobody, since {lack}; {fix}.")));
    }
    if identity.redaction.hides(&field) && value.starts_with("sha256:") {
        return Err(AdminError::bad_request("value is a fingerprint. A ban needs the secret that it stands for."));
    }
    let (target, shown) = target(&field, &value, identity).ok_or_else(|| AdminError::bad_request(NO_ADDRESS))?;
    let whom = banned(call, &field, &value, &shown).await;
    let ban = Ban { target, field: field.to_string(), value: shown, reason, ends: wall_clock() + r#for };
    let change = PendingChange::new("a ban", Details { reason: ban.reason.clone(), ends: Some(ban.ends), ..whom });
    match call.gateway.bans.by_hand.add(ban.clone()).await {
        Ok(()) => change.confirm("a client was banned"),
        Err(NotDecreed::Unreachable(cause)) => return Err(cause.into()),
        Err(NotDecreed::TooMany) => {
            change.withdraw();
            let fault = format!(
                "There are {MOST_DECREES} bans already. Lift some, or put the list in a rule with \"action: block\"."
            );
            return Err(AdminError::new(StatusCode::CONFLICT, fault));
        }
    }
    Ok(ShownBan::by_hand(&ban))
}

/// People do give an API key in place of a name. It stands for its account, so that it is never shown.
async fn in_place_of_key(call: AdminCall<'_>, field: Field, value: String) -> Result<(Field, String), AdminError> {
    let is_name =
        field == Field::Account || (field == Field::User && !call.snapshot.settings.identity.redaction.hides(&field));
    let Some(key) = KeyDigest::of(value.as_bytes()).filter(|_| is_name) else { return Ok((field, value)) };
    match find_account(call.snapshot, Lookup::Key(&key)).await {
        Ok(Some(owner)) => Ok((Field::Account, owner.id().to_owned())),
        _ if holds_own_key(value.as_bytes()) => {
            Err(AdminError::bad_request("value is an API key that no account has."))
        }
        // A ban must not wait for a look-up service that is down.
        Ok(None) | Err(_) => Ok((field, value)),
    }
}

/// Whom a ban is about, for the log. `shown` is its `value` as the list of bans has it.
async fn banned(call: AdminCall<'_>, field: &Field, value: &str, shown: &str) -> Details {
    let (value, account) = match field {
        _ if is_fingerprint(value) => (value.to_owned(), None),
        Field::Ip => (shown.to_owned(), None),
        _ => identify(call, field, value).await,
    };
    Details { field: Some(field.to_string()), value: Some(value), account, ..Details::default() }
}

input! {
    struct BanQuery in Query {
        /// The banned field.
        field: Field = banned_field().if_missing(NO_BAN_NAMED),
        /// The banned value, or the fingerprint that the list shows.
        value: String = text("a text").if_missing(NO_BAN_NAMED),
    }
}

pub async fn lift(call: AdminCall<'_>, query: BanQuery) -> Result<Done, AdminError> {
    let (identity, name, value) = (&call.snapshot.settings.identity, query.field.to_string(), query.value.trim());
    let (field, meant) = in_place_of_key(call, query.field.clone(), value.to_owned()).await?;
    let (as_given, (target, shown)) =
        (target(&query.field, value, identity).unzip().0, target(&field, &meant, identity).unzip());
    let is_it = |ban: &Ban| [as_given, target].contains(&Some(ban.target)) || (ban.field == name && ban.value == value);
    let whom = banned(call, &field, &meant, &shown.unwrap_or_default()).await;
    let mut change = PendingChange::new("the lifting of a ban", whom);
    let Some(ban) = call.gateway.bans.by_hand.lift(is_it).await? else {
        change.withdraw();
        return Err(if target.is_some() {
            AdminError::not_found(NO_SUCH_BAN)
        } else {
            AdminError::bad_request(NO_ADDRESS)
        });
    };
    change.details.reason.clone_from(&ban.reason);
    change.confirm("a ban was lifted");
    Ok(Done)
}

fn banned_field() -> Shape<Field> {
    one_of([("ip", Field::Ip), ("user", Field::User), ("account", Field::Account)])
}

/// Whom the value names, and how that is shown. None if it should be an address and is not.
fn target(field: &Field, value: &str, identity: &Identity) -> Option<(BanTarget, String)> {
    let shown = |value: &[u8]| identity.redaction.show(field, value).into_owned();
    if *field == Field::Ip {
        let target = BanTarget::range(range(value, identity.ipv6_prefix)?);
        return Some((target, shown(target.to_string().as_bytes())));
    }
    let value = identity.as_sent(field, value);
    Some((BanTarget::named(field, &value), shown(&value)))
}

/// An IPv6 address stands for the range that counts as one client, since its owner can move within that at will.
fn range(text: &str, ipv6_prefix: u8) -> Option<IpNet> {
    let (address, prefix) = text.split_once('/').map_or((text, None), |(address, prefix)| (address, Some(prefix)));
    let address: IpAddr = address.parse().ok()?;
    match prefix {
        Some(prefix) => IpNet::new(address, prefix.parse().ok()?).ok(),
        None if address.to_canonical().is_ipv6() => IpNet::new(address, ipv6_prefix).ok(),
        None => Some(address.into()),
    }
}
