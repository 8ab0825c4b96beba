//! `body.*` fields, and the guards around reading a body.

use std::io::Write;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use penstock::internals::{BodyError, JsonReader, Limits, receive};

use super::gzip;
use crate::harness::{Call, Gateway, Setup, assert_mentions};

const LOGIN: &str = "rules: [{name: login, match: {path: /login}, key: body.email, if_missing: skip, limit: 1/month}]";
const JSON: &str = "application/json";
const FORM: &str = "application/x-www-form-urlencoded";
const MULTIPART: &str = "multipart/form-data; boundary=B";

fn login(gateway: &Gateway, content_type: &str, body: impl Into<Bytes>) -> Call {
    gateway.post("/login").header("content-type", content_type).body(body)
}

fn part(headers: &str, value: &str) -> String {
    format!("--B\r\nContent-Disposition: form-data; {headers}\r\n\r\n{value}\r\n--B--\r\n")
}

#[tokio::test]
async fn a_field_is_read_as_meant_however_it_is_written() {
    let gateway = Gateway::with_memory(LOGIN).await;
    let plain = r#"{ "password": "x",  "email": "ann@example.com" }"#;
    assert_eq!(login(&gateway, JSON, plain).await.text(), plain);
    for (content_type, body) in [
        (JSON, r#"{"em\u0061il": "\u0061nn@example.com"}"#),
        (JSON, r#"{"EMAIL": " Ann@Example.com"}"#),
        (JSON, r#"{"email": ["ann@example.com"]}"#),
        (JSON, r#"[{"email": "ann@example.com"}]"#),
        (JSON, r#"{"email": "ann@example.com", "email": "ann@example.com"}"#),
        (JSON, r#"{"a": "\\", "b": {"email": "bob"}, "email": "ann@example.com"}"#),
        ("Application/vnd.api+JSON; charset=\"UTF-8\"", "\u{feff}\n{\"email\": \"ann@example.com\"}"),
        ("text/plain", plain),
        (FORM, plain),
        (FORM, "password=x&%65mail=ann%40example.com"),
        (FORM, "email[]=ann@example.com"),
        (FORM, "+email=ann@example.com"),
        (FORM, "password=x;email=ann@example.com"),
        (MULTIPART, &part("name=\"email\"", "ann@example.com")),
    ] {
        assert_eq!(login(&gateway, content_type, body.to_owned()).await.status, 429, "{content_type} {body}");
    }

    let mut deflate = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    deflate.write_all(plain.as_bytes()).unwrap();
    let two_members = [gzip(b"password=x"), gzip(b"&email=ann@example.com")].concat();
    for (coding, body) in
        [("gzip", gzip(plain.as_bytes())), ("GZIP", two_members), ("deflate", deflate.finish().unwrap())]
    {
        assert_eq!(login(&gateway, FORM, body).header("content-encoding", coding).await.status, 429, "{coding}");
    }
    let other = gzip(br#"{"email": "bob@example.com"}"#);
    assert_eq!(login(&gateway, JSON, other.clone()).header("content-encoding", "gzip").await.body, other);
}

#[tokio::test]
async fn a_body_that_servers_would_read_in_different_ways_gets_400() {
    let gateway = Gateway::with_memory(LOGIN).await;
    let utf16: String = r#"{"email":"a"}"#.chars().flat_map(|letter| [letter, '\0']).collect();
    for (content_type, body) in [
        (JSON, r#"{"email": "a", "email": "b"}"#),
        (JSON, r#"{"email": "a", "Email": null}"#),
        (JSON, r#"{"email": ["a", "b"]}"#),
        (JSON, r#"{"email": {"$eq": "a"}}"#),
        (JSON, r#"{"email": "a"} trailing"#),
        (JSON, "{'email': 'a'}"),
        (JSON, "email=a"),
        (JSON, &utf16),
        (JSON, &format!(r#"{{"x": {}{}}}"#, "[".repeat(100_000), "]".repeat(100_000))),
        (JSON, &format!(r#"{{"x": [{}[]]}}"#, "[],".repeat(1_000_000))),
        ("application/json; charset=utf-7", r#"{"+AGU-mail": "a"}"#),
        ("application/xml", "<login><email>a</email></login>"),
        ("text/plain", "email=a"),
        (FORM, &utf16),
        (FORM, "email=a&email=b"),
        (FORM, "email[$eq]=a"),
        (FORM, r#"{"x": "&email=a&", "email": "b"}"#),
        (MULTIPART, &part("name*=utf-8''email", "a")),
        (MULTIPART, &part("name=x; name=email", "a")),
        (MULTIPART, &part("name=email\r\nContent-Transfer-Encoding: base64", "YQ==")),
        ("multipart/form-data; boundary=A; boundary=B", &part("name=email", "a")),
    ] {
        let shown: String = body.chars().take(80).collect();
        assert_eq!(login(&gateway, content_type, body.to_owned()).await.status, 400, "{content_type} {shown}");
    }
    for coding in ["br", "gzip", "gzip, gzip"] {
        assert_eq!(login(&gateway, FORM, "email=a").header("content-encoding", coding).await.status, 400, "{coding}");
    }
    assert_eq!(login(&gateway, FORM, "email=a").header("content-type", JSON).await.status, 400);
    assert_eq!(gateway.upstream().requests(), 0);
}

#[tokio::test]
async fn conditions_read_nested_fields_numbers_and_lists() {
    let gateway = Gateway::with_memory(
        "rules: [{name: no, action: block, unless: {body.tags: safe},
                  match: [{body.user.id: 7}, {body.items.sku: 'x*'}, {body.items.1.n: 2}, {body.tools: '*'}]}]",
    )
    .await;
    for (content_type, body, status) in [
        (JSON, r#"{"user": {"id": 7}}"#, 403),
        (JSON, r#"{"user": {"id": 0.7e1}}"#, 403),
        (FORM, "user[id]=7", 403),
        (JSON, r#"{"items": [{"sku": "a"}, {"sku": "xy"}]}"#, 403),
        (JSON, r#"{"items": [{"n": 1}, {"n": 2}]}"#, 403),
        (JSON, r#"{"tools": [{"name": "a"}]}"#, 403),
        (JSON, r#"{"user": {"id": 7}, "tags": ["safe", "other"]}"#, 403),
        (JSON, r#"{"user": {"id": 7}, "tags": ["safe"]}"#, 200),
        (JSON, r#"{"user": {"id": 70}, "id": 7, "items": [{"n": 2}], "tools": null}"#, 200),
        (JSON, "", 200),
    ] {
        assert_eq!(login(&gateway, content_type, body).await.status, status, "{body}");
    }
}

#[tokio::test]
async fn a_body_past_the_limit_gets_413_only_where_a_live_rule_needs_it() {
    let rules = LOGIN.replace("[", "[{name: trial, match: {path: /trial}, key: body.a, limit: 1/s, shadow: true}, ");
    let gateway = Setup::new(&rules).config("max_body: 1KiB").start().await;
    let padded = |length: usize| format!("x={}", "a".repeat(length - 2));
    assert_eq!(login(&gateway, FORM, padded(1024)).await.status, 200);
    assert_eq!(login(&gateway, FORM, padded(1025)).await.status, 413);
    let bomb = gzip(padded(100_000).as_bytes());
    assert!(bomb.len() < 1024);
    assert_eq!(login(&gateway, FORM, bomb).header("content-encoding", "gzip").await.status, 413);
    for (path, length) in [("/upload", 5000), ("/trial", 5000), ("/trial", 50)] {
        assert_eq!(gateway.post(path).body(padded(length)).await.text(), padded(length));
    }

    let chunk = format!("258\r\n{}\r\n", padded(600));
    for rest in ["content-length: 9999\r\n\r\n".to_owned(), format!("transfer-encoding: chunked\r\n\r\n{chunk}{chunk}")]
    {
        let mut socket = gateway.socket().await;
        socket.send(format!("POST /login HTTP/1.1\r\nhost: a\r\n{rest}")).await;
        assert_mentions(&socket.read_head().await, &["413"]);
    }
}

#[tokio::test]
async fn all_bodies_together_stay_within_their_bound() {
    let gateway = Setup::new(LOGIN).config("{max_body: 100KB, max_body_memory: 250KB}").start().await;
    let mut unfinished = Vec::new();
    for _ in 0..2 {
        let mut socket = gateway.socket().await;
        socket.send("POST /login HTTP/1.1\r\nhost: a\r\ncontent-length: 100000\r\n\r\nx=").await;
        unfinished.push(socket);
    }
    gateway.metric_reaches("penstock_body_memory_bytes", 200_000.).await;
    let large = || login(&gateway, FORM, format!("x={}", "a".repeat(90_000)));
    assert_eq!((large().await.status, login(&gateway, FORM, "x=1").await.status), (503, 200));
    drop(unfinished);
    gateway.metric_reaches("penstock_body_memory_bytes", 0.).await;
    assert_eq!(large().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_trickles_is_given_up_and_one_that_flows_is_not() {
    let one_piece_a_second = async |length: usize| {
        let frames = stream::iter(0..60).then(|_| async move {
            tokio::time::sleep(Duration::from_secs(1)).await;
            Ok::<_, ()>(Frame::data(Bytes::from(vec![b'a'; length])))
        });
        let limits = Limits { each: 1 << 20, total: 1 << 30 };
        receive(&mut StreamBody::new(Box::pin(frames)), limits).await.map(|(body, _)| body.len())
    };
    let started = tokio::time::Instant::now();
    assert_eq!(one_piece_a_second(1).await, Err(BodyError::TooSlow));
    assert_eq!(started.elapsed().as_secs(), 10);
    assert_eq!(one_piece_a_second(10_000).await, Ok(600_000));
}

const TOO_MUCH_WORK: &str = "too much work";

/// Were a value read again for each list around it, it would be counted 120 times, and found to be too many.
#[tokio::test]
async fn a_value_in_nested_lists_is_read_once() {
    let gateway = Gateway::with_memory("rules: [{name: first, key: body.items.0.sku, limit: 1/month}]").await;
    let nested = |inner: String| format!(r#"{{"items": {}{inner}{}}}"#, "[".repeat(120), "]".repeat(120));
    let repeats = r#"{"sku": "a"},"#.repeat(2000);
    assert_eq!(login(&gateway, JSON, nested(format!("{repeats}{}0", "0,".repeat(900_000)))).await.status, 200);
    assert_eq!(login(&gateway, JSON, r#"{"items": [{"sku": "a"}]}"#).await.status, 429);
}

#[tokio::test]
async fn paths_that_multiply_the_work_end_in_a_refusal_and_a_large_plain_body_passes() {
    let paths: Vec<_> = (0..40).map(|depth| format!("{{body.a{}: no}}", ".0".repeat(depth))).collect();
    let gateway =
        Gateway::with_memory(&format!("rules: [{{name: no, action: block, match: [{}]}}]", paths.join(","))).await;
    let nested = |inner: &str| format!(r#"{{"a": {}{inner}{}}}"#, "[".repeat(40), "]".repeat(40));
    let long = "x".repeat(4 << 20);
    for (content_type, body) in [
        (JSON, nested(&format!("{}null", "null,".repeat(200_000)))),
        (JSON, nested(&format!("{long:?}"))),
        (FORM, format!("a{}=1", "[0]".repeat(200_000))),
    ] {
        let reply = login(&gateway, content_type, body).await;
        assert!(reply.status == 400 && reply.text().contains(TOO_MUCH_WORK), "{}", reply.status);
    }
    let plain = format!(r#"{{"a": {long:?}, "b": [{}0]}}"#, "0,".repeat(900_000));
    assert_eq!(login(&gateway, JSON, plain).await.status, 200);
}

#[tokio::test]
async fn work_that_gives_nothing_is_refused() {
    let gateway = Gateway::with_memory(LOGIN).await;
    let (whole, empty_block) = (gzip(b"x=1"), [0, 0, 0, 0xff, 0xff]);
    let empty_blocks = [&whole[..10], &empty_block.repeat(200_000), &whole[10..]].concat();
    let empty_parts = part("name=x", "").replace("--B--\r\n", "").repeat(200_000) + "--B--";
    for call in [
        login(&gateway, FORM, gzip(b"").repeat(10_000)).header("content-encoding", "gzip"),
        login(&gateway, FORM, empty_blocks).header("content-encoding", "gzip"),
        login(&gateway, MULTIPART, empty_parts),
    ] {
        assert_mentions(&call.await.text(), &[TOO_MUCH_WORK]);
    }
    let noise: Vec<u8> = b"x=".iter().copied().chain((0..2 << 20).map(|_| fastrand::alphanumeric() as u8)).collect();
    for body in [gzip(&noise), noise.chunks(4096).flat_map(gzip).collect()] {
        assert_eq!(login(&gateway, FORM, body).header("content-encoding", "gzip").await.status, 200);
    }
}

#[tokio::test]
async fn each_of_many_paths_is_found_in_any_letter_case() {
    let names = (0..1000).map(|number| format!("f{number}")).chain(["sk", "größe", "l.0.a", "l.a"].map(String::from));
    let rules: String = names
        .enumerate()
        .map(|(at, name)| format!("- {{name: r{at}, action: block, match: {{body.{name}: v{at}}}}}\n"))
        .collect();
    let gateway = Gateway::with_memory(&format!("rules:\n{rules}")).await;
    for (content_type, body, status) in [
        (JSON, r#"{"F0": "v0"}"#, 403),
        (JSON, r#"{"F999": "v999"}"#, 403),
        (JSON, "{\"ſ\u{212a}\": \"v1000\"}", 403),
        (JSON, r#"{"GRÖSSE": "v1001"}"#, 403),
        (FORM, "l[0][a]=v1002", 403),
        (FORM, "l[0][a]=v1003", 403),
        (JSON, r#"{"f999": 1, "f5": 1, "F999": 2}"#, 400),
        (JSON, r#"{"f999": "v0", "f1000": "v1000"}"#, 200),
    ] {
        assert_eq!(login(&gateway, content_type, body).await.status, status, "{body}");
    }
}

#[test]
fn numbers_are_those_of_json() {
    let letters = ["", "-", "+", "0", "1", ".", "e", "E"];
    for number in 0..letters.len().pow(6) {
        let word: String = (0..6).map(|place| letters[number / letters.len().pow(place) % letters.len()]).collect();
        let is_json = serde_json::from_str::<serde::de::IgnoredAny>(&word).is_ok();
        assert_eq!(JsonReader::new(word.as_bytes()).word().is_ok(), is_json, "{word}");
    }
}

#[tokio::test]
async fn a_compressed_body_is_read_whole_or_not_at_all() {
    let gateway = Gateway::with_memory(LOGIN).await;
    let status = async |coding, body: &[u8]| {
        login(&gateway, FORM, body.to_vec()).header("content-encoding", coding).await.status
    };
    let mut flushed = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    for line in 0..50 {
        write!(flushed, "x{line}=1&").and_then(|()| flushed.flush()).unwrap();
    }
    // Three empty blocks of ten bits each, and a last one.
    let tiny_blocks = vec![0x78, 0x9c, 0x02, 0x08, 0x20, 0xc0, 0x00, 0, 0, 0, 1];
    for (coding, whole) in [("gzip", gzip(b"x=1")), ("deflate", flushed.finish().unwrap()), ("deflate", tiny_blocks)] {
        assert_eq!(status(coding, &whole).await, 200);
        for missing in 1..10 {
            assert_eq!(status(coding, &whole[..whole.len() - missing]).await, 400);
        }
        let mut damaged = whole.clone();
        damaged[whole.len() - 1] ^= 1;
        assert_eq!((status(coding, &damaged).await, status(coding, &[&whole, &b"x"[..]].concat()).await), (400, 400));
    }
}

#[tokio::test]
async fn an_operator_finds_an_email_address_in_any_letter_case() {
    let gateway = Gateway::with_memory(LOGIN).await;
    login(&gateway, FORM, "email=Ann@Example.com").await;
    assert_eq!(gateway.admin.get("/api/usage?rule=login&key=Ann@Example.com").await.json()["used"], 1);
}
