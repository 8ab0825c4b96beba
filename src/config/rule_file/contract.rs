//! Reads the limit that one client has in place of its rule's, from its account, its token or an operator.

use jiff::tz::TimeZone;

use super::allowance::{Counting, LONGEST_QUEUE, MAX_LOGGED, default_algorithm, window};
use crate::config::Rate;
use crate::config::rate::{MAX_COUNT, Period, count_and_window};
use crate::policy::algorithm::{Algorithm, Limit, Window};
use crate::policy::pricing::{Dollars, Unit};
use crate::policy::rules::LimitReader;
use crate::policy::{Allowance, Tier};

const FORM: &str = "write a whole number, a limit such as 50/second, or unlimited";
/// What spreadsheets and people put between thousands.
const GROUP_MARKS: [char; 8] = [',', '.', ' ', '_', '\'', '’', '\u{a0}', '\u{202f}'];

/// Reads the value of a `limit_from` field: a number, a whole limit such as `50/second`, or `unlimited`. Makes the
/// allowance that an override with this value as its only field would have.
#[derive(Debug)]
pub(super) struct ContractReader(pub Counting);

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
    let Some((number, window)) = count_and_window(text) else {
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
