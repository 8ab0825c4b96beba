//! Why a token gives a request no claims.

use jsonwebtoken::errors::{Error, ErrorKind};

/// In the order of the checks, so that the greatest comes from the key that got furthest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Rejection {
    #[error("no key fits its kid and alg")]
    NoKey,
    #[error("its signature is wrong")]
    Signature,
    #[error("it is not a signed JWT that can be read")]
    Unreadable,
    #[error("its iss is not an accepted issuer")]
    Issuer,
    #[error("its aud is not an accepted audience")]
    Audience,
    #[error("it is not valid yet")]
    Early,
    #[error("it has expired")]
    Expired,
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidIssuer => Self::Issuer,
            ErrorKind::InvalidAudience => Self::Audience,
            ErrorKind::MissingRequiredClaim(claim) if claim == "iss" => Self::Issuer,
            ErrorKind::MissingRequiredClaim(_) => Self::Audience,
            ErrorKind::InvalidSignature => Self::Signature,
            _ => Self::Unreadable,
        }
    }
}
