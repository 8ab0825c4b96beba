//! The gateway's own requests: key sets, account look-ups, webhooks and spans.
//!
//! A connection is driven by the runtime that opened it. So each thread keeps clients of its own, and no worker
//! depends on another. A thread that sends nothing has none.

use std::cell::RefCell;
use std::error::Error;
use std::iter;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, LOCATION};
use http::{HeaderMap, HeaderValue, Method, Response, Uri};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use reqwest::{Client, Request, Url, redirect};
use rustls::pki_types::CertificateDer;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::tls;

const MAX_REDIRECTS: usize = 5;
/// A client is replaced after this long, so that its connections follow a change in DNS.
const CLIENT_LIFETIME: Duration = Duration::from_secs(30);
/// For each server and thread. They draw on the few file descriptors that are not for clients or upstreams.
const IDLE_CONNECTIONS: usize = 8;

thread_local! {
    static CLIENTS: RefCell<Vec<KeptClient>> = const { RefCell::new(Vec::new()) };
}

struct KeptClient {
    route: Route,
    client: Client,
    made: Instant,
}

/// Requests that agree in this share a client.
#[derive(Clone, PartialEq)]
struct Route {
    ca: Option<Vec<CertificateDer<'static>>>,
    /// Whether the environment's proxy is ignored.
    direct: bool,
}

/// Sends requests within limits. Its errors never quote a URL, which may hold a secret.
#[derive(Clone, Copy)]
pub struct Fetcher<'a> {
    /// For all redirects and the last body together.
    pub time_limit: Duration,
    /// For the response's body, in bytes.
    pub size_limit: usize,
    /// Absent: the system's root certificates.
    pub ca: Option<&'a [CertificateDer<'static>]>,
}

impl Default for Fetcher<'_> {
    fn default() -> Self {
        Self { time_limit: Duration::from_secs(10), size_limit: 1 << 20, ca: None }
    }
}

impl Fetcher<'_> {
    /// The body of a successful `GET`. It follows redirects, and so takes no headers that could be led astray.
    pub async fn get(self, url: &Uri) -> Result<Bytes, String> {
        self.in_time(async {
            let mut url = parsed(url)?;
            for _ in 0..=MAX_REDIRECTS {
                let response = self.send(request(Method::GET, url.clone())).await?;
                match (response.status().as_u16(), response.headers().get(LOCATION)) {
                    (301..=303 | 307 | 308, Some(location)) => url = redirected(&url, location)?,
                    _ => return successful(self.read(response).await?),
                }
            }
            Err(format!("more than {MAX_REDIRECTS} redirects"))
        })
        .await
    }

    /// Gives the response, whatever its status. It follows no redirect, since the headers may hold credentials.
    pub async fn post(
        self,
        url: &Uri,
        content_type: &'static str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<Response<Bytes>, String> {
        let mut request = request(Method::POST, parsed(url)?);
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        request.headers_mut().extend(headers);
        *request.body_mut() = Some(body.into());
        self.in_time(async { self.read(self.send(request).await?).await }).await
    }

    /// As [`Self::post`], where only success matters.
    pub async fn deliver(
        self,
        url: &Uri,
        content_type: &'static str,
        headers: HeaderMap,
        body: Bytes,
    ) -> Result<(), String> {
        successful(self.post(url, content_type, headers, body).await?).map(drop)
    }

    async fn in_time<T>(self, work: impl Future<Output = Result<T, String>>) -> Result<T, String> {
        timeout(self.time_limit, work).await.unwrap_or_else(|_| {
            // An HTTP/2 connection that has gone silent would be used again and again.
            CLIENTS.with_borrow_mut(|kept| kept.retain(|it| it.route.ca.as_deref() != self.ca));
            Err(format!("no whole answer within {:?}", self.time_limit))
        })
    }

    async fn send(self, request: Request) -> Result<reqwest::Response, String> {
        let client = client(Route { ca: self.ca.map(<[_]>::to_vec), direct: is_loopback(request.url()) }).await?;
        let again = request.try_clone();
        match (client.execute(request).await, again) {
            // A server may close a kept connection just as it is used. Each of our requests bears repeating.
            (Err(error), Some(again)) if error.is_request() && !error.is_connect() => client.execute(again).await,
            (outcome, _) => outcome,
        }
        .map_err(|error| causes(&error))
    }

    async fn read(self, response: reqwest::Response) -> Result<Response<Bytes>, String> {
        let (head, body) = Response::from(response).into_parts();
        match Limited::new(body, self.size_limit).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => {
                Err(format!("the answer is over the length limit of {} bytes", self.size_limit))
            }
            Err(error) => Err(causes(&*error)),
        }
    }
}

async fn client(route: Route) -> Result<Client, String> {
    let find = |kept: &mut Vec<KeptClient>| {
        kept.retain(|it| it.made.elapsed() < CLIENT_LIFETIME);
        kept.iter().find(|it| it.route == route).map(|it| it.client.clone())
    };
    if let Some(client) = CLIENTS.with_borrow_mut(find) {
        return Ok(client);
    }
    let ca = route.ca.clone();
    // This may read the system's root certificates from disk.
    let roots = spawn_blocking(move || tls::roots(ca.as_deref())).await.map_err(|error| error.to_string())?;
    CLIENTS.with_borrow_mut(|kept| {
        // Another request may have made it meanwhile.
        if let Some(client) = find(kept) {
            return Ok(client);
        }
        let client = new_client(roots, route.direct).map_err(|error| causes(&error))?;
        kept.push(KeptClient { route: route.clone(), client: client.clone(), made: Instant::now() });
        Ok(client)
    })
}

/// As a `User-Agent`.
pub const OWN_NAME: HeaderValue = HeaderValue::from_static(concat!("penstock/", env!("CARGO_PKG_VERSION")));

fn new_client(roots: tls::Roots, direct: bool) -> reqwest::Result<Client> {
    let mut tls = Arc::unwrap_or_clone(tls::trusting(roots));
    tls.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    let builder = Client::builder()
        .tls_backend_preconfigured(tls)
        .user_agent(OWN_NAME)
        .redirect(redirect::Policy::none())
        .pool_idle_timeout(CLIENT_LIFETIME)
        .pool_max_idle_per_host(IDLE_CONNECTIONS);
    if direct { builder.no_proxy() } else { builder }.build()
}

/// A proxy would take such a host for itself, and be handed what was meant to stay on this machine.
fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']).trim_end_matches('.');
    host.rsplit('.').next() == Some("localhost") || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

fn parsed(url: &Uri) -> Result<Url, String> {
    url.to_string().parse().map_err(|error| format!("the URL is invalid: {error}"))
}

/// A name and password in the URL are not sent.
fn request(method: Method, mut url: Url) -> Request {
    _ = (url.set_username(""), url.set_password(None));
    Request::new(method, url)
}

fn redirected(from: &Url, location: &HeaderValue) -> Result<Url, String> {
    let to = location.to_str().ok().and_then(|it| from.join(it).ok()).ok_or("a redirect leads to an invalid URL")?;
    match (from.scheme(), to.scheme()) {
        (_, "https") | ("http", "http") => Ok(to),
        (_, "http") => Err("refused a redirect from https to http".to_owned()),
        _ => Err("a redirect leads to a URL that is neither http nor https".to_owned()),
    }
}

fn successful(response: Response<Bytes>) -> Result<Bytes, String> {
    match response.status() {
        status if status.is_success() => Ok(response.into_body()),
        status => Err(format!("the answer was {status}")),
    }
}

/// Leaves out the library's own message, which quotes the URL.
fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = iter::successors(Some(error), |&error| error.source()).filter(|error| !error.is::<reqwest::Error>());
    let causes: Vec<_> = chain.map(ToString::to_string).collect();
    if causes.is_empty() { "the request failed".to_owned() } else { causes.join(": ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_may_be_relative_but_may_not_give_up_tls() {
        let follow =
            |location| redirected(&"https://a.test/x/y?z".parse().unwrap(), &HeaderValue::from_static(location));
        for (location, url) in [
            ("https://b.test/k", "https://b.test/k"),
            ("//b.test/k", "https://b.test/k"),
            ("/k?u=http://c.test", "https://a.test/k?u=http://c.test"),
            ("k", "https://a.test/x/k"),
            ("?k", "https://a.test/x/y?k"),
        ] {
            assert_eq!(follow(location).unwrap().as_str(), url);
        }
        assert!(follow("http://a.test/").is_err() && follow("ftp://a.test/").is_err());
    }

    #[test]
    fn loopback_is_known_in_each_spelling() {
        let is_local = |host: &str| is_loopback(&format!("http://{host}:1/").parse().unwrap());
        assert!(
            ["LOCALHOST", "localhost.", "a.localhost", "127.0.0.2", "[::1]", "[::ffff:127.0.0.1]"]
                .into_iter()
                .all(is_local)
        );
        assert!(!["localhost.test", "notlocalhost", "192.0.2.1"].into_iter().any(is_local));
    }
}
