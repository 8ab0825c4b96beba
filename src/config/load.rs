//! One load, at start-up or on a change: all of it, or none.

use std::fmt;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use annotate_snippets::Renderer;

use super::diagnostics::{Faults, Place, quoted, suggestion};
use super::field_sources::FieldCheck;
use super::rule_file::{RuleReader, RuleTest};
use super::settings::{
    self, AccessLogTarget, Concurrency, Configuration, DecisionSettings, GivenIdentity, LogFormat, Secret, Settings,
    UpstreamSettings, UsageEndpoint,
};
use super::yaml::{Entry, File};
use super::{ConfigError, Inputs, Rate, ServerUrl, warnings};
use crate::books::DatabaseUrl;
use crate::counters::RedisUrl;
use crate::policy::rules::RuleSet;

const BUILT_IN_RULES: &str = include_str!("../../rules/default.yaml");

/// What flags and the environment say. Kept for as long as the gateway runs, since they beat every reloaded file.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    pub config: Option<PathBuf>,
    pub rules: Option<PathBuf>,
    /// Use the copy of the shipped rules that is in the binary, unless `rules` or the configuration names others.
    pub built_in_rules: bool,
    /// Adds a per-IP rule named `default`.
    pub limit: Option<Rate>,
    /// Having no upstream is an error.
    pub serving: bool,
    /// Reading a field that has no source is an error, as it is when serving.
    pub stands_for_serve: bool,
    pub listen: Option<SocketAddr>,
    pub admin: Option<SocketAddr>,
    pub decisions: Option<SocketAddr>,
    pub upstream: Option<ServerUrl>,
    /// The `capacity.concurrency` of the only upstream.
    pub capacity: Option<Concurrency>,
    pub redis: Option<RedisUrl>,
    /// A folder, or `none`.
    pub data: Option<PathBuf>,
    pub database: Option<DatabaseUrl>,
    pub workers: Option<usize>,
    pub log_format: Option<LogFormat>,
    pub access_log: Option<AccessLogTarget>,
    pub admin_token: Option<Secret>,
    pub admin_read_token: Option<Secret>,
    pub identity: GivenIdentity,
}

impl Sources {
    fn override_file(&self, settings: &mut Settings, faults: &mut Faults) {
        settings.listen = self.listen.unwrap_or(settings.listen);
        settings.admin.listen = self.admin.unwrap_or(settings.admin.listen);
        settings.admin.token = self.admin_token.clone().or(settings.admin.token.take());
        settings.admin.read_token = self.admin_read_token.clone().or(settings.admin.read_token.take());
        if let Some(address) = self.decisions {
            settings.decisions.get_or_insert_with(|| DecisionSettings::new(address)).listen = address;
        }
        settings.workers = self.workers.unwrap_or(settings.workers);
        settings.store.redis = self.redis.clone().or(settings.store.redis.take());
        settings.books.data = self.data.as_deref().map_or(settings.books.data.take(), settings::data_folder);
        settings.books.database = self.database.clone().or(settings.books.database.take());
        settings.store.has_database = settings.books.database.is_some();
        settings.log.format = self.log_format.unwrap_or(settings.log.format);
        settings.log.access = self.access_log.clone().or(settings.log.access.take());
        if let Some(server) = &self.upstream {
            // Without them, a client could send the headers that the server trusts, and its tokens would be free.
            let guards = |it: &&UpstreamSettings| it.all_set_headers().any(|it| !it.is_empty()) || it.has_queue();
            if let Some(replaced) = settings.upstreams.iter().find(guards) {
                let problem = format!(
                    "--upstream would drop the set_headers, capacity or api of upstream {}",
                    quoted(&replaced.name)
                );
                let fix = "write the URL in its \"servers\", and leave out --upstream and PENSTOCK_UPSTREAM";
                faults.add_unplaced(ConfigError::new(problem, fix));
            }
            settings.upstreams = vec![UpstreamSettings::new("default", server.clone())];
        }
        match (self.capacity, &mut settings.upstreams[..]) {
            (None, _) => {}
            (Some(concurrency), [upstream]) => upstream.set_concurrency(concurrency),
            (Some(_), upstreams) => {
                let problem = format!("--capacity is for one upstream, and there are {}", upstreams.len());
                let fix = "give each upstream its own \"capacity\", and leave out --capacity and PENSTOCK_CAPACITY";
                faults.add_unplaced(ConfigError::new(problem, fix));
            }
        }
        let (books, has_redis) = (&settings.books, settings.store.redis.is_some());
        if settings.keeps_accounts() && books.database.is_none() && (has_redis || books.data.is_none()) {
            let cause = if has_redis { "with Redis that takes a database" } else { "data is none" };
            let problem =
                format!("identity.accounts has neither file nor url, so Penstock keeps the accounts, but {cause}");
            faults.add_unplaced(ConfigError::new(problem, "set \"database\", or pass --database URL"));
        }
    }
}

#[derive(Debug)]
pub struct Loaded {
    pub settings: Settings,
    pub rules: RuleSet,
    /// They have not been run.
    pub tests: Vec<RuleTest>,
    pub inputs: Inputs,
    /// What is valid, but probably not what was meant.
    pub warnings: Vec<String>,
}

/// Everything that kept a load from succeeding.
#[derive(Debug)]
pub struct Diagnostics {
    faults: Faults,
    /// What was read on the way, and is worth watching for the mend.
    pub inputs: Inputs,
}

impl Diagnostics {
    /// Fails if there are any faults.
    pub fn unless_none<'p>(found: impl IntoIterator<Item = (&'p Place, ConfigError)>) -> Result<(), Self> {
        let mut faults = Faults::default();
        found.into_iter().for_each(|(place, flaw)| faults.add_at(place, flaw));
        if faults.total == 0 { Ok(()) } else { Err(Self { faults, inputs: Inputs::default() }) }
    }

    /// As `Display`, in colour.
    pub fn styled(&self) -> String {
        self.faults.render(&Renderer::styled())
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.faults.render(&Renderer::plain()))
    }
}

impl std::error::Error for Diagnostics {}

/// Reads every file that `sources` leads to, and touches no network.
pub fn load(sources: &Sources) -> Result<Loaded, Diagnostics> {
    let mut faults = Faults::default();
    let Configuration { mut settings, rules: configured_rules, mut inputs, file } =
        settings::read(sources.config.as_deref(), &sources.identity, &mut faults);
    sources.override_file(&mut settings, &mut faults);
    if let Some(slot) = settings.catalogue()
        && let Err(cause) = slot.open(settings.books.data.as_deref(), sources.serving, &mut inputs)
        && let Some(entry) =
            file.iter().flat_map(Entry::documents).find_map(|top| top.field("prices")?.field("catalogue"))
    {
        entry.fail::<()>(format!("can't use {} as the catalogue of prices", slot.source), cause);
    }

    // A faulty section is left out of the settings, and would pass for a missing source.
    let is_sound = faults.total == 0 && !file.as_ref().is_some_and(File::has_faults);
    let mut field_check = is_sound.then(|| FieldCheck::new(&settings, sources.serving || sources.stands_for_serve));
    if let Some(check) = &mut field_check {
        if sources.identity.user.is_some() {
            check.user_flag(&mut faults);
        }
        file.iter().flat_map(Entry::documents).for_each(|top| check.configuration(top));
    }
    if let Some(file) = file {
        file.finish(&mut faults);
    }
    if sources.serving && settings.upstreams.is_empty() && settings.decisions.is_none() && faults.total == 0 {
        let fix = "add \"upstreams\" to the configuration, or pass --upstream URL";
        faults.add_unplaced(ConfigError::new("there is no upstream to forward to", fix));
    }

    let mut reader = RuleReader::new(&settings.identity.redaction, field_check);
    if let Some(rate) = sources.limit {
        reader.add_default(rate);
    }
    let files = match sources.rules.as_ref().or(configured_rules.as_ref()) {
        Some(root) => read_rule_files(root, &mut inputs, &mut faults),
        None if sources.built_in_rules => vec![("built-in".to_owned(), BUILT_IN_RULES.to_owned())],
        None => Vec::new(),
    };
    reader.add_files(files, &mut faults);
    if faults.total > 0 {
        return Err(Diagnostics { faults, inputs });
    }
    let (rules, tests, mut warnings) = reader.finish();
    if let (Some(endpoint), Some(file)) = (&settings.usage_endpoint, &sources.config)
        && (sources.serving || sources.stands_for_serve)
    {
        check_usage_endpoint(endpoint, file, &rules, &mut faults);
    }
    if faults.total > 0 {
        return Err(Diagnostics { faults, inputs });
    }
    // Rules that are checked on their own may yet meet any configuration.
    let configured = (sources.serving || sources.config.is_some() || sources.decisions.is_some()).then_some(&settings);
    warnings.extend(warnings::about(&rules, configured));
    Ok(Loaded { settings, rules, tests, inputs, warnings })
}

/// A configuration that is checked without any rules may yet meet the right ones.
fn check_usage_endpoint(endpoint: &UsageEndpoint, file: &Path, rules: &RuleSet, faults: &mut Faults) {
    let names: Vec<_> = rules.rules().iter().filter(|rule| rule.limiting().is_some()).map(|rule| &*rule.name).collect();
    for (name, line) in
        endpoint.rules.iter().filter(|(name, _)| !names.is_empty() && names.binary_search(&&**name).is_err())
    {
        let problem = format!("usage_endpoint names {}, but no rule of that name has a limit", quoted(name));
        let place = Place { file: file.display().to_string().into(), line: *line, column: 1 };
        faults.add_at(&place, ConfigError::new(problem, suggestion(name, &names)));
    }
}

/// The name and the text of each.
fn read_rule_files(root: &Path, inputs: &mut Inputs, faults: &mut Faults) -> Vec<(String, String)> {
    let mut files = Vec::new();
    for path in inputs.rule_files(root).map_err(|flaw| faults.add_unplaced(flaw)).unwrap_or_default() {
        match inputs.read_text(&path) {
            Ok(text) => files.push((path.display().to_string(), text)),
            Err(flaw) => faults.add_unplaced(flaw),
        }
    }
    files
}
