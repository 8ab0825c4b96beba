//! The life of a request, at every door and in every tool.

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{Response, StatusCode};
use jiff::Timestamp;
use tokio::time::Instant;

use super::passage::{Passage, Stop};
use super::receipt::Receipt;
use super::routing::Route;
use super::usage_endpoint;
use crate::body::Limits;
use crate::config::PriceSettings;
use crate::counters::limiter::{ResponseStatus, Verdict};
use crate::fleet::Overrides;
use crate::models::Habits;
use crate::policy::algorithm::Millis;
use crate::policy::pricing::PriceList;
use crate::policy::request::Facts;
use crate::policy::rules::Denial;

/// Takes a request through its steps, has its door answer it, and makes its receipt.
///
/// The future must run to its end. A client that leaves only cuts its waits short.
pub async fn run<D: Door>(environment: &impl Environment, door: &mut D, passage: &mut Passage<'_>) -> D::Answer {
    let place = environment.admit();
    let steps = async |door: &mut D, passage: &mut Passage<'_>| {
        // Admit. The door has stopped the request already if it is malformed.
        passage.stop.take().map_or(Ok(()), Err)?;
        place.as_ref().ok_or(Stop::Overloaded)?;

        // Identify. The head tells which API the client speaks, and so how to read its body and how to refuse it.
        if passage.facts.has_two_tokens() {
            return Err(Stop::Malformed(
                StatusCode::BAD_REQUEST,
                "The request gives Authorization twice, with different values.".into(),
            ));
        } else if passage.facts.has_head() {
            environment.identify(&mut passage.facts, passage.options.deadline).await?;
        }
        let mut route = passage.route();

        // Bans and unknown keys come before anything that costs memory or a call to Redis.
        let ban = environment.ban(&passage.facts).map(|retry| Denial::Banned { retry });
        if let Some(denial) = ban.or_else(|| passage.facts.account.as_ref().err().copied().map(Denial::Account)) {
            return passage.deny(denial);
        }
        if passage.asks_for_usage() {
            return Err(Stop::Answered(Box::new(Box::pin(environment.usage(passage)).await)));
        }

        // Read the body, if anything needs it. The choice of the upstream may.
        if matches!(route, Route::ByModel(_)) {
            let body = Box::pin(door.body(passage.body_limits(), true)).await?;
            route = passage.route_by_model(body.as_ref())?;
        }
        passage.check_route(route)?;
        if let Some(inspection) = passage.plan_inspection()
            && let Some(body) = Box::pin(door.body(inspection.limits, inspection.requires_body())).await?
        {
            passage.inspect(&inspection, &body, environment.prices(passage.settings.prices.as_ref()))?;
        }
        if let Some(upstream) = passage.upstream {
            door.reserve(upstream)?;
        }

        // Judge.
        passage.assess(environment.overrides(), environment.habits());
        environment.judge(&mut passage.verdict, passage.options.deadline).await;
        let judged = passage.conclude();
        environment.still_wanted()?;
        judged?;

        // Wait in the leaky buckets, and then for room at the upstream.
        if passage.verdict.delay() > 0 {
            Box::pin(environment.wait_for_turn(passage)).await?;
        }
        if let Some((upstream, settings)) =
            passage.upstream.zip(passage.upstream_settings()).filter(|it| it.1.has_queue())
        {
            // A slow upload then takes no slot, a client that leaves is noticed, and the request can be sent again.
            if settings.is_pool() && passage.facts.headers().contains_key(CONTENT_LENGTH) {
                let body = Box::pin(door.body(passage.body_limits(), false)).await;
                body.inspect_err(|_| passage.ending.response = ResponseStatus::GatewayError)?;
            }
            environment.wait_for_room(passage, door.signed_in_to(upstream)).await?;
        }
        Ok(())
    };
    passage.stop = steps(door, passage).await.err();

    // At the proxy, this makes the attempts and relays the response up to its last frame.
    let answer = door.answer(passage).await;

    environment.settle(passage).await;
    environment.record(&Receipt::of(passage));
    answer
}

/// What a request is decided with: a running gateway, or a tool's own counters and clock.
///
/// The provided methods are those of a tool, which has no bans, no overload, and nothing to wait for.
pub trait Environment {
    /// A place among the requests in flight, which lasts until it is dropped.
    fn admit(&self) -> Option<impl Sized> {
        Some(())
    }

    /// Sets `facts.account`.
    async fn identify(&self, _facts: &mut Facts<'_>, _deadline: Option<Instant>) -> Result<(), Stop> {
        Ok(())
    }

    /// What is left of an operator's ban on the client.
    fn ban(&self, _facts: &Facts) -> Option<Millis> {
        None
    }

    fn overrides(&self) -> Option<&Overrides> {
        None
    }

    fn prices(&self, settings: Option<&PriceSettings>) -> Option<PriceList> {
        Some(settings?.list(Timestamp::now()))
    }

    /// The answer of `usage_endpoint`.
    async fn usage(&self, passage: &Passage<'_>) -> Response<Bytes> {
        usage_endpoint::wrong_method(&passage.facts).unwrap_or_default()
    }

    /// What the clients' finished model calls were like.
    fn habits(&self) -> Option<&Habits> {
        None
    }

    /// Puts the verdict's charges to their counters.
    async fn judge(&self, verdict: &mut Verdict, deadline: Option<Instant>);

    /// Fails if the client has left.
    fn still_wanted(&self) -> Result<(), Stop> {
        Ok(())
    }

    async fn wait_for_turn(&self, _passage: &mut Passage<'_>) -> Result<(), Stop> {
        Ok(())
    }

    /// `signed_in_to` is the server that the client's connection is tied to.
    async fn wait_for_room(&self, _passage: &mut Passage<'_>, _signed_in_to: Option<u64>) -> Result<(), Stop> {
        Ok(())
    }

    /// Makes the request's cost final, by its ending. A second call changes nothing.
    async fn settle(&self, passage: &mut Passage<'_>);

    fn record(&self, receipt: &Receipt);
}

/// A way in which requests come in. It knows a protocol, and holds no policy.
pub trait Door {
    type Answer;

    /// The whole body. `None` if the door does not have it, or if it is not `required` and would be hard to keep.
    async fn body(&mut self, limits: Limits, required: bool) -> Result<Option<Bytes>, Stop>;

    /// Makes sure that the request can be sent to this upstream, before it is charged.
    fn reserve(&mut self, _upstream: usize) -> Result<(), Stop> {
        Ok(())
    }

    /// The server of this upstream that the client's connection is tied to.
    fn signed_in_to(&self, _upstream: usize) -> Option<u64> {
        None
    }

    /// Serves a request that has passed or was stopped, and tells `passage` how that went.
    async fn answer(&mut self, passage: &mut Passage<'_>) -> Self::Answer;
}

/// [`run`], for a door that is only asked about a request, and has all of it at hand.
pub async fn inquire<T>(
    environment: &impl Environment,
    passage: &mut Passage<'_>,
    body: KnownBody<'_>,
    answer: impl FnMut(&mut Passage<'_>) -> T,
) -> T {
    run(environment, &mut Inquiry { body, answer }, passage).await
}

/// What a door that is only asked has of a request's body.
#[derive(Clone, Copy)]
pub enum KnownBody<'a> {
    Nothing,
    Whole(&'a Bytes),
    Cut,
}

struct Inquiry<'a, F> {
    body: KnownBody<'a>,
    answer: F,
}

impl<T, F: FnMut(&mut Passage<'_>) -> T> Door for Inquiry<'_, F> {
    type Answer = T;

    async fn body(&mut self, _: Limits, required: bool) -> Result<Option<Bytes>, Stop> {
        match self.body {
            KnownBody::Whole(body) => Ok(Some(body.clone())),
            KnownBody::Cut if required => Err(Stop::Malformed(
                StatusCode::PAYLOAD_TOO_LARGE,
                "The request's body is too large to be checked.".into(),
            )),
            KnownBody::Cut | KnownBody::Nothing => Ok(None),
        }
    }

    async fn answer(&mut self, passage: &mut Passage<'_>) -> T {
        (self.answer)(passage)
    }
}
