//! The headers that are about a hop and not about the message.
//!
//! Rules and the next hop must read a message alike, and the upstream must learn whom a request came from.

use std::net::IpAddr;
use std::sync::Once;

use http::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, EXPECT, FORWARDED, HOST, PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE,
    TRANSFER_ENCODING, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Version};
use smallvec::SmallVec;

use crate::doors::connection::ClientConnection;
use crate::policy::request::{Identity, read_alike};
use crate::upstream::RequestHead;

/// hyper holds HTTP/1.1 to this itself.
const MOST_HEADERS: usize = 100;

type Names = SmallVec<[HeaderName; 4]>;

/// Why a request that could be parsed can't be forwarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum InvalidRequest {
    #[error("This gateway does not open tunnels with CONNECT.")]
    Connect,
    #[error("The request must have one valid Host header.")]
    Host,
    #[error("The request's target must be a path or an absolute URL.")]
    Target,
    #[error("No transfer coding but chunked is supported.")]
    TransferCoding,
    #[error("The request has more than {MOST_HEADERS} headers.")]
    TooManyHeaders,
}

impl InvalidRequest {
    /// For the tools that take a request through the rules without sending it.
    pub fn as_prediction(self) -> String {
        format!("the gateway would answer {} before any rule", self.status().as_u16())
    }

    pub fn status(self) -> StatusCode {
        match self {
            Self::Connect => StatusCode::METHOD_NOT_ALLOWED,
            Self::TooManyHeaders => StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
            Self::Host | Self::Target | Self::TransferCoding => StatusCode::BAD_REQUEST,
        }
    }
}

/// Afterwards the target is in origin form, and the headers are those that the upstream will see, so that rules judge
/// nothing else. `Upgrade` is left only on a WebSocket handshake.
pub fn clean_request(head: &mut Parts, peer: IpAddr, identity: &Identity) -> Result<(), InvalidRequest> {
    if head.method == Method::CONNECT {
        return Err(InvalidRequest::Connect);
    }
    // Browsers send each cookie as a field of its own, so these count as one header.
    if head.version == Version::HTTP_2 && head.headers.get_all(COOKIE).iter().nth(1).is_some() {
        head.headers.insert(COOKIE, joined(head.headers.get_all(COOKIE).iter(), "; "));
    }
    if head.headers.len() > MOST_HEADERS {
        return Err(InvalidRequest::TooManyHeaders);
    }
    head.extensions.clear();
    normalize_host(head)?;
    merge_lengths(&mut head.headers);
    // hyper answers `Expect` itself, when the body is first asked for.
    let may_be_removed = |name: &&HeaderName| {
        is_hop_by_hop(name) || *name == EXPECT || forwarding_headers(identity).iter().any(|it| read_alike(it, name))
    };
    let candidates: Names = head.headers.keys().filter(may_be_removed).cloned().collect();
    if candidates.is_empty() { Ok(()) } else { strip_request(head, candidates, peer, identity) }
}

pub fn clean_response(headers: &mut HeaderMap) {
    let mut to_remove: Names = headers.keys().filter(|name| is_hop_by_hop(name)).cloned().collect();
    to_remove.extend(named_by_connection(headers));
    for name in to_remove {
        headers.remove(name);
    }
    merge_lengths(headers);
}

/// Only `chunked` is undone. A body with another coding would go on without its label.
pub fn has_unknown_coding(headers: &HeaderMap) -> bool {
    let mut codings = tokens(headers, &TRANSFER_ENCODING);
    codings.next().is_some_and(|first| !first.eq_ignore_ascii_case(b"chunked") || codings.next().is_some())
}

pub fn is_websocket(headers: &HeaderMap) -> bool {
    lists(headers, &UPGRADE, "websocket")
}

pub fn mark_as_websocket(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}

/// Makes one value of a repeated `Content-Length` (RFC 9110, section 8.6). Values that differ are dropped; they get
/// this far only on a response without a body.
fn merge_lengths(headers: &mut HeaderMap) {
    let mut lengths = tokens(headers, &CONTENT_LENGTH);
    let (Some(first), Some(second)) = (lengths.next(), lengths.next()) else { return };
    let agreed = HeaderValue::from_bytes(first).ok().filter(|_| first == second && lengths.all(|it| it == first));
    drop(lengths);
    match agreed {
        Some(length) => headers.insert(CONTENT_LENGTH, length),
        None => headers.remove(CONTENT_LENGTH),
    };
}

/// Leaves the name of the host in `Host`, and nowhere else.
fn normalize_host(head: &mut Parts) -> Result<(), InvalidRequest> {
    let mut hosts = head.headers.get_all(HOST).iter();
    let (host, repeated) = (hosts.next(), hosts.next().is_some());
    if repeated || (host.is_none() && head.version == Version::HTTP_11) {
        return Err(InvalidRequest::Host);
    }
    let valid = match head.uri.authority() {
        None => host.map_or(head.version == Version::HTTP_10, |host| is_host(host.as_bytes())),
        Some(authority) => {
            let host = HeaderValue::from_str(authority.as_str()).map_err(|_| InvalidRequest::Host)?;
            let target = head.uri.path_and_query().ok_or(InvalidRequest::Target)?;
            // Parsed anew, since `http://host?query` has an empty path that only prints as `/`.
            head.uri = if target.as_str().starts_with('?') {
                target.to_string().parse().map_err(|_| InvalidRequest::Target)?
            } else {
                target.clone().into()
            };
            let valid = is_host(host.as_bytes());
            head.headers.insert(HOST, host);
            valid
        }
    };
    valid.then_some(()).ok_or(InvalidRequest::Host)
}

/// A name or an address, and perhaps a port. Anything else might be read one way here and another way upstream.
fn is_host(text: &[u8]) -> bool {
    let (name, port) = match text.iter().rposition(|&byte| byte == b':' || byte == b']') {
        Some(colon) if text[colon] == b':' => (&text[..colon], &text[colon + 1..]),
        _ => (text, &[][..]),
    };
    let valid_name = match name {
        [] => false,
        [b'[', address @ .., b']'] => address.iter().all(|&byte| byte.is_ascii_hexdigit() || b":.".contains(&byte)),
        _ => name.iter().all(|&byte| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_' | b'~')),
    };
    valid_name && port.iter().all(u8::is_ascii_digit)
}

fn strip_request(
    head: &mut Parts,
    mut to_remove: Names,
    peer: IpAddr,
    identity: &Identity,
) -> Result<(), InvalidRequest> {
    let headers = &mut head.headers;
    if has_unknown_coding(headers) {
        return Err(InvalidRequest::TransferCoding);
    }
    let takes_trailers = lists(headers, &TE, "trailers");
    let websocket = is_websocket(headers)
        && lists(headers, &CONNECTION, "upgrade")
        && (head.version, &head.method) == (Version::HTTP_11, &Method::GET);

    to_remove.extend(named_by_connection(headers));
    let trusted = identity.trusts(peer);
    for name in to_remove.into_iter().filter(|name| !(trusted && forwarding_headers(identity).contains(&name))) {
        headers.remove(name);
    }

    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if websocket {
        mark_as_websocket(headers);
    }
    Ok(())
}

/// Call it before the request is cleaned.
pub fn warn_of_overlooked_proxy(headers: &HeaderMap, peer: IpAddr, identity: &Identity) {
    static WARNING: Once = Once::new();
    if WARNING.is_completed() || !identity.overlooks_proxy(peer, headers) {
        return;
    }
    let header = &identity.client_ip_header;
    WARNING.call_once(|| {
        tracing::warn!(
            "{peer} sends {header}, which is ignored. If it is your load balancer, add it to identity.trusted_proxies: \
             until then all clients behind it share one counter"
        );
    });
}

fn is_hop_by_hop(name: &HeaderName) -> bool {
    matches!(*name, CONNECTION | TE | TRANSFER_ENCODING | UPGRADE | PROXY_AUTHENTICATE | PROXY_AUTHORIZATION)
        || matches!(name.as_str(), "keep-alive" | "proxy-connection" | "http2-settings")
}

/// `Connection` has no say over where a message goes or where it ends.
fn named_by_connection(headers: &HeaderMap) -> impl Iterator<Item = HeaderName> {
    let names = tokens(headers, &CONNECTION).filter(|token| !token.eq_ignore_ascii_case(b"keep-alive"));
    names.filter_map(|name| HeaderName::from_bytes(name).ok()).filter(|name| !matches!(*name, HOST | CONTENT_LENGTH))
}

fn lists(headers: &HeaderMap, name: &HeaderName, token: &str) -> bool {
    tokens(headers, name).any(|listed| listed.eq_ignore_ascii_case(token.as_bytes()))
}

fn tokens<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}

static FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
static PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
static FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");

/// Only a trusted proxy may send these, and nobody their other spellings, which that proxy may have let through.
fn forwarding_headers(identity: &Identity) -> [&HeaderName; 5] {
    [&FOR, &PROTO, &FORWARDED_HOST, &FORWARDED, &identity.client_ip_header]
}

/// Adds this hop. Whatever is there already came from a trusted proxy.
pub fn add_hop(head: &mut RequestHead, client: &ClientConnection) {
    let hops = match head.first(&FOR) {
        None => client.peer_text.clone(),
        Some(_) => joined(head.values(&FOR).filter(|line| !line.is_empty()).chain([&client.peer_text]), ", "),
    };
    head.set(FOR.clone(), hops);
    if head.first(&PROTO).is_none() {
        head.set(PROTO.clone(), HeaderValue::from_static(if client.tls { "https" } else { "http" }));
    }
    if let Some(host) = head.first(&HOST).filter(|_| head.first(&FORWARDED_HOST).is_none()) {
        head.set(FORWARDED_HOST.clone(), host.clone());
    }
}

fn joined<'a>(values: impl Iterator<Item = &'a HeaderValue>, separator: &str) -> HeaderValue {
    let mut line = SmallVec::<[u8; 128]>::new();
    for value in values {
        line.extend_from_slice(separator.as_bytes());
        line.extend_from_slice(value.as_bytes());
    }
    // Valid values make a valid line.
    HeaderValue::from_bytes(line.get(separator.len()..).unwrap_or_default()).unwrap_or(HeaderValue::from_static(""))
}
