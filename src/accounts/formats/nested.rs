//! Makes rows of the maps, lists and values that JSON and YAML have in common.
//!
//! A row is a map. The rows stand at the top of the file, in a list there, or in a list under `accounts`.
//! A map within a row gives columns with dots in their names, and a list gives one value with commas in it.

use foldhash::HashMap;

use crate::accounts::draft::{Column, Draft, OnRow};
use crate::accounts::fault::Fault;

const MAX_DEPTH: usize = 32;
const MAX_SPELLINGS: usize = 4_096;

#[derive(Clone, Copy)]
pub enum Token<'a> {
    Map,
    List,
    End,
    /// A field's name, or its value. Null is the empty text.
    Text(&'a str),
}

#[derive(Clone, Copy)]
enum Open {
    Rows,
    /// A row or a map within one. Its fields' names start at `prefix` in the path.
    Map {
        prefix: usize,
        expects_name: bool,
    },
    /// A list within a row.
    Values,
    Ignored,
}

pub struct Nested<'a> {
    on_row: OnRow<'a>,
    draft: Draft,
    columns: HashMap<Box<str>, Column>,
    open: Vec<Open>,
    /// The name of the field that is being read.
    path: String,
    /// The items so far of a list within a row.
    values: Vec<String>,
    row_line: u64,
}

impl<'a> Nested<'a> {
    pub fn new(on_row: OnRow<'a>) -> Self {
        let (draft, columns, open, path, values) = Default::default();
        Self { on_row, draft, columns, open, path, values, row_line: 0 }
    }

    pub fn finish(self) -> Draft {
        self.draft
    }

    pub fn take(&mut self, token: Token, line: u64) -> Result<(), Fault> {
        let opened = match (token, self.open.last().copied()) {
            (Token::End, _) => return self.close(line),
            (Token::Text(text), _) => return self.text(text).map_err(|problem| Fault::at(line, problem)),
            _ if self.open.len() == MAX_DEPTH => {
                return Err(Fault::at(line, format!("there are more than {MAX_DEPTH} levels of nesting")));
            }
            (Token::List, None) => Open::Rows,
            (Token::Map, None | Some(Open::Rows)) => {
                self.draft.clear();
                self.row_line = line;
                Open::Map { prefix: 0, expects_name: true }
            }
            (Token::List, Some(Open::Rows)) | (_, Some(Open::Map { expects_name: true, .. })) => {
                return Err(Fault::at(line, EXPECTED_ROW));
            }
            (Token::List, Some(Open::Map { .. })) if self.is_list_of_rows() => {
                self.open[0] = Open::Ignored;
                Open::Rows
            }
            (Token::List, Some(Open::Map { .. })) => Open::Values,
            (Token::Map, Some(Open::Map { .. })) => {
                self.path.push('.');
                Open::Map { prefix: self.path.len(), expects_name: true }
            }
            (_, Some(Open::Values | Open::Ignored)) => Open::Ignored,
        };
        self.open.push(opened);
        Ok(())
    }

    fn is_list_of_rows(&self) -> bool {
        let is_row = self.draft.has_key() || !self.draft.account().is_empty();
        self.open.len() == 1 && self.path.eq_ignore_ascii_case("accounts") && !is_row
    }

    fn text(&mut self, text: &str) -> Result<(), String> {
        match self.open.last_mut() {
            Some(Open::Map { prefix, expects_name: expects_name @ true }) => {
                self.path.truncate(*prefix);
                self.path.push_str(text);
                *expects_name = false;
            }
            Some(Open::Map { expects_name, .. }) => {
                *expects_name = true;
                let column = self.column()?;
                self.draft.set(column, text)?;
            }
            Some(Open::Values) => self.values.push(text.to_owned()),
            None | Some(Open::Rows) if !text.is_empty() => return Err(EXPECTED_ROW.to_owned()),
            None | Some(Open::Rows | Open::Ignored) => {}
        }
        Ok(())
    }

    fn close(&mut self, line: u64) -> Result<(), Fault> {
        let closed = self.open.pop();
        if let Some(Open::Map { expects_name, .. }) = self.open.last_mut() {
            *expects_name = true;
        }
        match closed {
            Some(Open::Map { prefix: 0, .. }) if !self.draft.is_blank() => (self.on_row)(&self.draft, self.row_line),
            Some(Open::Values) => self.set_list().map_err(|problem| Fault::at(line, problem)),
            _ => Ok(()),
        }
    }

    fn set_list(&mut self) -> Result<(), String> {
        let joined = self.values.join(",");
        self.values.clear();
        match self.column()? {
            column @ Column::Field(_) => self.draft.set(column, &joined),
            _ => Err("a row has one key and one account, not a list; give each key a row of its own".to_owned()),
        }
    }

    fn column(&mut self) -> Result<Column, String> {
        if let Some(column) = self.columns.get(self.path.as_str()) {
            return Ok(*column);
        }
        let column = self.draft.column(&self.path)?;
        if self.columns.len() < MAX_SPELLINGS {
            self.columns.insert(self.path.as_str().into(), column);
        }
        Ok(column)
    }
}

const EXPECTED_ROW: &str = "expected a list of rows, each with the fields key (or key_sha256) and account";
