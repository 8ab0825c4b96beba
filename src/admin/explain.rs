//! `/api/explain`: what a request would meet, as `penstock explain` tells it. Nothing is counted.

use std::net::IpAddr;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http::Method;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Value, json};

use super::answer::AdminError;
use super::input::{Shape, input, text, texts_as};
use super::route::AdminCall;
use crate::doors::proxy::hygiene;
use crate::offline::explanation::{DryRun, Explanation, Outcome, headers_of};
use crate::pipeline::Snapshot;
use crate::policy::request::{Descriptor, Facts, request_head};

input! {
    struct ExplainBody in Body {
        /// A URL or a path. Required without domain.
        url: Result<String, AdminError> = text("a URL or a path").if_used(),
        method: Result<Method, AdminError> = text("an HTTP method").or("GET").if_used(),
        ip: Result<IpAddr, AdminError> = text("an IP address").or("127.0.0.1").if_used(),
        /// Lines such as "name: value".
        headers: Result<Vec<String>, AdminError> = header_lines().or(json!([])).if_used(),
        body: Result<String, AdminError> = text("a text").or("").if_used(),
        domain: Option<String> = text("a text").optional(),
        /// Entries such as "KEY=VALUE".
        descriptors: Result<Vec<(String, String)>, AdminError> = entries().or(json!([])).if_used(),
        /// Also tell what the request would get now, with the counters as they are.
        live: bool = Shape::new(json!({"type": "boolean"}), "true or false", Value::as_bool).or(false),
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Explained {
    /// As penstock explain --json prints it.
    #[schemars(with = "Explanation<'static>")]
    explanation: Value,
    /// As penstock explain prints it.
    text: String,
    warning: Option<String>,
    /// With live.
    #[serde(flatten)]
    outcome: Option<Outcome>,
}

pub async fn explain(call: AdminCall<'_>, asked: ExplainBody) -> Result<Explained, AdminError> {
    let Snapshot { settings, rules, accounts, .. } = call.snapshot;
    let dry_run = DryRun { accounts: accounts.as_ref(), gateway: Some(call.gateway), limiter: None };
    let live_run = asked.live.then_some(DryRun { limiter: Some(call.limiter), ..dry_run });
    if let Some(domain) = &asked.domain {
        let entries = asked.descriptors?;
        let entries = entries.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect();
        let descriptor = Descriptor { domain, entries };
        let explain = async |run: DryRun| run.descriptor(settings, rules, &descriptor).await;
        return explained(&explain(dry_run).await, OptionFuture::from(live_run.map(explain)).await);
    }

    let (url, method, ip, headers) = (asked.url?, asked.method?, asked.ip?, asked.headers?);
    let content = Bytes::from(asked.body?);

    let unfit = |fault: String| AdminError::bad_request(format!("Cannot explain the request: {fault}"));
    let head = headers_of(&headers).and_then(|headers| request_head(method, &url, headers));
    let mut head = head.map_err(|it| unfit(it.to_string()))?;
    hygiene::clean_request(&mut head, ip, &settings.identity)
        .map_err(|flaw| unfit(format!("{}. {flaw}", flaw.as_prediction())))?;
    let facts = || Facts::new(&head.method, &head.uri, &head.headers, ip, &settings.identity);
    let explain = async |run: DryRun| run.request(settings, rules, facts(), &content).await.map_err(unfit);
    explained(&explain(dry_run).await?, OptionFuture::from(live_run.map(explain)).await.transpose()?)
}

fn explained(explanation: &Explanation, live: Option<Explanation>) -> Result<Explained, AdminError> {
    let warning = explanation.token_rejection.map(|rejection| format!("The token is ignored: {rejection}"));
    let text = explanation.to_string();
    Ok(Explained {
        explanation: serde_json::to_value(explanation).map_err(AdminError::internal)?,
        text,
        warning,
        outcome: live.map(|live| live.outcome),
    })
}

fn entries() -> Shape<Vec<(String, String)>> {
    texts_as("a list of texts such as \"KEY=VALUE\"", |entry| {
        entry.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()))
    })
}

fn header_lines() -> Shape<Vec<String>> {
    texts_as("a list of texts such as \"name: value\"", |line| line.contains(':').then(|| line.to_owned()))
}
