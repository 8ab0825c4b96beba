//! The servers behind the gateway: which one gets a request, over which connection, and whether it is well.

mod download;
mod endpoint;
mod failure;
mod fetch;
mod group;
mod health;
mod http1;
mod http2;
mod patience;
mod pool;
mod relay;
mod send;
mod spare;
mod tcp;
mod upload;

pub use download::Download;
pub use endpoint::{Stream, Transport};
pub use failure::{Error, Failure};
pub use fetch::fetch;
pub use group::Upstream;
pub use pool::Pool;
pub use tcp::Tcp;
pub use upload::{Progress, STALL_LIMIT, Upload};
