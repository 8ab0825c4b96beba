//! What each gateway says of itself: what it runs, and how it fares.

use std::collections::BTreeMap;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::link::Link;
use crate::counters::Unavailable;
use crate::upstream::UpstreamReport;

const BOARD: &str = "roster";
/// Outlasts its gateway's entry in the census.
const REPORT_LASTS: Duration = Duration::from_secs(12);

#[derive(Serialize, Deserialize)]
pub struct GatewayReport {
    pub about: AboutGateway,
    pub connections: i64,
    pub queued: i64,
    /// What each rule has passed and refused since the start, by the name of its line of traffic.
    pub rules: BTreeMap<String, [u64; 2]>,
    pub upstreams: Vec<UpstreamReport>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Gateway")]
pub struct AboutGateway {
    /// The setting name, or the host's.
    pub name: String,
    /// Differs for each process.
    pub id: String,
    pub version: String,
    /// In RFC 3339.
    pub started: String,
    /// Equal for equal rules.
    pub rules_digest: String,
    /// Equal for equal accounts. Null without accounts, and with a look-up service.
    pub accounts_digest: Option<String>,
    pub last_reload_error: Option<String>,
    /// Why its accounts file is not the one in force.
    pub accounts_error: Option<String>,
}

pub struct Roster(pub(super) Link);

impl Roster {
    pub async fn announce(&self, report: &GatewayReport) -> Result<(), Unavailable> {
        self.0.post(BOARD, report, REPORT_LASTS).await
    }

    /// `None` for a gateway that runs and has told nothing, as one of an earlier release does.
    pub async fn others(&self) -> Result<Vec<Option<GatewayReport>>, Unavailable> {
        let link = self.0.clone();
        self.0.run(async move { link.posts(BOARD).await }).await.ok_or(Unavailable)?
    }
}
