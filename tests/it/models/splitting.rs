//! Seeded properties of the readers of JSON and of answers, on the library's own code.

use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use penstock::internals::{AnswerEnd, AnswerReader, Api, CallClass, Expected, JsonReader, Tokens, provider};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::gzip;
use super::provider::{document, events};

/// Input, cached, cache write and output.
type Counts = [u64; 4];
const CACHING: Counts = [70, 30, 20, 45];
const GEMINI: Counts = [90, 30, 0, 45];
const CALLS: [(Api, &str, Counts); 4] = [
    (Api::OpenAi, "/v1/chat/completions", CACHING),
    (Api::OpenAi, "/v1/responses", CACHING),
    (Api::Anthropic, "/v1/messages", CACHING),
    (Api::Gemini, "/v1beta/models/g:streamGenerateContent", GEMINI),
];
const JSON_PIECES: &[&str] =
    &["{", "}", "[", "]", ",", ":", "\"a\"", "\"a\":", r#""\"""#, r#""\\""#, "1", "-0.5e3", "01", "true", "nul", " "];

fn expect(api: Api, path: &str, hides_usage: bool) -> Expected {
    let provider = provider(api);
    let CallClass::Metered(kind) = provider.classify(&http::Method::POST, path) else {
        panic!("{path} is not metered")
    };
    Expected { kind, order: Default::default(), candidate: 0, input: Tokens::default(), assumed_output: 0, hides_usage }
}

struct Answer {
    expected: Expected,
    headers: HeaderMap,
    sent: Vec<u8>,
    /// What the client must get.
    shown: Vec<u8>,
}

impl Answer {
    fn streamed((api, path, _): (Api, &str, Counts), line_end: &str, hides: bool) -> Self {
        let hides_usage = hides && path == "/v1/chat/completions";
        let text = |include_usage: bool| {
            let call = json!({"stream": true, "stream_options": {"include_usage": include_usage}});
            events(path, &call).unwrap().concat().replace('\n', line_end).into_bytes()
        };
        Self {
            expected: expect(api, path, hides_usage),
            headers: [(CONTENT_TYPE, "text/event-stream".parse().unwrap())].into_iter().collect(),
            sent: text(true),
            shown: text(!hides_usage),
        }
    }

    fn plain((api, path, _): (Api, &str, Counts), line_end: &str) -> Self {
        let sent = format!("{:#}", document(path)).replace('\n', line_end).into_bytes();
        let expected = expect(api, path, false);
        Self { expected, headers: HeaderMap::new(), shown: sent.clone(), sent }
    }

    fn compress(&mut self) {
        self.headers.insert(CONTENT_ENCODING, "gzip".parse().unwrap());
        self.sent = gzip(&self.sent);
        if !self.expected.hides_usage {
            self.shown.clone_from(&self.sent);
        }
    }

    /// Cuts the answer at these ascending offsets, and gives the usage that is read from the pieces.
    fn read(&self, cuts: impl IntoIterator<Item = usize>) -> Option<Counts> {
        let mut reader = AnswerReader::new(self.expected.clone(), http::StatusCode::OK, &mut self.headers.clone());
        let (mut shown, mut start) = (Vec::new(), 0);
        for end in cuts.into_iter().chain([self.sent.len()]) {
            shown.extend(reader.push(Bytes::copy_from_slice(&self.sent[start..end])));
            start = end;
        }
        shown.extend(reader.flush());
        assert_eq!(String::from_utf8_lossy(&shown), String::from_utf8_lossy(&self.shown));
        Some(reader.conclude(AnswerEnd::Complete)).filter(|usage| !usage.is_estimate).map(|it| it.all_tokens().counts())
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(15), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn an_answer_split_anywhere_gives_the_same_usage_and_the_same_bytes(
        call in select(&CALLS[..]),
        line_end in select(&["\n", "\r\n", "\r"][..]),
        (is_stream, hides, is_compressed) in any::<(bool, bool, bool)>(),
        cuts in vec(any::<Index>(), 0..40),
    ) {
        let mut answer =
            if is_stream { Answer::streamed(call, line_end, hides) } else { Answer::plain(call, line_end) };
        if is_compressed {
            answer.compress();
        }
        let mut cuts: Vec<_> = cuts.iter().map(|cut| cut.index(answer.sent.len())).collect();
        cuts.sort_unstable();
        prop_assert_eq!(answer.read(cuts), Some(call.2));
    }

    #[test]
    fn the_json_reader_takes_what_serde_json_takes(texts in vec(vec(select(JSON_PIECES), 0..7), 50)) {
        for text in texts.iter().map(|pieces| pieces.concat()) {
            let mut reader = JsonReader::new(text.as_bytes());
            let is_taken = reader.skip().and_then(|()| reader.end()).is_ok();
            prop_assert_eq!(is_taken, serde_json::from_str::<serde::de::IgnoredAny>(&text).is_ok(), "{}", text);
        }
    }
}

#[test]
fn a_stream_may_be_cut_at_each_byte_and_at_all_of_them() {
    for line_end in ["\n", "\r\n"] {
        for call in CALLS {
            let answer = Answer::streamed(call, line_end, true);
            assert_eq!(answer.read(0..answer.sent.len()), Some(call.2));
        }
        let answer = Answer::streamed(CALLS[0], line_end, true);
        assert!((0..answer.sent.len()).all(|cut| answer.read([cut]) == Some(CACHING)));
    }
}

#[test]
fn other_ways_of_reporting_usage_are_read() {
    let tokens = |input, output| Some([input, 0, 0, output]);
    let [chat, _, messages, gemini] = CALLS;
    for (call, is_stream, text, expected) in [
        // Spread over two lines, and without the last empty line.
        (chat, true, "data: {\"usage\": {\"prompt_tokens\": 3,\ndata: \"completion_tokens\": 4}}", tokens(3, 4)),
        // An error that is not the event's own.
        (chat, true, r#"data: {"metadata":{"error":"x"},"usage":{"prompt_tokens":3}}"#, tokens(3, 0)),
        (chat, true, r#"data: {"error":{"message":"x"}}"#, tokens(0, 0)),
        // Reasoning that is only in the total.
        (chat, false, r#"{"usage":{"prompt_tokens":3,"completion_tokens":4,"total_tokens":17}}"#, tokens(3, 14)),
        (chat, false, r#"{"usage":{"total_tokens":17}}"#, tokens(17, 0)),
        (chat, false, r#"{"usage":null,"choices":[{"usage":{"prompt_tokens":3}}]}"#, None),
        (
            messages,
            false,
            r#"{"usage":{"input_tokens":3,"output_tokens":4,"iterations":[
                {"type":"compaction","input_tokens":100,"output_tokens":20},{"input_tokens":3,"output_tokens":4}]}}"#,
            tokens(103, 24),
        ),
        // Without `alt=sse`, a stream is one list.
        (
            gemini,
            false,
            r#"[{"usageMetadata":{"promptTokenCount":3,"candidatesTokenCount":1}},
                {"usageMetadata":{"promptTokenCount":3,"candidatesTokenCount":4}}]"#,
            tokens(3, 4),
        ),
    ] {
        let model = if is_stream { Answer::streamed(call, "\n", false) } else { Answer::plain(call, "\n") };
        assert_eq!(Answer { sent: text.into(), shown: text.into(), ..model }.read([]), expected, "{text}");
    }
}
