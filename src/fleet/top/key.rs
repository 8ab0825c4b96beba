//! How a request's fields become keys, and how keys are shown.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smallvec::SmallVec;

use super::chart::Ranked;
use super::{By, Selection};
use crate::policy::ClientId;
use crate::policy::request::{Facts, Field, fingerprint};
use crate::policy::rules::{KeyPart, ShownKey};

/// Longer keys are cut, and counted together with all that start the same.
pub(super) const MAX_KEY: usize = 120;
/// The length of a client's ID as text. It leads each key of [`By::Key`].
const ID_LENGTH: usize = 32;
/// In a counter's key, these lead each part: a field's own value, or the address in place of that.
const OWN: char = '\x1f';
const STAND_IN: char = '\x1e';
/// Stands for all shadow rules together. No rule has this name.
pub(super) const ANY_SHADOW_RULE: &str = "";

/// Stands for a rule's name at the start of a key.
pub(super) type Tag = [u8; 8];

/// What a rule did in shadow is kept apart from what it does in earnest.
pub(super) fn tag(rule: &str, in_shadow: bool) -> Tag {
    xxhash_rust::xxh3::xxh3_64_with_seed(rule.as_bytes(), in_shadow.into()).to_be_bytes()
}

/// What all keys within `scope` start with, if anything.
pub(super) fn tag_of(scope: Selection) -> Option<Tag> {
    match scope {
        Selection::All | Selection::Limited => None,
        Selection::Shadowed => Some(tag(ANY_SHADOW_RULE, false)),
        Selection::RefusedBy(rule) | Selection::CountedBy(rule) => Some(tag(&rule.name, rule.shadow)),
    }
}

pub(super) fn tagged(tag: Tag, key: &[u8]) -> SmallVec<[u8; 128]> {
    let mut tagged = SmallVec::from_slice(&tag);
    tagged.extend_from_slice(key.get(..MAX_KEY - tag.len()).unwrap_or(key));
    tagged
}

/// Secrets are redacted before they are counted, so none reaches Redis or the admin API.
pub(super) fn each_key(facts: &Facts, mut take: impl FnMut(By, &[u8])) {
    let redaction = &facts.identity().redaction;
    let mut offer = |by, field: &Field, key: &[u8]| {
        if redaction.hides(field) {
            take(by, fingerprint(key).as_bytes());
        } else {
            take(by, key.get(..MAX_KEY).unwrap_or(key));
        }
    };
    if facts.has_address() {
        offer(By::Ip, &Field::Ip, facts.ip_key().as_bytes());
        // A range is kept as its leading bytes, so that no request pays for its text.
        match facts.ip() {
            IpAddr::V4(address) => offer(By::Range, &Field::Ip, &address.octets()[..3]),
            IpAddr::V6(address) => offer(By::Range, &Field::Ip, &address.octets()[..6]),
        }
    }
    if facts.has_head() {
        offer(By::Path, &Field::Path, facts.path().as_bytes());
    }
    if let Some(user) = facts.user() {
        offer(By::User, &Field::User, &user);
    }
    if let Some(account) = facts.account() {
        offer(By::Account, &Field::Account, account.id().as_bytes());
    }
}

pub(super) fn of_counter(id: ClientId, key: Option<ShownKey>) -> String {
    let mut text = id.to_string();
    match key {
        Some(everyones) if everyones.0.is_empty() => text += &everyones.to_string(),
        key => {
            for KeyPart { value, stands_in, .. } in key.unwrap_or_default().0 {
                text.push(if stands_in { STAND_IN } else { OWN });
                text += &value.replace([OWN, STAND_IN], "\u{fffd}");
            }
        }
    }
    text
}

/// `None` if the key does not start with `tag`.
pub(super) fn show(by: By, tag: &[u8], key: &[u8], count: u64) -> Option<Ranked> {
    let is_cut = key.len() == MAX_KEY;
    let (id, key) = key.strip_prefix(tag)?.split_at_checked(if by == By::Key { ID_LENGTH } else { 0 })?;
    let text = match (by, key) {
        (By::Range, &[a, b, c]) => format!("{}/24", Ipv4Addr::new(a, b, c, 0)),
        (By::Range, &[a, b, c, d, e, f]) => {
            format!("{}/48", Ipv6Addr::from([a, b, c, d, e, f, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]))
        }
        // The cut may have gone through a character.
        _ if is_cut => format!("{}…", String::from_utf8_lossy(key).trim_end_matches(char::REPLACEMENT_CHARACTER)),
        _ => String::from_utf8_lossy(key).into_owned(),
    };
    let marks = text.matches([OWN, STAND_IN]).filter(|_| by == By::Key);
    let part = |(mark, value): (&str, &str)| KeyPart {
        stands_in: mark.starts_with(STAND_IN),
        ..KeyPart::stand_in(value.into())
    };
    let parts = ShownKey(marks.zip(text.split([OWN, STAND_IN]).skip(1)).map(part).collect());
    let key = if parts.0.is_empty() { text } else { parts.to_string() };
    Some(Ranked { key, count, id: (!id.is_empty()).then(|| String::from_utf8_lossy(id).into_owned()), parts: parts.0 })
}
