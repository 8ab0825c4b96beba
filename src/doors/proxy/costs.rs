//! Reads what a request has cost from its response: the status, a header, a number in the body, or a model's usage.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};
use hyper::body::{Body, Frame};

use super::model_call::{ModelAnswer, ModelCall};
use crate::body::{Decoder, Paths, Picker};
use crate::counters::limiter::{Ending, ResponseStatus, Verdict};
use crate::models::AnswerEnd;
use crate::pipeline::{AnswerFormat, Passage};
use crate::policy::Charge;
use crate::policy::pricing::Pricing;
use crate::upstream::Download;

/// gRPC errors come as HTTP 200, and `count_status` sees them as the statuses that they usually stand for.
/// By gRPC code, from `OK` to `UNAUTHENTICATED`, as `google/rpc/code.proto` maps them.
const HTTP_STATUSES: [u16; 17] = [200, 499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401];
/// gRPC takes a code that it does not know for `UNKNOWN`.
const UNKNOWN: u16 = 500;

/// The rules with a `response_body`, and their paths.
pub(super) fn body_paths(verdict: &Verdict) -> impl Iterator<Item = (usize, &str)> {
    verdict.entries().filter_map(|(charge, _)| match charge.pricing.as_deref()? {
        Pricing::ResponseBody(path) => Some((charge.rule, &**path)),
        Pricing::ResponseHeader(_) | Pricing::Stated | Pricing::Tokens(_) => None,
    })
}

/// Follows a response whose head does not tell the whole cost, and keeps the request's ending up to date.
pub(super) struct CostReader {
    /// The status is in the trailers.
    awaits_grpc_status: bool,
    in_body: Option<BodyCosts>,
    model: Option<ModelAnswer>,
}

struct BodyCosts {
    /// Each with its rules, in the order of its paths.
    pickers: Vec<(Picker, Vec<usize>)>,
    decoder: Option<Decoder>,
}

impl CostReader {
    /// Reads the response's head. `None` if that tells all.
    pub fn begin(
        passage: &mut Passage,
        call: Option<Box<ModelCall>>,
        response: &mut Response<Download>,
    ) -> Option<Box<Self>> {
        if call.is_none() && passage.verdict.held().next().is_none() {
            return None;
        }
        let (verdict, ending, format) = (&passage.verdict, &mut passage.ending, AnswerFormat::of(&passage.facts));
        let (status, has_body) = (response.status(), !response.body().is_end_stream());
        let headers = response.headers_mut();
        let stated =
            |(_, charge): (_, &Charge)| Some((Some(charge.rule), charge.pricing.as_ref()?.in_headers(headers)?));
        ending.stated.extend(verdict.held().filter_map(stated));

        let grpc_status = grpc_status(headers).filter(|_| format.is_grpc());
        let awaits_grpc_status = (format, status, grpc_status, has_body)
            == (AnswerFormat::Grpc, StatusCode::OK, None, true)
            && verdict.held().any(|(_, charge)| !charge.tier.terms.count_status.is_empty());
        if !awaits_grpc_status {
            ending.response = ResponseStatus::Answered(grpc_status.unwrap_or(status.as_u16()));
        }

        let in_body = BodyCosts::of(verdict, headers);
        let model = call.map(|call| call.answered(status, headers, passage));
        (awaits_grpc_status || in_body.is_some() || model.is_some())
            .then(|| Box::new(Self { awaits_grpc_status, in_body, model }))
    }

    pub fn reads_body(&self) -> bool {
        self.in_body.is_some() || self.model.is_some()
    }

    /// Whether the client gets other bytes than the upstream sent.
    pub fn changes_answer(&self) -> bool {
        self.model.as_ref().is_some_and(|model| model.reader.changes_answer())
    }

    /// Reads a frame from the upstream, and returns the one for the client. Its data may be empty.
    pub fn read(&mut self, frame: Option<Frame<Bytes>>, is_last: bool, ending: &mut Ending) -> Option<Frame<Bytes>> {
        if let Some(frame) = frame.as_ref().filter(|_| self.awaits_grpc_status) {
            // A client that cancels a stream after a message has had a good answer, not an error.
            ending.response =
                ResponseStatus::Answered(frame.trailers_ref().map_or(200, |it| grpc_status(it).unwrap_or(UNKNOWN)));
        }
        let frame = frame.map(|frame| frame.map_data(|data| self.push(data, ending)));
        let rest = self.model.as_mut().filter(|_| is_last).map(|model| model.reader.flush()).unwrap_or_default();
        if rest.is_empty() {
            return frame;
        }
        // The stream ended in the middle of an event, which was held back. It takes the place of any trailers.
        let data = frame.and_then(|frame| frame.into_data().ok()).unwrap_or_default();
        Some(Frame::data([data, rest].concat().into()))
    }

    /// No more of the response will be read.
    pub fn conclude(&mut self, end: AnswerEnd, passage: &mut Passage) {
        self.model.iter_mut().for_each(|model| model.conclude(end, passage));
    }

    fn push(&mut self, data: Bytes, ending: &mut Ending) -> Bytes {
        self.in_body.take_if(|in_body| !in_body.push(&data, &mut ending.stated));
        let Some(model) = &mut self.model else { return data };
        let shown = model.push(data);
        ending.usage = Some(model.reader.so_far());
        shown
    }
}

impl BodyCosts {
    fn of(verdict: &Verdict, headers: &HeaderMap) -> Option<Self> {
        // A picker takes an element for `items.0.cost` or for `items.cost`, not both. So a path with a number has its own.
        let mut groups = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
        for (rule, path) in body_paths(verdict) {
            let has_number = path.split('.').any(|name| name.parse::<usize>().is_ok());
            groups.entry(has_number.then_some(path)).or_default().extend([(path, rule)]);
        }
        let decoder = Decoder::of(headers).ok().filter(|_| !groups.is_empty())?;
        let pickers = groups.into_values().map(|(paths, rules)| (Picker::new(Arc::new(Paths::new(paths))), rules));
        Some(Self { pickers: pickers.collect(), decoder })
    }

    /// False if the answer can't be decompressed.
    fn push(&mut self, data: &[u8], stated: &mut BTreeMap<Option<usize>, u64>) -> bool {
        let mut read = |piece: &[u8]| {
            for (picker, rules) in &mut self.pickers {
                picker.push(piece, &mut |path, number| _ = stated.insert(Some(rules[path]), number.ceil() as u64));
            }
            Ok(())
        };
        match &mut self.decoder {
            Some(decoder) => decoder.push(data, read).is_ok(),
            None => read(data).is_ok(),
        }
    }
}

/// The status that a `grpc-status` among these headers or trailers stands for.
fn grpc_status(headers: &HeaderMap) -> Option<u16> {
    let code = headers.get("grpc-status")?.to_str().ok().and_then(|code| code.trim().parse::<usize>().ok());
    Some(code.and_then(|code| HTTP_STATUSES.get(code)).copied().unwrap_or(UNKNOWN))
}
