//! The gateway's own HTTP/1.1 client.
//!
//! A `connection` has no task and no channels: the request that uses it drives it. It writes with a `writer`, and reads
//! with a `reader`, which does no I/O. A connection serves another request only if the last one was sent whole, its
//! response ended where its head said, and not one byte has come since. So no byte of one response reaches another request.

#[cfg(test)]
mod agreement;
mod connection;
mod reader;
mod writer;

pub(super) use self::connection::{Http1Body, Http1Connection, IdleHttp1};
