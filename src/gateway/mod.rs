//! The way of a request, and the live snapshot that it is judged by.

mod answer;
mod key_sets;
mod limit_headers;
mod pipeline;
mod record;
mod reload;
mod response_body;
mod snapshot;
mod stages;
mod state;
mod stop;

pub use key_sets::KeySets;
pub use reload::Reloader;
pub use response_body::ResponseBody;
pub use snapshot::{Live, Snapshot};
pub use state::{Gateway, Shared};
