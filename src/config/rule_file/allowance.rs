//! Reads how much a rule allows, and how that is counted.

use std::time::Duration;

use jiff::tz::TimeZone;

use super::fields::{LimitingFields, OverrideFields, TierFields};
use crate::config::declaration::forbid_each;
use crate::config::diagnostics::{closest, quoted};
use crate::config::notation::whole_number;
use crate::config::rate::{Period, dollars, unit_of};
use crate::config::yaml::Entry;
use crate::config::{ConfigError, MAX_COUNT, Rate};
use crate::policy::Allowance;
use crate::policy::algorithm::{Algorithm, CalendarUnit, DAY, Limit, WEEK, Window};
use crate::policy::pricing::Unit;

pub const MAX_LOGGED: u64 = 100_000;
pub const LONGEST_QUEUE: Duration = Duration::from_secs(300);

/// Fields that only one algorithm takes.
const PARAMETERS: [(&str, &str); 6] = [
    ("burst", "token_bucket"),
    ("queue", "leaky_bucket"),
    ("nodelay", "leaky_bucket"),
    ("slots", "sliding_window_ring"),
    ("timezone", "fixed_window"),
    ("align", "fixed_window"),
];

/// What a rule settles for all of its tiers.
#[derive(Clone, Debug)]
pub enum Counting {
    Concurrency,
    Rate {
        /// Absent: the default for each tier's window.
        algorithm: Option<Algorithm>,
        /// Whose calendar fixed windows follow. Absent: they are counted from the epoch.
        zone: Option<TimeZone>,
        queue: Option<u64>,
        unit: Unit,
    },
}

/// A rate with every default.
pub fn plain(rate: Rate) -> Allowance {
    let algorithm = default_algorithm(rate);
    let window = window(algorithm, rate.period, Some(&TimeZone::UTC));
    Allowance::Rate(Limit { algorithm, window, rate: rate.count, capacity: rate.count })
}

impl Counting {
    pub fn read(rule: &LimitingFields, overrides: &[OverrideFields]) -> Option<Self> {
        let counting = if rule.limit().is_given() {
            Self::read_rate(rule, overrides)?
        } else if rule.concurrency().is_given() {
            let fix = "remove it; a rate is a rule of its own";
            forbid_each!(rule.{algorithm, nodelay, slots, timezone, align, ban}, "with concurrency", fix);
            Self::Concurrency
        } else {
            return rule.lacks("limit", "add \"limit: 100/minute\", \"concurrency: 10\" or \"action: block\"");
        };
        if let Some(context) = counting.rules_out_late_charges() {
            rule.count_status().forbid(context, "remove it, or count with another algorithm");
        }
        Some(counting)
    }

    fn read_rate(rule: &LimitingFields, overrides: &[OverrideFields]) -> Option<Self> {
        let period = |tier: &TierFields| Rate::period_of(tier.limit().entry()?.scalar()?);
        let unit = unit(rule);
        let implied = rule.timezone().is_given() || rule.align().is_given() || period(rule) == Some(Period::Month);
        let algorithm = match rule.algorithm().get() {
            // The limit is still worth checking.
            None if rule.algorithm().is_given() => {
                return rule.limit().read(|entry| entry.parse(|text| Rate::read(text, unit))).and(None);
            }
            None => implied.then_some(Algorithm::FixedWindow),
            Some(Algorithm::SlidingWindowRing { .. }) => {
                Some(Algorithm::SlidingWindowRing { slots: rule.slots().get() })
            }
            chosen => chosen,
        };
        let queue = match algorithm {
            Some(Algorithm::LeakyBucket) => rule.queue().required("20").get(),
            _ => None,
        };
        let zone = rule.timezone().read(|entry| entry.parse(time_zone)).unwrap_or(TimeZone::UTC);
        let has_calendar = |tier: &TierFields| period(tier).and_then(calendar_unit).is_some();
        if period(rule).is_some() && !has_calendar(rule) && !overrides.iter().any(|tier| has_calendar(tier)) {
            rule.timezone().forbid("with this window", "only a day, a week or a month follows the calendar");
        }
        let from_epoch = rule.align().get();
        if from_epoch {
            forbid_each!(rule.{timezone, resets_on}, "with \"align: epoch\"", "remove one of them");
        }
        Some(Self::Rate { algorithm, zone: (!from_epoch).then_some(zone), queue, unit })
    }

    /// Says so if a charge can't wait for the response.
    pub fn rules_out_late_charges(&self) -> Option<&'static str> {
        match self {
            Self::Concurrency => Some("with concurrency"),
            Self::Rate { algorithm: Some(Algorithm::LeakyBucket), .. } => Some("with leaky_bucket"),
            Self::Rate { .. } => None,
        }
    }

    /// `tier` is the rule, or an override that sets a limit.
    pub fn allowance(&self, tier: &TierFields) -> Option<Allowance> {
        let Self::Rate { algorithm, zone, queue: rule_queue, unit } = self else {
            forbid_each!(tier.{limit, burst, queue}, "in a rule with concurrency", "a rate is a rule of its own");
            return Some(Allowance::Concurrency(tier.concurrency().get()?));
        };
        tier.concurrency().forbid("in a rule with a limit", "one rule is one limit; make it a rule of its own");
        let limit = tier.limit().entry()?;
        if limit.text()?.eq_ignore_ascii_case("unlimited") {
            return limit
                .fail("only an override can be unlimited", "use \"action: exempt\", or narrow the rule's match");
        }
        let rate = limit.parse(|text| Rate::read(text, *unit))?;
        let (algorithm, count) = (algorithm.unwrap_or(default_algorithm(rate)), unit.show(rate.count));
        if unit.is_money() && matches!(algorithm, Algorithm::LeakyBucket | Algorithm::SlidingWindowLog) {
            return limit
                .fail(format!("{} can't count dollars", algorithm.name()), "remove the algorithm, or use another");
        }
        for (field, owner) in PARAMETERS.into_iter().filter(|(_, owner)| *owner != algorithm.name()) {
            let fix = format!("remove it, or use \"algorithm: {owner}\"");
            tier.forbid(&[field], &format!("with {}", algorithm.name()), &fix);
        }
        if rate.period == Period::Month && algorithm != Algorithm::FixedWindow {
            let problem = format!("{} can't count by the month", algorithm.name());
            return limit.fail(problem, format!("use \"algorithm: fixed_window\", or \"{count}/30d\""));
        }
        if rate.period == Period::Month && zone.is_none() {
            return limit.fail("months can't be counted from the epoch", format!("write \"{count}/30d\""));
        }
        let window = window(algorithm, rate.period, zone.as_ref());
        let capacity = match algorithm {
            _ if rate.count == 0 => {
                tier.burst().forbid("with a limit of 0", "remove it");
                0
            }
            Algorithm::TokenBucket if tier.burst().is_given() => tier.burst().read(|entry| burst(entry, *unit))?,
            Algorithm::LeakyBucket => {
                let queue_length = if tier.queue().is_given() { tier.queue().get() } else { *rule_queue }?;
                check_wait(tier.queue().entry().unwrap_or(limit), queue_length, rate.count, &window)?;
                let nodelay =
                    tier.get("nodelay").filter(|it| it.scalar().and_then(whole_number) > Some(queue_length + 1));
                if let Some(nodelay) = nodelay {
                    return nodelay.fail(
                        "nodelay lets more through than the bucket holds",
                        format!("use {} or less, or raise queue", queue_length + 1),
                    );
                }
                queue_length + 1
            }
            Algorithm::SlidingWindowLog if rate.count > MAX_LOGGED => {
                let problem = format!("sliding_window_log counts at most {MAX_LOGGED} per window, not {}", rate.count);
                return limit.fail(problem, "use \"algorithm: sliding_window_ring\", whose memory is constant");
            }
            _ => rate.count,
        };
        Some(Allowance::Rate(Limit { algorithm, window, rate: rate.count, capacity }))
    }
}

/// The rule's own limit tells it for all of its tiers.
pub fn unit(rule: &LimitingFields) -> Unit {
    rule.limit().entry().and_then(Entry::scalar).map(unit_of).unwrap_or_default()
}

fn burst(entry: Entry, unit: Unit) -> Option<u64> {
    if unit.is_plain() {
        return entry.number(1..=MAX_COUNT);
    }
    Some(entry.parse(dollars)?).filter(|&amount| amount > 0).or_else(|| entry.expected("more than $0"))
}

pub fn default_algorithm(rate: Rate) -> Algorithm {
    if rate.period == Period::Month { Algorithm::FixedWindow } else { Algorithm::TokenBucket }
}

fn calendar_unit(period: Period) -> Option<CalendarUnit> {
    match period {
        Period::Span(DAY) => Some(CalendarUnit::Day),
        Period::Span(WEEK) => Some(CalendarUnit::Week),
        Period::Span(_) => None,
        Period::Month => Some(CalendarUnit::Month),
    }
}

pub fn window(algorithm: Algorithm, period: Period, zone: Option<&TimeZone>) -> Window {
    match (period, calendar_unit(period).zip(zone)) {
        (_, Some((unit, zone))) if algorithm == Algorithm::FixedWindow => Window::Calendar(unit, zone.clone()),
        (Period::Span(length), _) => Window::Span(length),
        (Period::Month, _) => Window::Calendar(CalendarUnit::Month, zone.cloned().unwrap_or(TimeZone::UTC)),
    }
}

fn check_wait(entry: Entry, queue_length: u64, rate: u64, window: &Window) -> Option<()> {
    let most = LONGEST_QUEUE.as_millis() * u128::from(rate) / u128::from(window.length());
    if u128::from(queue_length) <= most {
        return Some(());
    }
    let problem = format!("a queue of {queue_length} takes longer than 5 minutes to drain at {rate} per {window}");
    entry.fail(problem, format!("use \"queue: {most}\" or less, or raise the limit"))
}

fn time_zone(name: &str) -> Result<TimeZone, ConfigError> {
    crate::config::zone(name).map_err(|_| {
        let zones: Vec<_> = jiff::tz::db().available().map(|zone| zone.as_str().to_lowercase()).collect();
        let near = closest(name, zones.iter().map(String::as_str)).and_then(|near| TimeZone::get(near).ok());
        let fix = match near.as_ref().and_then(TimeZone::iana_name) {
            Some(zone) => format!("did you mean {zone:?}?"),
            None => "use an IANA name, such as Europe/Berlin, from this system's tzdata".to_owned(),
        };
        ConfigError::new(format!("unknown time zone {}", quoted(name)), fix)
    })
}
