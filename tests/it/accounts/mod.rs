//! Accounts: API keys, plans and contracts.

mod admin;
mod connections;
mod contracts;
mod errors;
mod example;
mod file;
mod formats;
mod keys;
mod notify;
mod service;
mod set_headers;
mod spellings;
mod usage_endpoint;

use std::sync::{Arc, Mutex};

use http::Response;
use http_body_util::BodyExt;
use serde_json::Value;

use crate::harness::{Body, Call, Gateway, Setup, Upstream, eventually, full};

const ACCOUNTS: &str = "key,account,plan\nk-ann,ann,free\nk-acme-1,acme,pro\nk-acme-2,acme,pro\n";
const NO_RULES: &str = "rules: []";

impl Setup {
    /// Knows the keys in `csv`, which come in `x-api-key`.
    fn with_accounts(self, csv: &str) -> Self {
        self.config("identity: {accounts: {key: header.x-api-key, file: accounts.csv}}").file("accounts.csv", csv)
    }
}

impl Gateway {
    fn as_key(&self, key: &str) -> Call {
        self.get("/").header("x-api-key", key)
    }

    /// Replaces the accounts file, and waits until the gateway has counted a reload with this `result`.
    async fn save_accounts(&self, csv: &str, result: &str) {
        let selector = format!(r#"penstock_accounts_reloads_total{{result="{result}"}}"#);
        let before = self.metric(&selector).await;
        self.folder.write("accounts.csv", csv);
        self.metric_reaches(&selector, before + 1.0).await;
    }
}

/// A seller's server, which keeps the JSON that is posted to it.
struct Billing {
    server: Upstream,
    received: Arc<Mutex<Vec<Value>>>,
}

impl Billing {
    fn answering<F>(answer: impl Fn(Value) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let (received, answer) = (Arc::<Mutex<Vec<Value>>>::default(), Arc::new(answer));
        let kept = received.clone();
        let server = Upstream::with(move |request| {
            let (kept, answer) = (kept.clone(), answer.clone());
            async move {
                assert_eq!(request.method(), "POST");
                let body: Value = serde_json::from_slice(&request.collect().await.unwrap().to_bytes()).unwrap();
                kept.lock().unwrap().push(body.clone());
                answer(body).await
            }
        });
        Self { server, received }
    }

    fn webhook() -> Self {
        Self::answering(async |_| reply(204, ""))
    }

    fn received(&self) -> Vec<Value> {
        self.received.lock().unwrap().clone()
    }

    async fn receives(&self, posts: usize) -> Vec<Value> {
        eventually(&format!("{posts} posts arrive"), async || self.received().len() >= posts).await;
        self.received()
    }
}

fn reply(status: u16, body: impl ToString) -> Response<Body> {
    Response::builder().status(status).body(full(body.to_string())).unwrap()
}

pub fn sha256(key: &str) -> String {
    use sha2::Digest;
    sha2::Sha256::digest(key).iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A file of so many keys, `k-0` and up, each with an account of its own.
fn numbered_accounts(rows: usize) -> String {
    let plan = |row: usize| ["free", "pro", "enterprise"][row % 3];
    let rows = (0..rows).map(|row| format!("k-{row},customer-{row},{}\n", plan(row)));
    format!("key,account,plan\n{}", rows.collect::<String>())
}
