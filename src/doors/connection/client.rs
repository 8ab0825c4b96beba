//! What the requests on one connection have in common.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;

use http::header::CONNECTION;
use http::{HeaderMap, HeaderValue, Version};
use hyper::body::Incoming;

use super::{Socket, Tunnel};
use crate::policy::request::ClientCertificate;
use crate::upstream::{PrivateConnections, Progress, Upload};

pub struct ClientConnection {
    pub socket: Rc<Socket>,
    /// With the PROXY protocol, the address that its header gave.
    pub peer: IpAddr,
    pub peer_text: HeaderValue,
    pub tls: bool,
    /// Verified in the TLS handshake.
    pub certificate: Option<Box<ClientCertificate>>,
    pub private_connections: PrivateConnections,
    last_upload: RefCell<Option<Rc<Progress>>>,
    tunnel: Cell<Option<Box<Tunnel>>>,
}

impl ClientConnection {
    pub fn new(socket: Rc<Socket>, peer: IpAddr) -> Self {
        let peer = peer.to_canonical();
        let peer_text = HeaderValue::try_from(peer.to_string()).unwrap_or(HeaderValue::from_static("unknown"));
        Self {
            socket,
            peer,
            peer_text,
            tls: false,
            certificate: None,
            private_connections: PrivateConnections::default(),
            last_upload: RefCell::default(),
            tunnel: Cell::default(),
        }
    }

    pub fn upload(&self, body: Incoming) -> Upload {
        let upload = Upload::new(body);
        self.last_upload.replace(upload.progress());
        upload
    }

    /// Whether the body of its latest request may still be arriving.
    pub fn is_sending(&self) -> bool {
        self.last_upload.borrow().as_ref().is_some_and(|upload| !upload.is_complete())
    }

    /// The connection becomes this tunnel once the 101 is written.
    pub fn switch_to(&self, tunnel: Tunnel) {
        self.tunnel.set(Some(Box::new(tunnel)));
    }

    pub fn take_tunnel(&self) -> Option<Box<Tunnel>> {
        self.tunnel.take()
    }
}

/// Keeps a connection from counting as idle.
pub struct Busy(Rc<Socket>);

impl Busy {
    pub fn new(client: &ClientConnection) -> Self {
        client.socket.activity.request_began();
        Self(client.socket.clone())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.activity.request_ended();
    }
}

/// Has a response say that it is the last on its connection. HTTP/2 has no need of that.
pub fn close_after(response: &mut HeaderMap, version: Version) {
    if version != Version::HTTP_2 {
        response.insert(CONNECTION, HeaderValue::from_static("close"));
    }
}
