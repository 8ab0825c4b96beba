//! Black-box tests: each starts the real binary, and the real servers that it needs.

mod admin_api;
mod bans;
mod capacity;
mod configuration;
mod counting;
mod dashboard;
mod docs;
mod edits;
mod explain;
#[allow(dead_code, unused_imports, unused_macros)]
mod harness;
mod holds;
mod identity;
mod jwt;
mod log_tools;
mod matching;
mod proxying;
mod recipes;
mod redis;
mod reloading;
mod rule_errors;
mod rule_files;
mod rule_properties;
mod schema;
mod secrets;
mod shadow;
mod stack;
mod telemetry;
mod top_talkers;
