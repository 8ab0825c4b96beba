//! JSON Schemas, for editors. A test keeps their fields the same as the readers'.

use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Schema {
    Config,
    Rules,
}

impl Schema {
    pub fn document(self) -> serde_json::Result<Value> {
        let mut schema: Value = serde_json::from_str(match self {
            Self::Config => include_str!("config.json"),
            Self::Rules => include_str!("rules.json"),
        })?;
        let shared: Map<String, Value> = serde_json::from_str(include_str!("shared.json"))?;
        for (name, definition) in shared {
            schema["$defs"][name] = definition;
        }
        Ok(schema)
    }
}
