//! Who shares a counter. What is hashed here is a stored format: see `docs/stored-format.md`.

use std::borrow::Cow;
use std::net::IpAddr;

use smallvec::SmallVec;

use super::Condition;
use super::shown_key::{GLOBAL, KeyPart, ShownKey};
use crate::policy::ClientId;
use crate::policy::request::path::Readings;
use crate::policy::request::{
    Account, AddressKey, Conflict, Facts, Field, Identity, Reading, canonical_host, counted_email, own_name,
};

/// What a rule does when a field of its key is absent or empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfMissing {
    Ip,
    Skip,
    Deny,
}

/// No fields: everyone shares one counter.
#[derive(Debug)]
pub struct Key {
    parts: Vec<Part>,
    pub if_missing: IfMissing,
    /// The rule's own sizes of the ranges that count as one address.
    pub ipv4_prefix: Option<u8>,
    pub ipv6_prefix: Option<u8>,
}

#[derive(Debug)]
struct Part {
    field: Field,
    name: Box<str>,
    /// The name that goes with the address when that stands in. No real field is called this.
    stand_in: Box<str>,
}

/// Why a request has no key under a rule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFault<'r> {
    Missing(&'r Field),
    Conflict(&'r Field),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidKeyValues {
    #[error("the rule is keyed on {fields}, so it takes {expected} key value(s), not {given}")]
    Count { fields: String, expected: usize, given: usize },
    #[error("the value for ip is not an IP address")]
    Address,
    #[error("the rule blocks or exempts, and keeps no counters")]
    NoCounter,
}

/// A value for each part; `None` where the address stands in.
type KeyValues<'f> = SmallVec<[Option<Cow<'f, [u8]>>; 2]>;

impl Key {
    pub fn new(fields: Vec<Field>, if_missing: IfMissing) -> Self {
        let part =
            |field: Field| Part { name: field.to_string().into(), stand_in: format!("missing.{field}").into(), field };
        Self { parts: fields.into_iter().map(part).collect(), if_missing, ipv4_prefix: None, ipv6_prefix: None }
    }

    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.parts.iter().map(|part| &part.field)
    }

    /// The fields' names, or `global`.
    pub fn names(&self) -> Vec<&str> {
        if self.parts.is_empty() { vec![GLOBAL] } else { self.parts.iter().map(|part| &*part.name).collect() }
    }

    /// Differs between keys that give one client different IDs. It is stored with grants, so its form must stay.
    pub fn description(&self, identity: &Identity) -> String {
        let names = self.names().join(", ");
        if !self.fields().any(|field| *identity.source_of(field) == Field::Ip) {
            return names;
        }
        format!("{names} (/{}, /{})", self.ipv4_prefix.unwrap_or(32), self.ipv6_prefix.unwrap_or(identity.ipv6_prefix))
    }

    /// `matching` is the rule's `match`, whose path pattern gives the parameters.
    pub(super) fn client(&self, reading: Reading, matching: &Condition) -> Result<ClientId, KeyFault<'_>> {
        let values = self.values(reading, matching)?;
        let stand_in = if values.contains(&None) { self.address(reading.facts) } else { Cow::default() };
        Ok(self.hash(self.parts.iter().zip(&values).map(|(part, value)| match value {
            Some(value) => (&*part.name, value.as_ref()),
            None => (&*part.stand_in, &*stand_in),
        })))
    }

    /// Whether the request's key consists of nothing that its sender could choose.
    pub(super) fn names_account(&self, facts: &Facts) -> bool {
        self.fields().all(|field| match field {
            Field::Account => facts.account().is_some(),
            Field::AccountColumn(name) => self.account_column(facts.account(), name).is_some(),
            _ => false,
        })
    }

    pub(super) fn shown(&self, reading: Reading, matching: &Condition) -> Option<ShownKey> {
        let redaction = &reading.facts.identity().redaction;
        let values = self.values(reading, matching).ok()?;
        let shown = self.parts.iter().zip(&values).map(|(part, value)| match value {
            Some(value) => KeyPart {
                field: part.name.to_string(),
                value: redaction.show(&part.field, value).into_owned(),
                stands_in: false,
            },
            None => KeyPart::stand_in(redaction.show(&Field::Ip, &self.address(reading.facts)).into_owned()),
        });
        Some(ShownKey(shown.collect()))
    }

    /// The client whose fields have these values, written as an operator would.
    pub(super) fn client_named(&self, values: &[&str], identity: &Identity) -> Result<ClientId, InvalidKeyValues> {
        if values.len() != self.parts.len() && !(self.parts.is_empty() && values == [GLOBAL]) {
            let fields = self.names().join(", ");
            return Err(InvalidKeyValues::Count { fields, expected: self.parts.len(), given: values.len() });
        }
        let values = self.fields().zip(values).map(|(field, value)| self.canonical(field, value, identity));
        let values = values.collect::<Result<Vec<_>, _>>()?;
        Ok(self.hash(self.parts.iter().zip(&values).map(|(part, value)| (&*part.name, value.as_slice()))))
    }

    fn hash<'a>(&self, pairs: impl Iterator<Item = (&'a str, &'a [u8])>) -> ClientId {
        if self.parts.is_empty() { ClientId::of([(GLOBAL, "")]) } else { ClientId::of(pairs) }
    }

    fn values<'f>(&self, reading: Reading<'f, '_>, matching: &Condition) -> Result<KeyValues<'f>, KeyFault<'_>> {
        let mut values = KeyValues::new();
        let mut missing = None;
        for field in self.fields() {
            let value = match field {
                Field::Ip => Some(self.address(reading.facts)),
                Field::Path => Some(reading.path.as_bytes().into()),
                Field::Param(name) => matching.capture(reading, name).map(|segment| segment.as_bytes().into()),
                Field::AccountColumn(name) => {
                    self.account_column(reading.facts.account(), name).map(|it| it.as_bytes().into())
                }
                _ => reading.facts.key_value(field).map_err(|Conflict| KeyFault::Conflict(field))?,
            };
            if value.is_none() && self.if_missing != IfMissing::Ip {
                missing.get_or_insert(field);
            }
            values.push(value);
        }
        missing.map_or(Ok(values), |field| Err(KeyFault::Missing(field)))
    }

    /// Under `account.parent`, an account without one counts by itself, and so a team with its members.
    pub fn account_column<'a>(&self, account: Option<&'a Account>, name: &str) -> Option<&'a str> {
        let account = account?;
        let stands_in = self.if_missing == IfMissing::Ip && own_name(name) == Account::PARENT;
        if stands_in { account.column_or_own(name) } else { account.column(name) }
    }

    fn address<'f>(&self, facts: &'f Facts) -> Cow<'f, [u8]> {
        match (self.ipv4_prefix, self.ipv6_prefix) {
            (None, None) => facts.ip_key().as_bytes().into(),
            _ => self.range(facts.ip(), facts.identity()).as_bytes().to_vec().into(),
        }
    }

    fn range(&self, address: IpAddr, identity: &Identity) -> AddressKey {
        AddressKey::of_range(address, self.ipv4_prefix.unwrap_or(32), self.ipv6_prefix.unwrap_or(identity.ipv6_prefix))
    }

    /// What a request with this value would be counted under.
    fn canonical(&self, field: &Field, value: &str, identity: &Identity) -> Result<Vec<u8>, InvalidKeyValues> {
        Ok(match identity.source_of(field) {
            Field::Ip => {
                let address = value.split_once('/').map_or(value, |(address, _prefix)| address);
                let address: IpAddr = address.parse().map_err(|_| InvalidKeyValues::Address)?;
                self.range(address, identity).as_bytes().into()
            }
            Field::Host => canonical_host(value).as_bytes().into(),
            Field::Method => value.to_ascii_uppercase().into(),
            Field::Path => Readings::of(value).resolved.as_bytes().into(),
            Field::Body(name) => counted_email(name, value.as_bytes()).unwrap_or_else(|| value.into()),
            _ => identity.as_sent(field, value).into(),
        })
    }
}
