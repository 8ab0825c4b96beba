//! Questions to the history, and their answers.

use std::collections::HashMap;
use std::io::Write;
use std::ops::Range;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde_json::json;

use super::poster::History;
use super::sums::COST_RULE;
use crate::books::{BooksError, HistoryRow, QUARTER_HOUR, Statements};
use crate::config::Time;
use crate::policy::algorithm::Millis;
use crate::usage::record::UsageRecord;
use crate::usage::sums::{Amounts, Counts};
use crate::usage::totals::{PeriodLength, Periods, Sums, TotalsPrinter, TotalsQuery};

const MOST_PERIODS: usize = 10_000;
const MOST_ROWS: usize = 1_000_000;
const LONGEST_QUERY: Duration = Duration::from_secs(15);
const OWN_SUMS: &str = "With Redis alone, these are the sums of this gateway only. Set database to get the fleet's.";

/// What rows can be split by, in the order of a `HistorySubject`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dimension {
    Account,
    Parent,
    Model,
    Server,
}

impl Dimension {
    pub const NAMES: [&str; 4] = ["account", "parent", "model", "server"];

    /// Reads names with commas between them.
    pub fn list(text: &str) -> Option<Vec<Self>> {
        let mut list = Vec::new();
        for name in text.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            let all = [Self::Account, Self::Parent, Self::Model, Self::Server];
            let found = all.into_iter().find(|it| it.name().eq_ignore_ascii_case(name))?;
            list.extend((!list.contains(&found)).then_some(found));
        }
        Some(list)
    }

    fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

#[derive(Clone, Copy)]
pub enum Format {
    Json,
    Csv,
}

pub struct HistoryQuery {
    /// As logs show it.
    pub account: Option<String>,
    pub by: Vec<Dimension>,
    pub every: Option<PeriodLength>,
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub zone: TimeZone,
    /// Only these rules' amounts are shown. `None` is all.
    pub rules: Option<Vec<Box<str>>>,
    /// The rows then have a cost, even if it is 0 in all.
    pub has_prices: bool,
    pub format: Format,
}

/// The text is for the caller.
#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error("since must be earlier than until.")]
    EmptyRange,
    #[error("The answer would be too large. Ask for a shorter time with since and until, or for longer periods.")]
    TooLarge,
    #[error("The history can't be read right now.")]
    Database(#[from] BooksError),
}

impl History {
    /// It has all that this gateway has counted, and what others have until a few seconds ago.
    pub async fn answer(&self, query: HistoryQuery) -> Result<Vec<u8>, HistoryError> {
        let totals = query.totals()?;
        let note = (!self.book.is_of_fleet).then_some(OWN_SUMS);
        if self.book.is_up() {
            self.catch_up().await;
        }
        self.book.read(move |books| query.answer(books, &totals, note)).await
    }
}

impl HistoryQuery {
    /// The times are widened to whole quarters of an hour.
    fn totals(&self) -> Result<TotalsQuery, HistoryError> {
        let [since, until] = [self.since, self.until].map(|time| time.map(|time| time.in_zone(&self.zone)));
        let (since, until) = (since.unwrap_or(Timestamp::MIN), until.unwrap_or(Timestamp::MAX));
        let times = timestamp(millis(since) - millis(since) % QUARTER_HOUR)
            ..timestamp(millis(until).next_multiple_of(QUARTER_HOUR));
        let by = Some(self.by.iter().map(|it| it.name().to_owned()).collect());
        let (every, zone, now) = (self.every, self.zone.clone(), Timestamp::now());
        let query = TotalsQuery { meter: None, times, by, every, resets_on: None, zone, top: None, now };
        if since < until { Ok(query) } else { Err(HistoryError::EmptyRange) }
    }

    fn answer(&self, books: &mut Statements, query: &TotalsQuery, note: Option<&str>) -> Result<Vec<u8>, HistoryError> {
        let (account, began) = (self.account.as_deref(), Instant::now());
        let stored = books.history_extent(account)?;
        let periods =
            self.periods(stored.start.max(millis(query.times.start))..stored.end.min(millis(query.times.end)))?;
        let (mut sums, mut room) = (Sums::new(query), MOST_ROWS);
        let kept = std::array::from_fn(|at| self.by.iter().any(|&it| it as usize == at));
        for some in periods.chunks(if account.is_some() { 500 } else { 1 }) {
            let mut rows = books.history(some, account, kept, MOST_ROWS)?;
            room = room
                .checked_sub(rows.len())
                .filter(|_| began.elapsed() < LONGEST_QUERY)
                .ok_or(HistoryError::TooLarge)?;
            gather_counts(&mut rows);
            // What was taken back has left rows of zeros.
            rows.iter()
                .filter(|row| row.numbers.iter().any(|&number| number > 0))
                .for_each(|row| sums.add(&self.record(row)));
        }
        let (totals, mut text) = (sums.into_totals(), Vec::new());
        let printer = TotalsPrinter::new(&totals, query).without_meters();
        // Writing to memory can't fail.
        _ = match self.format {
            Format::Csv => printer.csv(&mut text, false),
            Format::Json => {
                let note = note.map_or_else(String::new, |note| format!(r#""note":{},"#, json!(note)));
                write!(text, r#"{{{note}"rows":"#)
                    .and_then(|()| printer.json(&mut text))
                    .and_then(|()| text.write_all(b"}\n"))
            }
        };
        Ok(text)
    }

    /// The parts of `times` that lie in each period.
    fn periods(&self, times: Range<Millis>) -> Result<Vec<Range<Millis>>, HistoryError> {
        let (mut periods, mut start) = (self.every.map(|every| Periods::new(every, &self.zone)), times.start);
        let mut parts = Vec::new();
        while start < times.end {
            let end = periods.as_mut().map_or(times.end, |periods| periods.around(timestamp(start), 1).end);
            let end = end.next_multiple_of(QUARTER_HOUR).max(start + QUARTER_HOUR).min(times.end);
            parts.push(std::mem::replace(&mut start, end)..end);
            if parts.len() > MOST_PERIODS {
                return Err(HistoryError::TooLarge);
            }
        }
        Ok(parts)
    }

    fn record<'a>(&self, HistoryRow { time, subject, rule, numbers }: &'a HistoryRow) -> UsageRecord<'a> {
        let [requests, refused, errors, tokens @ .., units, credits, overage, refunded] =
            numbers.map(|it| it.max(0) as u64);
        let values = subject.iter().map(|value| (!value.is_empty()).then(|| value.into()));
        let cost = if rule == COST_RULE { Some(units) } else { self.has_prices.then_some(0) };
        let is_shown = self.rules.as_ref().is_none_or(|rules| rules.iter().any(|shown| **shown == **rule));
        UsageRecord {
            id: "".into(),
            meter: "".into(),
            minute: timestamp(*time),
            by: Dimension::NAMES.into_iter().map(Into::into).zip(values).collect(),
            counts: Counts { requests, refused, errors, tokens, cost },
            amounts: (is_shown && rule != COST_RULE)
                .then(|| (rule.into(), Amounts { units, credits, overage, refunded, is_money: false }))
                .into_iter()
                .collect(),
        }
    }
}

/// Moves each subject's counts to its first row. They are stored with any rule, and may be taken back from another.
fn gather_counts(rows: &mut [HistoryRow]) {
    let mut first = HashMap::new();
    for at in 0..rows.len() {
        let to = *first.entry((rows[at].time, rows[at].subject.clone())).or_insert(at);
        for column in 0..Counts::default().values().len() {
            let count = std::mem::take(&mut rows[at].numbers[column]);
            rows[to].numbers[column] = rows[to].numbers[column].saturating_add(count);
        }
    }
}

fn millis(time: Timestamp) -> Millis {
    time.as_millisecond().try_into().unwrap_or(0)
}

fn timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time as i64).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_that_were_taken_back_under_another_rule_cancel_out() {
        let row = |account: &str, rule: &str, requests, units| HistoryRow {
            time: 0,
            subject: [account, "", "", ""].map(str::to_owned),
            rule: rule.to_owned(),
            numbers: [requests, 0, 0, 0, 0, 0, 0, units, 0, 0, 0],
        };
        let mut rows = [row("ann", "a", 4, 2), row("bob", "a", 5, 5), row("ann", "b", -1, 1)];
        gather_counts(&mut rows);
        assert_eq!(rows.map(|row| (row.numbers[0], row.numbers[7])), [(3, 2), (5, 5), (0, 1)]);
    }
}
