//! What this gateway tells the fleet of itself.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::gateway::Gateway;
use super::live::Snapshot;
use crate::counters::wall_clock;
use crate::fleet::{ALL_TRAFFIC, AboutGateway, GatewayReport, RequestCounts, STEP, line_of_rule};
use crate::policy::rules::cut_text;
use crate::telemetry::Decision;
use crate::upstream::Upstream;

/// The others hear of the busiest.
const MOST_RULES: usize = 1_000;
/// In characters.
const LONGEST_ERROR: usize = 4_000;

/// What has passed and what was refused, by line of traffic.
type RuleTotals = Vec<(String, [u64; 2])>;

impl Gateway {
    pub fn report(&self, snapshot: &Snapshot) -> GatewayReport {
        self.report_with(rule_totals(snapshot), snapshot)
    }

    fn report_with(&self, mut rules: RuleTotals, snapshot: &Snapshot) -> GatewayReport {
        let cut = |error: Arc<String>| cut_text(&error, LONGEST_ERROR);
        let about = AboutGateway {
            name: snapshot.settings.name.clone(),
            id: self.fleet.link.gateway().to_owned(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            started: format!("{:.3}", self.started),
            rules_digest: snapshot.rules_digest.clone(),
            accounts_digest: snapshot.accounts.as_ref().and_then(|accounts| accounts.digest()),
            last_reload_error: self.live.reload_error().map(cut),
            accounts_error: snapshot.accounts.as_ref().and_then(|accounts| accounts.reload_error()).map(cut),
        };
        rules.sort_by_key(|&(_, [passed, refused])| std::cmp::Reverse((refused, passed)));
        GatewayReport {
            about,
            connections: self.metrics.connections.get(),
            queued: self.metrics.queued_requests.get(),
            rules: rules.into_iter().take(MOST_RULES).collect(),
            upstreams: snapshot.upstreams.iter().map(Upstream::report).collect(),
        }
    }

    /// Never ends. The store reports outages, so what Redis does not take waits for the next step.
    pub async fn keep_reporting(self: Arc<Self>) {
        let mut before = BTreeMap::<String, RequestCounts>::new();
        loop {
            let (snapshot, now) = (self.live.snapshot(), wall_clock());
            let rules = rule_totals(&snapshot);
            let of_rules = rules.iter().map(|(line, [passed, refused])| (line.clone(), [*passed, *refused, 0, 0]));
            let totals: BTreeMap<_, _> = of_rules.chain([(ALL_TRAFFIC.to_owned(), self.totals(&snapshot))]).collect();
            let gains = totals.iter().map(|(line, total)| {
                let before = before.get(line).copied().unwrap_or_default();
                (line.as_str(), std::array::from_fn(|kind| total[kind].saturating_sub(before[kind])))
            });
            let _ = self.fleet.traffic.record(gains, now).await;
            before = totals;
            if self.fleet.link.has_redis() {
                let _ = self.fleet.roster.announce(&self.report_with(rules, &snapshot)).await;
            }
            drop(snapshot);
            sleep(Duration::from_millis(STEP - wall_clock() % STEP)).await;
        }
    }

    fn totals(&self, snapshot: &Snapshot) -> RequestCounts {
        use Decision::{Allowed, Blocked, Exempt, Invalid, Limited, Unavailable};
        let sum = |first, second| self.metrics.total(first) + self.metrics.total(second);
        let unidentified: u64 = snapshot.series.rules().iter().map(|rule| rule.unidentified()).sum();
        let errors = snapshot.series.upstreams().iter().map(|upstream| upstream.errors()).sum();
        [
            sum(Allowed, Exempt),
            sum(Limited, Blocked) + unidentified,
            sum(Unavailable, Invalid).saturating_sub(unidentified),
            errors,
        ]
    }
}

/// It leaves out those without a request, of which there may be thousands.
fn rule_totals(snapshot: &Snapshot) -> RuleTotals {
    let each = snapshot
        .series
        .rules()
        .iter()
        .flat_map(|rule| [false, true].map(|shadow| (rule, shadow, rule.passed_and_refused(shadow))));
    each.filter(|(.., totals)| *totals != [0, 0])
        .map(|(rule, shadow, totals)| (line_of_rule(rule.name(), shadow), totals))
        .collect()
}
