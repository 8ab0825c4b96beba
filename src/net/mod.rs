//! The network, below anything that knows of rules: TCP streams that gather their small writes, TLS in both roles,
//! and the HTTP client for the gateway's own requests. Requests that are forwarded go through `upstream` instead.

mod fetch;
mod tcp;
pub mod tls;

pub use self::fetch::{Fetcher, OWN_NAME};
pub use self::tcp::{Tcp, keep_alive};
