//! The checked configuration, with every file that it names already read.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http::HeaderValue;
use http::uri::{Authority, PathAndQuery};
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;

use crate::request::Identity;
use crate::rules::Condition;
use crate::store::StoreSettings;

#[derive(Clone, Debug)]
pub struct Settings {
    pub listen: SocketAddr,
    /// A chain and the key that fits it. Absent: plain HTTP.
    pub tls: Option<Arc<CertifiedKey>>,
    pub admin: AdminSettings,
    pub workers: usize,
    pub max_connections: usize,
    pub max_requests: usize,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    /// Their names are unique.
    pub upstreams: Vec<UpstreamSettings>,
    pub store: StoreSettings,
    pub identity: Identity,
    pub headers: LimitHeaders,
    pub cors: Option<Cors>,
    pub log: LogSettings,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::UNSPECIFIED, 8080).into(),
            tls: None,
            admin: AdminSettings { listen: (Ipv4Addr::LOCALHOST, 9280).into(), token: None },
            workers: thread::available_parallelism().map_or(1, NonZeroUsize::get),
            max_connections: 50_000,
            max_requests: 100_000,
            shutdown_delay: Duration::ZERO,
            shutdown_timeout: Duration::from_secs(25),
            upstreams: Vec::new(),
            store: StoreSettings::default(),
            identity: Identity::default(),
            headers: LimitHeaders { x_ratelimit: true, ietf: false },
            cors: None,
            log: LogSettings::default(),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminSettings {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
}

/// Text that `Debug` does not show. Never empty.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: String) -> Option<Self> {
        (!text.is_empty()).then_some(Self(text))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    pub name: String,
    pub condition: Condition,
    /// At least one.
    pub servers: Vec<ServerUrl>,
    pub protocol: Protocol,
    pub host_header: HostHeader,
    /// The roots that the servers' certificates must lead to. Absent: the system's.
    pub ca: Option<Vec<CertificateDer<'static>>>,
    pub health: Option<HealthCheck>,
    pub timeouts: Timeouts,
}

impl UpstreamSettings {
    /// An upstream that takes every request.
    pub fn new(name: &str, servers: Vec<ServerUrl>) -> Self {
        Self {
            name: name.to_owned(),
            condition: Condition::always(),
            servers,
            protocol: Protocol::Auto,
            host_header: HostHeader::Client,
            ca: None,
            health: None,
            timeouts: Timeouts { connect: Duration::from_secs(5), response: Duration::from_secs(60) },
        }
    }
}

/// `http://host:port` or `https://host:port`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ServerUrl {
    pub tls: bool,
    /// As written: what `host_header: server` sends.
    pub authority: Authority,
    /// A name or an address, without brackets.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", if self.tls { "https" } else { "http" }, self.authority)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// ALPN over TLS, else HTTP/1.1.
    Auto,
    Http1,
    Http2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostHeader {
    Client,
    Server,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub path: PathAndQuery,
    pub every: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub connect: Duration,
    /// From the request's end to the response's head.
    pub response: Duration,
}

/// Which families of limit headers answers carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitHeaders {
    pub x_ratelimit: bool,
    pub ietf: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cors {
    /// In lower case; `*` is any origin, and never comes with `credentials`.
    pub origins: Vec<String>,
    pub credentials: bool,
}

impl Cors {
    pub fn allows(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogSettings {
    pub format: LogFormat,
    pub access: Option<AccessLogTarget>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessLogTarget {
    Stdout,
    File(PathBuf),
}
