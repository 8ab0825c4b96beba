//! Black-box tests: each starts the real binary, and the real servers that it needs.

mod admin_api;
mod bans;
mod capacity;
mod counting;
mod dashboard;
mod edits;
#[allow(dead_code, unused_imports, unused_macros)]
mod harness;
mod holds;
mod log_tools;
mod redis;
mod reloading;
mod secrets;
mod shadow;
mod stack;
mod telemetry;
mod top_talkers;
