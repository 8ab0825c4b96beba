//! The demo's own traffic. It comes from addresses and accounts of its own, so it spends nobody else's allowance.

use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::join_all;
use http::header::{AUTHORIZATION, HOST};
use http::{Method, Request};
use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::sleep;

use crate::config::Secret;
use crate::policy::request::Field;
use crate::policy::rules::RuleSet;

enum Errand {
    /// One of these paths of the shop.
    Get(&'static [&'static str]),
    Login,
    Export,
    Chat(&'static str),
}

struct Customer {
    account: Option<&'static str>,
    /// It has `hosts` addresses in this network, from `first_host` on.
    network: &'static str,
    first_host: u8,
    hosts: u8,
    errand: Errand,
    /// The mean time between its calls, in milliseconds.
    pause: u64,
}

const SHOPPING: Errand = Errand::Get(&["/orders", "/orders", "/products", "/products", "/products/42", "/cart"]);

static CUSTOMERS: [Customer; 14] = [
    Customer::with_account("acme", 10, SHOPPING, 400),
    Customer::with_account("wonka", 160, SHOPPING, 700),
    Customer::with_account("globex", 40, SHOPPING, 200),
    Customer::with_account("hooli", 70, SHOPPING, 120),
    Customer::with_account("initech", 100, Errand::Get(&["/search", "/search", "/search", "/orders", "/reports"]), 400),
    Customer::with_account("umbrella", 130, SHOPPING, 5_000),
    Customer::with_account("globex", 40, Errand::Chat("chat-small"), 1_000),
    Customer::with_account("hooli", 70, Errand::Chat("chat-small"), 2_000),
    Customer::with_account("hooli", 70, Errand::Chat("chat-large"), 1_500),
    Customer::with_account("initech", 100, Errand::Chat("chat-large"), 4_000),
    Customer::with_account("hooli", 70, Errand::Export, 2_000),
    Customer { account: None, network: "192.0.2", first_host: 1, hosts: 200, errand: SHOPPING, pause: 200 },
    Customer {
        account: None,
        network: "203.0.113",
        first_host: 66,
        hosts: 1,
        errand: Errand::Get(&["/prices"]),
        pause: 400,
    },
    Customer { account: None, network: "203.0.113", first_host: 7, hosts: 1, errand: Errand::Login, pause: 1_200 },
];

/// Asks the export service for more than that can take.
static EXPORTER: Customer = Customer::with_account("initech", 100, Errand::Export, 200);
const EXPORTS_AT_ONCE: usize = 10;

/// False if a rule has a counter that the customers would share with whoever tries the demo.
pub fn use_up_nothing_shared(rules: &RuleSet) -> bool {
    let is_shared = |field: &Field| matches!(field, Field::Method | Field::Path | Field::Param(_));
    let for_requests = rules.rules().iter().filter(|rule| !rule.is_for_descriptors());
    !for_requests.filter_map(|rule| rule.limiting()).any(|limiting| limiting.key.fields().all(is_shared))
}

/// Never ends.
pub async fn keep_calling(proxy: SocketAddr) {
    join_all(CUSTOMERS.iter().chain([&EXPORTER; EXPORTS_AT_ONCE]).map(|customer| customer.keep_calling(proxy))).await;
}

impl Customer {
    const fn with_account(account: &'static str, first_host: u8, errand: Errand, pause: u64) -> Self {
        Self { account: Some(account), network: "198.51.100", first_host, hosts: 20, errand, pause }
    }

    async fn keep_calling(&self, proxy: SocketAddr) {
        loop {
            // Calls fail while the gateway stops, which is nothing to report.
            _ = self.call(proxy).await;
            sleep(Duration::from_millis(fastrand::u64(self.pause / 2..=self.pause * 3 / 2))).await;
        }
    }

    async fn call(&self, proxy: SocketAddr) -> Result<(), Box<dyn Error>> {
        let (request, host, body) = match self.errand {
            Errand::Get(paths) => (Request::get(paths[fastrand::usize(..paths.len())]), "shop.example", String::new()),
            Errand::Login => (Request::post("/login"), "shop.example", String::new()),
            Errand::Export => (Request::get("/export"), "exports.example", String::new()),
            Errand::Chat(model) => {
                let body = json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]});
                let request = Request::post("/v1/chat/completions").header("content-type", "application/json");
                (request, "models.example", body.to_string())
            }
        };
        let address = format!("{}.{}", self.network, self.first_host + fastrand::u8(..self.hosts));
        let mut request = request.header("host", host).header("x-forwarded-for", address);
        if let Some(account) = self.account {
            request = request.header("x-api-key", format!("demo-key-{account}"));
            // Only now and then, since the rules that Penstock ships with have a quota for each user.
            if fastrand::u8(..20) == 0 {
                request = request
                    .header("x-user-id", format!("{}@{account}.example", ["ann", "bob", "eve"][fastrand::usize(..3)]));
            }
        }
        send(proxy, request.body(body)?).await
    }
}

/// What the sample shop's support desk has done before the visitor arrives.
pub async fn play_support_desk(admin: SocketAddr, token: Option<Secret>) {
    let ban = |field, value, reason| json!({"field": field, "value": value, "for": "24h", "reason": reason});
    let doubled = json!({"rule": "plan-rate", "key": "globex", "times": 2, "for": "2h", "reason": "A product launch"});
    let changes = [
        (Method::PUT, "/api/overrides", doubled),
        (Method::POST, "/api/credits", json!({"rule": "plan-quota", "key": "wonka", "amount": 50_000})),
        (Method::PUT, "/api/bans", ban("account", "umbrella", "Chargeback on the last invoice")),
        (Method::PUT, "/api/bans", ban("ip", "203.0.113.128/25", "Card testing from a hosting provider")),
    ];
    for (method, route, body) in changes {
        let mut request = Request::builder().method(method).uri(route).header(HOST, "localhost");
        if let Some(token) = &token {
            request = request.header(AUTHORIZATION, format!("Bearer {}", token.expose()));
        }
        // Some flags close the admin API, and the demo is of use all the same.
        if let Ok(request) = request.body(body.to_string()) {
            _ = send(admin, request).await;
        }
    }
}

/// One request to the demo's own gateway. Reads the answer to its end, and drops it.
async fn send(address: SocketAddr, request: Request<String>) -> Result<(), Box<dyn Error>> {
    let (mut sender, connection) = http1::handshake(TokioIo::new(TcpStream::connect(address).await?)).await?;
    spawn_local(connection);
    sender.send_request(request).await?.into_body().collect().await?;
    Ok(())
}
