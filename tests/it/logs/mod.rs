//! Log formats, and logs that are slow or full.

mod accounts;
mod against;
mod fields;
mod formats;
mod own_log;
mod stalls;
