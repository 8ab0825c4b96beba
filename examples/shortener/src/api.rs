//! The routes.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE, LOCATION, RETRY_AFTER};
use http::{Method, Request, StatusCode};
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use serde::Deserialize;
use serde_json::json;
use url::Url;

use crate::Options;
use crate::id::could_be_code;
use crate::links::{Links, Unavailable};

const LONGEST_URL: usize = 2048;
const LONGEST_BODY: usize = 16 * 1024;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

type Response = http::Result<http::Response<Full<Bytes>>>;

#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(r#"the body must be JSON, as in {{"url": "https://example.com/"}}"#)]
    Body,
    #[error("the body is longer than {LONGEST_BODY} bytes")]
    LongBody,
    #[error("the URL must be a whole http or https URL")]
    Url,
    #[error("the URL is longer than {LONGEST_URL} bytes")]
    LongUrl,
    #[error("there is no such link")]
    NotFound,
    #[error("this path takes only {0}")]
    Method(&'static str),
    #[error("the link store can't be reached")]
    Unavailable,
}

impl From<Unavailable> for Refusal {
    fn from(_: Unavailable) -> Self {
        Self::Unavailable
    }
}

impl Refusal {
    fn response(&self) -> Response {
        let response = http::Response::builder().header(CONTENT_TYPE, "application/json");
        let response = match self {
            Self::Body | Self::Url | Self::LongUrl => response.status(StatusCode::BAD_REQUEST),
            Self::LongBody => response.status(StatusCode::PAYLOAD_TOO_LARGE),
            Self::NotFound => response.status(StatusCode::NOT_FOUND),
            Self::Method(allowed) => response.status(StatusCode::METHOD_NOT_ALLOWED).header(ALLOW, *allowed),
            Self::Unavailable => response.status(StatusCode::SERVICE_UNAVAILABLE).header(RETRY_AFTER, 1),
        };
        response.body(json!({"error": self.to_string()}).to_string().into())
    }
}

pub struct Shortener {
    links: Links,
    public_url: String,
    redirect: StatusCode,
}

impl Shortener {
    pub fn new(options: &Options) -> redis::RedisResult<Self> {
        Ok(Self {
            links: Links::new(options)?,
            public_url: options.public_url.as_str().trim_end_matches('/').to_owned(),
            redirect: if options.permanent { StatusCode::MOVED_PERMANENTLY } else { StatusCode::FOUND },
        })
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        let answer = match (head.method, head.uri.path()) {
            (Method::POST, "/api/links") => self.create(body).await,
            (_, "/api/links") => Err(Refusal::Method("POST")),
            // Healthy without Redis too, since cached links still redirect.
            (Method::GET | Method::HEAD, "/healthz") => Ok(Ok(http::Response::new("ok\n".into()))),
            (Method::GET | Method::HEAD, path) => self.follow(path).await,
            _ => Err(Refusal::Method("GET, HEAD")),
        };
        answer.unwrap_or_else(|refusal| refusal.response())
    }

    async fn create(&self, body: Incoming) -> Result<Response, Refusal> {
        let url = wanted_url(&read(body).await?)?;
        let code = self.links.shorten(url.as_str()).await?;
        let link = json!({"code": *code, "short_url": format!("{}/{code}", self.public_url), "url": url.as_str()});
        Ok(http::Response::builder().header(CONTENT_TYPE, "application/json").body(link.to_string().into()))
    }

    async fn follow(&self, path: &str) -> Result<Response, Refusal> {
        let code = path.strip_prefix('/').filter(|code| could_be_code(code)).ok_or(Refusal::NotFound)?;
        let url = self.links.resolve(code).await?.ok_or(Refusal::NotFound)?;
        Ok(http::Response::builder().status(self.redirect).header(LOCATION, &*url).body(Full::default()))
    }
}

async fn read(body: Incoming) -> Result<Bytes, Refusal> {
    match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, LONGEST_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(Refusal::LongBody),
        _ => Err(Refusal::Body),
    }
}

/// In its normal form, which is printable ASCII and so is safe in a header.
fn wanted_url(body: &[u8]) -> Result<Url, Refusal> {
    #[derive(Deserialize)]
    struct Wanted {
        url: String,
    }

    let wanted: Wanted = serde_json::from_slice(body).map_err(|_| Refusal::Body)?;
    let url =
        Url::parse(&wanted.url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or(Refusal::Url)?;
    if url.as_str().len() > LONGEST_URL { Err(Refusal::LongUrl) } else { Ok(url) }
}
