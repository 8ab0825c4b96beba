//! Which values are secrets, and what is shown in their place.

use std::borrow::Cow;

use sha2::{Digest, Sha256};

use super::Field;
use super::account::own_name;

const SECRET_WORDS: [&str; 7] = ["auth", "key", "token", "secret", "session", "password", "cookie"];

#[derive(Clone, Debug, Default)]
pub struct Redaction {
    listed: Vec<Field>,
    /// Worked out once, since every request's user is shown.
    hides_user: bool,
}

impl Redaction {
    /// Hides the `listed` fields besides those that sound secret. `user` is where the user comes from.
    pub fn new(mut listed: Vec<Field>, user: Option<&Field>) -> Self {
        let is_listed = listed.contains(&Field::User);
        listed.extend(user.filter(|_| is_listed).cloned());
        let fields = Self { listed, hides_user: false };
        Self { hides_user: is_listed || user.is_some_and(|user| fields.hides(user)), ..fields }
    }

    /// Makes a secret of one more field.
    pub fn hide(&mut self, field: &Field, user: Option<&Field>) {
        *self = Self::new(self.listed.iter().chain([field]).cloned().collect(), user);
    }

    pub fn hides(&self, field: &Field) -> bool {
        match field {
            Field::User => self.hides_user,
            Field::Cookie(_) => true,
            Field::AccountColumn(name) => {
                let is_it =
                    |listed: &Field| matches!(listed, Field::AccountColumn(it) if own_name(it) == own_name(name));
                self.listed.iter().any(is_it) || is_a_secret(name)
            }
            // Envoy's name for a constant in a descriptor.
            Field::Descriptor(name) if name.starts_with("generic_key") => self.listed.contains(field),
            _ => self.listed.contains(field) || field.parts().1.is_some_and(sounds_secret),
        }
    }

    /// A value of `field` as logs and the admin API may show it.
    pub fn show<'a>(&self, field: &Field, value: &'a [u8]) -> Cow<'a, str> {
        if self.hides(field) { fingerprint(value).into() } else { String::from_utf8_lossy(value) }
    }
}

pub fn sounds_secret(name: &str) -> bool {
    let holds = |word: &str| name.as_bytes().windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes()));
    SECRET_WORDS.into_iter().any(holds)
}

/// Stricter, for the operator's own columns: `api_token` is a secret, but `token_plan` and `monthly_tokens` are not.
fn is_a_secret(column: &str) -> bool {
    ["key", "token", "secret", "password"].into_iter().any(|word| column.ends_with(word))
}

/// A long value is cut, and ends with the fingerprint of the whole, so that it still differs from every other.
pub fn abridged(value: &str) -> Cow<'_, str> {
    const LONGEST: usize = 512;
    if value.len() <= LONGEST {
        return value.into();
    }
    format!("{}...{}", &value[..value.floor_char_boundary(LONGEST)], fingerprint(value.as_bytes())).into()
}

/// Enough to tell secrets apart, and to recognise one that you hold.
pub fn fingerprint(secret: &[u8]) -> String {
    let leading = Sha256::digest(secret).iter().take(6).fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    format!("sha256:{leading:012x}")
}

/// Whether the text has the form that [`fingerprint`] gives.
pub fn is_fingerprint(text: impl AsRef<[u8]>) -> bool {
    text.as_ref().strip_prefix(b"sha256:").is_some_and(|hex| hex.len() == 12 && hex.iter().all(u8::is_ascii_hexdigit))
}
