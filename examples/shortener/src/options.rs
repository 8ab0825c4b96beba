//! The command line.

use std::net::SocketAddr;

use clap::{Parser, value_parser};
use url::Url;

/// A link shortener.
#[derive(Parser)]
pub struct Options {
    /// Where to accept requests
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    pub listen: SocketAddr,

    /// The Redis that keeps the links
    #[arg(long, value_name = "URL", default_value = "redis://127.0.0.1:6379")]
    pub redis: String,

    /// What short links start with
    #[arg(long, value_name = "URL", default_value = "http://localhost:8080")]
    pub public_url: Url,

    /// This instance's data centre, 0 to 31
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u8).range(..32))]
    pub data_centre: u8,

    /// This instance's number in its data centre, 0 to 31
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u8).range(..32))]
    pub machine: u8,

    /// Redirect with 301, which browsers remember, instead of 302
    #[arg(long)]
    pub permanent: bool,

    /// How many links to cache in each direction
    #[arg(long, value_name = "LINKS", default_value_t = 100_000)]
    pub cache: usize,
}
