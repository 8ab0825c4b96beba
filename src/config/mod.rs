//! Flags, environment and files, turned into checked settings and rules, or into errors that say what to fix.
//!
//! [`load`] does all of it. `yaml` parses a file into a tree that knows where each value was written. `settings` reads
//! the configuration from such a tree, with a file for each section, and `rule_file` reads rules. Both declare each of
//! their fields once (see `declaration`), and the schemas for editors follow from that.

mod catalogue;
mod conditions;
mod declaration;
mod diagnostics;
mod field_sources;
mod inputs;
mod load;
mod notation;
mod percentage;
mod price_fields;
mod rate;
mod rule_file;
mod schema;
mod settings;
mod shape;
mod times;
mod warnings;
mod yaml;

pub use catalogue::{CatalogueSlot, CatalogueSource, Edition};
pub use diagnostics::{ConfigError, Place};
pub use field_sources::FieldSource;
pub use inputs::Inputs;
pub use load::{Diagnostics, Loaded, Sources, load};
pub use notation::{ServerUrl, duration, listen_address};
pub use percentage::Percentage;
pub use rate::{MAX_COUNT, Rate};
pub use rule_file::{Expectation, Fate, RuleTest, Step, TestRequest, limit_in_place_of, multiplied_limit};
pub use schema::Schema;
pub use settings::{
    AccessLogTarget, AccountSettings, AccountSource, AdminSettings, Api, Bounds, CapacitySettings, Concurrency,
    DecisionSettings, GivenIdentity, HeaderEdits, HostHeader, KafkaSettings, LogFormat, LookupSettings, MAX_WORKERS,
    MeterSettings, ModelApi, NO_DATA, PriceSettings, Priority, Probe, Protocol, Secret, ServerSettings, SetHeaders,
    Settings, Throughput, TraceSettings, UnknownKeys, UpstreamSettings, UsageSettings, log_field, user_field,
};
pub use times::{Time, zone};
