//! Reads rule files. `fields` declares what a rule can say.

mod allowance;
mod billing;
mod contract;
mod envoy;
mod fields;
mod limiting;
mod rule_tests;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

pub use self::contract::{limit_in_place_of, multiplied_limit};
use self::envoy::{Translator, Tree, TreeReader, Trees};
pub use self::fields::RuleFileFields;
use self::fields::{LimitingFields, RuleFields, RuleKind};
pub use self::rule_tests::{Expectation, Fate, RuleTest, Step, TestRequest};
use super::declaration::{Declaration, forbid_each};
use super::diagnostics::{Faults, quoted};
use super::field_sources::FieldCheck;
use super::yaml::{Entry, File};
use super::{Rate, conditions};
use crate::policy::request::{Field, Redaction};
use crate::policy::rules::{Condition, Effect, IfMissing, Key, Limiting, Repeats, Rule, RuleSet};
use crate::policy::{Terms, Tier};

const MAX_RULES: usize = 10_000;

/// Gathers the rules of several files.
pub struct RuleReader<'a> {
    redaction: &'a Redaction,
    /// Absent if the configuration is faulty.
    field_check: Option<FieldCheck<'a>>,
    rules: Vec<Rule>,
    tests: Vec<RuleTest>,
    /// Where each name was defined.
    names: HashMap<String, String>,
    /// The same for the names that counters are stored under.
    stored_names: HashMap<String, String>,
    retired: BTreeSet<String>,
    /// Faulty rules too.
    count: usize,
    warnings: Vec<String>,
}

impl<'a> RuleReader<'a> {
    pub fn new(redaction: &'a Redaction, field_check: Option<FieldCheck<'a>>) -> Self {
        Self {
            redaction,
            field_check,
            rules: Vec::new(),
            tests: Vec::new(),
            names: HashMap::new(),
            stored_names: HashMap::new(),
            retired: BTreeSet::new(),
            count: 0,
            warnings: Vec::new(),
        }
    }

    /// Adds the per-IP rule that `--limit` stands for.
    pub fn add_default(&mut self, rate: Rate) {
        let (name, origin) = ("default", Rule::FLAG);
        let tier = Tier::new(name, allowance::plain(rate), Terms::default());
        let limiting = Limiting::new(Key::new(vec![Field::Ip], IfMissing::Ip), tier);
        self.names.insert(name.to_owned(), origin.to_owned());
        self.stored_names.insert(name.to_owned(), origin.to_owned());
        self.rules.push(Rule::new(name, origin.into(), Effect::Limit(limiting)));
    }

    /// Takes each file's name and text. They come together, since a domain's descriptors may be spread over them.
    pub fn add_files(&mut self, texts: Vec<(String, String)>, faults: &mut Faults) {
        let parse = |(name, text): (String, String)| File::parse(&name, text, "for no rules, write \"rules: []\"");
        let files: Vec<_> = texts.into_iter().map(parse).collect();
        let documents = || files.iter().flat_map(Entry::documents);
        let mut trees = Trees::default();
        for document in documents().filter(|&document| envoy::is_format_of(document)) {
            TreeReader::new(self.redaction, &mut self.warnings).read(document, &mut trees);
        }
        for document in documents() {
            if !envoy::is_format_of(document) {
                self.add_document(document);
            } else if let Some(tree) = trees.take(document) {
                self.add_tree(&tree);
            }
        }
        files.into_iter().for_each(|file| file.finish(faults));
    }

    /// The rules, their tests, and warnings about what their files say in vain.
    pub fn finish(mut self) -> (RuleSet, Vec<RuleTest>, Vec<String>) {
        self.warnings.extend(self.field_check.into_iter().flat_map(FieldCheck::warnings));
        (RuleSet::new(self.rules, self.retired), self.tests, self.warnings)
    }

    fn add_document(&mut self, document: Entry) -> Option<()> {
        let file = RuleFileFields::record(document)?;
        self.retired.extend(file.retired().get());
        let tests = file.tests().entry().filter(|list| !list.is_null());
        self.tests.extend(
            tests.and_then(|list| list.each(|test| rule_tests::read(test, &mut self.warnings))).into_iter().flatten(),
        );
        let list = if tests.is_some() { file.rules().entry() } else { file.rules().required("[]").read(Some) }?;
        if !list.is_list() {
            return list.expected("a list of rules, each starting with \"- name:\"; for none, write \"rules: []\"");
        }
        list.each(|entry| self.add_rule(entry)).map(drop)
    }

    fn add_tree(&mut self, tree: &Tree) -> Option<()> {
        for (entry, rule) in Translator::new(tree.domain.text()?, self.redaction).rules(tree)? {
            if self.has_room(entry)? {
                self.claim_name(&rule.name, entry)?;
                self.claim_stored_name(&rule.name, entry)?;
                self.rules.push(rule);
            }
        }
        Some(())
    }

    fn add_rule(&mut self, entry: Entry) -> Option<()> {
        if self.has_room(entry)? {
            let rule = self.rule(entry)?;
            if let Some(check) = &mut self.field_check {
                check.rule(entry, &rule);
            }
            self.rules.push(rule);
        }
        Some(())
    }

    /// Counts one more rule. Only the first that is too many is reported.
    fn has_room(&mut self, entry: Entry) -> Option<bool> {
        self.count += 1;
        if self.count == MAX_RULES + 1 {
            return entry
                .fail(format!("more than {MAX_RULES} rules"), "one rule can list many paths, ranges or values");
        }
        Some(self.count <= MAX_RULES)
    }

    fn rule(&mut self, entry: Entry) -> Option<Rule> {
        let record = RuleFields::record(entry)?;
        let name =
            record.name().get().filter(|name| record.name().read(|entry| self.claim_name(name, entry)).is_some());
        let (action, shadow, message) = (record.action().try_get(), record.shadow().get(), record.message().get());

        // Repeating a value must neither win an exemption nor lose a limit.
        let (to_match, to_except) = match action {
            Some(RuleKind::Exempt) => (Repeats::All, Repeats::Any),
            _ => (Repeats::Any, Repeats::All),
        };
        let condition = |entry, repeats| conditions::read(entry, repeats, self.redaction);
        let matching = record.r#match().entry().map_or(Some(Condition::always()), |entry| condition(entry, to_match));
        let unless = record.unless().read(|entry| condition(entry, to_except));

        let effect = match action? {
            RuleKind::Limit => {
                let stored_as = name.as_deref().and_then(|name| self.stored_name(&record, name)).unwrap_or_default();
                let name = name.as_deref().unwrap_or_default();
                Effect::Limit(limiting::read(&record, name, &stored_as, shadow, matching.as_ref(), self.redaction)?)
            }
            RuleKind::Exempt => {
                record.forbid(&LimitingFields::names(), "with \"action: exempt\"", "remove it, or the action");
                record.message().forbid("with \"action: exempt\"", "nothing is refused; make it a # comment");
                Effect::Exempt
            }
            RuleKind::Block => {
                record.forbid(&LimitingFields::names(), "with \"action: block\"", "remove it, or the action");
                Effect::Block
            }
        };

        let rule = Rule {
            line: Some(entry.line()),
            unless,
            shadow,
            message: message.map(Box::from),
            label: record.label().get().map(Box::from),
            quota_mode: record.quota_mode().get(),
            replaces: record.replaces().get().into_iter().map(Box::from).collect(),
            matching: matching?,
            ..Rule::new(&name?, Arc::clone(&entry.file.name), effect)
        };
        check_descriptor_fields(entry, &record, &rule)?;
        Some(rule)
    }

    fn claim_name(&mut self, name: &str, entry: Entry) -> Option<()> {
        match self.names.insert(name.to_owned(), entry.location()) {
            Some(other) => {
                entry.fail(format!("duplicate rule name {}", quoted(name)), format!("{other} has it too; rename one"))
            }
            None => Some(()),
        }
    }

    fn stored_name(&mut self, record: &RuleFields, name: &str) -> Option<String> {
        let (stored_as, entry) = match record.renamed_from().entry() {
            None => (name.to_owned(), record.name().entry()?),
            Some(entry) => match record.renamed_from().get()? {
                old if old == name => {
                    return entry.fail("the rule is renamed from its own name", "remove renamed_from");
                }
                old => (old, entry),
            },
        };
        self.claim_stored_name(&stored_as, entry).map(|()| stored_as)
    }

    fn claim_stored_name(&mut self, name: &str, entry: Entry) -> Option<()> {
        let Some(other) = self.stored_names.insert(name.to_owned(), entry.location()) else { return Some(()) };
        entry.fail(
            format!("two rules would share the counters and credits of {}", quoted(name)),
            format!("{other} has them too; only one rule can have that name, as its name or as renamed_from"),
        )
    }
}

/// A rule is either for HTTP requests or for descriptors, and reads only the fields that those have.
fn check_descriptor_fields(entry: Entry, record: &RuleFields, rule: &Rule) -> Option<()> {
    let at = record.r#match().entry().unwrap_or(entry);
    if !rule.is_for_descriptors() {
        let fix = "remove it; \"unless\" leaves requests out";
        forbid_each!(record.{label, replaces, quota_mode}, "in a rule for HTTP requests", fix);
        return match rule.fields().find(|field| field.is_of_descriptor()) {
            Some(field) => at.fail(
                format!("the rule reads {field}, but its match names no domain"),
                "add one, as in \"match: {domain: mail}\"",
            ),
            None => Some(()),
        };
    }
    if !rule.matching.always_tests(&Field::Domain) {
        return at.fail("only some alternatives of match name a domain", "give HTTP requests a rule of their own");
    }
    if rule.replaces.iter().any(|other| *other == rule.name || Some(other) == rule.label.as_ref()) {
        return record.replaces().fail("the rule replaces itself", "name another rule");
    }
    match rule.fields().find(|field| !field.is_of_descriptor()) {
        Some(field) => at.fail(
            format!("the rule names a domain and reads {field}, which a descriptor lacks"),
            "use descriptor.KEY, or remove the domain",
        ),
        None => Some(()),
    }
}
