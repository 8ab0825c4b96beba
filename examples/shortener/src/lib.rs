//! A link shortener. It knows nothing of rate limits: the gateways in front of it do.

mod api;
mod id;
mod links;
mod options;
mod server;

pub use api::Shortener;
pub use options::Options;
pub use server::serve;
