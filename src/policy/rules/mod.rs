//! Checked rules, and the index that turns a request into a list of charges. No I/O, no clock.

mod assess;
mod billing;
mod body_needs;
mod condition;
mod cost;
mod denial;
mod describe;
mod explain;
mod globs;
mod index;
mod key;
mod overlap;
mod paths;
mod rule;
mod shown_key;
mod text;

pub use assess::{Assessment, RuleSet};
pub use billing::*;
pub use body_needs::BodyNeeds;
pub use condition::{Condition, Patterns, Repeats, Test};
pub use cost::*;
pub use denial::{Denial, RuleIndexes};
pub use explain::{ChargedCounter, Finding};
pub(super) use globs::GlobIndex;
pub use key::{IfMissing, InvalidKeyValues, Key, KeyFault};
pub use overlap::Overlaps;
pub use paths::{PathPattern, PathSet};
pub use rule::{Effect, Limiting, Override, OwnLimit, Rule};
pub use shown_key::{KeyPart, ShownKey, cut_text};
pub use text::{TextSet, digest, fingerprint_of_pattern, is_digest};
