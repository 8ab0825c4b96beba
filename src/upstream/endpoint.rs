//! Opens connections to one server.

use std::sync::Arc;

use http::HeaderValue;
use rustls::ClientConfig;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::CertifiedKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::Error;
use crate::config::{Protocol, ServerUrl};
use crate::net::{Tcp, keep_alive, tls};

pub trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// A connection, with or without TLS.
pub type Transport = Box<dyn Stream>;

pub(super) enum Connected {
    Http1(Transport),
    Http2(Transport),
}

pub(super) struct Endpoint {
    pub url: ServerUrl,
    /// Its authority, as a header.
    pub host: HeaderValue,
    tls: Option<Arc<ClientConfig>>,
}

impl Endpoint {
    /// May read the system's root certificates from disk.
    pub fn new(url: ServerUrl, ca: Option<&[CertificateDer<'static>]>, client_cert: Option<Arc<CertifiedKey>>) -> Self {
        let host = HeaderValue::from_str(url.authority.as_str()).unwrap_or(HeaderValue::from_static(""));
        Self { host, tls: url.tls.then(|| tls::presenting(tls::roots(ca), client_cert)), url }
    }

    /// Looks the name up each time, which is how traffic follows a change in DNS.
    pub async fn connect(&self, protocol: Protocol) -> Result<Connected, Error> {
        let socket = TcpStream::connect((self.url.host.as_str(), self.url.port)).await?;
        socket.set_nodelay(true)?;
        keep_alive(&socket)?;
        let socket = Tcp::new(socket);
        let (transport, agreed_on_http2): (Transport, _) = match &self.tls {
            None => (Box::new(socket), false),
            Some(config) => {
                let name = ServerName::try_from(self.url.host.clone())?;
                let connector = TlsConnector::from(config.clone());
                let stream = connector.with_alpn(offers(protocol)).connect(name, socket).await?;
                let agreed = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                (Box::new(stream), agreed)
            }
        };
        let http2 = agreed_on_http2 || protocol == Protocol::Http2;
        Ok(if http2 { Connected::Http2(transport) } else { Connected::Http1(transport) })
    }
}

fn offers(protocol: Protocol) -> Vec<Vec<u8>> {
    match protocol {
        Protocol::Auto => vec![b"h2".into(), b"http/1.1".into()],
        Protocol::Http1 => vec![b"http/1.1".into()],
        Protocol::Http2 => vec![b"h2".into()],
    }
}
