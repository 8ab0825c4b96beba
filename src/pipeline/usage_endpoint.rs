//! `usage_endpoint`, at which a caller reads its own usage.
//!
//! No rule limits this route, so it limits what it asks of Redis and of the database itself.

use std::convert::Infallible;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use clap::ValueEnum;
use futures_util::future::try_join_all;
use http::header::{ALLOW, CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use parking_lot::Mutex;
use quick_cache::sync::Cache;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::answer::{AnswerFormat, Problem};
use super::passage::Passage;
use crate::config::zone;
use crate::counters::limiter::Limiter;
use crate::counters::{SHORT_RETRY, Unavailable};
use crate::fleet::Overrides;
use crate::policy::Charge;
use crate::policy::algorithm::seconds;
use crate::policy::request::{Account, Facts, Field};
use crate::policy::rules::Denial;
use crate::usage::{Dimension, Format, History, HistoryError, HistoryQuery, PeriodLength};

/// The readings of one set of counters. Past these, a caller gets the last answer again.
const PER_CLIENT: Pace = Pace { burst: 20, every: Duration::from_secs(1) };
/// The readings for one account, or for one address without an account, which may make up any number of users.
const PER_SENDER: Pace = Pace { burst: 100, every: Duration::from_millis(20) };
/// The readings of one account's history.
const HISTORIES: Pace = Pace { burst: 100, every: Duration::from_millis(500) };
const REMEMBERED: usize = 20_000;

struct Pace {
    burst: u32,
    every: Duration,
}

/// What was read lately, by a hash of whom it was read for.
pub struct UsageReadings {
    readers: LazyLock<Cache<u64, Arc<Mutex<Reader>>>>,
    hasher: foldhash::quality::RandomState,
}

#[derive(Default)]
struct Reader {
    /// When all of its readings are earned back.
    rested: Option<Instant>,
    last: Option<(Instant, Bytes)>,
}

impl Reader {
    fn may_read(&mut self, pace: &Pace, now: Instant) -> bool {
        let rested = self.rested.unwrap_or(now).max(now) + pace.every;
        let may_read = rested <= now + pace.every * pace.burst;
        if may_read {
            self.rested = Some(rested);
        }
        may_read
    }
}

impl Default for UsageReadings {
    fn default() -> Self {
        Self { readers: LazyLock::new(|| Cache::new(REMEMBERED)), hasher: Default::default() }
    }
}

pub(super) fn wrong_method(facts: &Facts) -> Option<Response<Bytes>> {
    (!matches!(*facts.method(), Method::GET | Method::HEAD)).then(|| {
        let allowed = HeaderMap::from_iter([(ALLOW, HeaderValue::from_static("GET, HEAD"))]);
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, format_args!("Use GET.")).response(AnswerFormat::Json, allowed)
    })
}

impl UsageReadings {
    pub(super) async fn answer(
        &self,
        limiter: &Limiter,
        overrides: &Overrides,
        history: Option<&History>,
        passage: &Passage<'_>,
    ) -> Response<Bytes> {
        if let Some(response) = wrong_method(&passage.facts) {
            return response;
        }
        let format = if passage.facts.method() == Method::HEAD { AnswerFormat::HeadOnly } else { AnswerFormat::Json };
        let body = match parameter(&passage.facts, "every") {
            Some(every) => self.history(history, &every, passage).await,
            None => self.document(limiter, overrides, passage).await,
        };
        let body = match body {
            Ok(body) => body,
            Err((status, detail)) => {
                let is_passing = matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE);
                return Problem {
                    retry: is_passing.then_some(SHORT_RETRY),
                    ..Problem::new(status, format_args!("{detail}"))
                }
                .response(format, HeaderMap::new());
            }
        };
        let headers = [
            (CONTENT_TYPE, HeaderValue::from_static("application/json")),
            (CACHE_CONTROL, HeaderValue::from_static("no-store")),
            (CONTENT_LENGTH, body.len().into()),
        ];
        let mut response = Response::new(if format == AnswerFormat::HeadOnly { Bytes::new() } else { body });
        response.headers_mut().extend(headers);
        response
    }

    async fn document(
        &self,
        limiter: &Limiter,
        overrides: &Overrides,
        passage: &Passage<'_>,
    ) -> Result<Bytes, (StatusCode, String)> {
        let (facts, now) = (&passage.facts, Instant::now());
        let names = passage.settings.usage_endpoint.iter().flat_map(|endpoint| &endpoint.rules);
        let counters: Vec<_> =
            names.filter_map(|(name, _)| Some((&**name, counter_under(name, overrides, passage)?))).collect();
        let read = async || {
            let limits =
                try_join_all(counters.iter().map(|(name, charge)| describe(limiter, name, charge.clone()))).await;
            let limits =
                limits.map_err(|Unavailable| (StatusCode::SERVICE_UNAVAILABLE, Denial::StoreDown.to_string()))?;
            Ok(Bytes::from(format!("{}\n", json!({"limits": limits}))))
        };
        if limiter.counts_in_memory() {
            return read().await;
        }

        let named =
            counters.iter().map(|(name, it)| (name, it.as_ref().map(|it| (it.client, it.tier.allowance.capacity()))));
        let client = self.reader(named.collect::<Vec<_>>());
        let sender = self.reader(facts.account().map(Account::id).ok_or_else(|| facts.ip_key().as_bytes()));
        let may_read = client.lock().may_read(&PER_CLIENT, now);
        if may_read && sender.lock().may_read(&PER_SENDER, now) {
            return read().await.inspect(|document| client.lock().last = Some((now, document.clone())));
        }
        let last = client.lock().last.clone().filter(|(read, _)| now - *read <= 2 * PER_CLIENT.every);
        last.map(|(_, document)| document)
            .ok_or_else(|| (StatusCode::TOO_MANY_REQUESTS, "Usage is asked for too often.".to_owned()))
    }

    /// The caller's own, whatever else the request says.
    async fn history(
        &self,
        history: Option<&History>,
        every: &str,
        passage: &Passage<'_>,
    ) -> Result<Bytes, (StatusCode, String)> {
        let (facts, fail) = (&passage.facts, |status, detail: &str| (status, detail.to_owned()));
        let history = history.ok_or_else(|| fail(StatusCode::NOT_FOUND, "No history is kept."))?;
        let account = facts.account().ok_or_else(|| fail(StatusCode::UNAUTHORIZED, "The history needs an API key."))?;
        let invalid =
            |name: &str, advice: &str| (StatusCode::BAD_REQUEST, format!("{name} is not understood: {advice}."));
        let time =
            |name| parameter(facts, name).map(|text| text.parse().map_err(|advice| invalid(name, advice))).transpose();
        let by = Dimension::list(&parameter(facts, "by").unwrap_or_default());
        let by = by.filter(|by| by.iter().all(|it| matches!(it, Dimension::Account | Dimension::Model)));
        let rules = passage.settings.usage_endpoint.iter().flat_map(|endpoint| &endpoint.rules);
        let query = HistoryQuery {
            account: Some(facts.identity().redaction.show(&Field::Account, account.id().as_bytes()).into_owned()),
            by: by.ok_or_else(|| invalid("by", "write model"))?,
            every: Some(PeriodLength::from_str(every, true).map_err(|_| invalid("every", "write hour, day or month"))?),
            since: time("since")?,
            until: time("until")?,
            zone: zone(&parameter(facts, "timezone").unwrap_or("UTC".into()))
                .map_err(|advice| invalid("timezone", advice))?,
            rules: Some(rules.map(|(name, _)| name.clone()).collect()),
            has_prices: passage.settings.prices.is_some(),
            format: Format::Json,
        };
        if !self.reader(("history", account.id())).lock().may_read(&HISTORIES, Instant::now()) {
            return Err(fail(StatusCode::TOO_MANY_REQUESTS, "Usage is asked for too often."));
        }
        history.answer(query).await.map(Bytes::from).map_err(|error| {
            let is_passing = matches!(error, HistoryError::Database(_));
            (if is_passing { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST }, error.to_string())
        })
    }

    fn reader(&self, whom: impl Hash) -> Arc<Mutex<Reader>> {
        let Ok(reader) =
            self.readers.get_or_insert_with(&self.hasher.hash_one(whom), || Ok::<_, Infallible>(Arc::default()));
        reader
    }
}

fn parameter(facts: &Facts, name: &str) -> Option<String> {
    let values = facts.values(&Field::Query(name.into()));
    values.first().filter(|value| !value.is_empty()).map(|value| String::from_utf8_lossy(value).into_owned())
}

/// `None` if the rule is not for this caller, and `Some(None)` if the caller's tier is unlimited.
fn counter_under(name: &str, overrides: &Overrides, Passage { rules, facts, .. }: &Passage) -> Option<Option<Charge>> {
    let (index, rule) = rules.find(name).filter(|(_, rule)| rule.concerns(facts, describes_caller))?;
    let (client, limit) = (rule.client_of(facts)?, rule.client_limit(facts, describes_caller)?);
    Some(limit.tier.and_then(|tier| overrides.tier(tier, client)).map(|tier| Charge::new(index, tier, client, 1)))
}

async fn describe(limiter: &Limiter, name: &str, counter: Option<Charge>) -> Result<Value, Unavailable> {
    let Some(counter) = counter else {
        return Ok(json!({"rule": name, "limit": null, "used": null, "remaining": null, "reset": null}));
    };
    let unit = counter.unit();
    let standing = limiter.standing(counter).await?;
    let mut described = json!({
        "rule": name,
        "limit": standing.capacity,
        "used": standing.used,
        "remaining": standing.remaining(),
        "reset": seconds(standing.reset),
        "credits": standing.credits,
        "debt": standing.debt.unwrap_or(0),
    });
    if unit.is_money() {
        described["unit"] = json!(unit);
    }
    Ok(described)
}

/// Whether a field is likely to be the same in the caller's other requests.
fn describes_caller(field: &Field) -> bool {
    !matches!(field, Field::Method | Field::Path | Field::Query(_) | Field::Body(_) | Field::Model)
}
