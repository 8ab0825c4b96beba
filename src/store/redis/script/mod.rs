//! The Lua script, and how a batch of requests is put to it.
//!
//! Redis decides, and no more: it replies with the counters as it found them, and the gateway works out from those
//! what the headers say. Input and reply are each one string. Apart from the records, all is little-endian doubles:
//!
//! ```text
//! input    clock, earliest, latest, number of counters, where they start, where the requests start, is plain,
//!          meter..., counter..., request...
//! meter    algorithm, window, rate, calendar end or slots, capacity, size of a record, ban, shadow
//! counter  meter, the sum of its postings' costs
//! request  operation, hold ID, number of postings, posting...
//! posting  meter, counter key, holds key, ban key, cost, held
//!
//! reply    now, each counter's record, then a verdict for each posting unless a plain batch passed as a whole
//! verdict  refusal, charged, held by all requests, rest of the ban, a sliding log's wait
//! ```
//!
//! A meter is named by where it starts, and a key by its place among the counters' keys or among the others, from 1.
//! So each is sent, read and written once however many requests share it.

mod call;
mod reply;
mod source;

pub use call::{Call, Clock, write_key};
pub use reply::{Layout, Reply};
