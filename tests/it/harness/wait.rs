//! Waiting, with a deadline that a busy machine meets and a hang does not.

use std::time::{Duration, UNIX_EPOCH};

use tokio::time::{sleep, timeout};

const PATIENCE: Duration = Duration::from_secs(30);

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

/// Waits out the end of the current hour if it is near, so that no window ends in the middle of a test.
pub async fn clear_of_the_hour() {
    let left = 3600 - UNIX_EPOCH.elapsed().unwrap().as_secs() % 3600;
    if left <= PATIENCE.as_secs() {
        pause(left * 1000).await;
    }
}
