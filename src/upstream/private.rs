//! Connections that serve one client alone.
//!
//! NTLM and Negotiate (RFC 4559) sign in a connection, not a request: the server takes whatever follows on it to come
//! from the same user. So once a client has sent such credentials to an upstream, its requests to that upstream use
//! connections of its own, to one server, until it disconnects.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use http::header::AUTHORIZATION;

use super::connections::Connections;
use super::server::Server;
use super::{RequestHead, Upstream};

/// How the names of such schemes begin. `Nego` covers `Negotiate` and `Nego2`.
const SCHEMES: [&[u8]; 3] = [b"ntlm", b"nego", b"kerberos"];

pub(super) fn signs_in_connection(head: &RequestHead) -> bool {
    head.values(&AUTHORIZATION).any(|credentials| {
        let credentials = credentials.as_bytes().trim_ascii_start();
        SCHEMES.iter().any(|scheme| credentials.get(..scheme.len()).is_some_and(|it| it.eq_ignore_ascii_case(scheme)))
    })
}

/// One client's own connections, with the server that it used last at the end.
#[derive(Default)]
pub struct PrivateConnections(RefCell<Vec<Rc<Connections>>>);

impl PrivateConnections {
    /// The ID of the server of `upstream` that the client has signed in to, unless that is down.
    pub fn preferred_in(&self, upstream: &Upstream) -> Option<u64> {
        self.server_in(upstream).filter(|server| server.is_up()).map(|server| server.id)
    }

    pub(super) fn server_in<'a>(&self, upstream: &'a Upstream) -> Option<&'a Arc<Server>> {
        let server_of = |own: &Rc<Connections>| upstream.servers.iter().find(|server| leads_to(own, server));
        self.0.borrow().iter().rev().find_map(server_of)
    }

    pub(super) fn to(&self, server: &Arc<Server>) -> Rc<Connections> {
        let mut all = self.0.borrow_mut();
        all.retain(|own| own.server.strong_count() > 0);
        let known = all.iter().position(|own| leads_to(own, server)).map(|index| all.remove(index));
        let connections = known.unwrap_or_else(|| Connections::new(server, true));
        all.push(connections.clone());
        connections
    }
}

fn leads_to(connections: &Connections, server: &Arc<Server>) -> bool {
    connections.server.as_ptr() == Arc::as_ptr(server)
}
