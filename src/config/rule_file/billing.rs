//! Reads the fields of a rule that follow a customer's contract, and the limits that accounts bring with them.

use std::sync::Arc;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use jiff::tz::TimeZone;
use serde::de::IgnoredAny;

use super::allowance::{Counting, LONGEST_QUEUE, MAX_LOGGED, default_algorithm, window};
use super::fields::{LimitingFields, MAX_THRESHOLDS, NotifyFields, ResponseFields, trusted_field};
use crate::config::declaration::{Declaration, forbid_each};
use crate::config::rate::{MAX_COUNT, Period};
use crate::config::settings::frames_message;
use crate::config::yaml::Entry;
use crate::config::{Rate, conditions, notation};
use crate::policy::algorithm::{Algorithm, Limit, Window, billing_day};
use crate::policy::pricing::{Dollars, Unit};
use crate::policy::request::Redaction;
use crate::policy::rules::{Billing, Condition, CustomResponse, LimitFrom, LimitReader, Repeats, ResetsOn, Webhook};
use crate::policy::{Allowance, Tier};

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

const FORM: &str = "write a whole number, a limit such as 50/second, or unlimited";
/// What spreadsheets and people put between thousands.
const GROUP_MARKS: [char; 8] = [',', '.', ' ', '_', '\'', '’', '\u{a0}', '\u{202f}'];

/// Reads the value of a `limit_from` field: a number, a whole limit such as `50/second`, or `unlimited`. Makes the
/// allowance that an override with this value as its only field would have.
#[derive(Debug)]
struct ContractReader(Counting);

impl LimitReader for ContractReader {
    fn read(&self, text: &str, tier: &Allowance) -> Result<Option<Allowance>, String> {
        if text.eq_ignore_ascii_case("unlimited") {
            return Ok(None);
        }
        let is_money = matches!(self.0, Counting::Rate { unit: Unit::UsdMicro, .. });
        let (count, period) = count_and_period(text, if is_money { amount } else { count })?;
        let (Counting::Rate { algorithm, zone, .. }, Allowance::Rate(tier)) = (&self.0, tier) else {
            let is_rate = || "a rule with concurrency takes a number, not a rate".to_owned();
            return period.is_none().then_some(Some(Allowance::Concurrency(count))).ok_or_else(is_rate);
        };
        let (algorithm, window) = match period {
            None => (tier.algorithm, tier.window.clone()),
            Some(period) => {
                let algorithm = algorithm.unwrap_or(default_algorithm(Rate { count, period }));
                if period == Period::Month && algorithm != Algorithm::FixedWindow {
                    return Err(format!("{} can't count by the month", algorithm.name()));
                }
                (algorithm, window(algorithm, period, zone.as_ref()))
            }
        };
        let capacity = match algorithm {
            Algorithm::SlidingWindowLog if count > MAX_LOGGED => return Err(too_many_to_log()),
            // The tier's queue, as far as it drains in time at this rate.
            Algorithm::LeakyBucket if count > 0 => {
                let drained = LONGEST_QUEUE.as_millis() * u128::from(count) / u128::from(window.length());
                tier.capacity.clamp(1, u64::try_from(drained + 1).unwrap_or(u64::MAX))
            }
            _ => count,
        };
        Ok(Some(Allowance::Rate(Limit { algorithm, window, rate: count, capacity })))
    }
}

/// The allowance that `text` gives a client of this tier, as it would through `limit_from`. `None` is unlimited.
pub fn limit_in_place_of(tier: &Tier, text: &str) -> Result<Option<Allowance>, String> {
    let Some(old) = tier.allowance.limit() else {
        return ContractReader(Counting::Concurrency).read(text, &tier.allowance);
    };
    let zone = if let Window::Calendar(_, zone) = &old.window { zone.clone() } else { TimeZone::UTC };
    let counting =
        Counting::Rate { algorithm: Some(old.algorithm), zone: Some(zone), queue: None, unit: tier.terms.unit };
    let mut allowance = ContractReader(counting).read(text, &tier.allowance)?;
    // The same length keeps the counter, with its billing day or its alignment.
    if let Some(Allowance::Rate(new)) = &mut allowance
        && new.window.length() == old.window.length()
    {
        new.window = old.window.clone();
    }
    Ok(allowance)
}

/// A burst grows with the rate. Neither is rounded down to nothing.
pub fn multiplied_limit(tier: &Tier, factor: f64) -> Result<Allowance, String> {
    let times = |count: u64| ((count as f64 * factor).round() as u64).clamp(count.min(1), MAX_COUNT);
    match &tier.allowance {
        Allowance::Concurrency(permits) => Ok(Allowance::Concurrency(times(*permits))),
        Allowance::Rate(limit) if limit.algorithm == Algorithm::SlidingWindowLog && times(limit.rate) > MAX_LOGGED => {
            Err(too_many_to_log())
        }
        Allowance::Rate(limit) => {
            Ok(Allowance::Rate(Limit { rate: times(limit.rate), capacity: times(limit.capacity), ..limit.clone() }))
        }
    }
}

fn too_many_to_log() -> String {
    format!("sliding_window_log counts at most {MAX_LOGGED} per window")
}

fn count_and_period(text: &str, count: fn(&str) -> Result<u64, String>) -> Result<(u64, Option<Period>), String> {
    let Some((number, window)) = text.split_once('/').or_else(|| text.split_once("per")) else {
        return Ok((count(text)?, None));
    };
    let rate: Rate = format!("1/{window}").parse().map_err(|_| FORM)?;
    Ok((count(number.trim())?, Some(rate.period)))
}

fn count(text: &str) -> Result<u64, String> {
    if text.contains('$') {
        return Err("the rule's own limit is not in dollars".to_owned());
    }
    match number(text, FORM)? {
        number if number > MAX_COUNT as f64 => Err(format!("the most is {MAX_COUNT}")),
        number if number.fract() != 0.0 => Err(FORM.to_owned()),
        number => Ok(number as u64),
    }
}

/// In millionths of a dollar. Spreadsheets put the sign on either side, or leave it out.
fn amount(text: &str) -> Result<u64, String> {
    const FORM: &str = "write dollars, as in $12.50 or $50/month, or unlimited";
    /// From here on, a bare number may be left over from a budget in millionths.
    const DOUBTFUL: f64 = 100_000.0;
    let signed = ["US$", "$", "USD"].iter().find_map(|sign| text.strip_prefix(sign).or(text.strip_suffix(sign)));
    let millionths = match (Dollars::read(text), signed) {
        (Some(Dollars(exact)), _) => exact as f64,
        (None, Some(bare)) => number(bare.trim(), FORM)? * Dollars::ONE as f64,
        (None, None) => match number(text, FORM)? {
            bare if bare >= DOUBTFUL => {
                let as_millionths = Dollars(bare as u64);
                return Err(format!("it may be in millionths; write it with the $, as in {as_millionths} or ${bare}"));
            }
            bare => bare * Dollars::ONE as f64,
        },
    };
    let millionths = millionths.round() as u64;
    if millionths > MAX_COUNT { Err(format!("the most is {}", Dollars(MAX_COUNT))) } else { Ok(millionths) }
}

/// `form` is the advice if it is none.
fn number(text: &str, form: &str) -> Result<f64, String> {
    let digits = |text: &str| !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit());
    match text.split_once('.') {
        _ if digits(text) => Ok(text.parse().unwrap_or(f64::INFINITY)),
        Some((whole, rest)) if is_grouped(text, '.') && digits(whole) && digits(rest) => {
            Err("the dot may group thousands or start decimals; write the number without it".to_owned())
        }
        Some(("0", rest)) if digits(rest) => text.parse().map_err(|_| form.to_owned()),
        _ => respelled(text).ok_or_else(|| form.to_owned()),
    }
}

/// Reads `1,000,000`, `1 000`, `1,000.00`, `1000,0`, `1e6` and `1,5E+06`. Counts are exact in an `f64`.
fn respelled(text: &str) -> Option<f64> {
    let ungrouped = |text: &str| {
        let mark = GROUP_MARKS.into_iter().find(|&mark| is_grouped(text, mark));
        mark.map(|mark| text.replace(mark, ""))
    };
    let plain = match (ungrouped(text), text.rsplit_once(['.', ','])) {
        (Some(whole), _) => whole,
        // Three digits after a mark may be thousands that are grouped badly, as in 1000,000.
        (None, Some((_, rest))) if rest.len() == 3 && !rest.contains(['e', 'E']) => return None,
        (None, Some((whole, rest))) => format!("{}.{rest}", ungrouped(whole).as_deref().unwrap_or(whole)),
        (None, None) => text.to_owned(),
    };
    plain.starts_with(|first: char| first.is_ascii_digit()).then(|| plain.parse().ok())?
}

fn is_grouped(text: &str, mark: char) -> bool {
    let has_digits =
        |group: &str, least| (least..=3).contains(&group.len()) && group.bytes().all(|it| it.is_ascii_digit());
    text.split_once(mark).is_some_and(|(first, rest)| {
        has_digits(first, 1) && !first.starts_with('0') && rest.split(mark).all(|group| has_digits(group, 3))
    })
}
