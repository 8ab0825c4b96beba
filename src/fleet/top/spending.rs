//! The tokens of model calls, and what rules charged for them, since this gateway started.

use std::collections::BTreeMap;

use foldhash::HashMap;
use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Serialize;

use crate::counters::limiter::Verdict;
use crate::policy::pricing::Tokens;
use crate::policy::request::{Facts, Field};
use crate::policy::rules::cut_text;

/// Later pairs of account and model share one row, which names neither.
const MOST_ROWS: usize = 5_000;
/// A call that was cut short may name a model that does not exist. Such calls leave most of the rows to the others.
const MOST_UNPROVEN_ROWS: usize = MOST_ROWS / 10;

/// In characters.
const LONGEST_NAME: usize = 320;

/// An account and a model.
type Spender = (Option<String>, Option<String>);

#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
pub struct SpendingRow {
    pub account: Option<String>,
    pub model: Option<String>,
    pub calls: u64,
    /// Input, cached, cache write and output.
    pub tokens: [u64; 4],
    /// In millionths of a dollar, where there are prices.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<u64>,
    /// What each rule has charged, by its name.
    pub units: BTreeMap<Box<str>, u64>,
}

#[derive(Default)]
pub(super) struct SpendingTable(Mutex<HashMap<Spender, SpendingRow>>);

impl SpendingTable {
    pub fn rows(&self) -> Vec<SpendingRow> {
        self.0.lock().values().cloned().collect()
    }

    pub fn add(&self, facts: &Facts, verdict: &Verdict, tokens: Tokens, cost: Option<u64>, is_real: bool) {
        let paid: Vec<_> = verdict.paid().filter(|paid| paid.charge.token_pricing().is_some()).collect();
        // A failed call takes no row, since its model may not exist.
        if (paid.is_empty() && cost.is_none()) || (tokens.is_empty() && paid.iter().all(|paid| paid.units == 0)) {
            return;
        }
        let show = |field: Field| {
            Some(cut_text(&facts.identity().redaction.show(&field, &facts.key_value(&field).ok()??), LONGEST_NAME))
        };
        let spender = (show(Field::Account), show(Field::Model));
        let mut rows = self.0.lock();
        let has_room = rows.len() < if is_real { MOST_ROWS } else { MOST_UNPROVEN_ROWS } || rows.contains_key(&spender);
        let row =
            rows.entry(if has_room { spender } else { Spender::default() }).or_insert_with_key(|(account, model)| {
                SpendingRow { account: account.clone(), model: model.clone(), ..SpendingRow::default() }
            });
        row.calls += 1;
        row.cost = cost.map(|cost| cost.saturating_add(row.cost.unwrap_or(0))).or(row.cost);
        for (sum, count) in row.tokens.iter_mut().zip(tokens.counts()) {
            *sum = sum.saturating_add(count);
        }
        for paid in paid {
            let sum = row.units.entry(paid.charge.tier.rule.clone()).or_default();
            *sum = sum.saturating_add(paid.units);
        }
    }
}
