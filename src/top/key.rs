//! How a request's address, user and path become keys, and how keys are shown.

use super::By;
use crate::request::{Facts, Field, fingerprint};

/// Longer keys are cut, and counted together with all that start the same.
pub(super) const MAX_KEY: usize = 120;

/// Secrets are redacted before they are counted, so none reaches Redis or the admin API.
pub(super) fn each_key(facts: &Facts, mut take: impl FnMut(By, &[u8])) {
    let mut offer = |by, field: &Field, key: &[u8]| {
        if facts.identity().redaction.hides(field) {
            take(by, fingerprint(key).as_bytes());
        } else {
            take(by, key.get(..MAX_KEY).unwrap_or(key));
        }
    };
    offer(By::Ip, &Field::Ip, facts.ip_key().as_bytes());
    offer(By::Path, &Field::Path, facts.path().as_bytes());
    if let Some(user) = facts.user() {
        offer(By::User, &Field::User, &user);
    }
}

pub(super) fn show(key: &[u8]) -> String {
    let ellipsis = if key.len() == MAX_KEY { "…" } else { "" };
    format!("{}{ellipsis}", String::from_utf8_lossy(key))
}
