//! The steps that every request takes, whichever door it comes through.
//!
//! Start at [`run`]. It takes a [`Passage`] from its door to its [`Receipt`], in an [`Environment`]: a running gateway
//! ([`Serving`]), or a tool with counters and a clock of its own.

mod answer;
mod descriptors;
mod door_options;
mod gateway;
mod inspection;
mod likely_costs;
mod live;
mod passage;
mod queueing;
mod readers;
mod receipt;
mod routing;
mod running;
mod self_report;
mod serving;
mod steps;
mod sweep;
mod to_the_end;
mod unsaved;
mod usage_endpoint;

pub use self::answer::{AnswerFormat, CorsGrant, Problem, add_limit_headers, detail, own_response};
pub use self::descriptors::{DescriptorAsk, DescriptorVerdict};
pub use self::door_options::{DoorOptions, ResponseVisibility};
pub use self::gateway::{Gateway, ServerState, Worker};
pub use self::inspection::candidates;
pub use self::live::{CatalogueUpkeep, KeySets, Live, Reloader, Snapshot, SnapshotError, stranded_credits};
pub use self::passage::{Passage, Stop};
pub use self::receipt::Receipt;
pub use self::serving::Serving;
pub use self::steps::{Door, Environment, KnownBody, inquire, run};
pub use self::to_the_end::{Presence, ToTheEnd};
