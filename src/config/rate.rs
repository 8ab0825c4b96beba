//! The `N/W` of a limit.

use std::str::FromStr;

use super::ConfigError;
use super::diagnostics::{closest, quoted};
use super::notation::{self, InvalidTime, LONGEST_TIME, TIME_UNITS};
use crate::policy::algorithm::Millis;
use crate::policy::pricing::{Dollars, Unit};

pub const MAX_COUNT: u64 = 1_000_000_000_000;
const SHORTEST_WINDOW: Millis = 10;
const MONTH: [&str; 5] = ["month", "1month", "months", "mo", "1mo"];
const FORM: &str = "write N/WINDOW, as in 100/minute, 10/5s or 5000 per day";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub count: u64,
    pub period: Period,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Period {
    Span(Millis),
    Month,
}

/// What stands on either side of a rate's slash, or of its `per` in any letter case.
pub(super) fn count_and_window(text: &str) -> Option<(&str, &str)> {
    let at_per = || text.to_ascii_lowercase().find("per").map(|at| (&text[..at], &text[at + "per".len()..]));
    text.split_once('/').or_else(at_per)
}

impl Rate {
    /// For a rule that counts in this unit.
    pub(super) fn read(written: &str, unit: Unit) -> Result<Self, ConfigError> {
        let text = notation::squeezed(written);
        match count_and_window(&text) {
            _ if unit.is_plain() => written.parse(),
            Some((amount, window)) => {
                let reworded = |flaw: ConfigError| {
                    let reword = |text: &str| text.replace("\"1/", &format!("\"{amount}/"));
                    ConfigError::new(reword(&flaw.problem), reword(&flaw.fix))
                };
                Ok(Self { count: dollars(amount)?, ..format!("1/{window}").parse().map_err(reworded)? })
            }
            None => Err(ConfigError::new(format!("invalid rate {}", quoted(written)), "write it as in $50/month")),
        }
    }

    /// A look at the window of a limit in any unit.
    pub(super) fn period_of(written: &str) -> Option<Period> {
        Self::read(written, unit_of(written)).ok().map(|rate| rate.period)
    }
}

/// A sign anywhere counts, so that `50$/month` gets the right advice.
pub(super) fn unit_of(limit: &str) -> Unit {
    if limit.contains('$') { Unit::UsdMicro } else { Unit::Plain }
}

/// In millionths.
pub(super) fn dollars(text: &str) -> Result<u64, ConfigError> {
    let invalid = |fix: String| Err(ConfigError::new(format!("invalid amount {}", quoted(text)), fix));
    match Dollars::read(text) {
        Some(Dollars(amount @ ..=MAX_COUNT)) => Ok(amount),
        Some(_) => invalid(format!("the most is {}", Dollars(MAX_COUNT))),
        None => invalid("the rule counts dollars, so write $50 or $12.50, with at most six decimals".into()),
    }
}

impl FromStr for Rate {
    type Err = ConfigError;

    fn from_str(written: &str) -> Result<Self, ConfigError> {
        let invalid = |fix: String| ConfigError::new(format!("invalid rate {}", quoted(written)), fix);
        let text = notation::squeezed(written);
        if unit_of(&text).is_money() {
            return Err(invalid("dollars are only for a rule in a file whose own limit is in dollars".into()));
        }
        let (count, window) = count_and_window(&text).ok_or_else(|| invalid(FORM.into()))?;
        let period = match notation::length_of_time(window) {
            _ if MONTH.contains(&window) => Period::Month,
            Ok(length @ SHORTEST_WINDOW..=LONGEST_TIME) => Period::Span(length),
            Ok(_) => return Err(invalid("a window is 10 ms to 366 days long".into())),
            Err(InvalidTime::Unit(unit)) => return Err(unknown_unit(count, window, unit)),
            Err(InvalidTime::Form) => return Err(invalid(FORM.into())),
        };
        match notation::whole_number(count) {
            Some(count @ 0..=MAX_COUNT) => Ok(Self { count, period }),
            Some(_) => Err(invalid(format!("the most is {MAX_COUNT}"))),
            None => Err(invalid(match respelled(count, window, period) {
                Some(rate) => format!("did you mean {}?", quoted(&rate)),
                None => FORM.into(),
            })),
        }
    }
}

fn unknown_unit(count: &str, window: &str, unit: &str) -> ConfigError {
    let units = TIME_UNITS.iter().map(|(names, _)| names[0]).chain(["month"]);
    let fix = match closest(unit, units) {
        Some("month") if window != unit => "a month comes only singly; for longer, use days, as in 90d".to_owned(),
        Some(known) => format!("did you mean {}?", quoted(&format!("{count}/{}", window.replace(unit, known)))),
        None => "the units are ms, second, minute, hour, day, week and month".to_owned(),
    };
    ConfigError::new(format!("unknown unit {}", quoted(unit)), fix)
}

/// Our way to say what others write as `10r/s`, `1,000/h`, `10k/d` or `0.5/s`.
fn respelled(count: &str, window: &str, period: Period) -> Option<String> {
    let (number, suffix) = count.split_at(count.find(char::is_alphabetic).unwrap_or(count.len()));
    let factor = match suffix {
        "" | "r" | "req" | "reqs" | "request" | "requests" => 1,
        "k" => 1_000,
        _ => return None,
    };
    // Three digits after a comma are thousands; others are decimals.
    let groups_thousands = number.split(',').skip(1).all(|group| group.len() == 3);
    let (count, scale) = notation::fraction(&number.replace(',', if groups_thousands { "" } else { "." }))?;
    let count = count.checked_mul(factor).filter(|&count| count > 0)?;
    let shared = greatest_common_divisor(count, scale);
    match (count / shared, scale / shared, period) {
        (count, 1, _) => Some(format!("{count}/{window}")),
        (count, windows, Period::Span(length)) => {
            let length = length.checked_mul(windows)?;
            let (names, unit) = TIME_UNITS.iter().rfind(|(_, unit)| length.is_multiple_of(*unit))?;
            Some(format!("{count}/{}{}", length / unit, names[2]))
        }
        (_, _, Period::Month) => None,
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
