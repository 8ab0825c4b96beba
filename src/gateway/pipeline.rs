//! The way of a request: judge, wait, forward, settle, answer.

use std::rc::Rc;

use http::{Request, Response};
use hyper::body::{Body, Incoming};
use tokio::time::Instant;

use super::answer::Audience;
use super::record::Record;
use super::stop::Stop;
use super::{Gateway, ResponseBody, Snapshot};
use crate::limiter::{Ending, Verdict};
use crate::proxy::Client;
use crate::upstream::{Download, Progress, Upload};

/// One request, from its head until that of its response. Dropped early if the client leaves.
pub(super) struct Exchange<'a> {
    pub gateway: &'a Gateway,
    pub client: &'a Client,
    pub snapshot: &'a Snapshot,
    pub head: http::request::Parts,
    pub upload: Upload,
    pub progress: Option<Rc<Progress>>,
    pub audience: Audience,
    pub record: Record,
    pub verdict: Option<Verdict>,
}

impl Gateway {
    pub async fn handle(self: Rc<Self>, client: Rc<Client>, request: Request<Incoming>) -> Response<ResponseBody> {
        let snapshot = self.snapshot();
        let (head, body) = request.into_parts();
        let upload = client.upload(body);
        let mut exchange = Exchange {
            gateway: &self,
            client: &client,
            snapshot: &snapshot,
            progress: upload.progress(),
            upload,
            audience: Audience::of(&head, &snapshot.settings),
            record: Record::begin(&self, &client, &snapshot),
            verdict: None,
            head,
        };
        match exchange.run().await {
            Ok(response) => exchange.relay(response),
            Err(stop) => exchange.refuse(&stop),
        }
    }
}

impl<'a> Exchange<'a> {
    async fn run(&mut self) -> Result<Response<Download>, Stop<'a>> {
        let (upstream, delay, mut now) = self.judge().await?;
        if !delay.is_zero() {
            Box::pin(self.wait_until(now + delay)).await?;
            now = Instant::now();
        }
        let response = self.forward(upstream, now).await;
        match &response {
            Ok(response) => self.settle(Ending::Response(response.status(), response.headers())).await,
            // Left unsettled, as when a client leaves: it pays what it held.
            Err(failure) if failure.blames_client() => {}
            Err(_) => self.settle(Ending::GatewayError).await,
        }
        let is_over = |it: &Response<Download>| it.body().is_end_stream() && !it.status().is_informational();
        if response.as_ref().ok().is_none_or(is_over)
            && let Some(release) = self.verdict.as_mut().and_then(Verdict::release_places)
        {
            release.await;
        }
        response.map_err(Stop::Upstream)
    }
}
