//! Why a request got no response.

use std::io;

use http::StatusCode;
use rustix::io::Errno;

/// A cause for the operator's log. Clients never see it, since it may name internal addresses.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Says whose fault it was; the status follows from that.
#[derive(Debug, thiserror::Error)]
pub enum UpstreamError {
    #[error("cannot connect: {0}")]
    Unreachable(Error),
    #[error("no connection within the `connect` timeout")]
    ConnectTimeout,
    #[error("the connection closed before any answer")]
    Closed,
    #[error("no valid response: {0}")]
    BadResponse(Error),
    #[error("the server did not process the request, and it can't be sent again")]
    Unprocessed,
    #[error("no response in time")]
    ResponseTimeout,
    #[error("no file descriptor is left for another connection; raise the limit (`ulimit -n`)")]
    OutOfFds,
    #[error("the request's body stalled")]
    UploadStalled,
    #[error("the request's body is broken")]
    UploadBroken,
    #[error("the request's path leads out of `strip_prefix`, or the server's path")]
    LeavesPrefix,
}

impl UpstreamError {
    pub(super) fn of_connecting(error: Error) -> Self {
        match error.downcast_ref().and_then(Errno::from_io_error) {
            Some(Errno::MFILE | Errno::NFILE) => Self::OutOfFds,
            _ => Self::Unreachable(error),
        }
    }

    /// In TLS 1.3 a server rejects our certificate, or the lack of one, only after our side of the handshake is over.
    pub(super) fn of_closing(cause: Option<&io::Error>) -> Self {
        match cause.filter(|cause| cause.kind() == io::ErrorKind::InvalidData) {
            Some(tls_error) => Self::Unreachable(tls_error.to_string().into()),
            None => Self::Closed,
        }
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::Unreachable(_) | Self::Closed | Self::BadResponse(_) | Self::Unprocessed => StatusCode::BAD_GATEWAY,
            Self::ConnectTimeout | Self::ResponseTimeout => StatusCode::GATEWAY_TIMEOUT,
            Self::OutOfFds => StatusCode::SERVICE_UNAVAILABLE,
            Self::UploadStalled => StatusCode::REQUEST_TIMEOUT,
            Self::UploadBroken | Self::LeavesPrefix => StatusCode::BAD_REQUEST,
        }
    }

    /// What the client is told.
    pub fn for_client(&self) -> &'static str {
        match self {
            Self::OutOfFds => "The gateway has too many requests in flight.",
            Self::Unreachable(_) => "The service can't be reached.",
            Self::Closed | Self::BadResponse(_) | Self::Unprocessed => "The service gave no valid response.",
            Self::ConnectTimeout | Self::ResponseTimeout => "The service did not respond in time.",
            Self::UploadStalled => "The request's body made no progress for 60 seconds.",
            Self::UploadBroken => "The request's body is malformed or incomplete.",
            Self::LeavesPrefix => "The request's path leads out of the service's prefix.",
        }
    }

    pub fn blames_client(&self) -> bool {
        matches!(self, Self::UploadStalled | Self::UploadBroken | Self::LeavesPrefix)
    }

    /// Whether other requests would likely fare no better on this server.
    pub(super) fn blames_server(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::ConnectTimeout | Self::Closed | Self::ResponseTimeout)
    }
}
