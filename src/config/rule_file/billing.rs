//! Reads the fields of a rule that follow a customer's contract.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use serde::de::IgnoredAny;

use super::allowance::Counting;
use super::contract::ContractReader;
use super::fields::{LimitingFields, MAX_THRESHOLDS, NotifyFields, ResponseFields, trusted_field};
use crate::config::declaration::{Declaration, forbid_each};
use crate::config::rate::Period;
use crate::config::settings::frames_message;
use crate::config::yaml::Entry;
use crate::config::{Rate, conditions, notation};
use crate::policy::algorithm::{Algorithm, billing_day};
use crate::policy::request::Redaction;
use crate::policy::rules::{Billing, Condition, CustomResponse, LimitFrom, Repeats, ResetsOn, Webhook};

const MAX_BODY_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 64;

/// `counting` is absent if it was faulty.
pub fn read(rule: &LimitingFields, counting: Option<&Counting>, redaction: &Redaction) -> Billing {
    match counting {
        Some(Counting::Concurrency) => {
            forbid_each!(rule.{overage, notify, resets_on}, "with concurrency", "it belongs in a rule with a limit");
        }
        Some(Counting::Rate { algorithm: Some(Algorithm::LeakyBucket), .. }) => {
            rule.overage().forbid("with leaky_bucket", "remove it, or count with another algorithm");
        }
        Some(Counting::Rate { .. }) | None => {}
    }
    let limit_from = rule.limit_from().get().zip(counting);
    Billing {
        limit_from: limit_from
            .map(|(field, counting)| LimitFrom { field, reader: Arc::new(ContractReader(counting.clone())) }),
        overage: rule.overage().read(|entry| overage(entry, redaction)),
        notify: rule.notify().read(webhook).map(Arc::new),
        resets_on: rule.resets_on().read(|entry| resets_on(entry, rule)),
        response: rule.response().read(response).map(Box::new),
        ..Billing::default()
    }
}

fn overage(entry: Entry, redaction: &Redaction) -> Option<Condition> {
    match entry.scalar() {
        Some(_) => entry.boolean()?.then(Condition::always),
        None => conditions::read(entry, Repeats::All, redaction),
    }
}

fn webhook(entry: Entry) -> Option<Webhook> {
    // Chat services put the secret in the path.
    entry.field("url").into_iter().for_each(Entry::conceal);
    let record = NotifyFields::record(entry)?;
    let url = record.url().get();
    let mut percentages = record.at().get()?;
    percentages.sort_unstable();
    percentages.dedup();
    if percentages.len() > MAX_THRESHOLDS {
        return record.at().fail(format!("more than {MAX_THRESHOLDS} thresholds"), "keep those that someone acts on");
    }
    Some(Webhook { percentages, url: url? })
}

fn resets_on(entry: Entry, rule: &LimitingFields) -> Option<ResetsOn> {
    let text = entry.text()?;
    let resets_on = if text.starts_with(char::is_alphabetic) {
        ResetsOn::Field(trusted_field().read(entry)?)
    } else {
        ResetsOn::Day(billing_day(text).or_else(|| entry.expected("a day from 1 to 31, or an account.* field"))?)
    };
    if counts_no_months(rule) {
        entry.reject("resets_on has no use with this window", "only a limit per month has a billing day");
    }
    Some(resets_on)
}

/// Stays silent if a limit is faulty, or if `limit_from` may bring a month.
fn counts_no_months(rule: &LimitingFields) -> bool {
    let is_other = |limit: Entry| match limit.scalar().map(|text| (text, Rate::period_of(text))) {
        Some((_, Some(period))) => period != Period::Month,
        Some((text, None)) => text.eq_ignore_ascii_case("unlimited"),
        None => false,
    };
    let tiers = rule.overrides().read(|list| list.each(|tier| tier.is_map().then(|| tier.fields(""))?));
    let mut limits = tiers.into_iter().flatten().flatten().filter(|field| field.name == "limit");
    !rule.limit_from().is_given() && rule.limit().entry().is_some_and(is_other) && limits.all(is_other)
}

fn response(entry: Entry) -> Option<CustomResponse> {
    let record = ResponseFields::record(entry)?;
    let status = StatusCode::from_u16(record.status().get()).ok()?;
    let mut headers = record.headers().read(headers).unwrap_or_default();
    let body = record.body().read(body);
    if let Some(body) = &body {
        let is_json = serde_json::from_slice::<IgnoredAny>(body).is_ok();
        let guess = if is_json { "application/json" } else { "text/plain; charset=utf-8" };
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static(guess));
    }
    Some(CustomResponse { status, headers, body })
}

fn headers(entry: Entry) -> Option<HeaderMap> {
    let fields = entry.fields("header names with values, as in {link: \"<https://example.com/upgrade>\"}")?;
    if fields.len() > MAX_HEADERS {
        return entry.fail(format!("more than {MAX_HEADERS} headers"), "keep those that clients read");
    }
    Some(fields.into_iter().filter_map(header).collect())
}

fn header(entry: Entry) -> Option<(HeaderName, HeaderValue)> {
    let name = notation::header_name(entry.name).map_err(|flaw| entry.reject_unknown(flaw.fix)).ok()?;
    if frames_message(&name) {
        entry.reject(format!("the header {name} can't be set"), "it frames the message, so only the gateway writes it");
    }
    let value = HeaderValue::from_str(entry.text()?).ok();
    Some((name, value.or_else(|| entry.expected("one line, without control characters"))?))
}

fn body(entry: Entry) -> Option<Bytes> {
    match entry.text()? {
        text if text.len() > MAX_BODY_BYTES => entry.fail("the body is larger than 64 KiB", "link to a page instead"),
        text => Some(text.to_owned().into()),
    }
}
