//! What a handler gives back: a reply, or why the request is turned down.

use std::fmt::Display;

use bytes::Bytes;
use http::header::{
    ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use http::{HeaderName, HeaderValue, Method, Response, StatusCode};
use http_body_util::Full;
use schemars::{JsonSchema, SchemaGenerator};
use serde::Serialize;
use serde_json::{Value, json};

use crate::accounts::Refused;
use crate::counters::{ChangeError, Unavailable};
use crate::fleet::Unreachable;
use crate::policy::rules::InvalidKeyValues;
use crate::telemetry;

pub type AdminResponse = Response<Full<Bytes>>;

/// Nothing inline, nothing from elsewhere, and no way for a script to turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

pub fn with_type(content_type: &'static str, body: impl Into<Bytes>) -> AdminResponse {
    let mut answer = Response::new(Full::new(body.into()));
    let headers = [
        (CONTENT_TYPE, content_type),
        (CACHE_CONTROL, "no-store"),
        (CONTENT_SECURITY_POLICY, POLICY),
        (REFERRER_POLICY, "no-referrer"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    answer.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    answer
}

/// What a handler may return.
pub trait AdminReply {
    /// Its status, and its response object in OpenAPI.
    fn describe(schemas: &mut SchemaGenerator) -> (u16, Value);
    fn into_response(self) -> Result<AdminResponse, AdminError>;
}

impl<T: Serialize + JsonSchema> AdminReply for T {
    fn describe(schemas: &mut SchemaGenerator) -> (u16, Value) {
        let content = json!({"application/json": {"schema": schemas.subschema_for::<T>()}});
        (200, json!({"description": "The answer.", "content": content}))
    }

    fn into_response(self) -> Result<AdminResponse, AdminError> {
        let mut body = Vec::new();
        telemetry::write_json_line(&mut body, &self).map_err(AdminError::internal)?;
        Ok(with_type("application/json", body))
    }
}

/// A reply about something that the call has made.
pub struct Created<T>(pub T);

impl<T: AdminReply> AdminReply for Created<T> {
    fn describe(schemas: &mut SchemaGenerator) -> (u16, Value) {
        (201, T::describe(schemas).1)
    }

    fn into_response(self) -> Result<AdminResponse, AdminError> {
        let mut response = self.0.into_response()?;
        *response.status_mut() = StatusCode::CREATED;
        Ok(response)
    }
}

pub struct PlainText {
    /// `text/plain`, with its parameters.
    pub content_type: &'static str,
    pub body: String,
}

impl PlainText {
    pub fn new(body: &str) -> Self {
        Self { content_type: "text/plain; charset=utf-8", body: body.to_owned() }
    }
}

impl AdminReply for PlainText {
    fn describe(_: &mut SchemaGenerator) -> (u16, Value) {
        (200, json!({"description": "The answer.", "content": {"text/plain": {"schema": {"type": "string"}}}}))
    }

    fn into_response(self) -> Result<AdminResponse, AdminError> {
        Ok(with_type(self.content_type, self.body))
    }
}

/// A reply with no content.
pub struct Done;

impl AdminReply for Done {
    fn describe(_: &mut SchemaGenerator) -> (u16, Value) {
        (204, json!({"description": "Done."}))
    }

    fn into_response(self) -> Result<AdminResponse, AdminError> {
        let mut response = AdminResponse::default();
        *response.status_mut() = StatusCode::NO_CONTENT;
        Ok(response)
    }
}

/// Why a request is turned down. Its text never repeats a value from the request, which may be a secret.
pub struct AdminError {
    status: StatusCode,
    detail: String,
    header: Option<(HeaderName, HeaderValue)>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Problem")]
pub struct ErrorBody {
    r#type: &'static str,
    title: &'static str,
    status: u16,
    detail: String,
}

impl AdminError {
    pub fn new(status: StatusCode, detail: impl Display) -> Self {
        Self { status, detail: detail.to_string(), header: None }
    }

    pub fn bad_request(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn not_found(detail: impl Display) -> Self {
        Self::new(StatusCode::NOT_FOUND, detail)
    }

    pub fn internal(error: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, error)
    }

    pub fn unauthorized() -> Self {
        let error = Self::new(StatusCode::UNAUTHORIZED, "Send the admin token as Authorization: Bearer TOKEN.");
        Self { header: Some((WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))), ..error }
    }

    pub fn method_not_allowed<'a>(allowed: impl IntoIterator<Item = &'a Method>) -> Self {
        let mut names: Vec<_> =
            allowed.into_iter().map(|it| if it == Method::GET { "GET, HEAD" } else { it.as_str() }).collect();
        names.sort_by_key(|name| !name.starts_with("GET"));
        let allowed = names.join(", ");
        let error = Self::new(StatusCode::METHOD_NOT_ALLOWED, format!("Use {allowed}."));
        Self { header: allowed.parse().ok().map(|allowed| (ALLOW, allowed)), ..error }
    }

    pub fn into_response(self) -> AdminResponse {
        let Self { status, detail, header } = self;
        let title = status.canonical_reason().unwrap_or_default();
        let body = json!(ErrorBody { r#type: "about:blank", title, status: status.as_u16(), detail });
        let mut response = with_type("application/problem+json", format!("{body}\n"));
        *response.status_mut() = status;
        response.headers_mut().extend(header);
        response
    }
}

impl From<Unavailable> for AdminError {
    fn from(_: Unavailable) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "Redis is unavailable, and the counters are there.")
    }
}

impl From<ChangeError> for AdminError {
    fn from(error: ChangeError) -> Self {
        match error {
            ChangeError::Database(error) => {
                Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("The database is unavailable: {error}."))
            }
            ChangeError::Unavailable(_) | ChangeError::NotKept(_) => Unavailable.into(),
        }
    }
}

impl From<Unreachable> for AdminError {
    fn from(cause: Unreachable) -> Self {
        match cause {
            Unreachable::Redis(unavailable) => unavailable.into(),
            Unreachable::Database(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, cause),
        }
    }
}

impl From<Refused> for AdminError {
    fn from(refused: Refused) -> Self {
        match refused {
            Refused::Invalid(problem) => Self::bad_request(format!("Nothing was changed: {problem}.")),
            Refused::Unknown(what) => Self::not_found(format!("There is no such {what}.")),
            Refused::Conflict(problem) => Self::new(StatusCode::CONFLICT, format!("Nothing was changed: {problem}.")),
            Refused::Database(error) => ChangeError::Database(error).into(),
        }
    }
}

impl From<InvalidKeyValues> for AdminError {
    fn from(fault: InvalidKeyValues) -> Self {
        Self::bad_request(format!("Cannot find the counter: {fault}."))
    }
}
