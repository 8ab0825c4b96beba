//! Shares out the process's file descriptors.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::config::Settings;

/// Stands in for "unlimited".
const PLENTY: u64 = 1 << 24;

pub(super) struct Budget {
    /// For clients and upstreams together. The rest is kept for the admin listener, Redis, files and the runtimes.
    pub sockets: usize,
    /// For clients alone, so that some are always left to reach an upstream with.
    pub clients: usize,
}

impl Budget {
    /// Raises the soft limit as far as the hard one.
    pub fn claim(settings: &Settings) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        // If this is refused, the budget is made from the limit as it stands.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(PLENTY).min(PLENTY) as usize;
        let sockets = limit - (128 + 16 * settings.workers).min(limit / 2);
        let clients = sockets * 2 / 3;
        if clients < settings.max_connections {
            tracing::info!("max_connections is lowered to {clients}, to fit the limit of {limit} file descriptors");
        }
        Self { sockets, clients }
    }
}
