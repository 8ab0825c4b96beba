//! Finds out when a server fails, and when it has recovered, without risking a client's request on it.

use std::sync::Weak;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::group::Server;
use super::{Error, fetch};
use crate::config::UpstreamSettings;

/// How often a server that has no `health` path is tried while it is down.
const RECONNECT_EVERY: Duration = Duration::from_secs(2);

pub(super) async fn monitor(server: Weak<Server>, settings: UpstreamSettings) {
    let every = settings.health.as_ref().map_or(RECONNECT_EVERY, |health| health.every);
    let patience = every.clamp(Duration::from_secs(1), Duration::from_secs(10));
    while let Some(server) = server.upgrade() {
        if settings.health.is_some() || !server.is_up() {
            match timeout(patience, check(&server, &settings)).await {
                Ok(Ok(())) => server.mark_up(),
                Ok(Err(cause)) => server.mark_down(&cause),
                Err(_) => server.mark_down(&"its health check got no answer in time"),
            }
        }
        drop(server);
        sleep(every).await;
    }
}

async fn check(server: &Server, settings: &UpstreamSettings) -> Result<(), Error> {
    let Some(health) = &settings.health else {
        return server.endpoint.connect(settings.protocol).await.map(drop);
    };
    let status = fetch::get(&server.endpoint, settings.protocol, health.path.as_str()).await?.status();
    if status.is_success() || status.is_redirection() {
        Ok(())
    } else {
        Err(format!("its health check was answered with {status}").into())
    }
}
