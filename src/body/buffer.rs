//! Reads a request's body into memory, which is counted against one bound for the whole process.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http_body_util::BodyExt;
use hyper::body::Body;
use prometheus::PullingGauge;
use tokio::time::{Instant, timeout_at};

use super::BodyError;
use crate::config::Settings;

/// A body's stated length is believed up to here. Beyond it, memory is taken only as the bytes arrive.
const FIRST_ALLOCATION: usize = 256 << 10;

static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// The bytes that all bodies take now.
pub fn memory_in_use() -> usize {
    IN_USE.load(Relaxed)
}

pub fn memory_gauge() -> prometheus::Result<PullingGauge> {
    let help = "The memory that the request bodies being read take.";
    PullingGauge::new("penstock_body_memory_bytes", help, Box::new(|| memory_in_use() as f64))
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// For one body, before and after decompression.
    pub each: usize,
    /// For all bodies together.
    pub total: usize,
}

impl Limits {
    pub fn of(settings: &Settings) -> Self {
        Self { each: settings.max_body, total: settings.max_body_memory }
    }
}

/// A part of the bound, given back when dropped.
#[derive(Debug, Default)]
pub struct Reservation(usize);

impl Reservation {
    pub fn grow(&mut self, bytes: usize, limits: Limits) -> Result<(), BodyError> {
        let within_bound = |used: usize| used.checked_add(bytes).filter(|&used| used <= limits.total);
        IN_USE.fetch_update(Relaxed, Relaxed, within_bound).map_err(|_| BodyError::OutOfMemory)?;
        self.0 += bytes;
        Ok(())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        IN_USE.fetch_sub(self.0, Relaxed);
    }
}

pub struct Buffer {
    bytes: Vec<u8>,
    reservation: Reservation,
    limits: Limits,
    expected: Option<usize>,
}

impl Buffer {
    pub fn new(expected: Option<usize>, limits: Limits) -> Self {
        Self { bytes: Vec::new(), reservation: Reservation::default(), limits, expected }
    }

    pub fn append(&mut self, data: &[u8]) -> Result<(), BodyError> {
        let (needed, reserved) = (self.bytes.len() + data.len(), self.reservation.0);
        if needed > self.limits.each {
            return Err(BodyError::TooLarge(self.limits.each));
        }
        if needed > reserved {
            let capacity = match self.expected {
                Some(expected) => (2 * reserved).max(FIRST_ALLOCATION).min(expected),
                None => 2 * reserved,
            };
            let capacity = capacity.clamp(needed, self.limits.each);
            self.reservation.grow(capacity - reserved, self.limits)?;
            self.bytes.reserve_exact(capacity - self.bytes.len());
        }
        self.bytes.extend_from_slice(data);
        Ok(())
    }

    /// The memory stays counted until the last copy of the result is dropped.
    pub fn freeze(self) -> Bytes {
        Bytes::from_owner(self)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// A body takes shared memory while it arrives, so it may fall only this far behind the slowest allowed rate.
const MAX_LAG: Duration = Duration::from_secs(10);
const MIN_BYTES_PER_SECOND: f64 = 8192.;

/// Returns the body as it was sent, and its trailers.
pub async fn receive(
    body: &mut (impl Body<Data = Bytes> + Unpin),
    limits: Limits,
) -> Result<(Bytes, Option<HeaderMap>), BodyError> {
    let expected = body.size_hint().exact().map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    if expected.is_some_and(|length| length > limits.each) {
        return Err(BodyError::TooLarge(limits.each));
    }
    let (mut buffer, mut trailers) = (Buffer::new(expected, limits), None);
    let mut deadline = Instant::now() + MAX_LAG;
    while let Some(frame) = timeout_at(deadline, body.frame()).await.map_err(|_| BodyError::TooSlow)? {
        match frame.map_err(|_| BodyError::Incomplete)?.into_data() {
            Ok(data) => {
                buffer.append(&data)?;
                let earned = Duration::from_secs_f64(data.len() as f64 / MIN_BYTES_PER_SECOND);
                deadline = (deadline + earned).min(Instant::now() + MAX_LAG);
            }
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
    }
    Ok((buffer.freeze(), trailers))
}
