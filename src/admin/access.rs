//! Who may use `/api`.

use std::net::{IpAddr, SocketAddr};

use http::StatusCode;
use http::header::{AUTHORIZATION, HOST};
use http::request::Parts;
use sha2::{Digest, Sha256};

use super::answer::Problem;
use crate::config::Secret;
use crate::request::{canonical_authorization, canonical_host};

pub fn check(request: &Parts, token: Option<&Secret>, bound: SocketAddr) -> Result<(), Problem> {
    match token {
        Some(token) if bears(request, token) => Ok(()),
        Some(_) => Err(Problem::unauthorized()),
        None if is_loopback(bound.ip()) && names_loopback(request) => Ok(()),
        None => Err(Problem::new(
            StatusCode::FORBIDDEN,
            "Without a token, the API answers only on a loopback listener and to a loopback Host. \
             Set PENSTOCK_ADMIN_TOKEN or admin.token.",
        )),
    }
}

/// Digests are compared, so the time that it takes tells nothing about the token.
fn bears(request: &Parts, token: &Secret) -> bool {
    let Some(value) = request.headers.get(AUTHORIZATION) else { return false };
    let value = canonical_authorization(value.as_bytes());
    value.strip_prefix(b"Bearer ").is_some_and(|given| Sha256::digest(given) == Sha256::digest(token.expose()))
}

/// A web page can point a name of its own at 127.0.0.1, but its requests then carry that name.
fn names_loopback(request: &Parts) -> bool {
    let named = request.uri.host().or_else(|| request.headers.get(HOST)?.to_str().ok());
    let host = canonical_host(named.unwrap_or_default());
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
}

fn is_loopback(address: IpAddr) -> bool {
    address.to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn without_a_token_only_a_loopback_listener_answers() {
        let (request, ()) = http::Request::get("/api/rules").header(HOST, "localhost").body(()).unwrap().into_parts();
        let answers = |bound: &str| check(&request, None, bound.parse().unwrap()).is_ok();
        assert_eq!(["127.0.0.1:1", "[::1]:1"].map(answers), [true; 2]);
        assert_eq!(["0.0.0.0:1", "[::]:1", "192.0.2.1:1"].map(answers), [false; 3]);
    }
}
