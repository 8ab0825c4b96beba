//! The real binary, on a real Redis.

#[allow(dead_code, reason = "shared with the gateway's tests, which use more of it")]
#[path = "../../../tests/it/harness/redis_server.rs"]
mod redis_server;

use std::collections::HashSet;
use std::process::Stdio;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use redis_server::RedisServer;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};

struct Instance {
    address: String,
    _child: Child,
}

impl Instance {
    async fn start(redis: &RedisServer, flags: &[&str]) -> Self {
        let mut command = Command::new(env!("CARGO_BIN_EXE_shortener"));
        command.args(["--listen", "127.0.0.1:0", "--redis", &redis.url()]).args(flags);
        let mut child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let line = BufReader::new(child.stderr.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
        Self { address: line.strip_prefix("listening on ").expect(&line).to_owned(), _child: child }
    }

    async fn send(&self, method: &str, path: &str, body: String) -> Response<Value> {
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let client = Client::builder(TokioExecutor::new()).build_http::<Full<Bytes>>();
        let (head, body) = client.request(request.body(body.into()).unwrap()).await.unwrap().into_parts();
        Response::from_parts(
            head,
            serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default(),
        )
    }

    async fn post(&self, url: &str) -> Response<Value> {
        self.send("POST", "/api/links", json!({"url": url}).to_string()).await
    }

    async fn shorten(&self, url: &str) -> String {
        self.post(url).await.body()["code"].as_str().unwrap().to_owned()
    }

    async fn follow(&self, code: &str) -> Response<Value> {
        self.send("GET", &format!("/{code}"), String::new()).await
    }
}

const PAGE: &str = "https://example.com/page?a=1#top";

#[tokio::test]
async fn a_short_link_redirects_on_every_instance() {
    let redis = RedisServer::start();
    let first = Instance::start(&redis, &["--public-url", "https://short.example/"]).await;
    let second = Instance::start(&redis, &["--machine", "1", "--permanent"]).await;

    let link = first.post(PAGE).await.into_body();
    let code = link["code"].as_str().unwrap();
    assert_eq!(link["short_url"], format!("https://short.example/{code}"));
    for (instance, status) in [(&first, 302), (&second, 301)] {
        let response = instance.follow(code).await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["location"], PAGE);
    }
    for unknown in ["abc", "", "a/b", "favicon.ico", "0123456789abcdef"] {
        assert_eq!(first.follow(unknown).await.status(), 404);
    }
}

#[tokio::test]
async fn concurrent_posts_give_each_url_one_code_of_its_own() {
    let redis = RedisServer::start();
    let instances = [Instance::start(&redis, &[]).await, Instance::start(&redis, &["--machine", "1"]).await];
    let urls: Vec<_> = (0..100).map(|post| format!("https://example.com/{}", post / 10)).collect();

    let codes = join_all(urls.iter().enumerate().map(|(post, url)| instances[post % 2].shorten(url))).await;
    assert_eq!(urls.iter().zip(&codes).collect::<HashSet<_>>().len(), 10);
    assert_eq!(codes.iter().collect::<HashSet<_>>().len(), 10);
}

#[tokio::test]
async fn cached_links_outlive_redis_and_all_links_outlive_its_restart() {
    let redis = RedisServer::with("appendonly yes\nappendfsync always");
    let (warm, cold) = (Instance::start(&redis, &[]).await, Instance::start(&redis, &["--machine", "1"]).await);
    let code = warm.shorten(PAGE).await;

    redis.kill();
    assert_eq!(warm.follow(&code).await.status(), 302);
    assert_eq!(warm.shorten(PAGE).await, code);
    assert_eq!(warm.post("https://example.com/new").await.status(), 503);
    assert_eq!(cold.follow(&code).await.status(), 503);

    redis.restart();
    for instance in [&cold, &warm] {
        let recovery = async {
            while instance.post("https://example.com/new").await.status() != 200 {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), recovery).await.unwrap();
        assert_eq!(instance.follow(&code).await.headers()["location"], PAGE);
    }
}

#[tokio::test]
async fn the_cache_is_bounded() {
    let redis = RedisServer::start();
    let instance = Instance::start(&redis, &["--cache", "32"]).await;
    let mut codes = Vec::new();
    for link in 0..100 {
        codes.push(instance.shorten(&format!("https://example.com/{link}")).await);
    }

    redis.kill();
    let responses = join_all(codes.iter().map(|code| instance.follow(code))).await;
    let cached = responses.iter().filter(|response| response.status() == 302).count();
    assert!((1..=32).contains(&cached), "{cached}");
}

#[tokio::test]
async fn only_web_urls_of_2048_bytes_at_most_are_taken() {
    let redis = RedisServer::start();
    let instance = Instance::start(&redis, &[]).await;
    let of_length = |length: usize| format!("{:a<length$}", "https://example.com/");

    for url in ["javascript:alert(1)", "ftp://example.com/", "example.com", "https://", "", &of_length(2049)] {
        assert_eq!(instance.post(url).await.status(), 400, "{url}");
    }
    assert_eq!(instance.post(&of_length(2048)).await.status(), 200);
    assert_eq!(instance.post(&of_length(20_000)).await.status(), 413);
    assert_eq!(instance.send("POST", "/api/links", PAGE.to_owned()).await.status(), 400);
    assert_eq!(instance.send("GET", "/api/links", String::new()).await.status(), 405);

    let code = instance.shorten("HTTPS://Example.com/é\r\nSet-Cookie: a").await;
    assert_eq!(instance.follow(&code).await.headers()["location"], "https://example.com/%C3%A9Set-Cookie:%20a");
}
