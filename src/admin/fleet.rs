//! `/api/gateways` and `/api/upstreams`: what all gateways say of themselves.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Serialize;
use tokio::time::timeout;

use super::answer::AdminError;
use super::route::AdminCall;
use crate::counters::Unavailable;
use crate::fleet::{AboutGateway, GatewayReport};
use crate::upstream::UpstreamReport;

/// Past this, an answer has this gateway alone, and says so.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// What the other gateways have said. `None` if Redis can't tell in good time.
pub async fn of_others<T>(reading: impl Future<Output = Result<T, Unavailable>>) -> Option<T> {
    timeout(LONGEST_WAIT, reading).await.ok()?.ok()
}

pub struct Reports {
    /// In the order of their names.
    pub all: Vec<GatewayReport>,
    pub silent: usize,
    pub partial: bool,
}

impl Reports {
    pub async fn gather(AdminCall { gateway, snapshot, .. }: AdminCall<'_>) -> Self {
        let others = of_others(gateway.fleet.roster.others()).await;
        let (partial, others) = (others.is_none(), others.unwrap_or_default());
        let silent = others.iter().filter(|report| report.is_none()).count();
        let mut all = Vec::from_iter(others.into_iter().flatten().chain([gateway.report(snapshot)]));
        all.sort_by(|a, b| (&a.about.name, &a.about.started).cmp(&(&b.about.name, &b.about.started)));
        Self { all, silent, partial }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct GatewayList {
    gateways: Vec<AboutGateway>,
    /// How many more run, and tell nothing of themselves, as those of an earlier release do.
    silent: usize,
    /// Redis could not be read, so the other gateways are missing.
    partial: bool,
}

impl From<Reports> for GatewayList {
    fn from(Reports { all, silent, partial }: Reports) -> Self {
        Self { gateways: all.into_iter().map(|report| report.about).collect(), silent, partial }
    }
}

pub async fn gateways(call: AdminCall<'_>, (): ()) -> Result<GatewayList, AdminError> {
    Ok(Reports::gather(call).await.into())
}

#[derive(Serialize, JsonSchema)]
pub struct UpstreamList {
    /// Each upstream, once for each gateway that has it.
    upstreams: Vec<UpstreamAtGateway>,
    /// Redis could not be read, so the other gateways are missing.
    partial: bool,
}

#[derive(Serialize, JsonSchema)]
struct UpstreamAtGateway {
    gateway: String,
    #[serde(flatten)]
    upstream: UpstreamReport,
}

pub async fn upstreams(call: AdminCall<'_>, (): ()) -> Result<UpstreamList, AdminError> {
    let Reports { all, partial, .. } = Reports::gather(call).await;
    let of_gateway = |GatewayReport { about, upstreams, .. }| {
        upstreams.into_iter().map(move |upstream| UpstreamAtGateway { gateway: about.name.clone(), upstream })
    };
    Ok(UpstreamList { upstreams: all.into_iter().flat_map(of_gateway).collect(), partial })
}
