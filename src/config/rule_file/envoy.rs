//! Reads the files of envoyproxy/ratelimit: a `domain`, and a tree of `descriptors`.
//! It refuses what that project refuses, and joins the files of one domain as its `MERGE_DOMAIN_CONFIG` does.
//!
//! Each node with a `rate_limit` becomes one native rule, so nothing after the reader knows of this format. At each
//! level that project takes the best node and never goes back: an exact value, else the first wildcard that fits, else
//! the node without a value. So a node's rule matches the keys and values on its path, `unless` a better sibling of any
//! node on that path fits.

use std::collections::{HashMap, HashSet};

use crate::config::diagnostics::quoted;
use crate::config::yaml::{Entry, Fields};
use crate::config::{conditions, notation};
use crate::policy::algorithm::{Algorithm, DAY, HOUR, Limit, Millis, WEEK, Window};
use crate::policy::request::{Field, Redaction, fingerprint, key_list};
use crate::policy::rules::{Condition, Effect, IfMissing, Key, Limiting, Repeats, Rule, Test, TextSet};
use crate::policy::{Allowance, Terms, Tier};

const FILE_FIELDS: &[&str] = &["domain", "descriptors"];
const NODE_FIELDS: &[&str] = &[
    "key",
    "value",
    "rate_limit",
    "descriptors",
    "shadow_mode",
    "share_threshold",
    "quota_mode",
    "detailed_metric",
    "value_to_metric",
    "metadata",
];
const LIMIT_FIELDS: &[&str] = &["unit", "requests_per_unit", "unlimited", "name", "replaces"];

const UNITS: [(&str, Millis); 7] = [
    ("second", 1_000),
    ("minute", 60_000),
    ("hour", HOUR),
    ("day", DAY),
    ("week", WEEK),
    ("month", 30 * DAY),
    ("year", 365 * DAY),
];

const NO_VALUES_IN_METRICS: &str = "metrics are kept by rule, never by value; usage records can count by value";
/// Fields that load, and how Penstock differs on each.
const DIFFERENCES: [(&str, &str); 3] = [
    ("detailed_metric", NO_VALUES_IN_METRICS),
    ("value_to_metric", NO_VALUES_IN_METRICS),
    ("metadata", "answers carry no dynamic metadata"),
];

/// A file without its `domain` is still taken for one, so that its error is about that.
pub fn is_format_of(document: Entry) -> bool {
    !document.has_field("rules") && (document.has_field("domain") || document.has_field("descriptors"))
}

/// Each domain's tree.
#[derive(Default)]
pub struct Trees<'a>(HashMap<&'a str, Tree<'a>>);

impl<'a> Trees<'a> {
    /// The whole tree of this document's domain, the first time that it is asked for.
    pub fn take(&mut self, document: Entry) -> Option<Tree<'a>> {
        self.0.remove(document.field("domain")?.scalar()?)
    }
}

/// The top nodes of all documents with one domain are siblings, in the order of the files.
pub struct Tree<'a> {
    /// Where it is first named.
    pub domain: Entry<'a>,
    top: Siblings<'a>,
}

#[derive(Default)]
struct Siblings<'a> {
    nodes: Vec<DescriptorNode<'a>>,
    filed: HashMap<String, Entry<'a>>,
}

impl<'a> Siblings<'a> {
    fn add(&mut self, node: DescriptorNode<'a>) -> Option<()> {
        // That project files a node under this text, so `a_b` without a value is the same as `a` with `b`.
        let filed_as = node.value.map_or_else(|| node.key.to_owned(), |value| format!("{}_{value}", node.key));
        if let Some(other) = self.filed.insert(filed_as, node.entry) {
            return node.entry.fail(
                format!("duplicate descriptor {}", quoted(node.key)),
                format!("{} has the same key and value; keep one, with the descriptors of both", other.location()),
            );
        }
        self.nodes.push(node);
        Some(())
    }
}

pub struct DescriptorNode<'a> {
    pub entry: Entry<'a>,
    pub key: &'a str,
    /// Absent: any value that no sibling has.
    pub value: Option<&'a str>,
    pub limit: Option<NodeLimit<'a>>,
    pub shadow: bool,
    pub quota_mode: bool,
    /// All values that fit the wildcard share one counter.
    pub shared: bool,
    pub children: Vec<DescriptorNode<'a>>,
}

pub struct NodeLimit<'a> {
    /// The requests and their window. Absent: unlimited.
    pub rate: Option<(u64, Millis)>,
    pub name: Option<&'a str>,
    pub replaces: Vec<&'a str>,
}

pub struct TreeReader<'r> {
    redaction: &'r Redaction,
    warnings: &'r mut Vec<String>,
    /// Each field is warned of once in a file.
    warned_of: HashSet<String>,
}

impl<'r> TreeReader<'r> {
    pub fn new(redaction: &'r Redaction, warnings: &'r mut Vec<String>) -> Self {
        Self { redaction, warnings, warned_of: HashSet::new() }
    }

    /// Adds the document's nodes to the tree of its domain.
    pub fn read<'a>(mut self, document: Entry<'a>, trees: &mut Trees<'a>) -> Option<()> {
        let top = self.record(document, FILE_FIELDS)?;
        match required(&top, "domain", "mail").and_then(|domain| Some((domain.text()?, domain))) {
            Some((name, domain)) => {
                let tree = trees.0.entry(name).or_insert_with(|| Tree { domain, top: Siblings::default() });
                self.add_nodes(&top, &mut tree.top)
            }
            // Read all the same, for their faults and their secrets.
            None => self.add_nodes(&top, &mut Siblings::default()),
        }
    }

    fn add_nodes<'a>(&mut self, parent: &Fields<'a>, siblings: &mut Siblings<'a>) -> Option<()> {
        let Some(list) = given(parent, "descriptors") else { return Some(()) };
        list.each(|entry| siblings.add(self.node(entry)?)).map(drop)
    }

    fn node<'a>(&mut self, entry: Entry<'a>) -> Option<DescriptorNode<'a>> {
        let record = self.record(entry, NODE_FIELDS)?;
        let key = required(&record, "key", "remote_address").and_then(Entry::text);
        if key.is_some_and(|key| self.redaction.hides(&Field::Descriptor(key.into()))) {
            record.get("value").inspect(|value| value.conceal());
        }
        let value = given(&record, "value").map_or(Some(None), |value| value.text().map(Some));
        let (shadow, shared) = (flag(&record, "shadow_mode"), flag(&record, "share_threshold"));
        if shared && !value.flatten().is_some_and(|value| value.contains('*')) {
            record.forbid(&["share_threshold"], "without a wildcard", "remove it, or put a * in the value");
        }
        for (name, difference) in DIFFERENCES {
            if let Some(field) = given(&record, name).filter(|field| field.is_map() || flag(&record, name)) {
                self.warn(field, difference);
            }
        }
        let limit = given(&record, "rate_limit").map_or(Some(None), |entry| self.rate_limit(entry).map(Some));
        let mut below = Siblings::default();
        let children = self.add_nodes(&record, &mut below).map(|()| below.nodes);
        Some(DescriptorNode {
            entry,
            key: key?,
            value: value?,
            limit: limit?,
            shadow,
            quota_mode: flag(&record, "quota_mode"),
            shared,
            children: children?,
        })
    }

    fn rate_limit<'a>(&mut self, entry: Entry<'a>) -> Option<NodeLimit<'a>> {
        let record = self.record(entry, LIMIT_FIELDS)?;
        let name = given(&record, "name").and_then(Entry::text);
        let replaced = |item: Entry<'a>| {
            let other = required(&item.record(&["name"])?, "name", "the_other_limit")?;
            if other.scalar() == name {
                other.fail("the limit replaces itself", "name another limit")
            } else {
                other.text()
            }
        };
        let replaces = given(&record, "replaces").map_or(Some(Vec::new()), |list| list.each(replaced));
        let rate = if flag(&record, "unlimited") {
            if let Some(unit) = given(&record, "unit")
                .filter(|unit| !unit.scalar().is_some_and(|it| it.eq_ignore_ascii_case("unknown")))
            {
                unit.reject("unit has no use with \"unlimited: true\"", "remove one of them");
            }
            None
        } else {
            let window = required(&record, "unit", "minute").and_then(|unit| unit.choice(&UNITS));
            let requests = given(&record, "requests_per_unit").map_or(Some(0), |it| it.number(0..=u32::MAX.into()));
            Some((requests?, window?))
        };
        Some(NodeLimit { rate, name, replaces: replaces? })
    }

    /// That project takes any of its fields at any level, and ignores those that are out of place.
    fn record<'a>(&mut self, entry: Entry<'a>, own: &[&str]) -> Option<Fields<'a>> {
        let all = [FILE_FIELDS, NODE_FIELDS, LIMIT_FIELDS].concat();
        let stray: Vec<_> = all.into_iter().filter(|name| !own.contains(name) && entry.has_field(name)).collect();
        let record = entry.record(&[own, &stray].concat())?;
        for field in stray.iter().filter_map(|name| record.get(name)) {
            self.warn(field, "it does nothing at this level, as in envoyproxy/ratelimit; check its indentation");
        }
        Some(record)
    }

    fn warn(&mut self, field: Entry, difference: &str) {
        if self.warned_of.insert(field.name.to_owned()) {
            self.warnings.push(format!("{}: {} is ignored: {difference}", field.location(), field.name));
        }
    }
}

/// An empty field counts as absent.
fn given<'a>(record: &Fields<'a>, name: &str) -> Option<Entry<'a>> {
    record.get(name).filter(|entry| !entry.is_null() && entry.scalar() != Some(""))
}

fn required<'a>(record: &Fields<'a>, name: &str, example: &str) -> Option<Entry<'a>> {
    let entry = record.require(name, example)?;
    given(record, name)
        .or_else(|| entry.fail(format!("{name} is empty"), format!("set it, as in \"{name}: {example}\"")))
}

/// That project reads YAML 1.1, which has more words for true and false.
fn flag(record: &Fields, name: &str) -> bool {
    const WORDS: [(&str, bool); 8] = [
        ("true", true),
        ("false", false),
        ("yes", true),
        ("no", false),
        ("on", true),
        ("off", false),
        ("y", true),
        ("n", false),
    ];
    given(record, name).and_then(|entry| entry.choice(&WORDS)).unwrap_or(false)
}

/// Each wildcard is compared with its siblings, and each rule repeats the siblings along its path. This bounds both.
const MAX_PATTERNS: usize = 2_000_000;
const BYTES_PER_PATTERN: usize = 64;
/// Leaves room for a dash and twelve digits in a name of 64.
const NAME_STEM: usize = 51;

pub struct Translator<'a, 'r> {
    domain: &'a str,
    redaction: &'r Redaction,
    rules: Vec<(Entry<'a>, Rule)>,
    patterns: usize,
}

/// One node on the way from the top of the tree.
struct Step<'a, 'n> {
    node: &'n DescriptorNode<'a>,
    field: Field,
    /// The values of siblings that come first.
    beaten_by: Vec<&'a str>,
}

impl<'a, 'r> Translator<'a, 'r> {
    pub fn new(domain: &'a str, redaction: &'r Redaction) -> Self {
        Self { domain, redaction, rules: Vec::new(), patterns: 0 }
    }

    /// Each rule, with the entry that it comes from.
    pub fn rules(mut self, tree: &Tree<'a>) -> Option<Vec<(Entry<'a>, Rule)>> {
        self.walk(&tree.top.nodes, &mut Vec::new())?;
        if self.rules.is_empty() {
            // A caller may bring its own limit only to a domain that some rule names. This one fits no descriptor.
            self.add_rule(tree.domain, &[], &NodeLimit { rate: None, name: None, replaces: Vec::new() }, false);
        }
        Some(self.rules)
    }

    fn walk<'n>(&mut self, nodes: &'n [DescriptorNode<'a>], path: &mut Vec<Step<'a, 'n>>) -> Option<()> {
        let mut values: HashMap<&str, Vec<&str>> = HashMap::new();
        nodes.iter().for_each(|node| values.entry(node.key).or_default().extend(node.value));
        for node in nodes {
            let siblings = &values[node.key];
            let compared = if node.value.is_none_or(is_wildcard) { siblings.len() } else { 0 };
            self.patterns += compared + path.iter().map(|step| step.beaten_by.len()).sum::<usize>();
            if self.patterns > MAX_PATTERNS {
                return node.entry.fail(
                    "too many wildcards and defaults beside other values",
                    "write this domain as native rules, where one rule can list many values",
                );
            }
            // Each rule has a copy of all that is above it.
            let texts = path.iter().flat_map(|step| {
                [step.node.key].into_iter().chain(step.node.value).chain(step.beaten_by.iter().copied())
            });
            self.patterns += texts.chain([self.domain]).map(str::len).sum::<usize>() / BYTES_PER_PATTERN;
            let earlier = path.iter().filter(|step| step.node.key == node.key).count();
            let name = if earlier == 0 { node.key.to_owned() } else { format!("{}#{}", node.key, earlier + 1) };
            path.push(Step { node, field: Field::Descriptor(name.into()), beaten_by: better(node.value, siblings) });
            if let Some(limit) = &node.limit {
                self.add_rule(node.entry, path, limit, node.shadow);
            }
            self.walk(&node.children, path)?;
            path.pop();
        }
        Some(())
    }

    fn add_rule(&mut self, entry: Entry<'a>, path: &[Step], limit: &NodeLimit, shadow: bool) {
        let name = self.name(path);
        let effect = limit.rate.map_or(Effect::Exempt, |(rate, window)| {
            let limit = Limit { algorithm: Algorithm::FixedWindow, window: Window::Span(window), rate, capacity: rate };
            let varying = path.iter().filter(|step| step.node.value.is_none_or(is_wildcard) && !step.node.shared);
            let key = Key::new(varying.map(|step| step.field.clone()).collect(), IfMissing::Ip);
            Effect::Limit(Limiting::new(
                key,
                Tier::new(&name, Allowance::Rate(limit), Terms { shadow, ..Terms::default() }),
            ))
        });
        let keys = key_list(path.iter().map(|step| step.node.key));
        let mut tests = vec![
            self.test(Field::Domain, &[&literal(self.domain)]),
            self.test(Field::DescriptorKeys, &[&literal(&keys)]),
        ];
        tests.extend(path.iter().filter_map(|step| Some(self.test(step.field.clone(), &[step.node.value?]))));
        let beaten = path.iter().filter(|step| !step.beaten_by.is_empty());
        let exceptions: Vec<_> = beaten.map(|step| vec![self.test(step.field.clone(), &step.beaten_by)]).collect();
        let rule = Rule {
            line: Some(entry.line()),
            matching: Condition::new(vec![tests], Repeats::Any),
            unless: (!exceptions.is_empty()).then(|| Condition::new(exceptions, Repeats::All)),
            shadow: shadow && limit.rate.is_some(),
            quota_mode: limit.rate.is_some() && path.last().is_some_and(|step| step.node.quota_mode),
            label: limit.name.map(Box::from),
            replaces: limit.replaces.iter().map(|&name| name.into()).collect(),
            ..Rule::new(&name, entry.file.name.clone(), effect)
        };
        self.rules.push((entry, rule));
    }

    fn test(&self, field: Field, patterns: &[&str]) -> Test {
        conditions::text_test(field, patterns, self.redaction)
    }

    /// `DOMAIN.KEY_VALUE.KEY`, as that project names its statistics. A path that can't be a name, or that holds a
    /// secret, is told apart by a hash. Counters are stored under this name, so it depends on nothing but the path.
    fn name(&self, path: &[Step]) -> String {
        let parts = |shows: &dyn Fn(&Step) -> bool| -> Vec<String> {
            let part = |step: &Step| match step.node.value.filter(|_| shows(step)) {
                Some(value) => format!("{}_{value}", step.node.key),
                None => step.node.key.to_owned(),
            };
            [self.domain.to_owned()].into_iter().chain(path.iter().map(part)).collect()
        };
        let (whole, shown) = (parts(&|_| true), parts(&|step| !self.redaction.hides(&step.field)));
        let name = shown.join(".");
        if whole == shown && notation::name(&name).is_ok() && !whole.iter().any(|part| part.contains('.')) {
            return name;
        }
        let tidy = |character: char| {
            if character.is_ascii_alphanumeric() || ".-".contains(character) { character } else { '_' }
        };
        let stem: String = name.chars().map(tidy).take(NAME_STEM).collect();
        format!("{stem}-{}", fingerprint(whole.join("\0").as_bytes()).trim_start_matches("sha256:"))
    }
}

/// Those of the values under one key that take a descriptor away from the node with `value`.
fn better<'a>(value: Option<&str>, siblings: &[&'a str]) -> Vec<&'a str> {
    match value {
        None => siblings.to_vec(),
        Some(wildcard) if is_wildcard(wildcard) => {
            let mut fitting = TextSet::default();
            fitting.insert(wildcard.as_bytes());
            let earlier = siblings.iter().take_while(|&&other| other != wildcard).filter(|other| is_wildcard(other));
            let exact = siblings.iter().filter(|other| !is_wildcard(other) && fitting.contains(other.as_bytes()));
            exact.chain(earlier).copied().collect()
        }
        Some(_) => Vec::new(),
    }
}

fn is_wildcard(value: &str) -> bool {
    value.contains('*')
}

/// The pattern that fits only this text.
fn literal(text: &str) -> String {
    text.replace('*', r"\*")
}
