//! The admin listener's connections. They run on the main thread, so busy workers don't keep them waiting.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

use super::connection::HEAD_LIMIT;
use super::listener::next_connection;
use crate::admin::Admin;

/// Past this many the oldest is closed, so that idle connections can't lock a health check out.
const CONNECTIONS: usize = 64;
/// To send a head, to sit idle, and to finish at the end of the connection's lifetime.
const PATIENCE: Duration = Duration::from_secs(10);
const LIFETIME: Duration = Duration::from_secs(50);

pub(super) async fn serve(listener: TcpListener, admin: Admin) {
    let admin = Rc::new(admin);
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let (stream, _) = next_connection(&listener).await;
        open.retain(|task| !task.is_finished());
        if open.len() >= CONNECTIONS {
            open.pop_front().iter().for_each(JoinHandle::abort);
        }
        open.push_back(spawn_local(converse(stream, admin.clone())));
    }
}

async fn converse(stream: TcpStream, admin: Rc<Admin>) {
    let service = service_fn(|request| async { Ok::<_, Infallible>(admin.handle(request).await) });
    let mut connection = pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(PATIENCE)
            .max_header_size(HEAD_LIMIT)
            .serve_connection(TokioIo::new(stream), service)
    );
    if timeout(LIFETIME, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(PATIENCE, connection).await;
    }
}
