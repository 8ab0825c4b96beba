//! Counting without Redis, and catching up once it is back.

mod backlog;
mod catch_up;
mod fallback;

pub(super) use backlog::Backlog;
pub(super) use fallback::Fallback;
