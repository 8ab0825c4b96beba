//! Bans that an operator makes by hand, and a list of those that rules have started.
//!
//! The bans of rules are enforced by the store, and are noted here only to be listed.

mod ban;
mod by_rule;

use std::sync::Arc;

use parking_lot::Mutex;

pub use self::ban::{Ban, BanTarget};
pub use self::by_rule::RuleBan;
use self::by_rule::RuleBans;
use super::decrees::{Decrees, Shelf};
use super::link::Link;
use crate::books::{Books, DecreeKind};
use crate::counters::limiter::Verdict;
use crate::counters::{Unavailable, wall_clock};
use crate::policy::request::Facts;
use crate::policy::rules::RuleSet;

const BY_RULE: &str = "by-rule";

pub struct Bans {
    pub by_hand: Decrees<Ban>,
    /// With Redis, only those that have not been sent there yet.
    by_rule: Mutex<RuleBans>,
    /// None without Redis.
    shelf: Option<Shelf>,
}

impl Bans {
    pub(super) fn new(link: &Link, books: Option<&Books>) -> Arc<Self> {
        Arc::new(Self {
            by_hand: Decrees::new(link, books),
            by_rule: Mutex::default(),
            shelf: Shelf::new(link, DecreeKind::Ban),
        })
    }

    /// The bans by hand on the request's address, user and account, the longest first.
    pub fn against(&self, facts: &Facts) -> Vec<Arc<Ban>> {
        let table = self.by_hand.glance();
        if table.is_empty() { Vec::new() } else { table.index.against(facts, wall_clock()) }
    }

    /// Notes the bans that a verdict has started.
    pub fn note(&self, verdict: &Verdict, rules: &RuleSet, facts: &Facts) {
        for (charge, standing) in verdict.entries().filter(|(charge, _)| !charge.tier.terms.shadow) {
            if let Some(standing) = standing.filter(|standing| standing.starts_ban) {
                let key = rules.key_of(charge, facts);
                self.by_rule.lock().insert(RuleBan::new(charge, key), wall_clock() + standing.wait);
            }
        }
    }

    /// Some may have ended early, by a reset or by an edit of their rule.
    pub async fn by_rule(&self) -> Result<Vec<RuleBan>, Unavailable> {
        let Some(shelf) = &self.shelf else { return Ok(self.by_rule.lock().bans().cloned().collect()) };
        self.send_rule_bans(shelf).await?;
        shelf.notes(BY_RULE, wall_clock()).await
    }

    pub(super) async fn catch_up(&self) {
        if let Some(shelf) = &self.shelf {
            let _ = self.send_rule_bans(shelf).await;
        }
        self.by_rule.lock().drop_ended(wall_clock());
        self.by_hand.catch_up().await;
    }

    async fn send_rule_bans(&self, shelf: &Shelf) -> Result<(), Unavailable> {
        let unsent = self.by_rule.lock().clone();
        shelf.add_notes(BY_RULE, unsent.with_ends(), wall_clock()).await?;
        self.by_rule.lock().remove(&unsent);
        Ok(())
    }
}
