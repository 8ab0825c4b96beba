//! Feeds the same responses, split anywhere, to our reader and to hyper's client. They must agree.

use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use fastrand::Rng;
use futures_util::FutureExt;
use http::{HeaderMap, Method, Request, Response, StatusCode, Version};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1::Builder;
use hyper::ext::ReasonPhrase;
use hyper::rt::{Read, ReadBufCursor, Write};

use super::reader::{LARGEST_HEAD, MOST_HEADERS, ResponseReader};

#[derive(Debug, PartialEq)]
pub struct Whole {
    head: (StatusCode, Version, Option<ReasonPhrase>, HeaderMap),
    data: Vec<u8>,
    trailers: Option<HeaderMap>,
}

fn whole<B>(head: &Response<B>) -> Whole {
    let head = (head.status(), head.version(), head.extensions().get().cloned(), head.headers().clone());
    Whole { head, data: Vec::new(), trailers: None }
}

/// The server closes after the last piece. Also tells whether the connection would be used again, if nothing followed.
pub fn ours(method: &Method, pieces: &[&[u8]]) -> Option<(Whole, bool)> {
    let (mut reader, mut pieces) = (ResponseReader::new(method), pieces.iter());
    let mut response = loop {
        reader.receive(pieces.next()?);
        if let Some(head) = reader.head().ok()? {
            break whole(&head);
        }
    };
    while !reader.has_ended() {
        match reader.frame().ok()?.map(|frame| frame.into_data()) {
            Some(Ok(data)) => response.data.extend(data),
            Some(Err(trailers)) => response.trailers = trailers.into_trailers().ok(),
            None if reader.has_ended() => {}
            None => match pieces.next() {
                Some(piece) => reader.receive(piece),
                None => reader.close().ok()?,
            },
        }
    }
    pieces.for_each(|piece| reader.receive(piece));
    Some((response, reader.is_clear()))
}

struct Server {
    pieces: VecDeque<Bytes>,
    is_asked: bool,
}

impl Read for Server {
    fn poll_read(mut self: Pin<&mut Self>, _: &mut Context<'_>, mut buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        if !self.is_asked {
            return Poll::Pending;
        }
        if let Some(piece) = self.pieces.front_mut() {
            buffer.put_slice(&piece.split_to(piece.len().min(buffer.remaining())));
        }
        self.pieces.pop_front_if(|piece| piece.is_empty());
        Poll::Ready(Ok(()))
    }
}

impl Write for Server {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.is_asked = true;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

pub fn hypers(method: &Method, pieces: &[&[u8]]) -> Option<Whole> {
    let server = Server { pieces: pieces.iter().map(|piece| Bytes::copy_from_slice(piece)).collect(), is_asked: false };
    let opening =
        Builder::new().max_header_size(LARGEST_HEAD).max_headers(MOST_HEADERS).handshake(server).now_or_never();
    let (mut sender, connection) = opening.unwrap().unwrap();
    let response = sender.send_request(Request::builder().method(method).body(Empty::<Bytes>::new()).unwrap());
    let mut reading = pin!(async {
        let response = response.await.ok()?;
        let (head, body) = (whole(&response), response.into_body().collect().await.ok()?);
        Some(Whole { trailers: body.trailers().cloned(), data: body.to_bytes().into(), ..head })
    });
    let (mut connection, cx) = (pin!(connection.fuse()), &mut Context::from_waker(Waker::noop()));
    loop {
        let _ = connection.as_mut().poll(cx);
        if let Poll::Ready(response) = reading.as_mut().poll(cx) {
            return response;
        }
    }
}

pub fn split<'a>(mut bytes: &'a [u8], rng: &mut Rng) -> Vec<&'a [u8]> {
    let longest = rng.choice([1, 3, 20, 10_000]).unwrap();
    std::iter::from_fn(|| bytes.split_off(..rng.usize(1..=longest).min(bytes.len())).filter(|it| !it.is_empty()))
        .collect()
}

/// Mostly a valid one.
pub fn response(rng: &mut Rng) -> Vec<u8> {
    let mut pick = |choices: &[&'static str]| choices[rng.usize(..choices.len()).min(rng.usize(..choices.len()))];
    let end = pick(&["\r\n", "\r\n", "\n"]);
    let mut text =
        pick(&["", "", "HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 103 Hints\r\nlink: </a>\r\n\r\n", "\r\n"]).to_owned();
    let status =
        pick(&["200 OK", "404 Not Found", "200 Fine", "204 No Content", "304", "200 ", "101 Upgrade", "099 X"]);
    text += &format!("{} {status}{end}", pick(&["HTTP/1.1", "HTTP/1.1", "HTTP/1.1", "HTTP/1.0", "HTTP/2.0"]));
    let data = pick(&["hello", "", "0\r\n\r\n", "HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\nx", "\r\n"]);
    let chunked =
        ["Transfer-Encoding: chunked", "transfer-encoding: gzip, Chunked ", "Transfer-Encoding: chunked, gzip"];
    let lengths = [
        "Content-Length: @",
        "content-length:  0@\t",
        "Content-Length: @, @",
        "Content-Length: +@",
        "Content-Length: 3",
    ];
    let others = [
        "Date: today",
        "X-Empty:",
        "Set-Cookie: a",
        "set-cookie: é",
        "Connection: close",
        "Connection: a, Keep-Alive",
        "A B: c",
    ];
    let framing = pick(&["length", "chunks", "chunks", "close", "both", "lengths"]);
    let lines = match framing {
        "length" => vec![pick(&lengths)],
        "lengths" => vec![pick(&lengths), pick(&lengths)],
        "chunks" => vec![pick(&chunked)],
        "both" => vec![pick(&lengths), pick(&chunked)],
        _ => vec![],
    };
    let count = pick(&["2", "0", "5", "70"]).parse().unwrap();
    for line in (0..count).map(|_| pick(if count > 5 { &others[..4] } else { &others })).chain(lines) {
        text += &(line.replace('@', &data.len().to_string()) + end);
    }
    text += end;
    if !matches!(framing, "chunks" | "both") {
        return (text + data).into();
    }
    for chunk in [data, pick(&["", "0123456789abcdef0", "x"])].into_iter().filter(|chunk| !chunk.is_empty()) {
        let (before, after) = (pick(&["", "", "000", " "]), pick(&["", "", ";a=b", " \t; a", " 1", ";\n"]));
        text += &format!("{before}{:x}{after}\r\n{chunk}\r\n", chunk.len());
    }
    (text + "0\r\n" + pick(&["", "", "grpc-status: 0\r\nA: b\r\nA: c\r\n", "a: b\n", "a\r\n"]) + "\r\n").into()
}

fn damage(bytes: &mut Vec<u8>, rng: &mut Rng) {
    let (at, byte) = (rng.usize(..bytes.len()), rng.choice(*b"\r\n \t:;,0a\0\xff").unwrap());
    match rng.u8(..4) {
        0 => bytes.truncate(at + 1),
        1 => _ = bytes.remove(at),
        2 => bytes[at] = byte,
        _ => bytes.insert(at, byte),
    }
}

#[test]
fn both_make_the_same_of_every_response_however_it_is_split() {
    let (rng, mut taken, mut refused) = (&mut Rng::with_seed(1), 0, 0);
    for _ in 0..6_000 {
        let (method, mut bytes) = (if rng.u8(..8) == 0 { Method::HEAD } else { Method::GET }, response(rng));
        if rng.u8(..3) == 0 {
            damage(&mut bytes, rng);
        }
        let ours = ours(&method, &split(&bytes, rng)).map(|(response, _)| response);
        assert_eq!(ours, hypers(&method, &split(&bytes, rng)), "{method} {}", bytes.escape_ascii());
        *(if ours.is_some() { &mut taken } else { &mut refused }) += 1;
    }
    assert!(taken > 2_000 && refused > 1_000, "{taken} and {refused}");
}

#[test]
fn a_connection_is_used_again_only_if_nothing_follows_the_response() {
    let (rng, mut reused) = (&mut Rng::with_seed(2), 0);
    for _ in 0..3_000 {
        let mut bytes = response(rng);
        let Some((alone, true)) = ours(&Method::GET, &split(&bytes, rng)) else { continue };
        assert_eq!(ours(&Method::GET, &split(&bytes[..bytes.len() - 1], rng)), None);
        let next = response(rng);
        bytes.extend(&next[..rng.usize(1..=next.len())]);
        assert_eq!(ours(&Method::GET, &split(&bytes, rng)), Some((alone, false)));
        reused += 1;
    }
    assert!(reused > 500, "{reused}");
}

#[test]
fn what_never_ends_is_refused_at_its_bound() {
    let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
    let starts = [
        ("HTTP/1.1 200 OK\r\na: ", "b"),
        ("", "HTTP/1.1 100 Continue\r\n\r\n"),
        (chunked, "0"),
        (&format!("{chunked}0\r\n"), "a: b\r\n"),
    ];
    for (start, again) in starts {
        let mut reader = ResponseReader::new(&Method::GET);
        reader.receive(start.as_bytes());
        let is_refused = |_| {
            reader.receive(again.as_bytes());
            reader.head().and_then(|_| reader.frame()).is_err()
        };
        assert!((0..LARGEST_HEAD / again.len() + 2).any(is_refused), "{start}{again}");
    }
}
