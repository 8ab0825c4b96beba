//! Waiting, with a deadline that a busy machine meets and a hang does not.

use std::time::Duration;

use tokio::time::{sleep, timeout};

pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `holds`: `eventually("the edit applies", async || gateway.get("/").await.status == 429).await`.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    in_time(what, async {
        while !holds().await {
            pause(20).await;
        }
    })
    .await;
}

pub async fn in_time<T>(what: &str, future: impl IntoFuture<Output = T>) -> T {
    timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting until {what}"))
}

pub async fn pause(milliseconds: u64) {
    sleep(Duration::from_millis(milliseconds)).await;
}
