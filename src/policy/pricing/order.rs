//! What a model call asks for, as far as that bears on its price.

use super::usage::Tokens;

pub const DEFAULT_ASSUMED_OUTPUT: u64 = 4096;

#[derive(Clone, Debug, Default)]
pub struct Order {
    /// As the request names it.
    pub model: Option<Box<str>>,
    /// Those who may get to answer. At least one.
    pub candidates: Vec<Candidate>,
    pub estimate: Estimate,
    /// Advisors, fallbacks and the like.
    pub further_models: Vec<Box<str>>,
    /// The one of them that draws images.
    pub image_model: Option<Box<str>>,
    /// The provider may answer with another model than the request's own.
    pub may_switch_model: bool,
    /// Those that are asked for. The first is the call's own, and with none that is the standard one.
    pub tiers: Vec<Box<str>>,
    /// Those of the further models.
    pub further_tiers: Vec<Box<str>>,
    /// OpenAI takes either name, and answers with the second.
    pub fast_is_priority: bool,
    pub paid_tools: Vec<Box<str>>,
}

/// A server, with the model that it would run.
#[derive(Clone, Debug, Default)]
pub struct Candidate {
    pub seller: Seller,
    pub model: Option<Box<str>>,
}

/// What tells a catalogue's provider. The first field that fits one counts, and with none set the model's name does.
#[derive(Clone, Debug, Default)]
pub struct Seller {
    /// As the user has named it. If the catalogue lacks it, no other is tried.
    pub provider: Option<Box<str>>,
    pub url: Option<String>,
    /// The provider whose API the server speaks.
    pub api: Option<&'static str>,
}

/// The tokens that a call may use, as its request tells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Estimate {
    pub input: u64,
    /// For each choice. `None` if the request sets no maximum.
    pub max_output: Option<u64>,
    /// `None` is one.
    pub choices: Option<u64>,
}

impl Estimate {
    pub fn tokens(self, assumed_output: u64) -> Tokens {
        Tokens::new(self.input, self.max_output.unwrap_or(assumed_output).saturating_mul(self.choices.unwrap_or(1)))
    }

    /// As much as the call can write.
    pub fn most_output(self) -> u64 {
        self.tokens(u64::MAX).all_output()
    }
}
