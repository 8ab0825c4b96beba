//! A client's key as people may see it. It keeps its parts, since its text can't be taken apart again.

use std::fmt;
use std::ops::Not;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub(super) const GLOBAL: &str = "global";

/// No parts: everyone's.
#[derive(Clone, Debug, Default)]
pub struct ShownKey(pub Vec<KeyPart>);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct KeyPart {
    pub field: String,
    /// A secret is shown as its fingerprint.
    pub value: String,
    /// Whether this is the address, in place of a field that the request lacked.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub stands_in: bool,
}

impl KeyPart {
    pub fn stand_in(address: String) -> Self {
        Self { field: "ip".to_owned(), value: address, stands_in: true }
    }
}

impl ShownKey {
    /// Each value keeps so many characters.
    pub fn cut(self, longest: usize) -> Self {
        Self(self.0.into_iter().map(|part| KeyPart { value: cut_text(&part.value, longest), ..part }).collect())
    }
}

impl fmt::Display for ShownKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str(GLOBAL);
        }
        self.0.iter().enumerate().try_for_each(|(index, KeyPart { value, stands_in, .. })| {
            write!(f, "{}{}{value}", if index > 0 { " " } else { "" }, if *stands_in { "ip:" } else { "" })
        })
    }
}

/// Keeps so many characters, and marks the cut with an ellipsis.
pub fn cut_text(text: &str, longest: usize) -> String {
    match text.char_indices().nth(longest) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}
