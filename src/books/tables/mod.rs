//! The tables and their statements, which are the same for SQLite and PostgreSQL.

pub mod accounts;
pub mod decrees;
pub mod feed;
pub mod folios;
pub mod history;
pub mod items;
pub mod schema;
pub mod statements;
mod table;
pub mod upkeep;
