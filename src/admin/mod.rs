//! The admin listener: health checks, metrics, the API and the dashboard.
//!
//! Start at `table`, which lists every route. A route's handler is a function from a typed input to a typed reply.
//! [`Admin`] finds a request's route in the table, and `openapi` describes the same table. So to add a route, declare
//! its input with `input!`, derive `Serialize` and `JsonSchema` for its reply, write the handler and give it a row.

mod access;
mod accounts;
mod answer;
mod assets;
mod audit;
mod bans;
mod client;
mod counters_found;
mod credits;
mod explain;
mod fleet;
mod history;
mod input;
mod keys;
mod openapi;
mod overrides;
mod route;
mod search;
mod standing;
mod status;
mod subject;
mod table;
mod talkers;

use std::net::SocketAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{Method, Request};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;

use self::access::Access;
use self::answer::{AdminError, AdminResponse};
use self::route::{AdminCall, AdminRoute};
use crate::counters::limiter::Limiter;
use crate::pipeline::Gateway;

pub struct Admin {
    routes: Vec<AdminRoute>,
    gateway: Arc<Gateway>,
    limiter: Limiter,
    /// The address that the listener is bound to.
    bound: SocketAddr,
}

impl Admin {
    /// Call it on the runtime that will serve the listener.
    pub fn new(gateway: Arc<Gateway>, bound: SocketAddr) -> Self {
        Self { routes: table::routes(), limiter: Limiter::new(&gateway.store), gateway, bound }
    }

    pub async fn handle(&self, request: Request<Incoming>) -> AdminResponse {
        let (request, body) = request.into_parts();
        self.dispatch(&request, body).await.unwrap_or_else(AdminError::into_response)
    }

    async fn dispatch(&self, request: &Parts, body: Incoming) -> Result<AdminResponse, AdminError> {
        let (snapshot, path) = (self.gateway.live.snapshot(), request.uri.path());
        let check = |access| access::check(request, access, &snapshot.settings.admin, self.bound);
        let method = if request.method == Method::HEAD { &Method::GET } else { &request.method };
        let at_path: Vec<_> = self.routes.iter().filter(|route| route.about.id_in(path).is_some()).collect();

        if let Some(route) = at_path.iter().find(|route| route.about.method == method) {
            check(route.about.access)?;
            let id = percent_decode_str(route.about.id_in(path).unwrap_or_default()).decode_utf8();
            let id = id.map_err(|_| AdminError::bad_request("The path is not UTF-8."))?;
            let call = AdminCall {
                id: &id,
                gateway: &self.gateway,
                snapshot: &snapshot,
                limiter: &self.limiter,
                query: request.uri.query().unwrap_or_default(),
                may_change: check(Access::Change).is_ok(),
            };
            return (route.answer)(call, body).await;
        }

        // Only a caller with access learns which routes the API lacks.
        if path.starts_with("/api/") {
            let reads_by_post = |it: &&AdminRoute| it.about.method == Method::POST && it.about.access == Access::Read;
            let reads = method == Method::GET || at_path.iter().any(reads_by_post);
            check(if reads { Access::Read } else { Access::Change })?;
        }
        match at_path[..] {
            [] if method == Method::GET => {
                assets::find(path).ok_or_else(|| AdminError::not_found("There is no such route."))
            }
            [] => Err(AdminError::method_not_allowed([&Method::GET])),
            _ => Err(AdminError::method_not_allowed(at_path.iter().map(|route| &route.about.method))),
        }
    }
}
