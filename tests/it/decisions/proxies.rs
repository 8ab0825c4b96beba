//! nginx, ingress-nginx, Caddy, Traefik and Envoy ask Penstock, with the configurations that the manual shows.

use futures_util::future::join_all;
use serde_json::json;

use super::proxy::{Make, Proxy};
use super::{FIVE_PER_IP, service, shipped};
use crate::harness::{Call, Client, Gateway, Setup, Signal, Socket, Store, clear_of_the_hour, count};

/// Makes a test of `async fn NAME(make: Make)` for each proxy that shows Penstock whole requests.
macro_rules! behind_each_proxy {
    ($($name:ident),+ $(,)?) => {$(
        mod $name {
            behind_each_proxy!(@tests $name:
                nginx Nginx, ingress_nginx IngressNginx, traefik Traefik, envoy EnvoyExtAuthz,
                caddy Caddy("caddy"), caddy_2_11_1 Caddy("caddy-2.11.1"), caddy_of_debian Caddy("caddy-debian"));
        }
    )+};
    (@tests $name:ident: $($test:ident $make:ident $(($program:literal))?),+) => {$(
        #[tokio::test]
        async fn $test() {
            super::$name(super::Make::$make $(($program))?).await;
        }
    )+};
}

behind_each_proxy!(
    five_pass_and_no_refused_request_reaches_the_backend,
    a_client_cannot_describe_itself,
    each_kind_of_refusal_keeps_its_status,
    set_headers_replace_the_clients,
    the_user_chooses_what_happens_while_penstock_is_down,
);

async fn five_pass_and_no_refused_request_reaches_the_backend(make: Make) {
    let gateway = Setup::new(FIVE_PER_IP).with_decisions().config("cors: {origins: ['*']}").start().await;
    let proxy = Proxy::start(make, &gateway).await;
    for remaining in (0..5).rev() {
        let reply = proxy.client.request("POST", "/items?a=1").body("hello").await;
        assert_eq!((reply.status, reply.text().as_str()), (200, "hello"));
        if make == Make::Traefik {
            assert!(!reply.headers.contains_key("x-ratelimit-limit"), "the manual says that Traefik can't copy them");
        } else {
            assert_eq!((reply.number("x-ratelimit-limit"), reply.number("x-ratelimit-remaining")), (5, remaining));
        }
    }
    let refusal = proxy.get("/").await;
    assert_eq!((refusal.status, refusal.number("x-ratelimit-remaining")), (429, 0));
    assert!((600..=720).contains(&refusal.number("retry-after")));
    if !matches!(make, Make::Nginx | Make::IngressNginx) {
        assert_eq!(refusal.header("content-type"), "application/problem+json");
        assert_eq!(refusal.json()["violated-policies"][0], "five");
    }

    for method in ["GET", "HEAD", "POST", "OPTIONS", "PURGE"] {
        for content_type in ["text/plain", "application/grpc", "application/grpc-web+proto"] {
            let call = proxy.client.request(method, "/Echo/Say").header("content-type", content_type);
            let reply = call.header("origin", "https://app.test").header("access-control-request-method", "PUT").await;
            // Envoy takes any answer from Penstock as a refusal, so it can give those of Penstock's own proxy.
            assert!(reply.status == 429 || make == Make::EnvoyExtAuthz, "{method} {content_type}: {reply:?}");
        }
    }
    assert_eq!(gateway.upstream().requests(), 5);
}

async fn a_client_cannot_describe_itself(make: Make) {
    let rules = "rules: [{name: login, match: {host: api.test, method: POST, path: /login}, key: ip, limit: 1/hour}]";
    let gateway = service(rules).await;
    let proxy = Proxy::start(make, &gateway).await;
    let login = || proxy.client.request("POST", "/login").header("host", "api.test");
    assert_eq!(login().await.status, 200);
    for (name, value) in [
        ("x-forwarded-for", "203.0.113.9"),
        ("x-real-ip", "203.0.113.9"),
        ("forwarded", "for=203.0.113.9;host=other.test"),
        ("x-envoy-external-address", "203.0.113.9"),
        ("x-forwarded-host", "other.test"),
        ("x-forwarded-method", "GET"),
        ("x-forwarded-uri", "/free"),
        ("x-original-method", "GET"),
        ("x-original-url", "http://other.test/free"),
        ("x-penstock-status", "204"),
    ] {
        assert_eq!(login().header(name, value).await.status, 429, "{name}");
    }
    // Envoy refuses this by itself.
    let dropping = login().header("connection", "x-forwarded-for, x-forwarded-host, x-forwarded-uri, x-original-url");
    assert_eq!(dropping.await.status, if make == Make::EnvoyExtAuthz { 400 } else { 429 });
    assert_eq!(gateway.upstream().requests(), 1);
}

async fn each_kind_of_refusal_keeps_its_status(make: Make) {
    let rules = "rules: [{name: closed, match: {path: /closed}, action: block},
                         {name: members, match: {path: /members}, key: user, if_missing: deny, limit: 9/hour}]";
    let gateway = service(rules).await;
    let proxy = Proxy::start(make, &gateway).await;
    assert_eq!(proxy.get("/closed").await.status, 403);
    let anonymous = proxy.get("/members").await;
    assert_eq!((anonymous.status, anonymous.header("www-authenticate")), (401, "Bearer"));
    assert_eq!(proxy.get("/members").user("ann").user("bob").await.status, 400);
    assert_eq!(gateway.upstream().requests(), 0);

    let unlimited = proxy.get("/open").await;
    assert!(unlimited.status == 200 && !unlimited.headers.contains_key("x-ratelimit-limit"), "{unlimited:?}");
}

async fn set_headers_replace_the_clients(make: Make) {
    let config = "decisions: {set_headers: {x-account: {from: query.name}}}";
    let gateway = Setup::new("rules: [{name: many, limit: 99/hour}]").with_decisions().config(config).start().await;
    let proxy = Proxy::edited(make, &gateway, &[to_pass_the_account(make)]).await;
    for (target, expected) in [("/?name=acme", &["acme"][..]), ("/", &[]), ("/?name={env.PATH}", &["{env.PATH}"])] {
        assert_eq!(proxy.get(target).await.status, 200);
        assert_eq!(accounts_seen(&gateway), expected, "{target}");
        assert_eq!(with_forged_accounts(proxy.get(target)).await.status, 200);
        assert_eq!(accounts_seen(&gateway), expected, "{target}");
    }
}

/// The other files do so as they ship.
fn to_pass_the_account(make: Make) -> (&'static str, &'static str) {
    let lines = "auth_request_set $account $account$upstream_http_x_account;
                 location / { proxy_set_header X-Account $account;";
    if make == Make::Nginx { ("location / {", lines) } else { ("", "") }
}

/// Twice as it is spelt, and in the spellings that CGI and PHP take for it.
fn with_forged_accounts(call: Call) -> Call {
    ["x-account", "x-account", "x_account", "x.account"]
        .iter()
        .fold(call, |call, name| call.header(name, "someone-else"))
}

fn accounts_seen(gateway: &Gateway) -> Vec<String> {
    let headers = gateway.upstream().last().headers;
    let accounts = headers.iter().filter(|(name, _)| name.as_str().ends_with("account"));
    accounts.map(|(_, value)| value.to_str().unwrap().to_owned()).collect()
}

async fn the_user_chooses_what_happens_while_penstock_is_down(make: Make) {
    let mut gateway = service(FIVE_PER_IP).await;
    let (status, to_pass) = match make {
        Make::Nginx => (500, Some(("# error_page 502", "error_page 502"))),
        Make::Caddy(_) => (502, None),
        Make::Traefik | Make::IngressNginx => (500, None),
        _ => (503, Some(("failure_mode_allow: false", "failure_mode_allow: true"))),
    };
    let (strict, lenient) = tokio::join!(Proxy::start(make, &gateway), async {
        Some(Proxy::edited(make, &gateway, &[to_pass?, to_pass_the_account(make)]).await)
    });
    gateway.process.signal(Signal::KILL);
    gateway.process.exit().await;
    assert_eq!((strict.get("/").await.status, gateway.upstream().requests()), (status, 0));
    if let Some(lenient) = lenient {
        assert_eq!(with_forged_accounts(lenient.get("/")).await.status, 200);
        assert_eq!(accounts_seen(&gateway), [""; 0]);
    }
}

#[tokio::test]
async fn ingress_nginx_serves_other_ingresses_as_before() {
    let gateway = service("rules: [{name: closed, action: block}]").await;
    let proxy = Proxy::start(Make::IngressNginx, &gateway).await;
    assert_eq!((proxy.get("/other").await.status, proxy.get("/other/denied").await.status), (200, 403));
    let own = proxy.get("/other").upstream_status(403).upstream_header("retry-after", 7).body("own").await;
    assert_eq!((own.status, own.number("retry-after"), own.text().as_str()), (403, 7, "own"));
}

#[tokio::test]
async fn ingress_nginx_asks_about_the_host_that_it_routes_by() {
    let gateway = service("rules: [{name: closed, match: {host: api.test}, action: block}]").await;
    let proxy = Proxy::start(Make::IngressNginx, &gateway).await;
    for (head, status) in [
        ("GET http://api.test/ HTTP/1.1\r\nHost: other.test", 400),
        ("GET http://api.test/ HTTP/1.0", 400),
        ("GET http://api.test/ HTTP/1.1\r\nHost: api.test", 403),
        ("GET / HTTP/1.1\r\nHost: API.test.:80", 403),
        ("GET / HTTP/1.1\r\nHost: [::1]:80", 200),
        ("GET /other/denied HTTP/1.0", 403),
    ] {
        let mut socket = Socket::connect(proxy.client.address).await;
        socket.send(format!("{head}\r\n\r\n")).await;
        assert!(socket.read_head().await.to_lowercase().starts_with(&format!("http/1.1 {status}")), "{head}");
    }
}

#[tokio::test]
async fn nginx_is_charged_once_however_often_it_redirects() {
    let gateway = service(FIVE_PER_IP).await;
    let locations = "root .;
        location /files/ { index index.html; }
        location /app/ { try_files $uri /second; }
        location /second { try_files $uri @third; }
        location @third { proxy_pass http://127.0.0.1:3000; }
        location / {";
    let proxy = Proxy::edited(Make::Nginx, &gateway, &[("location / {", locations)]).await;
    proxy.folder.write("files/index.html", "index");
    assert_eq!(proxy.get("/_penstock").await.status, 404);
    for (target, remaining) in ["/files/", "/app/page", "/files/", "/app/page", "/"].into_iter().zip((0..5).rev()) {
        let reply = proxy.get(target).await;
        assert_eq!((reply.status, reply.number("x-ratelimit-remaining")), (200, remaining), "{target}");
    }
    assert_eq!(proxy.get("/files/").await.status, 429);
    assert_eq!(gateway.metric("penstock_decision_calls_total").await, 6.0);
}

#[tokio::test]
async fn a_host_cannot_hide_the_path_from_nginxs_question() {
    let gateway = service("rules: [{name: closed, match: {path: /closed}, action: block}]").await;
    let proxy = Proxy::start(Make::Nginx, &gateway).await;
    for host in ["api.test?", "api.test#", "a@api.test"] {
        assert!(proxy.get("/closed").header("host", host).await.status >= 400);
    }
    assert_eq!(gateway.upstream().requests(), 0);
}

#[tokio::test]
async fn long_headers_do_not_make_nginx_think_that_penstock_is_down() {
    let setup = Setup::new("rules: [{name: closed, action: block}]").with_decisions();
    let gateway = setup.config("cors: {origins: ['*']}").start().await;
    let proxy = Proxy::edited(Make::Nginx, &gateway, &[("# error_page 502", "error_page 502")]).await;
    assert_eq!(proxy.get("/").header("origin", "a".repeat(7000)).await.status, 403);
    let crowded = (0..200).fold(proxy.get("/"), |call, number| call.header(&format!("h{number}"), 1));
    assert_eq!((crowded.await.status, gateway.upstream().requests()), (500, 0));
}

#[tokio::test]
async fn rules_read_a_body_that_the_caller_sends() {
    let gateway = service("rules: [{name: login, key: body.email, if_missing: deny, limit: 3/hour}]").await;
    let for_envoy =
        "with_request_body: {max_request_bytes: 65536, pack_as_bytes: true}\n                      encode_raw";
    let for_traefik = "forwardBody: true\n        maxBodySize: 65536\n        trustForwardHeader";
    let envoy = Proxy::edited(Make::EnvoyExtAuthz, &gateway, &[("encode_raw", for_envoy)]).await;
    let traefik = Proxy::edited(Make::Traefik, &gateway, &[("trustForwardHeader", for_traefik)]).await;
    let (json, body) = ("application/json", r#"{"email": "ann@example.com"}"#);
    let request = json!({"method": "POST", "url": "http://a/", "headers": {"content-type": json}, "body": body});
    assert_eq!(gateway.ask_json("/v1/check", &json!({"request": request})).await.json()["remaining"], 2);
    for (proxy, body, status) in
        [(&envoy, body, 200), (&traefik, body, 200), (&envoy, body, 429), (&envoy, "{", 400), (&traefik, "{", 400)]
    {
        assert_eq!(proxy.client.request("POST", "/").header("content-type", json).body(body).await.status, status);
    }
    assert_eq!(gateway.ask_forward_auth("POST", "/").header("content-type", json).await.status, 401);
}

#[tokio::test]
async fn envoy_gives_a_refused_grpc_call_its_status() {
    let gateway = service("rules: [{name: once, limit: 1/hour}]").await;
    let proxy = Proxy::start(Make::EnvoyExtAuthz, &gateway).await;
    assert_eq!(proxy.get("/").await.status, 200);
    let call = Client::http2(proxy.client.address).request("POST", "/Echo/Say");
    let refusal = call.header("content-type", "application/grpc").await;
    assert_eq!((refusal.status, refusal.header("grpc-status")), (200, "8"));
    assert!(refusal.header("grpc-message").starts_with("The limit of 1 request per hour"), "{refusal:?}");
}

#[tokio::test]
async fn envoy_uses_penstock_as_its_rate_limit_service() {
    clear_of_the_hour().await;
    let rules = "{domain: edge, descriptors: [{key: remote_address, rate_limit: {unit: hour, requests_per_unit: 5}}]}";
    let mut gateway = service(rules).await;
    let to_pass = [("failure_mode_deny: true", "failure_mode_deny: false")];
    let (proxy, lenient) = tokio::join!(
        Proxy::start(Make::EnvoyRateLimit, &gateway),
        Proxy::edited(Make::EnvoyRateLimit, &gateway, &to_pass)
    );
    for remaining in (0..5).rev() {
        let reply = proxy.get("/").ip(format!("203.0.113.{remaining}")).await;
        assert_eq!((reply.status, reply.header("x-ratelimit-limit")), (200, "5, 5;w=3600"));
        assert_eq!(reply.number("x-ratelimit-remaining"), remaining);
    }
    let refusal = proxy.get("/").await;
    assert_eq!((refusal.status, gateway.upstream().requests()), (429, 5));
    assert_eq!(refusal.number("retry-after"), refusal.number("x-ratelimit-reset"));

    gateway.process.signal(Signal::KILL);
    gateway.process.exit().await;
    assert_eq!((proxy.get("/").await.status, lenient.get("/").await.status), (500, 200));
}

#[tokio::test]
async fn two_makes_two_gateways_and_penstocks_own_proxy_share_one_allowance() {
    let fleet = Store::Redis.setup("rules: [{name: shared, key: user, limit: 40/day}]").with_decisions().fleet(2).await;
    let (nginx, caddy) = tokio::join!(Proxy::start(Make::Nginx, &fleet[0]), Proxy::start(Make::CADDY, &fleet[1]));
    let ways = [&nginx.client, &caddy.client, &fleet[0].proxy];
    let replies = join_all((0..150).map(|turn| ways[turn % 3].get("/").user("ann").into_future())).await;
    assert_eq!((count(&replies, 200), count(&replies, 429), fleet[0].upstream().requests()), (40, 110, 40));
}

#[test]
fn the_manual_shows_the_files_that_are_tested() {
    let squeezed = |text: &str| text.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let makes =
        [Make::Nginx, Make::IngressNginx, Make::CADDY, Make::Traefik, Make::EnvoyExtAuthz, Make::EnvoyRateLimit];
    let sources = makes.iter().flat_map(|make| make.files());
    let files: Vec<_> = sources.map(|(source, _)| squeezed(&shipped(&format!("deploy/{source}")))).collect();
    let manual = shipped("docs/decisions.md");
    let blocks = manual.split("```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    let shown: Vec<_> = blocks.filter(|(language, _)| ["nginx", "caddyfile", "yml"].contains(language)).collect();
    assert_eq!(shown.len(), 4);
    for (_, block) in shown {
        assert!(files.iter().any(|file| file.contains(&squeezed(block))), "no file under deploy/ has:\n{block}");
    }
}

#[tokio::test]
async fn a_body_that_envoy_has_cut_is_not_taken_for_whole() {
    let gateway = service("rules: [{name: closed, match: {path: /form, body.role: admin}, action: block}]").await;
    let partly =
        "with_request_body: {max_request_bytes: 64, allow_partial_message: true}\n                      encode_raw";
    let envoy = Proxy::edited(Make::EnvoyExtAuthz, &gateway, &[("encode_raw", partly)]).await;
    let long = format!("padding={}&role=admin", "x".repeat(100));
    for (path, body, status) in
        [("/form", "role=admin", 403), ("/form", "role=user", 200), ("/form", &long, 413), ("/other", &long, 200)]
    {
        let call = envoy.client.request("POST", path).header("content-type", "application/x-www-form-urlencoded");
        assert_eq!(call.body(body.to_owned()).await.status, status, "{path} {body}");
    }
}

#[tokio::test]
async fn envoys_negative_hits_are_given_back() {
    clear_of_the_hour().await;
    let gateway = service(
        "{domain: edge, descriptors: [{key: remote_address, rate_limit: {unit: hour, requests_per_unit: 100}}]}",
    )
    .await;
    let route = |path, hits| {
        let limits = format!("rate_limits: [{{actions: [{{remote_address: {{}}}}], hits_addend: {hits}}}]");
        let kind = "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimitPerRoute";
        let filter = format!("{{envoy.filters.http.ratelimit: {{'@type': {kind}, {limits}}}}}");
        format!("- {{match: {{prefix: {path}}}, route: {{cluster: site}}, typed_per_filter_config: {filter}}}")
    };
    let routes = [route("/spend", "{number: 60}"), route("/refund", "{number: 30, is_negative_hits: true}")]
        .join("\n                        ");
    let envoy =
        Proxy::edited(Make::EnvoyRateLimit, &gateway, &[("- {match: {prefix: /}, route: {cluster: site}}", &routes)])
            .await;
    for (path, remaining) in [("/spend", 40), ("/refund", 70), ("/refund", 100), ("/refund", 100), ("/spend", 40)] {
        let reply = envoy.get(path).await;
        assert_eq!((reply.status, reply.number("x-ratelimit-remaining")), (200, remaining), "{path}");
    }
}
