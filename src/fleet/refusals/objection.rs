//! Each reason for which a request was refused, or would have been.

use crate::counters::limiter::Verdict;
use crate::policy::rules::{Denial, Rule};
use crate::policy::{Charge, Refusal};

pub struct Objection<'a> {
    pub rule: Option<&'a str>,
    pub shadow: bool,
    pub cause: Ground<'a>,
}

pub enum Ground<'a> {
    Counter(&'a Charge, Refusal),
    Denial(&'a Denial),
    /// A shadow rule that needed no counter.
    Shadow,
    /// This upstream had no room.
    Shed(&'a str),
}

impl<'a> Objection<'a> {
    pub fn each(verdict: &'a Verdict, rules: &'a [Rule], mut take: impl FnMut(Self)) {
        for (charge, standing) in verdict.counted() {
            if let Some(refusal) = standing.refusal {
                take(Self {
                    rule: Some(&*charge.tier.rule),
                    shadow: charge.tier.terms.shadow,
                    cause: Ground::Counter(charge, refusal),
                });
            }
        }
        let named = |indexes: &'a [usize]| indexes.iter().filter_map(move |&index| rules.get(index));
        for rule in named(&verdict.shadowed).filter(|rule| !rule.is_exemption()) {
            take(Self { rule: Some(&*rule.name), shadow: true, cause: Ground::Shadow });
        }
        match &verdict.denial {
            None | Some(Denial::Limited | Denial::StoreDown) => {}
            Some(denial) => {
                let by = |rule: Option<&'a str>| Self { rule, shadow: false, cause: Ground::Denial(denial) };
                let by_rules = named(denial.rules()).map(|rule| by(Some(&*rule.name)));
                by_rules.chain(denial.rules().is_empty().then(|| by(None))).for_each(take);
            }
        }
    }

    pub fn of_upstream(name: &'a str) -> Self {
        Self { rule: None, shadow: false, cause: Ground::Shed(name) }
    }

    pub fn upstream(&self) -> Option<&'a str> {
        if let Ground::Shed(name) = self.cause { Some(name) } else { None }
    }

    pub fn charge(&self) -> Option<&'a Charge> {
        if let Ground::Counter(charge, _) = self.cause { Some(charge) } else { None }
    }

    /// The rule, if the client's own conduct made it object, and not an outage.
    pub fn blaming_rule(&self) -> Option<&'a str> {
        self.rule.filter(|_| !matches!(self.cause, Ground::Counter(_, Refusal::Unavailable)))
    }

    /// For an operator, so a rule's `message` has no part in it.
    pub fn reason(&self) -> String {
        match self.cause {
            Ground::Counter(charge, Refusal::Spent) if charge.cost > 1 => {
                format!("The limit has no room for a cost of {}.", charge.unit().show(charge.cost))
            }
            Ground::Counter(_, Refusal::Spent) => "The limit is used up.".into(),
            Ground::Counter(_, Refusal::Held) => "Requests in flight hold what is left of the limit.".into(),
            Ground::Counter(_, Refusal::Banned) => "The rule has banned the client.".into(),
            Ground::Counter(charge, Refusal::TooLarge) => {
                format!("A cost of {} can never fit the limit.", charge.unit().show(charge.cost))
            }
            Ground::Counter(_, Refusal::Share) => "Redis is down, and this gateway's share is used up.".into(),
            Ground::Counter(_, Refusal::Unavailable | Refusal::Unknown | Refusal::Leased) => {
                "Redis is down, and on_failure is deny.".into()
            }
            Ground::Denial(Denial::Blocked(_)) => "The rule blocks this request.".into(),
            Ground::Denial(Denial::Banned { .. }) => "An operator has banned the client.".into(),
            Ground::Denial(denial) => denial.to_string(),
            Ground::Shed(upstream) => format!("The upstream {upstream} had no room."),
            Ground::Shadow => "The rule would turn this request away without counting it.".into(),
        }
    }
}
