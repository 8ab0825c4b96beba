//! The limit and the billing day that a rule takes from an account or a token.

use std::fmt::Debug;
use std::sync::Arc;

use serde_json::Value;

use crate::policy::Allowance;
use crate::policy::algorithm::billing_day;
use crate::policy::request::{Facts, Field};

/// Reads limits in the notation of rule files, which this module does not know.
pub trait LimitReader: Debug + Send + Sync {
    /// `tier` is the allowance that the client would have otherwise. `Ok(None)` is no limit.
    fn read(&self, text: &str, tier: &Allowance) -> Result<Option<Allowance>, String>;
}

#[derive(Debug)]
pub struct LimitFrom {
    pub field: Field,
    pub reader: Arc<dyn LimitReader>,
}

impl LimitFrom {
    /// `None` if the field has no valid value, and `Some(None)` if that value is `unlimited`.
    pub fn allowance(&self, tier: &Allowance, facts: &Facts) -> Option<Option<Allowance>> {
        with_text(facts, &self.field, |text| self.reader.read(text, tier).ok())
    }

    pub(super) fn check(&self, tier: Allowance) -> ValueCheck {
        ValueCheck::Limit(Arc::clone(&self.reader), tier)
    }
}

/// The day of the month on which a monthly window begins.
#[derive(Debug)]
pub enum ResetsOn {
    Day(u8),
    Field(Field),
}

impl ResetsOn {
    pub(super) fn field(&self) -> Option<&Field> {
        if let Self::Field(field) = self { Some(field) } else { None }
    }

    /// A client without a valid day is billed on the first.
    pub(super) fn day(&self, facts: &Facts) -> u8 {
        match self {
            Self::Day(day) => *day,
            Self::Field(field) => with_text(facts, field, day_in).unwrap_or(1),
        }
    }

    pub(super) fn describe(&self) -> Value {
        match self {
            Self::Day(day) => (*day).into(),
            Self::Field(field) => field.to_string().into(),
        }
    }
}

/// Finds a bad value when accounts are loaded, since a request can only ignore it.
pub enum ValueCheck {
    Limit(Arc<dyn LimitReader>, Allowance),
    Day,
    By(fn(&str) -> Result<(), String>),
}

impl ValueCheck {
    pub fn run(&self, text: &str) -> Result<(), String> {
        match self {
            Self::Limit(reader, tier) => reader.read(text, tier).map(drop),
            Self::By(check) => check(text),
            Self::Day => day_in(text).map(drop).ok_or_else(|| "write a day of the month, from 1 to 31".to_owned()),
        }
    }
}

/// Tools that export a column with empty cells often write its whole numbers as `5.0`.
fn day_in(text: &str) -> Option<u8> {
    match text.split_once(['.', ',']) {
        Some((day, "0" | "00")) => billing_day(day),
        _ => billing_day(text),
    }
}

pub(super) fn with_text<T>(facts: &Facts, field: &Field, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    match field {
        Field::AccountColumn(name) => read(facts.account()?.column_or_own(name)?),
        _ => read(str::from_utf8(&facts.key_value(field).ok()??).ok()?),
    }
}
