//! The price of one model.

use serde_json::{Map, Value, json};

use super::money::Dollars;
use super::names::{IMAGE_GENERATION, STANDARD_TIER};
use super::usage::TokenKind::{self, *};
use super::usage::Tokens;
use super::weight::Weight;

/// What a price says of each kind of token, by its index.
pub type GivenWeights = [Option<Weight>; TokenKind::COUNT];
type Weights = [Weight; TokenKind::COUNT];

#[derive(Clone, Debug, Default)]
pub struct Price {
    pub rates: Rates,
    /// Of two with one name, the first counts. So it is for `each`.
    pub tiers: Vec<(Box<str>, TierPrice)>,
    /// In dollars for each use of a tool, which is in millions of units.
    pub each: Vec<(Box<str>, Weight)>,
    /// The same, for the call itself.
    pub per_call: Weight,
}

#[derive(Clone, Debug)]
pub enum TierPrice {
    /// The standard rates, times this.
    Times(Weight),
    Rates(Rates),
}

/// Units for each token, which are dollars for a million tokens.
#[derive(Clone, Debug, Default)]
pub struct Rates {
    /// Each applies to a whole call whose input is longer than its number. They ascend, and the first applies to all.
    steps: Vec<(u64, Weights)>,
    prices_images: bool,
}

impl Rates {
    /// A later step keeps what it does not give from those before it.
    pub fn new(steps: impl IntoIterator<Item = (u64, GivenWeights)>) -> Self {
        let mut given = GivenWeights::default();
        let steps = steps.into_iter().map(|(above, changed)| {
            given = std::array::from_fn(|kind| changed[kind].or(given[kind]));
            (above, complete(&given))
        });
        Self { steps: steps.collect(), prices_images: given[ImageOutput as usize].is_some() }
    }

    /// Such a price only adds tiers or tools to the catalogue's.
    pub fn is_absent(&self) -> bool {
        self.steps.is_empty()
    }

    /// In billionths of a unit.
    fn cost(&self, tokens: &Tokens) -> u128 {
        let length = tokens.all_input();
        let step = self.steps.iter().rfind(|(above, _)| length > *above).or(self.steps.first());
        let Some((_, weights)) = step else { return 0 };
        let products = TokenKind::ALL.map(|(kind, _)| weights[kind as usize].billionths() * u128::from(tokens[kind]));
        products.into_iter().fold(0, u128::saturating_add)
    }

    fn describe(&self) -> Map<String, Value> {
        let named = |weights: &Weights| {
            let differs =
                |kind: TokenKind| kind.parent().is_none_or(|it| weights[it as usize] != weights[kind as usize]);
            let kinds = TokenKind::ALL.into_iter().filter(|&(kind, _)| differs(kind));
            Vec::from_iter(kinds.map(|(kind, name)| (name.to_owned(), weights[kind as usize].as_number())))
        };
        let step = |(above, weights): &(u64, Weights)| {
            Value::from_iter([("tokens".to_owned(), json!(above))].into_iter().chain(named(weights)))
        };
        let mut described = Map::from_iter(self.steps.first().into_iter().flat_map(|(_, weights)| named(weights)));
        described.extend((self.steps.len() > 1).then(|| ("above".into(), self.steps[1..].iter().map(step).collect())));
        described
    }
}

fn complete(given: &GivenWeights) -> Weights {
    let mut weights = Weights::default();
    for (kind, _) in TokenKind::ALL {
        // Where a cache is no cheaper, what comes from it costs as its medium does.
        let parent = match (kind, given[Cached as usize]) {
            (CachedAudio, None) => Some(AudioInput),
            (CachedImage, None) => Some(ImageInput),
            (CachedVideo, None) => Some(VideoInput),
            _ => kind.parent(),
        };
        weights[kind as usize] = given[kind as usize].or(parent.map(|it| weights[it as usize])).unwrap_or_default();
    }
    weights
}

impl Price {
    /// So many dollars for a million tokens of any kind.
    pub fn flat(dollars: &str) -> Option<Self> {
        let rates = Rates::new([(0, [Some(dollars.parse().ok()?); TokenKind::COUNT])]);
        Some(Self { rates, ..Self::default() })
    }

    /// In billionths of a unit, as the costs below are. `None` if the tier has no price.
    pub(super) fn of_tokens(&self, tokens: &Tokens, tier: &str) -> Option<u128> {
        match self.tiers.iter().find(|(name, _)| **name == *tier) {
            Some((_, price)) => Some(self.at_tier(tokens, price)),
            None => (tier == STANDARD_TIER).then(|| self.rates.cost(tokens)),
        }
    }

    pub(super) fn of_tokens_at_dearest(&self, tokens: &Tokens) -> u128 {
        self.tiers.iter().map(|(_, price)| self.at_tier(tokens, price)).fold(self.rates.cost(tokens), u128::max)
    }

    fn at_tier(&self, tokens: &Tokens, price: &TierPrice) -> u128 {
        match price {
            TierPrice::Times(factor) => {
                self.rates.cost(tokens).saturating_mul(factor.billionths()).div_ceil(Weight::ONE.billionths())
            }
            TierPrice::Rates(rates) => rates.cost(tokens),
        }
    }

    pub(super) fn of_use(&self, tool: &str) -> Option<u128> {
        self.each.iter().find(|(name, _)| **name == *tool).map(|&(_, fee)| in_units(fee))
    }

    pub(super) fn of_dearest_use(&self) -> u128 {
        self.each.iter().map(|&(_, fee)| in_units(fee)).max().unwrap_or(0)
    }

    pub(super) fn of_call(&self) -> u128 {
        in_units(self.per_call)
    }

    pub(super) fn covers_tool(&self, tool: &str) -> bool {
        self.of_use(tool).is_some() || (tool == IMAGE_GENERATION && self.rates.prices_images)
    }

    pub(super) fn is_free(&self) -> bool {
        let has_no_fees = self.each.is_empty() && self.tiers.is_empty() && self.per_call == Weight::default();
        has_no_fees && self.rates.steps.iter().all(|(_, weights)| *weights == Weights::default())
    }

    /// Much as a file would say it, without what follows from the rest.
    pub fn describe(&self) -> Map<String, Value> {
        let tier = |price: &TierPrice| match price {
            TierPrice::Times(factor) => factor.as_number(),
            TierPrice::Rates(rates) => rates.describe().into(),
        };
        // Backwards, so that the first of two with one name stays.
        let tiers = Value::from_iter(self.tiers.iter().rev().map(|(name, price)| (&**name, tier(price))));
        let each = Value::from_iter(self.each.iter().rev().map(|(name, fee)| (&**name, fee.as_number())));
        let mut described = self.rates.describe();
        described.extend((!self.tiers.is_empty()).then(|| ("tiers".into(), tiers)));
        described.extend((!self.each.is_empty()).then(|| ("each".into(), each)));
        described.extend((self.of_call() > 0).then(|| ("each_call".into(), self.per_call.as_number())));
        described
    }
}

fn in_units(fee: Weight) -> u128 {
    fee.billionths() * u128::from(Dollars::ONE)
}
