//! One request's fields, each derived when first asked for.

use std::borrow::Cow;
use std::cell::OnceCell;
use std::iter;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::{Arc, LazyLock};

use http::header::{AUTHORIZATION, COOKIE, HOST};
use http::{HeaderMap, HeaderName, Method, Uri};
use percent_encoding::percent_decode;
use smallvec::smallvec;

use super::field::{Conflict, Values};
use super::jwt::{Claims, Rejection};
use super::pairs::PairIndex;
use super::path::Readings;
use super::{
    Account, AccountFault, AddressKey, BodyFacts, ClientCertificate, Descriptor, Field, Identity,
    canonical_authorization, canonical_host,
};

type Token = Result<Arc<Claims>, Rejection>;

/// A field that a log has in place of where it came from, with its values.
pub type LoggedField<'a> = (&'a Field, Vec<&'a str>);

pub struct Facts<'a> {
    /// `Ok(None)` where accounts are not set up, or the request needs none.
    pub account: Result<Option<Account>, AccountFault>,
    /// Set where a rule or a meter needs the body, or the request is for a model API.
    pub body: Option<Box<BodyFacts>>,
    pub certificate: Option<&'a ClientCertificate>,
    descriptor: Option<&'a Descriptor<'a>>,
    has_head: bool,
    method: &'a Method,
    uri: &'a Uri,
    headers: &'a HeaderMap,
    identity: &'a Identity,
    ip: IpAddr,
    stated_user: Option<&'a str>,
    logged: &'a [LoggedField<'a>],
    ip_key: OnceCell<AddressKey>,
    host: OnceCell<Cow<'a, str>>,
    paths: OnceCell<Readings<'a>>,
    token: OnceCell<Result<Option<Token>, Conflict>>,
    /// Of the query, or of the descriptor's entries.
    parameters: PairIndex,
    cookies: PairIndex,
    descriptor_keys: OnceCell<Box<str>>,
}

impl<'a> Facts<'a> {
    pub fn new(method: &'a Method, uri: &'a Uri, headers: &'a HeaderMap, peer: IpAddr, identity: &'a Identity) -> Self {
        Self::from_client(method, uri, headers, identity.client_address(peer, headers), identity)
    }

    /// For a door that has worked out the client's address itself.
    pub fn from_client(
        method: &'a Method,
        uri: &'a Uri,
        headers: &'a HeaderMap,
        client: IpAddr,
        identity: &'a Identity,
    ) -> Self {
        Self {
            account: Ok(None),
            body: None,
            certificate: None,
            descriptor: None,
            has_head: true,
            method,
            uri,
            headers,
            identity,
            ip: client.to_canonical(),
            stated_user: None,
            logged: &[],
            ip_key: OnceCell::new(),
            host: OnceCell::new(),
            paths: OnceCell::new(),
            token: OnceCell::new(),
            parameters: PairIndex::default(),
            cookies: PairIndex::default(),
            descriptor_keys: OnceCell::new(),
        }
    }

    /// For what could not be read as an HTTP request.
    pub fn headless(client: IpAddr, identity: &'a Identity) -> Self {
        static BLANK: LazyLock<(Method, Uri, HeaderMap)> = LazyLock::new(Default::default);
        let (method, uri, headers) = &*BLANK;
        Self { has_head: false, ..Self::from_client(method, uri, headers, client, identity) }
    }

    /// Only rules that name a domain apply to these facts, and such rules read no field of an HTTP request.
    pub fn of_descriptor(descriptor: &'a Descriptor<'a>, identity: &'a Identity) -> Self {
        let client = descriptor.address().unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        Self { descriptor: Some(descriptor), ..Self::headless(client, identity) }
    }

    /// For a request from a log or a test, which names the user but not the header or token that it came from.
    pub fn with_user(self, user: Option<&'a str>) -> Self {
        Self { stated_user: user, ..self }
    }

    pub fn with_logged(self, logged: &'a [LoggedField<'a>]) -> Self {
        Self { logged, ..self }
    }

    /// These stand for the request's token, which is then not looked at.
    pub fn with_claims(self, claims: Option<Arc<Claims>>) -> Self {
        Self { token: Ok(claims.map(Ok)).into(), ..self }
    }

    pub fn logged(&self) -> &'a [LoggedField<'a>] {
        self.logged
    }

    pub fn identity(&self) -> &'a Identity {
        self.identity
    }

    pub fn descriptor(&self) -> Option<&'a Descriptor<'a>> {
        self.descriptor
    }

    /// Whether the method, target and headers are those of an HTTP request.
    pub fn has_head(&self) -> bool {
        self.has_head
    }

    /// A call about descriptors has an address only if one of them gives it.
    pub fn has_address(&self) -> bool {
        self.descriptor.is_none() || !self.ip.is_unspecified()
    }

    /// A value of one of the request's fields as logs may show it.
    pub fn show(&self, field: &Field, value: &str) -> String {
        self.identity.redaction.show(field, value.as_bytes()).into_owned()
    }

    /// The account's ID as logs may show it.
    pub fn shown_account(&self) -> Option<String> {
        self.account().map(|account| self.show(&Field::Account, account.id()))
    }

    pub fn account(&self) -> Option<&Account> {
        self.account.as_ref().ok()?.as_ref()
    }

    pub fn method(&self) -> &'a Method {
        self.method
    }

    /// The target as it was sent.
    pub fn uri(&self) -> &'a Uri {
        self.uri
    }

    pub fn headers(&self) -> &'a HeaderMap {
        self.headers
    }

    /// The client's full address.
    pub fn ip(&self) -> IpAddr {
        self.ip
    }

    /// The client's address as it is counted: IPv6 is cut to its prefix.
    pub fn ip_key(&self) -> &AddressKey {
        self.ip_key.get_or_init(|| AddressKey::new(self.ip, self.identity.ipv6_prefix))
    }

    /// Lower case, without a port; empty if the request names none. An absolute target beats `Host`.
    pub fn host(&self) -> &str {
        self.host.get_or_init(|| {
            let named = self.uri.host().or_else(|| self.headers.get(HOST)?.to_str().ok());
            canonical_host(named.unwrap_or_default())
        })
    }

    /// The resolved reading of the path.
    pub fn path(&self) -> &str {
        &self.paths().resolved
    }

    pub fn user(&self) -> Option<Cow<'_, [u8]>> {
        self.key_value(&Field::User).ok().flatten()
    }

    /// The user as logs may show it.
    pub fn shown_user(&self) -> Option<Cow<'_, str>> {
        let redaction = &self.identity.redaction;
        Some(match self.user()? {
            Cow::Borrowed(user) => redaction.show(&Field::User, user),
            Cow::Owned(user) => redaction.show(&Field::User, &user).into_owned().into(),
        })
    }

    /// Why the request's bearer token does not hold, if it has one and tokens are verified.
    pub fn token_rejection(&self) -> Option<Rejection> {
        self.token().ok()??.as_ref().err().copied()
    }

    /// Such a request would have no claims here, while the upstream might believe either token.
    pub fn has_two_tokens(&self) -> bool {
        self.identity.jwt.is_some() && sole(self.header(&AUTHORIZATION)).is_err()
    }

    /// The request under the resolved reading of its path.
    pub fn resolved(&self) -> Reading<'_, 'a> {
        Reading { facts: self, path: self.path() }
    }

    /// The resolved reading, then any that differ from it.
    pub fn readings(&self) -> impl Iterator<Item = Reading<'_, 'a>> {
        iter::once(self.resolved()).chain(self.paths().others.iter().map(|path| Reading { facts: self, path }))
    }

    /// Every value that the request gives `field`. Path parameters are known only to rules.
    pub fn values(&self, field: &Field) -> Values<'_> {
        match field {
            _ if self.stated_user.is_some() && self.identity.names_user(field) => texts(self.stated_user),
            _ if let Some(values) = self.logged_values(field) => texts(values.iter().copied()),
            Field::Ip => smallvec![self.ip_key().as_bytes().into()],
            Field::Host if self.host().is_empty() => Values::new(),
            Field::Host => smallvec![self.host().as_bytes().into()],
            Field::Method => smallvec![upper_case(self.method.as_str().as_bytes())],
            Field::Path => smallvec![self.path().as_bytes().into()],
            Field::User => self.identity.user.as_ref().map(|source| self.values(source)).unwrap_or_default(),
            Field::Header(name) => self.header(name),
            Field::Query(name) => self.query(name),
            Field::Cookie(name) => self.cookie(name),
            Field::Claim(name) => self.claims().ok().flatten().map(|claims| claims.values(name)).unwrap_or_default(),
            Field::Param(_) => Values::new(),
            Field::Account => texts(self.account().map(Account::id)),
            Field::AccountColumn(name) => texts(self.account().and_then(|account| account.column(name))),
            Field::Model => texts(self.body.as_ref().and_then(|body| body.model())),
            Field::Body(name) => self.body.as_ref().map(|body| body.values(name)).unwrap_or_default(),
            Field::CertSubject => texts(self.certificate.and_then(|certificate| certificate.subject.as_deref())),
            Field::CertSan => texts(self.certificate.iter().flat_map(|it| &it.alternative_names).map(AsRef::as_ref)),
            Field::Domain => texts(self.descriptor.map(|descriptor| descriptor.domain)),
            Field::DescriptorKeys => {
                texts(self.descriptor.map(|it| &**self.descriptor_keys.get_or_init(|| it.keys().into())))
            }
            Field::Descriptor(name) => self.entry(name).into_iter().collect(),
        }
    }

    /// The one value under which `field` is counted; `None` if it is absent or empty.
    pub fn key_value(&self, field: &Field) -> Result<Option<Cow<'_, [u8]>>, Conflict> {
        let value = match field {
            Field::User if self.stated_user.is_none() => {
                return self.identity.user.as_ref().map_or(Ok(None), |source| self.key_value(source));
            }
            _ if self.stated_user.is_some() && self.identity.names_user(field) => sole(self.values(field))?,
            Field::Claim(_) if let Some(list @ [_, _, ..]) = self.logged_values(field) => {
                serde_json::to_vec(list).ok().map(Cow::Owned)
            }
            Field::Claim(_) | Field::Body(_) if self.logged_values(field).is_some() => sole(self.values(field))?,
            Field::Claim(name) => self.claims()?.and_then(|claims| claims.key_value(name)),
            Field::Body(name) => self.body.as_ref().map_or(Ok(None), |body| body.key_value(name))?,
            Field::Cookie(_) | Field::CertSan => self.values(field).into_iter().next(),
            _ => sole(self.values(field))?,
        };
        Ok(value.filter(|value| !value.is_empty()))
    }

    fn logged_values(&self, field: &Field) -> Option<&'a [&'a str]> {
        self.logged.iter().find(|(logged, _)| *logged == field).map(|(_, values)| &values[..])
    }

    fn paths(&self) -> &Readings<'a> {
        self.paths.get_or_init(|| Readings::of(self.uri.path()))
    }

    fn header(&self, name: &HeaderName) -> Values<'_> {
        let lines = self.headers.get_all(name).into_iter().map(|line| line.as_bytes().trim_ascii());
        if name == AUTHORIZATION {
            lines.map(canonical_authorization).collect()
        } else {
            lines.map(Cow::from).collect()
        }
    }

    fn query(&self, name: &str) -> Values<'_> {
        let Some(query) = self.uri.query() else { return Values::new() };
        let pairs = query.as_bytes().split(|&byte| byte == b'&').map(name_and_value);
        self.parameters.values(name, pairs.map(|(name, value)| (form_decoded(name), value)), form_decoded)
    }

    /// The value of `descriptor.NAME`. A key may come several times: `key` is its first entry, and `key#2` its second.
    fn entry(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        let entries = &self.descriptor?.entries;
        let nth = |key: &str, index| {
            let pairs = entries.iter().map(|(key, value)| (key.as_bytes().into(), value.as_bytes()));
            self.parameters.nth(key, index, pairs).map(Cow::Borrowed)
        };
        nth(name, 0).or_else(|| {
            let (key, number) = name.rsplit_once('#')?;
            nth(key, number.parse::<usize>().ok()?.checked_sub(1)?)
        })
    }

    fn cookie(&self, name: &str) -> Values<'_> {
        let lines = self.headers.get_all(COOKIE).into_iter();
        let pairs = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b';')).map(name_and_value);
        let pairs = pairs.map(|(name, value)| (name.trim_ascii().into(), value));
        self.cookies.values(name, pairs, |value| unquoted(value.trim_ascii()).into())
    }

    fn claims(&self) -> Result<Option<&Claims>, Conflict> {
        Ok(self.token()?.and_then(|token| token.as_deref().ok()))
    }

    fn token(&self) -> Result<Option<&Token>, Conflict> {
        let verified = self.token.get_or_init(|| {
            let Some(verifier) = &self.identity.jwt else { return Ok(None) };
            let authorization = sole(self.header(&AUTHORIZATION))?;
            Ok(authorization.and_then(|value| {
                Some(verifier.claims(value.strip_prefix(b"Bearer ").or_else(|| value.strip_prefix(b"Dpop "))?))
            }))
        });
        verified.as_ref().map(Option::as_ref).map_err(|conflict| *conflict)
    }
}

/// A request, with its path read in one way.
#[derive(Clone, Copy)]
pub struct Reading<'f, 'a> {
    pub facts: &'f Facts<'a>,
    pub path: &'f str,
}

fn texts<'t>(values: impl IntoIterator<Item = &'t str>) -> Values<'t> {
    values.into_iter().map(|text| text.as_bytes().into()).collect()
}

fn sole(values: Values<'_>) -> Result<Option<Cow<'_, [u8]>>, Conflict> {
    let mut values = values.into_iter();
    let first = values.next();
    if values.all(|other| Some(&other) == first.as_ref()) { Ok(first) } else { Err(Conflict) }
}

fn upper_case(text: &[u8]) -> Cow<'_, [u8]> {
    if text.iter().any(u8::is_ascii_lowercase) { text.to_ascii_uppercase().into() } else { text.into() }
}

fn name_and_value(pair: &[u8]) -> (&[u8], &[u8]) {
    let mut parts = pair.splitn(2, |&byte| byte == b'=');
    (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
}

fn unquoted(value: &[u8]) -> &[u8] {
    if let [b'"', inner @ .., b'"'] = value { inner } else { value }
}

/// To bytes, not to text: values that are not UTF-8 must stay distinct.
pub fn form_decoded(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&b'+') {
        return percent_decode(text).into();
    }
    let spaced: Vec<u8> = text.iter().map(|&byte| if byte == b'+' { b' ' } else { byte }).collect();
    percent_decode(&spaced).collect()
}
