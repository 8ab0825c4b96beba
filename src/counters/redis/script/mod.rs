//! The Lua script, and how a batch of requests is put to it.
//!
//! Redis decides, and no more: it replies with the counters as it found them, and the gateway works out from those
//! what the headers say. Input and reply are each one string. Numbers are little-endian doubles, unless they are marked
//! with their size in bytes:
//!
//! ```text
//! input    clock, earliest, latest, number of counters, where they start, where the requests start, is plain,
//!          tier..., counter..., in a plain batch stamped counter..., request...
//! tier     algorithm, capacity, size of a record, the algorithm's three parameters, length of the last part of the
//!          counter's name:1, is lasting:1, debt cap, ban, shadow:1, counts overage:1, expects holds:1
//! counter  tier, the sum of its updates' costs
//! stamped  counter:4, the key of its credits:4, what it gains if it is lasting, its stamp
//! request  operation:1, number of updates:4, update...
//! update   tier:4, the keys of the counter:4, holds:4, ban:4, credits:4 and claim:4, cost, held, uncut, hold ID,
//!          lifetime:4, mode:1, overage:1, with the key of the credits a stamp, and then one of: a claim's token and
//!          lifetime; a refund's credits and their expiry; the length:4 and text of what `mend.lua` or
//!          `leases.lua` reads
//! stamp    the field of its mark:9, slip, lifetime, is a copy:1, needs the copy:1
//!
//! reply    now, each counter's record, and then, if a plain batch passed as a whole: nothing, or 1:1 and
//!          for each stamped counter its credits and its debt + 1 or 0; or else
//!          0:1, number of unreadable keys, each one's length and name, an effect for each update
//! effect   refusal:1, starts a ban:1, added, paid by credits, their expiry, paid by overage, credits, debt + 1 or 0,
//!          held by all requests, wanted by earlier updates, rest of the ban, a sliding log's wait, and if it has
//!          mended the counter, its record, or if it was about a lease, what is set aside and for how long
//! ```
//!
//! A tier is named by where it starts, and a key by its index among the counters' keys or among the others, from 1.
//! So each is sent, read and written once however many requests share it.

mod call;
mod reply;

pub use call::{ScriptCall, ScriptClock, grant, key};
pub use reply::{Layout, ScriptOutput, granted};
