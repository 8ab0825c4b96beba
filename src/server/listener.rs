//! Listening sockets.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::time::sleep;

use crate::net::keep_alive;
use crate::telemetry::Throttle;

const BACKLOG: u32 = 4096;
/// Accepting fails at once, again and again, while there is no file descriptor or no memory.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(50);

/// Of a request, on every listener, in bytes.
pub(super) const LARGEST_HEAD: usize = 64 << 10;

/// `purpose` and `flag` tell the reader of an error which listener failed, and how to move it.
pub(super) fn bind(address: SocketAddr, purpose: &str, flag: &str) -> Result<TcpListener, String> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Connections inherit these.
        keep_alive(&socket)?;
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().map_err(|error| {
        format!("cannot listen on {address} for {purpose}: {error}; choose another address with {flag}")
    })
}

/// Outlasts errors.
pub async fn next_connection(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    static FAILED: Throttle = Throttle::new();
    loop {
        match listener.accept().await {
            Ok(connection) => return connection,
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if let Some(suppressed) = FAILED.admit() {
                    tracing::error!(%error, suppressed, "cannot accept a connection");
                }
                sleep(PAUSE_AFTER_ERROR).await;
            }
        }
    }
}
