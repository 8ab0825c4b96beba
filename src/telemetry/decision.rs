//! The words in which metrics and the access log tell what became of a request.

/// What the gateway did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Allowed,
    Limited,
    Blocked,
    Exempt,
    /// The gateway's own 503.
    Unavailable,
    /// The gateway's own 400, 401, 404 or 405.
    Invalid,
}

impl Decision {
    pub const ALL: [Self; 6] =
        [Self::Allowed, Self::Limited, Self::Blocked, Self::Exempt, Self::Unavailable, Self::Invalid];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Limited => "limited",
            Self::Blocked => "blocked",
            Self::Exempt => "exempt",
            Self::Unavailable => "unavailable",
            Self::Invalid => "invalid",
        }
    }
}

/// What one rule made of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleDecision {
    Allowed,
    /// Allowed, after a wait in a leaky bucket.
    Delayed,
    Limited,
    Blocked,
    Exempt,
    /// A shadow rule would have refused it.
    Shadowed,
}

impl RuleDecision {
    pub const ALL: [Self; 6] =
        [Self::Allowed, Self::Delayed, Self::Limited, Self::Blocked, Self::Exempt, Self::Shadowed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allowed => "allowed",
            Self::Delayed => "delayed",
            Self::Limited => "limited",
            Self::Blocked => "blocked",
            Self::Exempt => "exempt",
            Self::Shadowed => "shadowed",
        }
    }
}
