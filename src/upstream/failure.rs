//! Why a request got no response.

use http::{Request, StatusCode};

use super::Upload;

/// A cause for the operator's log. Clients never see it, since it may name internal addresses.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Says whose fault it was; the status follows from that.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot connect: {0}")]
    Unreachable(Error),
    #[error("no connection within the `connect` timeout")]
    ConnectTimeout,
    #[error("the connection closed before any answer")]
    Closed,
    #[error("no valid response: {0}")]
    BadResponse(Error),
    #[error("no response in time")]
    ResponseTimeout,
    #[error("no file descriptor is left for another connection; raise the limit (`ulimit -n`)")]
    OutOfDescriptors,
    #[error("the request's body stalled")]
    UploadStalled,
    #[error("the request's body is broken")]
    UploadBroken,
}

impl Failure {
    pub fn status(&self) -> StatusCode {
        match self {
            Self::Unreachable(_) | Self::Closed | Self::BadResponse(_) => StatusCode::BAD_GATEWAY,
            Self::ConnectTimeout | Self::ResponseTimeout => StatusCode::GATEWAY_TIMEOUT,
            Self::OutOfDescriptors => StatusCode::SERVICE_UNAVAILABLE,
            Self::UploadStalled => StatusCode::REQUEST_TIMEOUT,
            Self::UploadBroken => StatusCode::BAD_REQUEST,
        }
    }

    pub fn blames_client(&self) -> bool {
        matches!(self, Self::UploadStalled | Self::UploadBroken)
    }

    /// Whether other requests would likely fare no better on this server.
    pub(super) fn blames_server(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::ConnectTimeout | Self::Closed | Self::ResponseTimeout)
    }
}

/// How one try on one connection went wrong.
pub(super) enum Setback {
    /// The connection was gone before any of the request was written.
    Unsent(Box<Request<Upload>>),
    Failed(Failure),
}
