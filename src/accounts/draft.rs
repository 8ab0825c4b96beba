//! One row while it is being read, from whichever format.

use jiff::tz::TimeZone;

use super::KeyDigest;
use super::fault::Fault;
use crate::config::Time;
use crate::policy::algorithm::Millis;
use crate::policy::request::{Account, column_name};

pub const MAX_COLUMNS: usize = 256;
pub const KEY_EXPIRES: &str = "key_expires";
pub const NO_KEY: &str = "this row has no key; give it a key or a key_sha256, or remove it";
const MAX_CELL_BYTES: usize = 64 << 10;

/// Takes each row that is not blank, with the line on which it starts.
pub type OnRow<'a> = &'a mut dyn FnMut(&Draft, u64) -> Result<(), Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Key,
    KeyDigest,
    Account,
    /// The field `account.NAME`, by its index among [`Draft::names`].
    Field(usize),
}

/// It is used again for each row, so that reading allocates nothing once the columns are known.
#[derive(Default)]
pub struct Draft {
    names: Vec<Box<str>>,
    key: String,
    key_digest: String,
    account: String,
    fields: Vec<String>,
}

impl Draft {
    /// The column that is written as `name`. It is added if it is new.
    pub fn column(&mut self, name: &str) -> Result<Column, String> {
        let name: Box<str> = column_name(trimmed(name)).into();
        Ok(match &*name {
            "key" => Column::Key,
            "key_sha256" => Column::KeyDigest,
            "account" => Column::Account,
            _ => match self.names.iter().position(|known| *known == name) {
                Some(index) => Column::Field(index),
                None if self.names.len() == MAX_COLUMNS => {
                    return Err(format!("there are more than {MAX_COLUMNS} columns; keep those that rules need"));
                }
                None => {
                    self.names.push(name);
                    self.fields.push(String::new());
                    Column::Field(self.names.len() - 1)
                }
            },
        })
    }

    pub fn names(&self) -> &[Box<str>] {
        &self.names
    }

    pub fn set(&mut self, column: Column, value: &str) -> Result<(), String> {
        let cell = match column {
            Column::Key => &mut self.key,
            Column::KeyDigest => &mut self.key_digest,
            Column::Account => &mut self.account,
            Column::Field(index) => &mut self.fields[index],
        };
        if !cell.is_empty() {
            return Err("a field is given twice in this row; keep one".to_owned());
        } else if value.len() > MAX_CELL_BYTES {
            return Err("a value is longer than 64 KiB; look for a quote that is not closed".to_owned());
        } else if value.contains(Account::SEPARATOR) {
            return Err("a value holds a zero byte; save the file as UTF-8 text".to_owned());
        }
        cell.push_str(trimmed(value));
        Ok(())
    }

    pub fn is_blank(&self) -> bool {
        [&self.key, &self.key_digest, &self.account].into_iter().chain(&self.fields).all(String::is_empty)
    }

    pub fn clear(&mut self) {
        [&mut self.key, &mut self.key_digest, &mut self.account]
            .into_iter()
            .chain(&mut self.fields)
            .for_each(String::clear);
    }

    pub fn account(&self) -> &str {
        &self.account
    }

    /// The key as it is written, or nothing.
    pub fn plain_key(&self) -> &str {
        &self.key
    }

    pub fn has_key(&self) -> bool {
        !self.key.is_empty() || !self.key_digest.is_empty()
    }

    /// With the empty ones.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &str)> {
        self.names.iter().map(AsRef::as_ref).zip(self.fields.iter().map(AsRef::as_ref))
    }

    pub fn key_expiry(&self) -> Result<Option<Millis>, &'static str> {
        key_expiry(self.fields().find(|(name, _)| *name == KEY_EXPIRES).map_or("", |(_, text)| text))
    }

    pub fn key(&self) -> Result<KeyDigest, &'static str> {
        let computed = KeyDigest::of(self.key.as_bytes());
        if self.key_digest.is_empty() {
            return computed.ok_or(NO_KEY);
        }
        match KeyDigest::from_hex(&self.key_digest) {
            Some(given) if computed.is_none_or(|computed| computed == given) => Ok(given),
            Some(_) => Err("key_sha256 is not the SHA-256 of this row's key; keep one of them"),
            None => Err("key_sha256 is not 64 hexadecimal digits; a plain key belongs under key"),
        }
    }

    /// Appends the account and its fields, in the form that [`Account::new`] takes.
    pub fn write_cells(&self, text: &mut String) -> Result<(), &'static str> {
        if self.account.is_empty() {
            return Err("this row has no account; fill it in, or remove the row");
        } else if self.account.contains(char::is_control) {
            return Err("the account holds a line break or a control character; look for a stray quote");
        }
        text.push_str(&self.account);
        let filled = self.fields.iter().rposition(|cell| !cell.is_empty()).map_or(0, |last| last + 1);
        for cell in &self.fields[..filled] {
            text.push(Account::SEPARATOR);
            text.push_str(cell);
        }
        Ok(())
    }
}

/// A date stands for its start, and a time without an offset is in UTC.
pub fn key_expiry(text: &str) -> Result<Option<Millis>, &'static str> {
    if text.is_empty() || text.eq_ignore_ascii_case("never") {
        return Ok(None);
    }
    let time = text
        .parse::<Time>()
        .map_err(|_| "key_expires is not understood; write 2030-05-17, 2030-05-17T10:00:00Z or never")?;
    Ok(Some(time.in_zone(&TimeZone::UTC).as_millisecond().try_into().unwrap_or(0)))
}

/// Without padding, and without the invisible characters that pasted text brings along.
pub fn trimmed(text: &str) -> &str {
    text.trim_matches(|character: char| character.is_whitespace() || matches!(character, '\u{200b}' | '\u{feff}'))
}
