//! `penstock books`

use super::console::{CommandError, print};
use super::flags::url;
use crate::books::{self, DatabaseUrl};

#[derive(clap::Subcommand)]
pub enum BooksCommand {
    /// Copy the books into an empty database, to back them up or to move them
    Copy {
        /// sqlite:PATH or postgres://USER@HOST/NAME. Gateways may be using it
        from: String,
        /// sqlite:PATH or postgres://USER@HOST/NAME
        to: String,
    },
}

pub fn run(BooksCommand::Copy { from, to }: BooksCommand) -> Result<(), CommandError> {
    let (from, to): (DatabaseUrl, DatabaseUrl) = (url("FROM", &from)?, url("TO", &to)?);
    let tables = books::copy(&from, &to)?.into_iter().map(|(table, rows)| format!("{rows:>10}  {table}\n"));
    print(format!("Copied these rows from {from} to {to}:\n{}", tables.collect::<String>()))
}
