//! Turns a line of a log back into as much of its request as the log tells.

use std::net::IpAddr;

use foldhash::HashMap;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri};
use smallvec::SmallVec;

use crate::accounts::{Table, admit, first_known, keys_of};
use crate::config::Settings;
use crate::counters::limiter::ResponseStatus;
use crate::offline::error::SkipReason;
use crate::offline::logged_fields::LoggedFields;
use crate::offline::request::{GatewayAction, Headers, LoggedRequest};
use crate::pipeline::{DoorOptions, Passage, Stop};
use crate::policy::algorithm::Millis;
use crate::policy::request::{Account, AccountFault, BodyFacts, Facts, Field, Identity, TokenUse};
use crate::policy::rules::{Condition, Patterns, Rule, RuleSet, fingerprint_of_pattern};

/// What past traffic is judged by.
#[derive(Clone, Copy)]
pub struct Scenario<'a> {
    pub rules: &'a RuleSet,
    pub settings: &'a Settings,
    /// The accounts file, if the settings name one.
    pub accounts: Option<&'a Table>,
}

/// A request that waits for its turn. Five minutes of a log do, so it is kept small.
pub struct WaitingRequest {
    /// The method, the target, each header's name and value, an empty line, and the user. Only that can hold a line end.
    lines: Box<[u8]>,
    ip: IpAddr,
    has_user: bool,
    account: Result<Option<Box<Account>>, AccountFault>,
    status: Option<u16>,
    /// Penstock's own log says that it was turned down before any rule.
    is_malformed: bool,
    pub fields: LoggedFields,
}

impl WaitingRequest {
    pub fn account(&self) -> Option<&Account> {
        self.account.as_ref().ok()?.as_deref()
    }

    /// An estimate of the memory that it takes, in a tree whose nodes are about half full.
    pub fn bytes(&self) -> usize {
        2 * size_of::<(Millis, usize, u64, Self)>() + self.lines.len() + self.fields.bytes()
    }
}

pub struct Rebuilder<'a> {
    scenario: Scenario<'a>,
    known_secrets: KnownSecrets<'a>,
    counts_tokens: bool,
}

impl<'a> Rebuilder<'a> {
    pub fn new(scenario: Scenario<'a>) -> Self {
        let known_secrets = KnownSecrets::new(scenario.rules, &scenario.settings.identity);
        Self { scenario, known_secrets, counts_tokens: scenario.rules.counts_tokens() }
    }

    pub fn keep(&self, request: &LoggedRequest, logged: &Headers) -> Result<WaitingRequest, SkipReason> {
        let Headers { values: headers, redacted, .. } = logged;
        let (target, identity) = (request.path_and_query(), &self.scenario.settings.identity);
        let method = Method::from_bytes(request.method).map_err(|_| SkipReason::Request)?;
        let uri = Uri::try_from(&*target).map_err(|_| SkipReason::Request)?;
        let fields = LoggedFields::read(request.fields);
        let account =
            self.account(request, &fields, redacted, &Facts::from_client(&method, &uri, headers, request.ip, identity));
        let mut lines = SmallVec::<[&[u8]; 8]>::from_slice(&[request.method, target.as_bytes()]);
        lines.extend(headers.iter().flat_map(|(name, value)| [name.as_ref(), value.as_bytes()]));
        lines.extend([&[], request.user.as_deref().unwrap_or_default()]);
        Ok(WaitingRequest {
            lines: lines.join(&b'\n').into(),
            ip: request.ip,
            has_user: request.user.is_some(),
            account: account.map(|account| account.map(Box::new)),
            status: request.status,
            is_malformed: request.gateway == Some(GatewayAction::Invalid),
            fields,
        })
    }

    /// The request is over at once, as though its client had left if its status is unknown. `headers` is room to work in.
    pub fn with_passage<T>(
        &self,
        request: &WaitingRequest,
        headers: &mut HeaderMap,
        take: impl FnOnce(&mut Passage) -> T,
    ) -> Option<T> {
        let mut rest = &*request.lines;
        let mut line = || {
            let line = rest.split_off(..=memchr::memchr(b'\n', rest)?)?;
            line.strip_suffix(b"\n")
        };
        let (method, uri) = (Method::from_bytes(line()?).ok()?, Uri::try_from(line()?).ok()?);
        headers.clear();
        while let name @ [_, ..] = line()? {
            headers.append(HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(line()?).ok()?);
        }
        let (user, logged) =
            (String::from_utf8_lossy(rest), request.fields.for_facts(|it| self.known_secrets.reveal(it)));
        let mut facts = Facts::from_client(&method, &uri, headers, request.ip, &self.scenario.settings.identity)
            .with_logged(&logged);
        facts.account = request.account.as_ref().map(|account| account.as_deref().cloned()).map_err(|fault| *fault);
        // No log has the tokens of a call. Taken for one without a price, it would be refused before any other rule.
        facts.body = self.counts_tokens.then(|| BodyFacts { call: TokenUse::Free, ..BodyFacts::default() }.into());
        // The field that `identity.user` names, where a log has it, beats the log's own idea of the user.
        let user = (request.has_user && facts.user().is_none()).then(|| self.known_secrets.reveal(&user));
        // Few logs have all that upstreams are chosen by.
        let options = DoorOptions { routes: false, ..DoorOptions::PROXY };
        let mut passage = Passage::new(self.scenario.settings, self.scenario.rules, facts.with_user(user), options);
        passage.stop = request.is_malformed.then(|| Stop::Malformed(StatusCode::BAD_REQUEST, String::new()));
        passage.ending.response = request.status.map(ResponseStatus::Answered).unwrap_or_default();
        Some(take(&mut passage))
    }

    /// Penstock logs the account, and other servers may log the key. That a log shows neither is no reason to refuse.
    fn account(
        &self,
        request: &LoggedRequest,
        fields: &LoggedFields,
        redacted: &[HeaderName],
        facts: &Facts,
    ) -> Result<Option<Account>, AccountFault> {
        let table = self.scenario.accounts;
        if let Some(id) = request.account.as_deref().map(String::from_utf8_lossy) {
            let as_logged = || Account::with_columns(&id, fields.account_columns());
            return Ok(Some(table.and_then(|table| table.by_id(&id)).unwrap_or_else(as_logged)));
        }
        let Some(settings) = &self.scenario.settings.accounts else { return Ok(None) };
        let is_hidden =
            |field| matches!(facts.identity().source_of(field), Field::Header(name) if redacted.contains(name));
        let found = first_known(keys_of(settings, facts), |key| {
            table.map(|it| it.by_key(key, || request.time)).ok_or(AccountFault::Unavailable)
        });
        match found {
            Ok(_) => {}
            Err(AccountFault::UnknownKey) if !settings.key.iter().any(is_hidden) => {}
            Err(AccountFault::NoKey | AccountFault::TwoKeys)
                if request.gateway == Some(GatewayAction::Unauthorized) => {}
            Err(_) => return Ok(None),
        }
        admit(settings, facts, found)
    }
}

/// Each value that a rule compares a secret field with, by its fingerprint. Penstock logs a secret, such as an API key,
/// as a fingerprint, and the rules hold the secrets that they name, or their digests.
struct KnownSecrets<'a>(HashMap<String, &'a str>);

impl<'a> KnownSecrets<'a> {
    fn new(rules: &'a RuleSet, identity: &Identity) -> Self {
        let tests = rules.rules().iter().flat_map(Rule::conditions).flat_map(Condition::tests);
        let texts = tests.filter_map(|test| match &test.patterns {
            Patterns::Texts(texts) if identity.names_user(&test.field) || test.digested.is_some() => Some(texts),
            _ => None,
        });
        let secrets = texts.flat_map(|texts| texts.literals()).filter_map(|secret| str::from_utf8(secret).ok());
        Self(secrets.map(|secret| (fingerprint_of_pattern(secret), secret)).collect())
    }

    /// One that no rule names stays a fingerprint, which is as good a key.
    fn reveal<'s>(&'s self, logged: &'s str) -> &'s str {
        self.0.get(logged).copied().unwrap_or(logged)
    }
}
