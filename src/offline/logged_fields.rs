//! The request fields that `log.fields` has added to a line of Penstock's own log.

use serde_json::value::RawValue;
use serde_json::{Map, Value};

use crate::policy::request::{Field, LoggedField};

/// A secret's values are fingerprints. A field that the request lacked has none.
#[derive(Default)]
pub struct LoggedFields(Box<[(Field, Vec<String>)]>);

impl LoggedFields {
    pub fn read(json: Option<&RawValue>) -> Self {
        let fields = json.and_then(|json| serde_json::from_str::<Map<_, _>>(json.get()).ok()).unwrap_or_default();
        let read = |(name, value): (String, Value)| {
            let values = if let Value::Array(values) = value { values } else { vec![value] };
            Some((name.parse().ok()?, values.iter().filter_map(Value::as_str).map(str::to_owned).collect()))
        };
        Self(fields.into_iter().filter_map(read).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Field, &[String])> {
        self.0.iter().map(|(field, values)| (field, &values[..]))
    }

    /// Each value goes through `reveal`. The fields that every line has are left to that, and an account's to the account.
    pub fn for_facts<'a>(&'a self, reveal: impl Fn(&'a str) -> &'a str) -> Vec<LoggedField<'a>> {
        let is_extra = |field: &Field| {
            !matches!(field, Field::AccountColumn(_)) && (field.parts().1.is_some() || *field == Field::Model)
        };
        let extra = self.iter().filter(|(field, _)| is_extra(field));
        extra.map(|(field, values)| (field, values.iter().map(|value| reveal(value)).collect())).collect()
    }

    pub fn account_columns(&self) -> impl Iterator<Item = (&str, &str)> {
        self.iter().filter_map(|(field, values)| match field {
            Field::AccountColumn(name) => Some((&**name, values.first()?.as_str())),
            _ => None,
        })
    }

    /// An estimate of the memory in use.
    pub fn bytes(&self) -> usize {
        let values = self.iter().flat_map(|(_, values)| values).map(|value| size_of::<String>() + value.len());
        2 * size_of_val(&*self.0) + values.sum::<usize>()
    }
}
