//! Keeps a model provider's key out of the answers that clients get.

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue};
use memchr::memmem;

use crate::body::{self, Limits};
use crate::config::{ServerSettings, UpstreamSettings};
use crate::models::{ApiError, Provider};
use crate::policy::request::sounds_secret;

/// Anything shorter is no provider's key, and would be found in innocent text.
pub(super) const SHORTEST_KEY: usize = 8;

/// Whether the gateway sends a key of its own to any of a model API's servers.
pub(super) fn has_any(upstream: &UpstreamSettings) -> bool {
    upstream.model_api.is_some() && upstream.servers.iter().any(|server| is_own(upstream, server))
}

pub(super) fn is_own(upstream: &UpstreamSettings, server: &ServerSettings) -> bool {
    server.has_key || keys(upstream.set_headers.fixed().chain(server.set_headers.fixed())).next().is_some()
}

/// Each without a prefix such as `Bearer `.
fn keys(headers: impl Iterator<Item = (HeaderName, HeaderValue)>) -> impl Iterator<Item = Vec<u8>> {
    let secrets = headers.filter(|(name, _)| sounds_secret(name.as_str()));
    secrets.map(|(_, value)| without_scheme(value.as_bytes()).to_vec()).filter(|key| key.len() >= SHORTEST_KEY)
}

pub(super) fn without_scheme(credentials: &[u8]) -> &[u8] {
    credentials.rsplit(|&byte| byte == b' ').next().unwrap_or_default()
}

/// Takes the place of an error that rejects a server's key, since providers quote a part of that key.
pub(super) fn rejection(provider: &dyn Provider, head: &mut Parts) -> Bytes {
    let message = "The provider has rejected the gateway's own key. Yours is not at fault.";
    head.headers.clear();
    ApiError { status: head.status, message, retry: None, by_tokens: false }.document(provider, &mut head.headers)
}

/// Replaces an upstream's keys with asterisks. Some providers quote a key in an error, even in the middle of a stream.
pub(super) struct KeyMask {
    keys: Vec<Vec<u8>>,
    /// The end of a stream's last part, which may be the start of a key.
    held_back: Bytes,
}

impl KeyMask {
    pub fn of(upstream: &UpstreamSettings) -> Self {
        let set_headers = upstream.model_api.iter().flat_map(|_| upstream.all_set_headers());
        Self { keys: keys(set_headers.flat_map(|headers| headers.fixed())).collect(), held_back: Bytes::new() }
    }

    /// The length stays the same.
    pub fn apply(&self, data: Bytes) -> Bytes {
        if !self.is_needed_for(&data) {
            return data;
        }
        let mut hidden = data.to_vec();
        for key in &self.keys {
            memmem::find_iter(&data, key).for_each(|at| hidden[at..at + key.len()].fill(b'*'));
        }
        hidden.into()
    }

    /// As [`Self::apply`], for a stream, in which a key may span two parts.
    pub fn apply_to_part(&mut self, part: Bytes, is_last: bool) -> Bytes {
        let joined = self.take_held_back().map(|start| Bytes::from([&start[..], &part].concat()));
        let mut part = self.apply(joined.unwrap_or(part));
        let starts = self.keys.iter().flat_map(|key| (1..key.len()).map(|length| &key[..length]));
        if let Some(length) = starts.filter(|start| !is_last && part.ends_with(start)).map(<[u8]>::len).max() {
            self.held_back = part.split_off(part.len() - length);
        }
        part
    }

    pub fn take_held_back(&mut self) -> Option<Bytes> {
        (!self.held_back.is_empty()).then(|| std::mem::take(&mut self.held_back))
    }

    /// The body may be compressed.
    pub fn apply_to_error(&self, headers: &mut HeaderMap, error: Bytes, longest: usize) -> Bytes {
        let quoting = headers.values_mut().filter(|value| self.is_needed_for(value.as_bytes()));
        quoting.for_each(|value| *value = HeaderValue::from_static("*"));
        match body::decode(headers, &error, Limits { each: longest, total: usize::MAX }) {
            Ok(content) if self.is_needed_for(&content) => {
                headers.remove(CONTENT_ENCODING);
                headers.insert(CONTENT_LENGTH, content.len().into());
                self.apply(content)
            }
            _ => error,
        }
    }

    fn is_needed_for(&self, data: &[u8]) -> bool {
        self.keys.iter().any(|key| memmem::find(data, key).is_some())
    }
}
