//! One route: what is said about it, and the handler that answers it.

use futures_util::future::LocalBoxFuture;
use http::Method;
use hyper::body::Incoming;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::Value;

use super::access::Access;
use super::answer::{AdminError, AdminReply, AdminResponse, Done};
use super::input::{self, Input, Place};
use crate::counters::limiter::Limiter;
use crate::pipeline::{Gateway, Snapshot};
use crate::policy::rules::Rule;

pub const ID: &str = "{id}";

/// What a handler is given beside its input.
#[derive(Clone, Copy)]
pub struct AdminCall<'a> {
    pub gateway: &'a Gateway,
    pub snapshot: &'a Snapshot,
    pub limiter: &'a Limiter,
    /// What stands for `{id}` in the route's path, decoded.
    pub id: &'a str,
    /// As it was sent.
    pub query: &'a str,
    /// Whether the caller has [`Access::Change`].
    pub may_change: bool,
}

impl<'a> AdminCall<'a> {
    /// The live rule with this name, and its index.
    pub fn rule(self, name: &str) -> Result<(usize, &'a Rule), AdminError> {
        let unknown = || AdminError::not_found("No live rule has that name. /api/rules lists them.");
        self.snapshot.rules.find(name).ok_or_else(unknown)
    }
}

pub struct AdminRoute {
    pub about: About,
    pub answer: Box<Handler>,
}

type Handler = dyn for<'a> Fn(AdminCall<'a>, Incoming) -> LocalBoxFuture<'a, Result<AdminResponse, AdminError>>;

pub struct About {
    pub method: Method,
    pub path: &'static str,
    pub access: Access,
    /// The `operationId`, after which generated clients name their functions.
    pub id: &'static str,
    pub summary: &'static str,
    pub note: Option<&'static str>,
    /// An input that succeeds, as an object.
    pub example: Value,
    pub fails: &'static [u16],
    /// Where the input is, and its schema.
    pub input: Option<(Place, Value)>,
    pub reply: fn(&mut SchemaGenerator) -> (u16, Value),
}

/// It answers HEAD too.
pub fn get(path: &'static str, access: Access, id: &'static str, summary: &'static str) -> About {
    let (method, example) = (Method::GET, Value::Null);
    About { method, path, access, id, summary, note: None, example, fails: &[], input: None, reply: Done::describe }
}

pub fn post(path: &'static str, access: Access, id: &'static str, summary: &'static str) -> About {
    About { method: Method::POST, ..get(path, access, id, summary) }
}

pub fn put(path: &'static str, access: Access, id: &'static str, summary: &'static str) -> About {
    About { method: Method::PUT, ..get(path, access, id, summary) }
}

pub fn patch(path: &'static str, access: Access, id: &'static str, summary: &'static str) -> About {
    About { method: Method::PATCH, ..get(path, access, id, summary) }
}

pub fn delete(path: &'static str, access: Access, id: &'static str, summary: &'static str) -> About {
    About { method: Method::DELETE, ..get(path, access, id, summary) }
}

impl About {
    /// What stands for `{id}` in a request's path, or nothing if the route has none. `None` if it is another route's.
    pub fn id_in<'p>(&self, path: &'p str) -> Option<&'p str> {
        let Some((before, after)) = self.path.split_once(ID) else { return (self.path == path).then_some("") };
        path.strip_prefix(before)?.strip_suffix(after).filter(|id| !id.is_empty() && !id.contains('/'))
    }

    pub fn note(self, note: &'static str) -> Self {
        Self { note: Some(note), ..self }
    }

    pub fn example(self, example: Value) -> Self {
        Self { example, ..self }
    }

    pub fn fails(self, fails: &'static [u16]) -> Self {
        Self { fails, ..self }
    }

    pub fn to<I: Input, R: AdminReply>(
        self,
        handler: impl AsyncFn(AdminCall<'_>, I) -> Result<R, AdminError> + Copy + 'static,
    ) -> AdminRoute {
        AdminRoute {
            about: Self { input: I::describe(), reply: R::describe, ..self },
            answer: Box::new(move |call, body| {
                Box::pin(async move { handler(call, input::read(call.query, body).await?).await?.into_response() })
            }),
        }
    }

    /// For a route that another listener answers, and whose body serde reads.
    pub fn typed<B: JsonSchema, R: AdminReply>(self) -> Self {
        let mut schemas = SchemaSettings::draft2020_12().with(|it| it.inline_subschemas = true).into_generator();
        Self { input: Some((Place::Body, schemas.subschema_for::<B>().into())), reply: R::describe, ..self }
    }
}
