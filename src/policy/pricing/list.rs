//! Finds the price of a model: in a table of the user's own, or else in a catalogue.

use std::fmt;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::catalogue::{Catalogue, Found};
use super::money::Unit;
use super::order::Seller;
use super::price::Price;
use crate::policy::rules::{GlobIndex, TextSet};

/// `prices.models`, or a rule's `tokens_by_model` and `tokens`.
#[derive(Debug, Default)]
pub struct PriceTable {
    /// The first that fits applies.
    pub by_model: Vec<ModelPrice>,
    /// For every other model.
    pub default: Option<ModelPrice>,
}

#[derive(Debug)]
pub struct ModelPrice {
    pub pattern: Box<str>,
    models: TextSet,
    pub(super) price: Arc<Price>,
    /// As a file would say it.
    pub written: Value,
}

impl ModelPrice {
    pub fn new(pattern: &str, price: Price, written: Value) -> Self {
        let mut models = TextSet::default();
        models.insert(pattern.as_bytes());
        Self { pattern: pattern.into(), models, price: price.into(), written }
    }
}

impl PriceTable {
    /// Each pattern that fits nothing but what an earlier one fits, with that earlier one.
    pub fn unreachable(&self) -> impl Iterator<Item = (&str, &str)> {
        let globs = GlobIndex::new(self.by_model.iter().map(|price| &price.models));
        self.by_model.iter().enumerate().filter_map(move |(position, price)| {
            // Only a `*` fits a `*`, so a pattern that fits another's text fits all that the other does.
            let text = price.pattern.as_bytes();
            let earlier = globs.first(text, position, |earlier| self.by_model[earlier].models.contains(text))?;
            Some((&*price.pattern, &*self.by_model[earlier].pattern))
        })
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = &ModelPrice> {
        self.by_model.iter().chain(&self.default)
    }
}

/// The prices at one moment.
#[derive(Clone, Debug)]
pub struct PriceList {
    pub table: Arc<PriceTable>,
    pub catalogue: Option<Arc<Catalogue>>,
    /// One is configured, but could not be had yet.
    pub lacks_catalogue: bool,
    /// Beats the catalogue. It is for rule tests, which must not depend on one that is fetched.
    pub stand_in: Option<Arc<Price>>,
    pub time: Timestamp,
    /// Under money nothing runs unpriced. Other weights let tiers and tools pass that they do not name.
    pub unit: Unit,
}

/// A price, and where it comes from.
pub struct Listing<'l> {
    pub price: Arc<Price>,
    /// Of the table's line.
    pub pattern: Option<&'l str>,
    /// The catalogue's provider and model.
    pub entry: Option<(&'l str, &'l str)>,
}

impl PriceList {
    pub fn of_table(table: Arc<PriceTable>, unit: Unit) -> Self {
        Self { table, catalogue: None, lacks_catalogue: false, stand_in: None, time: Timestamp::UNIX_EPOCH, unit }
    }

    pub fn find(&self, seller: &Seller, model: Option<&str>) -> Result<Listing<'_>, Unpriced> {
        let line = self.table.lines().find(|line| line.models.contains(model.unwrap_or_default().as_bytes()));
        let pattern = line.map(|line| &*line.pattern);
        if let Some(line) = line.filter(|line| !line.price.rates.is_absent()) {
            return Ok(Listing { price: line.price.clone(), pattern, entry: None });
        }
        let name = model.ok_or(Unpriced::NoModel)?;
        if let Some(price) = self.stand_in.clone() {
            return Ok(Listing { price, pattern: None, entry: None });
        }
        let found = self.catalogue.as_ref().and_then(|catalogue| catalogue.find(seller, name, self.time));
        let Found { provider, model, price } = found.ok_or_else(|| match self.unit {
            _ if self.lacks_catalogue => Unpriced::Price(name.into(), Lack::Catalogue),
            Unit::UsdMicro => Unpriced::Price(name.into(), Lack::Model),
            Unit::Plain => Unpriced::Weights(name.into()),
        })?;
        let mut price = price.map_err(|key| Unpriced::Price(name.into(), Lack::Usage(key.into())))?;
        if let Some(ModelPrice { price: added, .. }) = line {
            price.tiers.splice(..0, added.tiers.iter().cloned());
            price.each.splice(..0, added.each.iter().cloned());
        }
        Ok(Listing { price: price.into(), pattern, entry: Some((provider, model)) })
    }
}

/// Why a request has no cost under a rule, and is refused. The text is what its client is told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unpriced {
    /// The model, and what its price lacks.
    Price(Box<str>, Lack),
    /// A rule's own table lacks this model.
    Weights(Box<str>),
    NoModel,
    Unmeterable,
    /// The same call can be metered without the WebSocket.
    WebSocket,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Lack {
    Model,
    Catalogue,
    /// The catalogue prices it by this key, which no answer is read for.
    Usage(Box<str>),
    Tier(Box<str>),
    Tool(Box<str>),
}

impl fmt::Display for Unpriced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Price(model, lack) => {
                let mut line = "input: DOLLARS, output: DOLLARS".to_owned();
                match lack {
                    Lack::Model => write!(f, "The model {model:?} has no price at this gateway."),
                    Lack::Catalogue => {
                        write!(f, "The model {model:?} has no price, since the catalogue is not loaded.")
                    }
                    Lack::Usage(key) => write!(f, "The model {model:?} has no price in tokens, but one in {key}."),
                    Lack::Tier(tier) => {
                        line = format!("tiers: {{{tier}: FACTOR}}");
                        write!(f, "The tier {tier:?} of the model {model:?} has no price at this gateway.")
                    }
                    Lack::Tool(tool) => {
                        line = format!("each: {{{tool}: DOLLARS}}");
                        write!(f, "The tool {tool} of the model {model:?} has no price at this gateway.")
                    }
                }?;
                write!(f, " To allow it, add this under prices.models: {model:?}: {{{line}}}")
            }
            Self::Weights(model) => write!(f, "The model {model:?} has no price at this gateway, so it can't be used."),
            Self::NoModel => f.write_str("The request names no model, so it has no price."),
            Self::Unmeterable => f.write_str("This call can't be metered in tokens, so the gateway does not allow it."),
            Self::WebSocket => f.write_str("A WebSocket can't be metered in tokens. Make this call over plain HTTP."),
        }
    }
}
