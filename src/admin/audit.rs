//! The line that each change through the API leaves in the log.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::timeout;
use tracing::field::display;

use super::route::AdminCall;
use super::standing::{RuleCounter, find_account, key_fields};
use crate::accounts::{KeyDigest, Lookup, Refused, holds_own_key};
use crate::fleet::Clue;
use crate::policy::ClientId;
use crate::policy::algorithm::Millis;
use crate::policy::pricing::Unit;
use crate::policy::request::{Field, fingerprint};
use crate::policy::rules::cut_text;

/// How long a change waits for Redis or the look-up service to tell whom it is about.
const NAMING_TIMEOUT: Duration = Duration::from_secs(1);
/// In characters.
const LONGEST_VALUE: usize = 256;

/// What a line says. Callers' texts are only ever fields, which the log escapes. Secrets are fingerprints.
#[derive(Default)]
pub struct Details {
    pub rule: Option<String>,
    pub key: Option<String>,
    pub account: Option<String>,
    pub id: Option<ClientId>,
    pub key_id: Option<String>,
    /// That of the key which this one takes the place of.
    pub replaces: Option<String>,
    pub parent: Option<String>,
    /// Only their names.
    pub fields: Option<String>,
    pub field: Option<String>,
    pub value: Option<String>,
    pub limit: Option<String>,
    pub times: Option<f64>,
    pub amount: Option<i64>,
    pub credits: Option<u64>,
    /// Of those two.
    pub unit: Unit,
    pub expires: Option<Millis>,
    pub grant: Option<String>,
    pub reason: Option<String>,
    pub ends: Option<Millis>,
}

macro_rules! log {
    ($level:ident, $details:expr, $($message:tt)+) => {{
        let Details { rule, key, account, id, key_id, replaces, parent, fields, field, value, limit, times, amount, credits, unit, expires, grant, reason, ends } = $details;
        let (amount, credits) = (amount.map(|it| figure(it, *unit)), credits.map(|it| figure(it as i64, *unit)));
        let [expires, ends] = [expires, ends].map(|time| time.map(|time| display(timestamp(time))));
        let id = id.map(display);
        tracing::$level!(rule, key, account, id, key_id, replaces, parent, fields, field, value, limit, times, amount, credits, expires, grant, reason, ends, $($message)+);
    }};
}

/// Money is in dollars, and all else a number.
fn figure(amount: i64, unit: Unit) -> Box<dyn tracing::Value + Send> {
    let sign = if amount < 0 { "-" } else { "" };
    if unit.is_money() {
        Box::new(display(format!("{sign}{}", unit.show(amount.unsigned_abs()))))
    } else {
        Box::new(amount)
    }
}

/// A change that has been asked for. If it is dropped, because the store failed or the caller left, it may have been made,
/// and is logged as such.
pub struct PendingChange {
    pub details: Details,
    /// As in "a ban". `None` once the outcome is known.
    what: Option<&'static str>,
}

impl PendingChange {
    pub fn new(what: &'static str, details: Details) -> Self {
        Self { details, what: Some(what) }
    }

    /// `outcome` is as in "a client was banned".
    pub fn confirm(mut self, outcome: &str) {
        self.what = None;
        log!(info, &self.details, "{outcome} through the admin API");
    }

    /// Logs the outcome of a change to an account or a key. `note` adds what only the outcome tells.
    pub async fn of_registrar<T>(
        mut self,
        change: impl Future<Output = Result<T, Refused>>,
        outcome: &str,
        note: impl FnOnce(&T, &mut Details),
    ) -> Result<T, Refused> {
        let result = change.await;
        match &result {
            Ok(done) => {
                note(done, &mut self.details);
                self.confirm(outcome);
            }
            Err(Refused::Database(_)) => {}
            Err(_) => self.withdraw(),
        }
        result
    }

    /// Nothing was changed.
    pub fn withdraw(mut self) {
        self.what = None;
    }
}

impl Drop for PendingChange {
    fn drop(&mut self) {
        if let Some(what) = self.what {
            log!(warn, &self.details, "the store did not confirm {what}");
        }
    }
}

impl Details {
    pub fn of_account(call: AdminCall, name: &str) -> Self {
        let is_key = holds_own_key(name.as_bytes());
        let shown = if is_key { fingerprint(name.as_bytes()) } else { cut(show(call, &Field::Account, name)) };
        Self { account: Some(shown), ..Self::default() }
    }

    /// `key` is empty if the caller gave the client's ID.
    pub async fn of_counter(call: AdminCall<'_>, counter: RuleCounter<'_>, key: &[String]) -> Self {
        let mut details = Self { rule: Some(counter.rule.name.to_string()), id: Some(counter.id), ..Self::default() };
        if key.is_empty() && key_fields(counter.rule).next().is_some() {
            details.name_by_id(call, counter).await;
            return details;
        }
        let mut values = Vec::new();
        for (field, value) in key_fields(counter.rule).zip(key) {
            let (shown, account) = identify(call, field, value).await;
            values.push(cut(shown));
            details.account = details.account.or(account.map(cut));
        }
        details.key = Some(if values.is_empty() { "global".to_owned() } else { values.join(" ") });
        details
    }

    /// An ID can't be turned back, so it is compared with those of the accounts and of the clients seen lately.
    async fn name_by_id(&mut self, call: AdminCall<'_>, RuleCounter { rule, id, .. }: RuleCounter<'_>) {
        let is_of_account = key_fields(rule).eq([&Field::Account]);
        if let Some(accounts) = call.snapshot.accounts.as_ref().filter(|_| is_of_account) {
            let field = Field::Account.to_string();
            let account = accounts.search(move |name| ClientId::of([(&field, name)]) == id).await;
            self.key = account.map(|name| cut(show(call, &Field::Account, &name)));
        }
        if self.key.is_none() {
            self.key = timeout(NAMING_TIMEOUT, key_seen(call, id)).await.ok().flatten();
        }
        self.account = self.key.clone().filter(|key| is_of_account && !key.starts_with("ip:"));
    }
}

/// A caller's value as the log may show it, and the account that it stands for.
pub async fn identify(call: AdminCall<'_>, field: &Field, value: &str) -> (String, Option<String>) {
    let (snapshot, shown) = (call.snapshot, show(call, field, value));
    let source = snapshot.settings.identity.source_of(field);
    let is_name = *source == Field::Account;
    let holds_key = snapshot.settings.accounts.iter().flat_map(|it| &it.key).any(|it| it == field || it == source);
    let Some(key) = KeyDigest::of(value.as_bytes()).filter(|_| is_name || holds_key) else { return (shown, None) };
    let owner = timeout(NAMING_TIMEOUT, find_account(snapshot, Lookup::Key(&key))).await.ok().and_then(Result::ok);
    if !is_name {
        return (shown, owner.flatten().map(|account| show(call, &Field::Account, account.id())));
    }
    // People do give an API key in place of its account's name.
    let is_no_key = match (owner, &snapshot.accounts) {
        (Some(owner), _) => owner.is_none_or(|account| account.id() == value),
        (None, Some(accounts)) => {
            let value = value.to_owned();
            accounts.search(move |name| name == value).await.is_some()
        }
        (None, None) => true,
    };
    if is_no_key { (shown.clone(), Some(shown)) } else { (fingerprint(value.as_bytes()), None) }
}

/// The key of a counter as logs show it, if a refusal, the top lists or a ban has told it.
async fn key_seen(AdminCall { gateway, snapshot, .. }: AdminCall<'_>, id: ClientId) -> Option<String> {
    let id = id.to_string();
    let refusals = gateway.fleet.refusals.filed_under([Clue::new("id", &id)]).await;
    let refusals = refusals.into_iter().chain(gateway.fleet.refusals.own(|refusal| refusal.id.as_ref() == Some(&id)));
    if let Some(key) = refusals.into_iter().find_map(|refusal| refusal.key) {
        return Some(key);
    }
    let busiest = gateway.top.counters(snapshot.rules.rules()).await;
    match busiest.into_iter().find(|counter| counter.id == id) {
        Some(counter) => Some(counter.key),
        None => gateway.bans.by_rule().await.ok()?.into_iter().find(|ban| ban.id == id)?.key,
    }
}

fn show(call: AdminCall<'_>, field: &Field, value: &str) -> String {
    let identity = &call.snapshot.settings.identity;
    identity.redaction.show(field, &identity.as_sent(field, value)).into_owned()
}

fn cut(text: String) -> String {
    cut_text(&text, LONGEST_VALUE)
}

fn timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time as i64).unwrap_or(Timestamp::MAX)
}
