//! Makes the response that the client sees, from the upstream's or from a reason to stop.

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CONNECTION, EXPECT, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode, Version};
use http_body_util::BodyExt;
use hyper::body::Body;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::pipeline::Exchange;
use super::response_body::Content;
use super::stop::Stop;
use super::{ResponseBody, limit_headers};
use crate::config::Settings;
use crate::proxy::cors::Grant;
use crate::proxy::hygiene::{self, Flaw};
use crate::proxy::{Busy, Format, Pace, Tunnel};
use crate::upstream::{Download, Failure};

/// A refused body up to this size is read and thrown away, which is cheaper than a new connection.
const DISCARD_LIMIT: u64 = 64 << 10;
const DISCARD_TIME_LIMIT: Duration = Duration::from_secs(30);

/// What the response must know of the request, whose head goes to the upstream.
pub(super) struct Audience {
    version: Version,
    format: Format,
    awaits_continue: bool,
    cors: Option<Box<Grant>>,
}

impl Audience {
    pub fn of(request: &Parts, settings: &Settings) -> Self {
        Self {
            version: request.version,
            format: Format::of(request),
            awaits_continue: request.headers.contains_key(EXPECT),
            cors: settings.cors.as_ref().and_then(|cors| Grant::to(request, cors)),
        }
    }
}

impl Exchange<'_> {
    pub fn relay(mut self, mut response: Response<Download>) -> Response<ResponseBody> {
        hygiene::clean_response(response.headers_mut());
        *response.version_mut() = Version::HTTP_11;
        self.record.answered(response.status());
        if self.audience.format == Format::Grpc
            && let Some(upload) = &self.progress
        {
            upload.allow_rest();
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return self.deliver(response.map(Content::Relayed), false);
        }

        let (mut head, download) = response.into_parts();
        let Some(tunnel) = Tunnel::new(download) else { return self.refuse(&Stop::Upstream(Failure::Closed)) };
        hygiene::mark_as_websocket(&mut head.headers);
        self.add_own_headers(&mut head.headers);
        self.client.switch_to(tunnel.holding((self.record, self.verdict)));
        Response::from_parts(head, ResponseBody::empty())
    }

    pub fn refuse(mut self, stop: &Stop) -> Response<ResponseBody> {
        let mut headers = mem::take(&mut self.head.headers);
        headers.clear();
        match stop {
            Stop::Unidentified { .. } => _ = headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer")),
            Stop::Flawed(Flaw::Connect) => {
                headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"));
            }
            _ => {}
        }
        let response = match self.audience.cors.as_ref().and_then(|grant| grant.preflight_headers()) {
            Some(headers) => {
                let mut response = Response::new(Bytes::new());
                (*response.status_mut(), *response.headers_mut()) = (StatusCode::NO_CONTENT, headers);
                response
            }
            None => stop.explain(self.snapshot.rules.rules(), self.verdict.as_ref(), |problem| {
                problem.response(self.audience.format, headers)
            }),
        };
        self.record.stopped(stop);
        if response.status() == StatusCode::NO_CONTENT {
            self.record.answered(response.status());
        }
        let body_in_the_way =
            self.progress.as_ref().is_some_and(|upload| !upload.is_complete()) && !self.discard_upload();
        self.deliver(response.map(Content::Own), body_in_the_way || matches!(stop, Stop::Flawed(_)))
    }

    /// Tells whether the body will be out of the next request's way.
    fn discard_upload(&mut self) -> bool {
        let small = self.upload.size_hint().exact().is_some_and(|length| (1..=DISCARD_LIMIT).contains(&length));
        // Dropping an HTTP/2 body resets its stream, and some clients then throw the answer away.
        let multiplexed = self.audience.version == Version::HTTP_2;
        if !multiplexed && (!small || self.audience.awaits_continue) {
            return false;
        }
        let (mut upload, busy) = (mem::take(&mut self.upload), (!multiplexed).then(|| Busy::new(self.client)));
        spawn_local(timeout(DISCARD_TIME_LIMIT, async move {
            while let Some(Ok(_)) = upload.frame().await {}
            drop(busy);
        }));
        true
    }

    fn deliver(self, mut response: Response<Content>, last_on_connection: bool) -> Response<ResponseBody> {
        self.add_own_headers(response.headers_mut());
        let closing = last_on_connection || self.gateway.pace.get() == Pace::Draining;
        if closing && self.audience.version != Version::HTTP_2 {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            if self.audience.version == Version::HTTP_10 {
                // Or hyper would add `keep-alive` for a client that asked for it.
                *response.version_mut() = Version::HTTP_10;
            }
        }
        let places = self.verdict.filter(|verdict| verdict.holds_places()).map(Box::new);
        response.map(|content| ResponseBody::new(content, self.record, places, self.audience.version))
    }

    fn add_own_headers(&self, headers: &mut HeaderMap) {
        if let Some(verdict) = &self.verdict {
            limit_headers::add(headers, verdict, self.snapshot.settings.headers);
        }
        if let Some(grant) = &self.audience.cors {
            grant.apply(headers);
        }
    }
}
