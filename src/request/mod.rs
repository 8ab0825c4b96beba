//! A request's fields: who sent it, and what it asks for. No I/O.

mod address;
mod facts;
mod field;
mod forwarding;
mod identity;
mod jwt;
pub mod path;
mod redaction;

pub use address::{AddressKey, AddressSet};
pub use facts::{Conflict, Facts, Reading};
pub use field::{Field, InvalidField, canonical_authorization, canonical_host};
pub use identity::Identity;
pub use jwt::{InvalidKeys, KeySource, Keys, Rejection, Verifier};
pub use redaction::{Redaction, fingerprint, sounds_secret};
