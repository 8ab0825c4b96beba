//! The prices of one model call, as they were when it came.

use std::sync::Arc;

use smallvec::SmallVec;

use super::list::{Lack, PriceList, PriceTable, Unpriced};
use super::names::{IMAGE_GENERATION, STANDARD_TIER, is_paid_tool};
use super::order::{Candidate, Order};
use super::price::Price;
use super::usage::{Details, Tokens, Usage};
use super::weight::Weight;

/// A request may ask for any number of tokens. No counter takes this much, and Redis still counts it exactly.
const HIGHEST_HOLD: u64 = 1 << 46;

#[derive(Debug)]
pub struct Tariff {
    list: PriceList,
    order: Arc<Order>,
    /// One for each of the order's candidates.
    prices: SmallVec<[Arc<Price>; 1]>,
}

/// What a call comes to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bill {
    /// Rounded up, once for the whole call.
    pub units: u64,
    /// The answer has revealed a model, a tier or a tool that has no price.
    pub is_guess: bool,
}

impl Tariff {
    /// Fails if any candidate's model has no price.
    pub fn new(list: PriceList, order: Arc<Order>) -> Result<Self, Unpriced> {
        let price = |it: &Candidate| list.find(&it.seller, it.model.as_deref()).map(|listing| listing.price);
        Ok(Self { prices: order.candidates.iter().map(price).collect::<Result<_, _>>()?, list, order })
    }

    /// Fails if the request asks for anything else that has no price.
    pub fn check(&self) -> Result<(), Unpriced> {
        let Order { further_models, tiers, further_tiers, paid_tools, .. } = &*self.order;
        for (Candidate { seller, model }, price) in self.offers() {
            let further = further_models.iter().map(|model| self.list.find(seller, Some(model)).map(|it| it.price));
            let further = further.collect::<Result<Vec<_>, _>>()?;
            let lacks = |price: &Price, tier: &str| self.at_tier(price, &Tokens::default(), tier).is_none();
            let further_tier = further_tiers.iter().find(|tier| further.iter().all(|price| lacks(price, tier)));
            if let Some((model, tier)) = further_models.first().zip(further_tier).filter(|_| self.list.unit.is_money())
            {
                return Err(Unpriced::Price(model.clone(), Lack::Tier(tier.clone())));
            }
            let tier = tiers.iter().find(|tier| lacks(price, tier));
            let tool = paid_tools.iter().find(|tool| !price.covers_tool(tool));
            let lack = tier.cloned().map(Lack::Tier).or(tool.cloned().map(Lack::Tool));
            if let Some(lack) = lack.filter(|_| self.list.unit.is_money()) {
                return Err(Unpriced::Price(model.clone().unwrap_or_default(), lack));
            }
        }
        Ok(())
    }

    pub fn is_free(&self) -> bool {
        let has_one_model = self.order.further_models.is_empty() && !self.order.may_switch_model;
        has_one_model && self.prices.iter().all(|price| price.is_free())
    }

    /// What these tokens cost with the dearest of the candidates and of the models that the request names. At least 1.
    pub fn hold(&self, tokens: &Tokens) -> u64 {
        let cost = |price: &Price| {
            let cost =
                self.at_tier(price, tokens, self.asked_tier()).or_else(|| price.of_tokens(tokens, STANDARD_TIER));
            let at_further_tiers = self.order.further_tiers.iter().map(|tier| self.at_tier(price, tokens, tier));
            at_further_tiers.fold(cost, Option::max).unwrap_or(0).saturating_add(price.of_call())
        };
        let dearest = self.offers().map(|(candidate, price)| {
            // One that only draws does not read the conversation.
            let further = self.order.further_models.iter().filter(|&it| Some(it) != self.order.image_model.as_ref());
            let further = further.filter_map(|model| self.list.find(&candidate.seller, Some(model)).ok());
            further.map(|listing| cost(&listing.price)).fold(cost(price), u128::max)
        });
        whole_units(dearest.max().unwrap_or(0)).clamp(1, HIGHEST_HOLD)
    }

    /// At the prices of the candidate that answered.
    pub fn bill(&self, usage: &Usage) -> Bill {
        let Some((candidate, own)) = self.offers().nth(usage.candidate).or(self.offers().next()) else {
            return Bill::default();
        };
        let nothing_more = Details::default();
        let Details { model, tier, uses, further } = usage.details.as_deref().unwrap_or(&nothing_more);
        let tier = tier.as_deref().unwrap_or(self.asked_tier());
        let (mut sum, mut is_guess) = (if usage.all_tokens().is_empty() { 0 } else { own.of_call() }, false);
        let mut add = |cost: Result<u128, u128>| {
            is_guess |= cost.is_err();
            sum = sum.saturating_add(cost.unwrap_or_else(|guess| guess));
        };

        let steps = [(model, &usage.tokens)].into_iter().chain(further.iter().map(|step| (&step.model, &step.tokens)));
        for (index, (model, tokens)) in steps.enumerate().filter(|(_, (_, tokens))| !tokens.is_empty()) {
            let named = model.as_deref().map_or(Some(own.clone()), |name| self.price_of(name, candidate, own));
            add(match named {
                // A further model runs in the call's tier only if it has that.
                Some(price) if index > 0 => {
                    Ok(self.at_tier(&price, tokens, tier).or(price.of_tokens(tokens, STANDARD_TIER)).unwrap_or(0))
                }
                Some(price) => self.at_tier(&price, tokens, tier).ok_or_else(|| self.guess(&price, tokens)),
                None => Err(self.guess(own, tokens)),
            });
        }
        for (tool, count) in uses {
            let times = |fee: u128| fee.saturating_mul((*count).into());
            // An image is paid for in tokens, unless it has a fee.
            let needs_fee = self.list.unit.is_money() && is_paid_tool(tool) && **tool != *IMAGE_GENERATION;
            match own.of_use(tool) {
                Some(fee) => add(Ok(times(fee))),
                None if needs_fee => add(Err(times(own.of_dearest_use()))),
                None => {}
            }
        }
        Bill { units: whole_units(sum), is_guess }
    }

    fn offers(&self) -> impl Iterator<Item = (&Candidate, &Arc<Price>)> {
        self.order.candidates.iter().zip(&self.prices)
    }

    fn asked_tier(&self) -> &str {
        self.order.tiers.first().map_or(STANDARD_TIER, |tier| tier)
    }

    fn at_tier(&self, price: &Price, tokens: &Tokens, tier: &str) -> Option<u128> {
        price.of_tokens(tokens, tier).or_else(|| match (tier, self.order.fast_is_priority) {
            ("fast", true) => price.of_tokens(tokens, "priority"),
            ("priority", true) => price.of_tokens(tokens, "fast"),
            _ => None,
        })
    }

    /// An answer may add a date to the name that the request gave.
    fn price_of(&self, name: &str, candidate: &Candidate, own: &Arc<Price>) -> Option<Arc<Price>> {
        let is_dated = |asked: &str| {
            let date = name.strip_prefix(asked.trim_end_matches("-latest"));
            date.is_some_and(|date| date.bytes().all(|it| it.is_ascii_digit() || b"-@".contains(&it)))
        };
        let find = |name| self.list.find(&candidate.seller, Some(name)).ok().map(|listing| listing.price);
        find(name)
            .or_else(|| candidate.model.as_deref().filter(|asked| is_dated(asked)).map(|_| own.clone()))
            .or_else(|| find(self.order.further_models.iter().find(|asked| is_dated(asked))?))
    }

    fn guess(&self, price: &Price, tokens: &Tokens) -> u128 {
        let standard = price.of_tokens(tokens, STANDARD_TIER).filter(|_| self.list.unit.is_plain());
        standard.unwrap_or_else(|| price.of_tokens_at_dearest(tokens))
    }
}

impl PriceTable {
    /// What these tokens cost with the dearest model, for a call that names none.
    pub fn hold(&self, tokens: &Tokens) -> Option<u64> {
        let costs = self.lines().filter_map(|line| line.price.of_tokens(tokens, STANDARD_TIER));
        costs.max().map(|cost| whole_units(cost).min(HIGHEST_HOLD))
    }
}

fn whole_units(billionths: u128) -> u64 {
    billionths.div_ceil(Weight::ONE.billionths()).try_into().unwrap_or(u64::MAX)
}
