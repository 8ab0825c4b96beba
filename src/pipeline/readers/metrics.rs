//! Counts a request in the metrics.

use crate::models::ModelMetrics;
use crate::pipeline::receipt::Receipt;
use crate::policy::rules::Denial;
use crate::telemetry::{Metrics, Series};

pub fn count(receipt: &Receipt, metrics: &Metrics, series: &Series, models: &ModelMetrics) {
    if let Some(decided) = receipt.decided {
        metrics.decided_in(decided - receipt.arrived);
    }
    receipt.each_rule(|index, decision, counter| {
        series.count(index, decision);
        let is_passed_in_shadow = match counter {
            Some((charge, standing)) => charge.tier.terms.shadow && standing.refusal.is_none(),
            None => receipt.rules.rules().get(index).is_some_and(|it| it.shadow && it.is_exemption()),
        };
        if is_passed_in_shadow {
            series.count_passed_in_shadow(index, decision);
        }
    });
    if let Some(Denial::Unidentified { rule, .. } | Denial::Ambiguous { rule, .. }) =
        receipt.verdict.and_then(|it| it.denial.as_ref())
    {
        series.count_unidentified(*rule);
    }
    let Some((name, upstream, forwarded)) = receipt.forwarded else { return metrics.count(receipt.decision) };
    if let Some((status, after)) = forwarded.response {
        series.upstreams()[upstream].responded(status, after);
    }
    if let Some((model, usage)) = forwarded.model.as_ref().zip(receipt.usage) {
        let has_prices = receipt.facts.body.as_ref().is_some_and(|body| body.tariff.is_some());
        let is_unpriced = receipt.bill.map_or(has_prices && !usage.tokens.is_empty(), |bill| bill.is_guess);
        let server = forwarded.server.as_deref().unwrap_or_default();
        models.count([name, server], model, usage, is_unpriced, forwarded.model_answered);
    }
}
