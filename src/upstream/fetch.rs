//! The gateway's own requests, each on a connection of its own: key sets and health checks.

use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, USER_AGENT};
use http::uri::Scheme;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::TokioIo;
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::timeout;

use super::Error;
use super::endpoint::{Connected, Endpoint};
use super::http2::LocalExecutor;
use crate::config::{Protocol, ServerUrl};

const TIME_LIMIT: Duration = Duration::from_secs(10);
const SIZE_LIMIT: usize = 1 << 20;

/// The body of a successful `GET`, bounded in time and size.
pub async fn fetch(url: &Uri) -> Result<Bytes, Error> {
    let authority = url.authority().ok_or("the URL names no host")?;
    let tls = url.scheme() == Some(&Scheme::HTTPS);
    let server = ServerUrl {
        tls,
        authority: authority.clone(),
        host: authority.host().trim_matches(['[', ']']).to_owned(),
        port: authority.port_u16().unwrap_or(if tls { 443 } else { 80 }),
    };
    let endpoint = spawn_blocking(|| Endpoint::new(server, None)).await?;
    let download = async {
        let response = get(&endpoint, Protocol::Auto, url.path_and_query().map_or("/", |path| path.as_str())).await?;
        if !response.status().is_success() {
            return Err(format!("the answer was {}", response.status()).into());
        }
        Ok(Limited::new(response.into_body(), SIZE_LIMIT).collect().await?.to_bytes())
    };
    timeout(TIME_LIMIT, download).await?
}

pub(super) async fn get(endpoint: &Endpoint, protocol: Protocol, path: &str) -> Result<Response<Incoming>, Error> {
    let request = Request::builder().header(USER_AGENT, concat!("penstock/", env!("CARGO_PKG_VERSION")));
    let nothing = Empty::<Bytes>::new();
    Ok(match endpoint.connect(protocol).await? {
        Connected::Http1(transport) => {
            let (mut sender, connection) = http1::handshake(TokioIo::new(transport)).await?;
            spawn_local(connection);
            sender.send_request(request.uri(path).header(HOST, endpoint.url.authority.as_str()).body(nothing)?).await?
        }
        Connected::Http2(transport) => {
            let (mut sender, connection) = http2::handshake(LocalExecutor, TokioIo::new(transport)).await?;
            spawn_local(connection);
            sender.send_request(request.uri(format!("{}{path}", endpoint.url)).body(nothing)?).await?
        }
    })
}
