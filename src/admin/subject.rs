//! One reading of the text that was searched for.

use std::net::IpAddr;

use http::header::AUTHORIZATION;
use indexmap::IndexSet;
use ipnet::IpNet;

use super::answer::AdminError;
use super::standing::ClientFields;
use crate::accounts::Directory;
use crate::fleet::{Clue, RecentRefusal};
use crate::pipeline::Snapshot;
use crate::policy::ClientId;
use crate::policy::request::{Account, AddressKey, Field, Identity, is_fingerprint};
use crate::policy::rules::KeyPart;

/// A text is tried as a value of at most so many fields.
const MOST_FIELDS: usize = 20;
/// Ends a key that was too long to be kept whole.
const ELLIPSIS: char = '…';

pub struct SearchSubject {
    /// `None` for a client's ID.
    pub field: Option<Field>,
    /// What the text was read as. It differs from `field` where an API key has led to its account.
    pub read_as: Option<Field>,
    /// What was put before the text.
    pub prefix: &'static str,
    /// The value as logs show it.
    pub shown: String,
    /// Has no values if only a fingerprint, an ID or the start of a key was given.
    pub client: ClientFields,
    /// Set for an address too, as the range that counts as one client.
    pub range: Option<IpNet>,
    pub id: Option<ClientId>,
    /// The look-up service or the database did not say whether it has an account.
    pub lookup_failed: bool,
}

impl SearchSubject {
    /// Each thing that the text may be. It may be a mistyped key, so a look-up service is sent only its hash.
    pub async fn guesses(text: &str, snapshot: &Snapshot) -> Result<Vec<Self>, AdminError> {
        let identity = &snapshot.settings.identity;
        if range(text, identity).is_some() {
            return Ok(vec![Self::named(Field::Ip, text, snapshot).await?]);
        }
        let as_user = |field: &Field| if identity.names_user(field) { Field::User } else { field.clone() };
        let api_keys = snapshot.settings.accounts.iter().flat_map(|accounts| &accounts.key);
        let in_rules = snapshot.rules.rules().iter().filter_map(|rule| rule.limiting()).flat_map(|it| it.key.fields());
        let fields: IndexSet<_> =
            api_keys.chain(&[Field::Account, Field::User, Field::Ip]).chain(in_rules).map(as_user).collect();

        let mut guesses = Vec::from_iter(Self::of_id(text));
        for field in fields.into_iter().filter(|field| *field != Field::Ip || is_fingerprint(text)).take(MOST_FIELDS) {
            let is_authorization = matches!(identity.source_of(&field), Field::Header(name) if name == AUTHORIZATION);
            // People pass a key on without its `Bearer`.
            let may_lack_scheme = is_authorization && !text.contains(' ') && !is_fingerprint(text);
            for prefix in may_lack_scheme.then_some("Bearer ").into_iter().chain([""]) {
                let may_ask = !is_name(&field) || !snapshot.accounts.as_ref().is_some_and(Directory::has_cache);
                let guess =
                    Self { prefix, ..Self::read(field.clone(), &format!("{prefix}{text}"), may_ask, snapshot).await? };
                if guess.client.account.is_some() && !is_name(&field) {
                    return Ok(vec![guess]);
                }
                guesses.push(guess);
            }
        }
        Ok(guesses)
    }

    pub fn of_id(text: &str) -> Option<Self> {
        let id: ClientId = text.parse().ok()?;
        Some(Self { id: Some(id), ..Self::opaque(None, id.to_string()) })
    }

    pub async fn named(field: Field, text: &str, snapshot: &Snapshot) -> Result<Self, AdminError> {
        Self::read(field, text, true, snapshot).await
    }

    /// Its account is looked up only if it `may_ask`.
    async fn read(field: Field, text: &str, may_ask: bool, snapshot: &Snapshot) -> Result<Self, AdminError> {
        let identity = &snapshot.settings.identity;
        if is_fingerprint(text) {
            return Ok(Self::opaque(Some(field), text.to_ascii_lowercase()));
        }
        if text.ends_with(ELLIPSIS) {
            return Ok(Self::opaque(Some(field), text.to_owned()));
        }
        let source = identity.source_of(&field).clone();
        let range = range(text, identity).filter(|_| field == Field::Ip);
        let value = match range {
            Some(range) => text_of(range),
            None if field == Field::Ip => return Err(AdminError::bad_request("That is not an address or a range.")),
            None => String::from_utf8_lossy(&identity.as_sent(&field, text)).into_owned(),
        };
        let mut fields = IndexSet::from([field.clone(), source.clone()]);
        fields.extend(identity.names_user(&source).then_some(Field::User));
        let values = Vec::from_iter(fields.into_iter().map(|field| (field, value.clone())));
        let found = if may_ask { ClientFields::with(values.clone(), snapshot).await.ok() } else { None };
        let lookup_failed = may_ask && found.is_none();
        let client = found.unwrap_or_else(|| ClientFields::new(values, None));

        let read_as = Some(field.clone());
        // An API key stands for its account.
        let (field, value) = match client.account.as_ref().filter(|account| !account.id().is_empty()) {
            Some(account) => (Field::Account, account.id().to_owned()),
            None => (field, value),
        };
        let shown = identity.redaction.show(&field, value.as_bytes()).into_owned();
        Ok(Self { field: Some(field), read_as, prefix: "", shown, client, range, id: None, lookup_failed })
    }

    fn opaque(field: Option<Field>, shown: String) -> Self {
        Self {
            read_as: field.clone(),
            field,
            prefix: "",
            shown,
            client: ClientFields::default(),
            range: None,
            id: None,
            lookup_failed: false,
        }
    }

    /// Whether the text is known to name a client, with or without any traffic.
    pub fn is_certain(&self) -> bool {
        self.range.is_some() || self.client.account.is_some()
    }

    /// Whether the refusal was this client's.
    pub fn met(&self, refusal: &RecentRefusal) -> bool {
        let value = match &self.field {
            None => &refusal.id,
            Some(Field::Ip) => &refusal.ip,
            Some(Field::User) => &refusal.user,
            Some(Field::Account) => &refusal.account,
            Some(_) => &None,
        };
        value.as_deref().is_some_and(|value| self.covers(value)) || self.is_in(&refusal.key_parts)
    }

    /// Whether the client is a part of this key.
    pub fn is_in(&self, key: &[KeyPart]) -> bool {
        key.iter().any(|part| self.covers(&part.value) && self.field_names().contains(&part.field))
    }

    /// What its latest refusal may be filed under.
    pub fn clues(&self) -> Vec<Clue> {
        self.field_names().iter().map(|field| Clue::new(field, &self.shown)).collect()
    }

    /// The fields that have its value. An account is also the parent of its members.
    fn field_names(&self) -> IndexSet<String> {
        let others = match self.field {
            Some(Field::Account) => vec![Field::AccountColumn(Account::PARENT.into())],
            _ => self.client.values.iter().map(|(field, _)| field.clone()).collect(),
        };
        [field_name(self.field.as_ref())].into_iter().chain(others.iter().map(Field::to_string)).collect()
    }

    fn covers(&self, shown: &str) -> bool {
        let address = || shown.split('/').next()?.parse::<IpAddr>().ok();
        let starts_alike = |start: &str| match before_ellipsis(shown) {
            Some(other) => start.starts_with(other) || other.starts_with(start),
            None => shown.starts_with(start),
        };
        shown == self.shown
            || before_ellipsis(&self.shown).is_some_and(starts_alike)
            || self.range.is_some_and(|range| address().is_some_and(|it| range.contains(&it)))
    }
}

/// Whether the field's value is the name of an account.
pub fn is_name(field: &Field) -> bool {
    matches!(field, Field::Account | Field::AccountColumn(_))
}

pub fn field_name(field: Option<&Field>) -> String {
    field.map_or_else(|| "id".to_owned(), Field::to_string)
}

/// The start of a key that was cut.
fn before_ellipsis(shown: &str) -> Option<&str> {
    shown.strip_suffix(ELLIPSIS).filter(|start| !start.is_empty())
}

fn range(text: &str, identity: &Identity) -> Option<IpNet> {
    let Ok(address) = text.parse::<IpAddr>() else { return text.parse::<IpNet>().ok().map(|range| range.trunc()) };
    let key = AddressKey::new(address, identity.ipv6_prefix);
    Some(key.as_str().parse().unwrap_or(IpNet::from(address.to_canonical())))
}

/// As a key has it: a whole IPv4 address has no `/32`.
fn text_of(range: IpNet) -> String {
    AddressKey::of_range(range.addr(), range.prefix_len(), range.prefix_len()).as_str().to_owned()
}
