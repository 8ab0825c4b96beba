//! Black-box tests: each starts the real binary, and the real servers that it needs.

#[allow(dead_code, unused_imports, unused_macros)]
mod harness;
