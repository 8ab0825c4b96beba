//! `penstock check`

use std::fmt::Display;

use serde_json::{Value, json};

use super::console::{CommandError, counted, print, print_json, warn};
use super::flags::GatewayFlags;
use crate::config::{self, AccessLogTarget, Loaded};
use crate::{accounts, offline};

#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    flags: GatewayFlags,
    /// Print the rules as they were understood, with their defaults
    #[arg(long)]
    json: bool,
    /// Print the rules, those in envoyproxy/ratelimit's format too, as one native rule file
    #[arg(long, conflicts_with = "json")]
    yaml: bool,
    /// Fail if there is any warning
    #[arg(long)]
    strict: bool,
}

pub fn run(args: CheckArgs) -> Result<(), CommandError> {
    let (sources, mut warnings) = (args.flags.for_checking()?, 0);
    let mut warn = |warning: &dyn Display| {
        warn(warning);
        warnings += 1;
    };
    let loaded = config::load(&sources)?;
    let Loaded { settings, rules, tests, .. } = &loaded;
    loaded.warnings.iter().for_each(|warning| warn(warning));
    if let Some(AccessLogTarget::File(path)) = &settings.log.access
        && let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.is_dir())
    {
        // Not an error, since files are often checked on another machine than the one that will serve them.
        let folder = folder.display();
        warn(&format_args!("serve will fail to open the access log, since the folder {folder} does not exist"));
    }
    let accounts = accounts::read_file(settings, rules)?;
    accounts.iter().flat_map(|file| &file.warnings).for_each(|warning| warn(warning));
    if sources.config.is_some() && settings.upstreams.is_empty() && settings.decisions.is_none() {
        warn(&"there is no upstream, so serve will need --upstream URL");
    }
    offline::run_tests(&loaded)?;
    if args.strict && warnings > 0 {
        return Err(format!("{}, and --strict allows none", counted(warnings, "warning")).into());
    }
    if args.json {
        // Without line numbers, two files that mean the same print the same.
        let mut understood = json!(rules.rules());
        for rule in understood.as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            rule.shift_remove("line");
        }
        return print_json(&json!({"rules": understood}));
    }
    if args.yaml {
        return print(rules.to_yaml()?);
    }
    let mut rules = counted(rules.rules().len(), "rule");
    if !tests.is_empty() {
        rules += &format!(", {}", counted(tests.len(), "test"));
    }
    if let Some(accounts::Contents { table, .. }) = &accounts {
        rules += &format!(", {} of {}", counted(table.keys(), "key"), counted(table.accounts(), "account"));
    }
    if let Some(edition) = settings.catalogue().and_then(|slot| slot.edition.load_full()) {
        rules += &format!(", a catalogue of {}", counted(edition.catalogue.models(), "model"));
    }
    match settings.upstreams.len() {
        0 => print(format!("ok: {rules}\n")),
        upstreams => print(format!("ok: {rules}, {}\n", counted(upstreams, "upstream"))),
    }
}
