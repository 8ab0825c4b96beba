//! Connections.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};

use crate::Shortener;

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than a gateway keeps an idle connection, so that the gateway is the one to close it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

/// Serves until `stop`, then lets the requests in flight finish.
pub async fn serve(shortener: Shortener, listener: TcpListener, stop: impl Future) {
    let (shortener, connections, mut stop) = (Arc::new(shortener), GracefulShutdown::new(), pin!(stop));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            _ = &mut stop => break,
        };
        let Ok((stream, _)) = accepted else {
            // Most likely out of file descriptors, which only time mends.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let shortener = shortener.clone();
        let service = service_fn(move |request| {
            let shortener = shortener.clone();
            async move { shortener.answer(request).await }
        });
        tokio::spawn(connections.watch(http.serve_connection(TokioIo::new(stream), service)));
    }
    drop(listener);
    timeout(SHUTDOWN_TIMEOUT, connections.shutdown()).await.ok();
}
