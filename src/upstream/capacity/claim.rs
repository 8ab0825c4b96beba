//! What a request asks of an upstream's capacity, and what the upstream made of it.

use super::decay::Seconds;
use super::queue::{ClientKey, Lane};

#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub client: ClientKey,
    pub weight: f64,
    pub max_wait: Seconds,
    /// The same for requests that likely take equally long.
    pub route: u64,
    /// The hash of its model's name, or 0.
    pub model: u64,
    /// The most that it may use.
    pub tokens: TokenCount,
    pub affinity: Affinity,
    /// The servers that it does not go to.
    pub avoids: ServerSet,
    /// It has been sent before.
    pub is_again: bool,
}

impl Claim {
    /// Equal for requests that can go to the same servers.
    pub fn choice(&self) -> u64 {
        let bound_to = match self.affinity {
            Affinity::Stays(key) | Affinity::At(key) => key,
            Affinity::None | Affinity::Prefers(_) => 0,
        };
        self.model ^ bound_to.rotate_left(21) ^ self.avoids.0.rotate_left(42)
    }

    pub fn lane(&self) -> Lane {
        match self.choice() {
            0 => 0,
            key => (mixed(key) % 64) as Lane,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TokenCount {
    pub input: f64,
    pub output: f64,
}

impl TokenCount {
    pub fn total(self) -> f64 {
        self.input + self.output
    }
}

/// Which server a request belongs on. Each key has one *home* among the servers, the same at every gateway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affinity {
    /// They take turns.
    None,
    /// This key's home while that has room.
    Prefers(u64),
    /// This key's home, and no other.
    Stays(u64),
    /// The server with this ID, and no other.
    At(u64),
}

/// Of the servers' positions. Past 64 they share bits, which only ends a request's tries sooner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServerSet(u64);

impl ServerSet {
    pub fn with(self, position: usize) -> Self {
        Self(self.0 | 1 << (position % 64))
    }

    pub fn has(self, position: usize) -> bool {
        self.with(position) == self
    }

    pub fn has_all(self, servers: usize) -> bool {
        (0..servers).all(|position| self.has(position))
    }
}

/// Why a request can't go yet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blocked {
    /// When time alone will have made room. Infinite if that takes another request's end.
    pub until: Seconds,
    /// Nothing can make room any sooner.
    pub is_certain: bool,
}

impl Blocked {
    pub const FULL: Self = Self::likely_until(f64::INFINITY);

    pub const fn likely_until(until: Seconds) -> Self {
        Self { until, is_certain: false }
    }

    pub const fn surely_until(until: Seconds) -> Self {
        Self { until, is_certain: true }
    }

    /// For a request that either would do for.
    pub fn or(self, other: Self) -> Self {
        Self { until: self.until.min(other.until), is_certain: self.is_certain && other.is_certain }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Outcome {
    #[default]
    Served,
    /// The request was at fault, which says nothing of the server.
    Rejected,
    /// The gateway sends too much. It has the time that the server asks for.
    Limited(Option<Seconds>),
    /// The server has too much to do.
    Busy(Option<Seconds>),
    Failed,
    /// No request would fare better: it can't be reached, or rejects its key.
    Unusable,
}

/// What a provider's headers say of one of its limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QuotaReading {
    pub unit: QuotaUnit,
    pub limit: Option<f64>,
    pub remaining: f64,
    /// Until all of it is back.
    pub reset: Option<Seconds>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuotaUnit {
    Requests,
    Tokens,
    InputTokens,
    OutputTokens,
}

impl QuotaUnit {
    pub const ALL: [Self; 4] = [Self::Requests, Self::Tokens, Self::InputTokens, Self::OutputTokens];

    pub fn name(self) -> &'static str {
        match self {
            Self::Requests => "requests",
            Self::Tokens => "tokens",
            Self::InputTokens => "input tokens",
            Self::OutputTokens => "output tokens",
        }
    }

    pub fn of(self, tokens: TokenCount) -> f64 {
        match self {
            Self::Requests => 1.,
            Self::Tokens => tokens.total(),
            Self::InputTokens => tokens.input,
            Self::OutputTokens => tokens.output,
        }
    }
}

/// Spreads a number's bits, in the same way at every gateway.
pub fn mixed(number: u64) -> u64 {
    xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes())
}
