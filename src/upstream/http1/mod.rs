//! The gateway's own HTTP/1.1 client.
//!
//! A `connection` is driven by the request that uses it, and has a task only for an upload that its response has
//! overtaken. It writes with a `writer`, and reads with a `reader`, which does no I/O. A connection serves another request
//! only if the last one was sent whole, its response ended where its head said, and not one byte has come since. So no
//! byte of one response reaches another request.

#[cfg(test)]
mod agreement;
mod connection;
mod reader;
mod writer;

pub(super) use self::connection::{Http1Body, Http1Connection, IdleHttp1};
