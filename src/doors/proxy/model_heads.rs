//! Keeps a caller's key and tricks from a model provider, and the provider's account from the caller.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use memchr::memmem;
use smallvec::SmallVec;

use super::provider_keys::{self, SHORTEST_KEY, without_scheme};
use crate::models::{describes_account, is_tampering_parameter, remove_tampering_headers};
use crate::pipeline::Passage;
use crate::policy::request::form_decoded;
use crate::upstream::RequestHead;

/// Where providers take a key from a query.
const KEY_PARAMETERS: [&str; 7] = ["key", "$key", "api_key", "api-key", "apikey", "access_token", "oauth_token"];

/// Where they take one from a header.
const KEY_HEADERS: [&str; 4] = ["authorization", "x-api-key", "api-key", "x-goog-api-key"];
/// They belong with the caller's key, and a provider refuses them beside another.
const ACCOUNT_HEADERS: [&str; 3] = ["openai-organization", "openai-project", "x-goog-user-project"];

/// Leaves out what a model API must not get.
pub(super) fn clean_request(passage: &Passage, head: &mut RequestHead) {
    let Some(upstream) = passage.upstream_settings().filter(|it| it.model_api.is_some()) else { return };
    let (is_metered, headers) = (passage.ending.usage.is_some(), head.headers_mut());
    remove_tampering_headers(headers, is_metered);
    if upstream.servers.iter().any(|server| server.has_key) {
        callers_headers(passage).into_iter().for_each(|name| _ = headers.remove(name));
    }
    if let Some(target) = clean_target(passage, is_metered) {
        head.target = Cow::Owned(target);
    }
}

/// Those that are made for a key, and any other that has the caller's in it.
fn callers_headers(passage: &Passage) -> Vec<HeaderName> {
    let headers = passage.facts.headers();
    let in_headers = KEY_HEADERS.iter().flat_map(|&name| headers.get_all(name)).map(|it| it.as_bytes().into());
    let credentials: SmallVec<[Cow<[u8]>; 2]> = in_headers.chain(account_keys(passage)).collect();
    let keys = || credentials.iter().map(|it| without_scheme(it));
    let has_key = |value: &HeaderValue| {
        let value = value.as_bytes();
        keys().any(|key| if key.len() < SHORTEST_KEY { value == key } else { memmem::find(value, key).is_some() })
    };
    let is_callers = |name: &str, value| {
        KEY_HEADERS.contains(&name)
            || ACCOUNT_HEADERS.contains(&name)
            || (!name.starts_with("content-") && has_key(value))
    };
    headers.iter().filter(|(name, value)| is_callers(name.as_str(), value)).map(|(name, _)| name.clone()).collect()
}

fn clean_target(passage: &Passage, is_metered: bool) -> Option<Uri> {
    let (path, query) = (passage.facts.uri().path(), passage.facts.uri().query()?);
    let is_unwanted = |pair: &str| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        let [name, value] = [name, value].map(|it| String::from_utf8_lossy(&form_decoded(it.as_bytes())).into_owned());
        let is_replaced_key = KEY_PARAMETERS.iter().any(|it| it.eq_ignore_ascii_case(&name)) && shares_key(passage);
        is_replaced_key || is_callers_key(&value, passage) || is_tampering_parameter(&name, &value, is_metered)
    };
    // Some servers end a parameter at a semicolon too.
    let kept = Vec::from_iter(query.split('&').filter(|pair| !is_unwanted(pair) && !pair.split(';').any(is_unwanted)))
        .join("&");
    let mark = if kept.is_empty() { "" } else { "?" };
    (kept.len() < query.len()).then(|| format!("{path}{mark}{kept}").parse().unwrap_or_default())
}

/// A provider's own limits say nothing to a caller that has others, or that shares the key.
pub(super) fn clean_response(passage: &Passage, headers: &mut HeaderMap) {
    if passage.provider().is_some() && (shares_key(passage) || passage.verdict.entries().next().is_some()) {
        let names: SmallVec<[_; 16]> = headers.keys().filter(|name| describes_account(name)).cloned().collect();
        names.into_iter().for_each(|name| _ = headers.remove(name));
    }
}

/// Whether the gateway sends a key of its own.
fn shares_key(passage: &Passage) -> bool {
    passage.upstream_settings().is_some_and(provider_keys::has_any)
}

fn is_callers_key(value: &str, passage: &Passage) -> bool {
    !value.is_empty() && account_keys(passage).any(|key| without_scheme(&key) == value.as_bytes())
}

/// The values by which the caller's account was found.
fn account_keys<'p>(Passage { settings, facts, .. }: &'p Passage) -> impl Iterator<Item = Cow<'p, [u8]>> {
    let fields = settings.accounts.iter().filter(|_| facts.account().is_some()).flat_map(|accounts| &accounts.key);
    fields.flat_map(|field| facts.values(field))
}
