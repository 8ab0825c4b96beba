//! `penstock replay`: what rules would have done to past traffic.

use std::path::PathBuf;

use indicatif::HumanCount;

use super::console::{CommandError, warn};
use super::flags::{RuleFlags, StorageFlags};
use super::logs::LogFlags;
use crate::accounts::Table;
use crate::config::{self, Loaded, Percentage, Sources};
use crate::offline::{self, Changed, Comparison, Replay, RequestTotals, RuleFigures, Scenario};
use crate::telemetry::printable;

/// The JSON lists them all.
const CHANGES_SHOWN: usize = 50;
const COLUMNS: [&str; 8] =
    ["RULE", "MATCHED", "LIMITED", "CLIENTS", "CLIENTS LIMITED", "PEAK P50", "PEAK P99", "PEAK MAX"];

#[derive(clap::Args)]
pub struct ReplayArgs {
    #[command(flatten)]
    logs: LogFlags,
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    storage: StorageFlags,
    /// List the clients that these older rules would have treated differently
    #[arg(long, value_name = "OLD_RULES")]
    against: Option<PathBuf>,
    /// Fail if more than this share of the requests is newly refused, such as 0.1%
    #[arg(long, value_name = "PERCENT", requires = "against")]
    max_newly_refused: Option<Percentage>,
    /// Fail if the logs lack what a rule needs; with --against, only for a rule that has changed
    #[arg(long)]
    strict: bool,
}

pub fn run(
    ReplayArgs { logs, rules, storage, against, max_newly_refused, strict }: ReplayArgs,
) -> Result<(), CommandError> {
    let sources = storage.add_to(rules.sources()?)?;
    let Loaded { settings, rules, warnings, .. } = &config::load(&sources)?;
    warnings.iter().for_each(warn);
    // Beside rule files, --limit is a flag that the old rules had too. Alone, it is the new rules.
    let limit = sources.limit.filter(|_| rules.rules().len() > 1);
    let old = against.map(|path| config::load(&Sources { rules: Some(path), limit, ..sources })).transpose()?;
    let accounts = Table::of(settings, rules)?;
    let (scenario, max_memory) = (Scenario { rules, settings, accounts: accounts.as_ref() }, logs.max_memory());
    let replay = logs.read(|logs| offline::replay(logs, scenario, old.as_ref().map(|old| &old.rules), max_memory))?;
    logs.tell_skipped(replay.requests, &replay.skipped)?;
    replay.warnings.iter().for_each(warn);
    logs.print(&replay, table)?;
    if strict && !replay.unjudged.is_empty() {
        let rules = Vec::from_iter(replay.unjudged).join(", ");
        return Err(format!("these rules can't be judged by the logs, and --strict allows none: {rules}").into());
    }
    match replay.comparison.zip(max_newly_refused) {
        Some((Comparison { newly_refused: Changed { requests, .. }, .. }, most))
            if most.is_passed(requests, replay.requests) =>
        {
            let share = share(requests, replay.requests);
            Err(format!("{share} of the requests are newly refused, and --max-newly-refused allows {most}").into())
        }
        _ => Ok(()),
    }
}

fn share(part: u64, all: u64) -> String {
    format!("{} ({:.3}%)", HumanCount(part), 100.0 * part as f64 / all as f64)
}

fn table(replay: &Replay) -> String {
    let Replay { requests, totals: RequestTotals { allowed, limited, blocked, invalid }, .. } = *replay;
    let [requests, allowed, limited, blocked, invalid, skipped] =
        [requests, allowed, limited, blocked, invalid, replay.skipped.count].map(HumanCount);
    let mut text = format!(
        "{requests} requests: {allowed} allowed, {limited} limited, {blocked} blocked, {invalid} invalid; \
         {skipped} lines skipped\n\n"
    );

    let rows: Vec<_> = [COLUMNS.map(String::from)].into_iter().chain(replay.rules.iter().map(row)).collect();
    let widths: [_; COLUMNS.len()] = std::array::from_fn(|at| rows.iter().fold(0, |most, row| row[at].len().max(most)));
    for [name, figures @ ..] in &rows {
        text += &format!("{name:<0$}", widths[0]);
        text.extend(figures.iter().zip(&widths[1..]).map(|(figure, width)| format!("  {figure:>width$}")));
        text += "\n";
    }
    text += "\nA client's peak is the most that it sent in any span of one window's length.\n";

    for rule in replay.rules.iter().filter(|rule| !rule.top.is_empty()) {
        text += &format!("\nMost limited by {}:\n", rule.name);
        for client in &rule.top {
            text += &format!("{:>12}  {}\n", HumanCount(client.limited).to_string(), printable(&client.key));
        }
    }
    if let Some(Comparison { newly_refused, newly_allowed }) = &replay.comparison {
        text += &changes("Newly refused", newly_refused, replay.requests);
        text += &changes("Newly let through", newly_allowed, replay.requests);
    }
    text
}

fn changes(title: &str, Changed { requests, clients }: &Changed, all: u64) -> String {
    let mut text = format!("\n{title}: {} of the requests\n", share(*requests, all));
    for client in clients.iter().take(CHANGES_SHOWN) {
        let (requests, key) = (HumanCount(client.requests).to_string(), printable(&client.refused.key));
        text += &format!("{requests:>12}  {key}  (rule {})\n", client.refused.rule);
    }
    if clients.len() > CHANGES_SHOWN {
        text += &format!("and {} more clients, which --json lists\n", clients.len() - CHANGES_SHOWN);
    }
    text
}

fn row(rule: &RuleFigures) -> [String; COLUMNS.len()] {
    let name = format!("{}{}", rule.name, if rule.shadow { " (shadow)" } else { "" });
    let show = |count| HumanCount(count).to_string();
    let [matched, limited, clients, clients_limited] =
        [rule.matched, rule.limited, rule.clients as u64, rule.clients_limited as u64].map(show);
    let [p50, p99, max] =
        rule.peak.as_ref().map_or_else(|| ["-"; 3].map(String::from), |peak| [peak.p50, peak.p99, peak.max].map(show));
    [name, matched, limited, clients, clients_limited, p50, p99, max]
}
