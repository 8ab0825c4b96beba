//! The head of a request that someone has only described.

use std::error::Error;

use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, Method, Request, Uri, Version};

/// What curl would send. Faults do not quote the URL, which may hold a secret.
pub fn request_head(method: Method, url: &str, mut headers: HeaderMap) -> Result<Parts, Box<dyn Error>> {
    let has_scheme = url.split_once("://").is_some_and(|(scheme, _)| !scheme.contains(['/', '?']));
    let url = if has_scheme || url.starts_with('/') { url.parse() } else { format!("http://{url}").parse::<Uri>() };
    let url = url.map_err(|fault| format!("invalid URL: {fault}; percent-encode spaces"))?;
    if let Some(host) = url.host() {
        headers.try_entry(HOST)?.or_try_insert(host.parse()?)?;
    }
    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
    // A bare path names no host, which only HTTP/1.0 allows.
    let version = if headers.contains_key(HOST) { Version::HTTP_11 } else { Version::HTTP_10 };
    let request = Request::builder().method(method).uri(format!("{}{query}", url.path())).version(version);
    let (mut head, ()) = request.body(())?.into_parts();
    head.headers = headers;
    Ok(head)
}
