//! The decision service: other proxies and applications ask whether a request may pass.
//!
//! Each route reads its protocol into a client's request or into descriptors, asks the pipeline about them, and writes the
//! answer in its protocol.

mod call;
mod check;
mod client_request;
mod envoy;
mod error;
mod grpc;
mod health;
mod metrics;
mod receive;
mod reply;
mod route;
mod subrequest;

use std::mem;
use std::rc::Rc;

use http::header::HOST;
use http::{Method, Request, Response};
use hyper::body::Incoming;

use self::call::Call;
use self::client_request::{ClientRequest, RequestLine};
use self::error::CallError;
use self::route::DecisionRoute;
use super::connection::{ClientConnection, close_after};
use crate::pipeline::{DoorOptions, Serving, ToTheEnd, Worker, own_response};

pub use self::check::{CheckInput, CheckReply, SettleInput};
pub use self::metrics::register_metrics;
pub use self::reply::Reply;

/// Answers one call on the decision listener.
pub fn handle(
    worker: &Rc<Worker>,
    client: Rc<ClientConnection>,
    request: Request<Incoming>,
) -> ToTheEnd<Response<Reply>> {
    Serving::start(worker, |serving| answer(Call::new(serving, &client, request)))
}

async fn answer(mut call: Call) -> Response<Reply> {
    let Some(route) = DecisionRoute::at(call.head.uri.path()) else { return Box::pin(outside_the_doors(call)).await };
    let error = match enter(route, &mut call).await {
        Ok(response) => {
            metrics::count_answer(route);
            return response;
        }
        Err(error) => error,
    };
    metrics::count_error(route, &error);
    if !matches!(error, CallError::TooSlow) {
        call.discard_body();
    }
    let mut response = if route.is_grpc() { grpc::failure(&error) } else { error.to_http(call.format) };
    if call.has_body() {
        close_after(response.headers_mut(), call.head.version);
    }
    response
}

/// The rarer doors are boxed, since every call pays for the largest future that it might need.
async fn enter(route: DecisionRoute, call: &mut Call) -> Result<Response<Reply>, CallError> {
    call.check_caller()?;
    match route {
        DecisionRoute::ForwardAuth | DecisionRoute::AuthRequest => subrequest::answer(route, call).await,
        _ if call.head.method != Method::POST => Err(CallError::NotPost),
        DecisionRoute::RateLimit => Box::pin(envoy::rate_limit::over_grpc(call)).await,
        DecisionRoute::RateLimitJson => Box::pin(envoy::rate_limit::over_json(call)).await,
        DecisionRoute::ExtAuthz => Box::pin(envoy::ext_authz::check(call)).await,
        DecisionRoute::Check => Box::pin(check::check(call)).await,
        DecisionRoute::Settle => Box::pin(check::settle(call)).await,
    }
}

async fn outside_the_doors(mut call: Call) -> Response<Reply> {
    let health = match call.head.uri.path() {
        "/healthcheck" => return health::plain(&call.serving.worker),
        "/grpc.health.v1.Health/Check" => health::check,
        "/grpc.health.v1.Health/Watch" => health::watch,
        // A gRPC client reads the 404 as UNIMPLEMENTED.
        _ => return serve_usage(&mut call).await.unwrap_or_else(|error| error.to_http(call.format)),
    };
    let reply = call.read_health_check().await.and_then(|body| health(&call.serving.worker, body));
    reply.map_or_else(|error| grpc::failure(&error), grpc::response)
}

/// Serves `usage_endpoint` as a backend would, for proxies that can't relay a 200 from their check.
async fn serve_usage(call: &mut Call) -> Result<Response<Reply>, CallError> {
    let headers = mem::take(&mut call.head.headers);
    let line = RequestLine {
        method: call.head.method.clone(),
        scheme: None,
        host: headers.get(HOST).cloned(),
        uri: call.head.uri.clone(),
    };
    let ip = call.client_address(None, &headers)?;
    let request = ClientRequest::new(line, headers, ip);
    if !request.passage(call, DoorOptions::UNSEEN).asks_for_usage() {
        return Err(CallError::NotFound);
    }
    call.check_caller()?;
    let response = request.ask(call, DoorOptions::UNSEEN, |passage| own_response(passage, call.format)).await;
    response.map(|response| response.map(Reply::from)).ok_or(CallError::NotFound)
}
