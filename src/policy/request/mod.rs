//! A request's fields: who sent it, and what it asks for. No I/O.

mod account;
mod address;
mod body;
mod certificate;
mod descriptor;
mod facts;
mod field;
pub mod forwarding;
mod head;
mod identity;
mod jwt;
mod pairs;
pub mod path;
mod redaction;

pub use account::*;
pub use address::{AddressKey, AddressSet};
pub use body::*;
pub use certificate::*;
pub use descriptor::{Descriptor, key_list};
pub use facts::{Facts, LoggedField, Reading, form_decoded};
pub use field::{Conflict, Field, InvalidField, Values, canonical_authorization, canonical_host, column_name};
pub use forwarding::{hops, read_alike};
pub use head::request_head;
pub use identity::Identity;
pub use jwt::*;
pub use redaction::*;
