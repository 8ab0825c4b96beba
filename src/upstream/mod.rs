//! The servers behind the gateway: which one gets a request and when, over which connection, and whether it is well.

mod attempt;
mod capacity;
mod connections;
mod download;
mod endpoint;
mod failure;
mod fd_permit;
mod forward;
mod group;
mod head;
mod health;
mod http1;
mod http2;
mod pool;
mod prefix;
mod private;
mod report;
mod server;
mod turn;
mod upload;

pub use self::upload::{Progress, STALL_TIMEOUT, Upload};
pub use capacity::{
    Affinity, Bid, Claim, ClientKey, Entry, Gate, Grant, Outcome, Peers, QuotaReading, QuotaUnit, Report, ServerSet,
    Slot, TokenCount, Waiting,
};
pub use download::Download;
pub use endpoint::Transport;
pub use failure::{Error, UpstreamError};
pub use fd_permit::FdPermit;
pub use forward::{Outgoing, SendError};
pub use group::Upstream;
pub use head::RequestHead;
pub use pool::Pool;
pub use prefix::replace_path;
pub use private::PrivateConnections;
pub use report::UpstreamReport;
pub use server::Server;
