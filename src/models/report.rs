//! What an answer has said so far of its usage and of how it ends. Each provider's fields fill it in.

use std::borrow::Cow;
use std::sync::Arc;

use memchr::memchr;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::body::{Found, Paths, Pieces, Scanner, json_number, unescaped_length};
use crate::policy::pricing::{Details, Order, STANDARD_TIER, Step, Tokens, Usage, tier_name};

/// The usual figure for English. Other text has more tokens, and what an estimate misses becomes debt.
pub(super) const BYTES_PER_TOKEN: u64 = 4;
/// A report that lists each step of a long loop of tools is well below this.
const LONGEST_VALUE: usize = 256 << 10;
const LONGEST_NAME: usize = 256;
const MOST_TOOLS: usize = 16;
const MOST_QUERIES: usize = 256;

/// What to make of the value at a path.
#[derive(Clone, Copy, Debug)]
pub(super) enum Take {
    /// The model wrote it.
    Output,
    Value(TakeValue),
}

pub(super) type TakeValue = fn(&mut Report, &[u8]);

#[derive(Debug)]
pub(super) struct AnswerFields {
    paths: Arc<Paths>,
    by_node: Vec<Option<Take>>,
}

/// In every API, and in servers that copy one. Only a document's own members count, since a client can have its
/// metadata echoed under any name.
const FAILURES: [(&str, Take); 2] =
    [("error", Take::Value(Report::take_error)), ("object", Take::Value(Report::take_status))];

impl AnswerFields {
    pub fn new<'a>(own: impl IntoIterator<Item = (&'a str, Take)>) -> Self {
        let table = Vec::from_iter(own.into_iter().chain(FAILURES));
        let paths = Paths::new(table.iter().map(|&(path, _)| path));
        let mut by_node = vec![None; paths.nodes()];
        paths.ends().iter().zip(table).for_each(|(&node, (_, take))| by_node[node] = Some(take));
        Self { paths: paths.into(), by_node }
    }
}

/// How an answer shows that a tool ran. One use may show in each of these ways.
#[derive(Clone, Copy)]
pub(super) enum Evidence {
    /// A running total, which beats the others.
    Total(u64),
    Event,
    Item,
}

#[derive(Default)]
struct Tally {
    total: u64,
    events: u64,
    items: u64,
}

#[derive(Default)]
pub(super) struct Report {
    pub order: Arc<Order>,
    pub candidate: usize,
    /// Those of the call's own model.
    pub tokens: Tokens,
    /// The answer has had a usage object, if only one of zeros.
    pub has_usage: bool,
    /// It had a number for the input, if only 0.
    pub states_input: bool,
    /// The visible output, where the provider has counted it.
    pub counted_output: Option<u64>,
    /// An estimate of the output that came after that count.
    pub uncounted_output: u64,
    pub has_output: bool,
    /// The model writes no more.
    pub has_stopped: bool,
    /// A stream has had its last event.
    pub is_closed: bool,
    pub has_failed: bool,
    /// The model declined to answer. Before any output, that is free unless `bills_refusals`.
    pub has_refused: bool,
    pub bills_refusals: bool,

    model: Option<Box<str>>,
    tier: Option<Box<str>>,
    /// A tier of speed, which beats one of capacity.
    speed: Option<Box<str>>,
    tallies: Vec<(Box<str>, Tally)>,
    queries: Vec<u64>,
    /// Each with whether it declined before any output.
    further: Vec<(Step, bool)>,
    /// Made of the fields above, and made again when they have changed.
    details: Option<Arc<Details>>,
    has_changed: bool,
    /// The current document has advanced `counted_output`, so its own output is counted.
    is_counted: bool,
    /// Of the current document.
    output_bytes: u64,
}

impl Report {
    pub fn new(order: Arc<Order>) -> Self {
        Self { order, ..Self::default() }
    }

    /// As far as the provider has reported it.
    pub fn usage(&self) -> Usage {
        let is_waived = self.has_refused && !self.bills_refusals && self.tokens.all_output() == 0;
        let tokens = if is_waived { Tokens::default() } else { self.tokens };
        Usage { tokens, details: self.details.clone(), candidate: self.candidate, ..Usage::default() }
    }

    /// Whether the provider has reported any tokens of the conversation. Those of a model that only draws are beside it.
    pub fn has_tokens(&self) -> bool {
        !self.tokens.is_empty() || self.has_fallen_back()
    }

    /// Whether the tokens of input are known, and need no estimate.
    pub fn has_input(&self) -> bool {
        self.tokens.all_input() > 0 || self.has_fallen_back()
    }

    /// All of its tokens are then in the steps of the models that ran.
    fn has_fallen_back(&self) -> bool {
        self.counted_output.is_some() && !self.further.is_empty()
    }

    pub fn add_output(&mut self, bytes: u64) {
        if bytes > 0 {
            self.uncounted_output += (bytes / BYTES_PER_TOKEN).max(1);
            self.has_output = true;
        }
    }

    /// Streams give running totals, so later ones replace earlier. Some servers fill each event with zeros.
    pub fn set_tokens(&mut self, tokens: Tokens, visible_output: Option<u64>) {
        self.has_usage = true;
        if !tokens.is_empty() {
            self.tokens = tokens;
            self.count_output(visible_output);
        }
    }

    pub fn count_output(&mut self, visible_output: Option<u64>) {
        if visible_output.unwrap_or(0) > self.counted_output.unwrap_or(0) {
            (self.uncounted_output, self.is_counted) = (0, true);
        }
        self.counted_output = visible_output.or(self.counted_output);
    }

    pub fn set_further(&mut self, steps: Vec<(Step, bool)>) {
        self.has_changed |= steps != self.further;
        self.further = steps;
    }

    pub fn note_refusal_as_billed(&mut self) {
        (self.bills_refusals, self.has_changed) = (true, true);
    }

    pub fn note_use(&mut self, tool: &str, evidence: Evidence) {
        let is_known = self.tallies.iter().any(|(name, _)| **name == *tool);
        if !is_known && self.tallies.len() < MOST_TOOLS && !matches!(evidence, Evidence::Total(0)) {
            self.tallies.push((tool.into(), Tally::default()));
        }
        let Some((_, tally)) = self.tallies.iter_mut().find(|(name, _)| **name == *tool) else { return };
        match evidence {
            Evidence::Total(total) => tally.total = total.max(tally.total),
            Evidence::Event => tally.events += 1,
            Evidence::Item => tally.items += 1,
        }
        self.has_changed = true;
    }

    /// How many different queries there have been, with this one.
    pub fn count_query(&mut self, query: &[u8]) -> u64 {
        let hash = xxhash_rust::xxh3::xxh3_64(query);
        if !query.is_empty() && self.queries.len() < MOST_QUERIES && !self.queries.contains(&hash) {
            self.queries.push(hash);
        }
        self.queries.len() as u64
    }

    /// For an answer that need not say which tools ran. Each that the request asked for counts once at least.
    pub fn assume_tools_ran(&mut self) {
        self.order.clone().paid_tools.iter().for_each(|tool| self.note_use(tool, Evidence::Total(1)));
        self.update_details();
    }

    pub fn take_tier(&mut self, name: &[u8]) {
        let tier = short_text(name).and_then(tier_name);
        if tier.is_some() && tier != self.tier {
            (self.tier, self.has_changed) = (tier, true);
        }
    }

    pub fn take_speed(&mut self, name: &[u8]) {
        (self.speed, self.has_changed) = (short_text(name).and_then(tier_name), true);
    }

    /// Only where the request lets the provider choose. Elsewhere it is the model that was asked for, by another name.
    pub fn take_model(&mut self, name: &[u8]) {
        if self.order.may_switch_model
            && let Some(name) = short_text(name).map(|name| name.replace("\\/", "/")).filter(|it| !it.is_empty())
        {
            (self.model, self.has_changed) = (Some(name.into()), true);
        }
    }

    pub fn take_error(&mut self, error: &[u8]) {
        self.has_failed |= !matches!(error, b"" | b"{}" | b"0");
    }

    pub fn take_status(&mut self, status: &[u8]) {
        self.has_failed |= matches!(status, b"error" | b"failed" | b"cancelled");
    }

    fn end_document(&mut self) {
        let (bytes, is_counted) = (std::mem::take(&mut self.output_bytes), std::mem::take(&mut self.is_counted));
        self.has_output |= bytes > 0;
        self.add_output(if is_counted { 0 } else { bytes });
    }

    /// The estimate of all output that the provider has not counted, with that of a document which is still open.
    pub fn output_beyond_count(&self) -> u64 {
        self.uncounted_output + if self.is_counted { 0 } else { self.output_bytes.div_ceil(BYTES_PER_TOKEN) }
    }

    fn update_details(&mut self) {
        if !std::mem::take(&mut self.has_changed) {
            return;
        }
        let count = |tally: &Tally| if tally.total > 0 { tally.total } else { tally.events.max(tally.items) };
        let billed = self.further.iter().filter(|(_, has_declined)| self.bills_refusals || !has_declined);
        // An answer that names the capacity alone says nothing against the speed that was asked for.
        let asked_speed = self.order.tiers.first().filter(|it| ***it == *"fast" && !self.order.fast_is_priority);
        let speed = self.speed.as_ref().or(asked_speed);
        let fast = speed.filter(|speed| ***speed != *STANDARD_TIER);
        self.details = Some(Arc::new(Details {
            model: self.model.clone(),
            tier: fast.or(self.tier.as_ref()).or(speed).cloned(),
            uses: self.tallies.iter().map(|(tool, tally)| (tool.clone(), count(tally))).collect(),
            further: billed.map(|(step, _)| step.clone()).collect(),
        }));
    }
}

fn short_text(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|text| text.len() <= LONGEST_NAME)
}

/// Fills a report from JSON that arrives in pieces.
pub(super) struct ReportReader {
    pub report: Report,
    fields: &'static AnswerFields,
    scanner: Scanner,
    value: Pieces,
}

impl ReportReader {
    pub fn new(fields: &'static AnswerFields, report: Report) -> Self {
        Self { report, fields, scanner: Scanner::new(fields.paths.clone()), value: Pieces::default() }
    }

    pub fn push(&mut self, input: &[u8]) {
        let Self { report, fields, scanner, value } = self;
        scanner.push(input, &mut |found| match found {
            Found::Piece { node, bytes, is_last } => match fields.by_node[node] {
                Some(Take::Output) => {
                    report.output_bytes += unescaped_length(bytes) as u64;
                    report.has_output |= !bytes.is_empty();
                }
                Some(Take::Value(take)) => value.add(bytes, is_last, LONGEST_VALUE, |it| take(report, &joined(it))),
                None => {}
            },
            Found::DocumentEnd => report.end_document(),
        });
        report.update_details();
    }

    pub fn is_in_document(&self) -> bool {
        self.scanner.is_in_document()
    }

    /// Keeps a malformed event from spoiling the next one.
    pub fn end_event(&mut self) {
        self.scanner.reset();
        self.value = Pieces::default();
        self.report.end_document();
    }
}

/// An event may spread a value over several `data:` lines.
fn joined(value: &[u8]) -> Cow<'_, [u8]> {
    if memchr(b'\n', value).or_else(|| memchr(b'\r', value)).is_none() {
        return value.into();
    }
    let lines = value.split(|byte| b"\r\n".contains(byte));
    lines.flat_map(|line| line.strip_prefix(b"data:").unwrap_or(line)).copied().collect()
}

/// A number in a usage object. Servers also write one as a decimal or as text, and anything else is none.
#[derive(Clone, Copy, Default)]
pub(super) struct Count(pub Option<u64>);

impl Count {
    pub fn get(self) -> u64 {
        self.0.unwrap_or(0)
    }

    /// For a number that has several names.
    pub fn highest<const N: usize>(counts: [Self; N]) -> Self {
        Self(counts.into_iter().filter_map(|count| count.0).max())
    }

    pub fn read(text: &[u8]) -> Self {
        Self(json_number(text).filter(|&number| number >= 0.).map(|number| number.ceil() as u64))
    }
}

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?.get().trim_matches('"');
        Ok(text.parse().map_or_else(|_| Self::read(text.as_bytes()), |count| Self(Some(count))))
    }
}

/// A part of a usage object. Where it is null or has an unknown form, the rest still counts.
#[derive(Default)]
pub(super) struct Part<T>(pub T);

impl<'de, T: Deserialize<'de> + Default> Deserialize<'de> for Part<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?.get();
        Ok(Self(if text == "null" { T::default() } else { serde_json::from_str(text).unwrap_or_default() }))
    }
}
