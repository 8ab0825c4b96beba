//! Black-box tests: each starts the real binary, and the real servers that it needs.

mod bans;
mod capacity;
mod counting;
mod edits;
#[allow(dead_code, unused_imports, unused_macros)]
mod harness;
mod holds;
mod redis;
mod reloading;
mod secrets;
mod shadow;
mod stack;
