//! The tiers that `limit_from` and `resets_on` have lately given clients.

use std::sync::{Arc, OnceLock};

use quick_cache::sync::Cache;

use crate::policy::Tier;

const REMEMBERED: usize = 16_384;

/// All that a client's tier follows from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Contract {
    /// The address of the tier that the overrides chose.
    pub chosen: Option<usize>,
    /// A hash of the limit's text.
    pub limit: Option<u128>,
    pub day: Option<u8>,
}

/// Clients with the same contract share a tier, so that a request parses and allocates nothing.
#[derive(Debug, Default)]
pub struct ClientTiers(OnceLock<Box<Cache<Contract, Option<Arc<Tier>>>>>);

impl ClientTiers {
    pub(super) fn get_or_make(
        &self,
        contract: Contract,
        make: impl FnOnce() -> Option<Arc<Tier>>,
    ) -> Option<Arc<Tier>> {
        let known = self.0.get_or_init(|| Cache::new(REMEMBERED).into());
        known.get(&contract).unwrap_or_else(|| {
            let tier = make();
            known.insert(contract, tier.clone());
            tier
        })
    }
}
