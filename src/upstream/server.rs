//! One of an upstream's servers, as all workers share it.

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use xxhash_rust::xxh3::xxh3_64;

use super::endpoint::Endpoint;
use crate::config::{HostHeader, Protocol, ServerSettings, SetHeaders, UpstreamSettings};

pub struct Server {
    pub settings: ServerSettings,
    /// The same at every gateway, and for as long as its name is.
    pub id: u64,
    pub(super) endpoint: Endpoint,
    upstream: String,
    /// As it was when this server was added.
    pub(super) manner: Manner,
    pub(super) up: Arc<AtomicBool>,
    pub(super) monitored: AtomicBool,
}

/// What an upstream makes of a request on its way to any of its servers.
#[derive(PartialEq)]
pub(super) struct Manner(SetHeaders, Protocol, Vec<String>, HostHeader);

impl Manner {
    pub fn of(UpstreamSettings { set_headers, protocol, strip_prefix, host_header, .. }: &UpstreamSettings) -> Self {
        Self(set_headers.clone(), *protocol, strip_prefix.clone(), *host_header)
    }
}

impl Server {
    /// It has the health of the one among the `earlier` that was asked in the same way.
    pub(super) fn new(settings: &ServerSettings, upstream: &UpstreamSettings, earlier: &[Arc<Self>]) -> Self {
        let is_same = |ServerSettings { name, url, path, set_headers, .. }: &ServerSettings| {
            (name, url, path, set_headers) == (&settings.name, &settings.url, &settings.path, &settings.set_headers)
        };
        let same = earlier.iter().find(|server| is_same(&server.settings));
        Self {
            settings: settings.clone(),
            id: xxh3_64(settings.name.as_bytes()),
            endpoint: Endpoint::new(settings.url.clone(), upstream.ca.as_deref(), upstream.client_cert.clone()),
            upstream: upstream.name.clone(),
            manner: Manner::of(upstream),
            up: same.map_or_else(|| Arc::new(true.into()), |server| server.up.clone()),
            monitored: AtomicBool::new(false),
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.up.load(Relaxed)
    }

    /// Only a health check brings a server back, so clients can cause no more of these lines than there are checks.
    pub(super) fn mark_down(&self, cause: &dyn Display) {
        if self.up.swap(false, Relaxed) {
            tracing::warn!(upstream = self.upstream, server = %self.settings.name, %cause, "upstream server is down");
        }
    }

    pub(super) fn mark_up(&self) {
        if !self.up.swap(true, Relaxed) {
            tracing::info!(upstream = self.upstream, server = %self.settings.name, "upstream server is back");
        }
    }
}
