//! Reads `identity`.

use std::sync::Arc;

use super::{NamedFiles, secret};
use crate::config::diagnostics::quoted;
use crate::config::yaml::{Entry, Record};
use crate::config::{Flaw, Secret, notation};
use crate::request::{Field, Identity, KeySource, Keys, Redaction, Verifier};

const FIELDS: [&str; 7] =
    ["trusted_proxies", "client_ip_header", "proxy_protocol", "ipv6_prefix", "user", "jwt", "redact"];
const KEY_SOURCES: [&str; 3] = ["jwks", "public_key", "secret"];

/// The identity of a gateway that has no file, but may have a secret from the environment.
pub fn with_secret_alone(jwt_secret: Option<&Secret>) -> Identity {
    match jwt_secret.and_then(keys_of) {
        Some(keys) => {
            let jwt = Some(Arc::new(Verifier::new(keys, Vec::new(), Vec::new())));
            Identity { jwt, user: subject(), ..Identity::default() }
        }
        None => Identity::default(),
    }
}

fn subject() -> Field {
    Field::Claim("sub".into())
}

fn keys_of(secret: &Secret) -> Option<KeySource> {
    Keys::from_secret(secret.expose().as_bytes()).ok().map(KeySource::Fixed)
}

pub fn read(entry: Entry, identity: &mut Identity, jwt_secret: Option<&Secret>, files: &mut NamedFiles) -> Option<()> {
    let section = entry.section(&FIELDS)?;
    let proxies =
        section.get("trusted_proxies").map_or(Some(Vec::new()), |it| it.each(|it| it.parse(notation::network)));
    section.update("proxy_protocol", &mut identity.proxy_protocol, |entry| match entry.boolean()? {
        true if proxies.as_ref().is_some_and(Vec::is_empty) => {
            entry.fail("proxy_protocol is accepted only from trusted proxies", "list them in trusted_proxies")
        }
        enabled => Some(enabled),
    });
    identity.trusted_proxies = proxies.into_iter().flatten().collect();
    section.update("client_ip_header", &mut identity.client_ip_header, |entry| entry.parse(notation::header_name));
    section.update("ipv6_prefix", &mut identity.ipv6_prefix, |entry| entry.number(1..=128));

    let jwt = section.read("jwt", |entry| entry.section(&["jwks", "public_key", "secret", "issuer", "audience"]));
    if let Some(jwt) = &jwt {
        identity.jwt = verifier(jwt, jwt_secret, files).map(Arc::new);
        identity.user = subject();
    }
    let has_claims = jwt.is_some() || jwt_secret.is_some();
    section.update("user", &mut identity.user, |entry| entry.parse(|text| user_field(text, has_claims)));
    let redacted = section.read("redact", |list| list.each(|entry| entry.parse(notation::field)));
    identity.redaction = Redaction::new(redacted.unwrap_or_default(), &identity.user);
    Some(())
}

fn user_field(text: &str, has_claims: bool) -> Result<Field, Flaw> {
    let unusable = |fix| Err(Flaw::new(format!("unusable field {}", quoted(text)), fix));
    match notation::field(text)? {
        Field::User | Field::Param(_) => unusable("name where the user comes from, as in header.x-user-id"),
        Field::Claim(_) if !has_claims => unusable("claims need identity.jwt, or PENSTOCK_JWT_SECRET"),
        field => Ok(field),
    }
}

fn verifier(jwt: &Record, jwt_secret: Option<&Secret>, files: &mut NamedFiles) -> Option<Verifier> {
    let accepted = |name| jwt.read(name, |list| list.one_or_more(|entry| entry.text().map(str::to_owned)));
    let (issuers, audiences) = (accepted("issuer").unwrap_or_default(), accepted("audience").unwrap_or_default());
    let mut given = KEY_SOURCES.iter().filter_map(|name| jwt.get(name));
    let from_file = given.next().map(|entry| key_source(entry, files));
    for extra in given {
        extra.reject(format!("{} is a second source of keys", extra.name), "keep one of jwks, public_key and secret");
    }
    let source = match (jwt_secret, from_file) {
        (Some(secret), _) => keys_of(secret),
        (None, Some(source)) => source,
        (None, None) => jwt.lacks("a source of keys", "add jwks, public_key or secret, or set PENSTOCK_JWT_SECRET"),
    };
    Some(Verifier::new(source?, issuers, audiences))
}

fn key_source(entry: Entry, files: &mut NamedFiles) -> Option<KeySource> {
    let text = entry.text()?;
    match entry.name {
        "secret" => keys_of(&secret(entry, "PENSTOCK_JWT_SECRET")?),
        "jwks" if text.contains("://") => entry.parse(notation::web_url).map(|(url, _)| KeySource::Url(url)),
        "jwks" => files.read(entry, |json| Keys::from_jwks(json.as_bytes())).map(KeySource::Fixed),
        _ if text.contains("-----BEGIN") => {
            entry.conceal();
            entry
                .parse(|pem| Keys::from_pem(pem).map_err(|fault| Flaw::new("invalid key", fault)))
                .map(KeySource::Fixed)
        }
        _ => files.read(entry, Keys::from_pem).map(KeySource::Fixed),
    }
}
