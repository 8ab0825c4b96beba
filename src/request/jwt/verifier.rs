//! Checks a token's signature once, and its times on every use.

use std::fmt;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use arc_swap::ArcSwap;
use http::Uri;
use jsonwebtoken::{Algorithm, Validation};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use tokio::sync::Notify;

use super::{Claims, Keys, Rejection};

const CACHE_BYTES: u64 = 64 << 20;
const EXPECTED_TOKENS: usize = 16_384;

pub enum KeySource {
    Fixed(Keys),
    /// A JWKS document, which the gateway fetches and keeps fresh.
    Url(Uri),
}

pub struct Verifier {
    url: Option<Uri>,
    /// Empty: any.
    issuers: Vec<String>,
    /// Empty: any.
    audiences: Vec<String>,
    ring: ArcSwap<KeyRing>,
    unknown_key: Notify,
}

/// Keys and the tokens that they vouched for are replaced together, so no token outlives its key.
struct KeyRing {
    keys: Keys,
    verified: Cache<Box<[u8]>, Arc<Claims>, TokenWeight>,
}

impl KeyRing {
    fn new(keys: Keys) -> Arc<Self> {
        Arc::new(Self { keys, verified: Cache::with_weighter(EXPECTED_TOKENS, CACHE_BYTES, TokenWeight) })
    }
}

#[derive(Clone)]
struct TokenWeight;

impl Weighter<Box<[u8]>, Arc<Claims>> for TokenWeight {
    /// The token itself, and about four times as much for its parsed claims.
    fn weight(&self, token: &Box<[u8]>, _: &Arc<Claims>) -> u64 {
        5 * token.len() as u64
    }
}

impl Verifier {
    pub fn new(source: KeySource, issuers: Vec<String>, audiences: Vec<String>) -> Self {
        let (keys, url) = match source {
            KeySource::Fixed(keys) => (keys, None),
            KeySource::Url(url) => (Keys::default(), Some(url)),
        };
        Self { url, issuers, audiences, ring: ArcSwap::new(KeyRing::new(keys)), unknown_key: Notify::new() }
    }

    /// Where the keys are to be fetched from, if they are not fixed.
    pub fn url(&self) -> Option<&Uri> {
        self.url.as_ref()
    }

    pub fn keys(&self) -> Keys {
        self.ring.load().keys.clone()
    }

    pub fn set_keys(&self, keys: Keys) {
        self.ring.store(KeyRing::new(keys));
    }

    /// Ends when a token has asked for a key that is not here.
    pub async fn unknown_key_seen(&self) {
        self.unknown_key.notified().await;
    }

    /// The token's claims, if it holds right now.
    pub(in crate::request) fn claims(&self, token: &[u8]) -> Result<Arc<Claims>, Rejection> {
        let ring = self.ring.load();
        let claims = match ring.verified.get(token) {
            Some(claims) => claims,
            None => {
                let claims = Arc::new(self.verify(token, &ring.keys)?);
                ring.verified.insert(token.into(), Arc::clone(&claims));
                claims
            }
        };
        let now = UNIX_EPOCH.elapsed().map_err(|_| Rejection::Early)?;
        claims.hold_at(now.as_secs_f64())?;
        Ok(claims)
    }

    fn verify(&self, token: &[u8], keys: &Keys) -> Result<Claims, Rejection> {
        // We know no extension, so a token that insists on one is not understood.
        let header = jsonwebtoken::decode_header(token).ok().filter(|header| header.crit.is_none());
        let header = header.ok_or(Rejection::Unreadable)?;
        let (validation, mut rejection) = (self.validation(header.alg), Rejection::NoKey);
        for key in keys.candidates(&header) {
            match jsonwebtoken::decode(token, key, &validation) {
                Ok(token) => return Claims::new(token.claims).ok_or(Rejection::Unreadable),
                Err(error) => rejection = rejection.max(error.into()),
            }
        }
        if rejection == Rejection::NoKey {
            self.unknown_key.notify_one();
        }
        Err(rejection)
    }

    fn validation(&self, algorithm: Algorithm) -> Validation {
        let mut validation = Validation::new(algorithm);
        // Times are judged by `Claims`, so that cached tokens are held to them too.
        validation.validate_exp = false;
        validation.required_spec_claims.clear();
        validation.validate_aud = !self.audiences.is_empty();
        if !self.audiences.is_empty() {
            validation.set_audience(&self.audiences);
            validation.required_spec_claims.insert("aud".to_owned());
        }
        if !self.issuers.is_empty() {
            validation.set_issuer(&self.issuers);
            validation.required_spec_claims.insert("iss".to_owned());
        }
        validation
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Verifier");
        fields.field("issuers", &self.issuers).field("audiences", &self.audiences).finish_non_exhaustive()
    }
}
