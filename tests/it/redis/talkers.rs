//! Top talkers on Redis Cluster, where each slice has a slot of its own.

use serde_json::json;

use super::shards::Cluster;
use crate::harness::{Setup, eventually};

#[tokio::test]
async fn top_talkers_are_merged_across_shards() {
    let cluster = Cluster::start(3, 0, "").await;
    let fleet = Setup::new("rules: []").redis_url(&cluster.url()).fleet(2).await;
    fleet.at_once(6, |gateway| gateway.get("/a").user("ann")).await;
    for (by, key) in [("ip", "127.0.0.1"), ("user", "ann"), ("path", "/a")] {
        for window in ["1m", "5m", "1h"] {
            let expected = json!({"top": [{"key": key, "count": 6}], "partial": false});
            let ranking = fleet[0].admin.get(&format!("/api/top?by={by}&window={window}"));
            eventually("both gateways are counted", async || ranking.clone().await.json() == expected).await;
        }
    }
}
