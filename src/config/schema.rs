//! JSON Schemas, for editors.

use serde_json::{Value, json};

use super::declaration::Declaration;
use super::rule_file::RuleFileFields;
use super::settings::SettingsFields;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Schema {
    Config,
    Rules,
}

impl Schema {
    pub fn document(self) -> Value {
        match self {
            Self::Config => SettingsFields::as_record().document("Penstock configuration"),
            Self::Rules => RuleFileFields::as_record()
                .with("anyOf", ["rules", "tests"].map(|name| json!({"required": [name]})))
                .document("Penstock rules"),
        }
    }
}
