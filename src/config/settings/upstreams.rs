//! `upstreams`

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use http::uri::PathAndQuery;
use rustls::pki_types::CertificateDer;
use rustls::sign::CertifiedKey;
use serde_json::json;

use super::capacity::{self, Bounds, CapacitySettings, Concurrency};
use super::named_files::{KeyPairFields, NamedFiles};
use super::servers::{self, Api, ServerSettings};
use super::set_headers::{self, SetHeaders};
use crate::config::declaration::{Declaration, declare, forbid_each};
use crate::config::diagnostics::quoted;
use crate::config::yaml::Entry;
use crate::config::{ConfigError, ServerUrl, conditions};
use crate::policy::request::{Field, Redaction, path};
use crate::policy::rules::{Condition, Repeats};

/// A model that does not stream sends nothing until it has finished. The providers' SDKs wait this long.
const MODEL_RESPONSE_TIMEOUT: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub struct UpstreamSettings {
    pub name: String,
    pub condition: Condition,
    /// At least one.
    pub servers: Vec<ServerSettings>,
    pub capacity: CapacitySettings,
    /// Whether it or one of its servers has a `capacity`.
    pub has_capacity: bool,
    pub protocol: Protocol,
    pub host_header: HostHeader,
    /// The roots that the servers' certificates must lead to. Absent: the system's.
    pub ca: Option<Vec<CertificateDer<'static>>>,
    /// Shown to a server that asks for a certificate.
    pub client_cert: Option<Arc<CertifiedKey>>,
    /// The decoded segments that are taken off the start of a path. Usually none.
    pub strip_prefix: Vec<String>,
    pub health: Option<HealthCheck>,
    pub timeouts: Timeouts,
    pub set_headers: SetHeaders,
    pub model_api: Option<ModelApi>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    /// ALPN over TLS, else HTTP/1.1.
    Auto,
    Http1,
    Http2,
}

const PROTOCOLS: [(&str, Protocol); 3] =
    [("auto", Protocol::Auto), ("http1", Protocol::Http1), ("http2", Protocol::Http2)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostHeader {
    Client,
    Server,
}

const HOST_HEADERS: [(&str, HostHeader); 2] = [("client", HostHeader::Client), ("server", HostHeader::Server)];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HealthCheck {
    pub probe: Probe,
    pub every: Duration,
}

/// What a health check asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Probe {
    Path(PathAndQuery),
    /// The name of a service, for gRPC's own health protocol. Empty: the server as a whole.
    Grpc(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timeouts {
    pub connect: Duration,
    /// From the request's end to the response's head.
    pub response: Duration,
}

#[derive(Clone, Debug)]
pub struct ModelApi {
    pub api: Api,
    /// The calls that pass a token rule although they can't be metered.
    pub unmetered: Option<Condition>,
    /// Whether `stream_options` is added to a stream that would report no usage.
    pub ask_for_usage: bool,
}

declare! {
    pub struct UpstreamFields {
        /// Shown in logs and metrics.
        name: String = name(), required "api";
        /// The requests that it takes. Default: all.
        r#match = conditions::shape();
        /// Each is http://HOST:PORT, https://HOST:PORT, or a map with a url.
        servers = servers::shape(), required "[http://127.0.0.1:3000]";
        /// What the servers can take together, and who goes first when that is not enough.
        capacity = capacity::shape();
        /// auto is ALPN over TLS, else HTTP/1.1.
        protocol: Protocol = choice(PROTOCOLS), default Protocol::Auto;
        /// Whose host name the server is sent.
        host_header: HostHeader = choice(HOST_HEADERS), default HostHeader::Client;
        /// A PEM file with the roots for the servers' certificates.
        ca = text();
        /// The certificate that is shown to a server that asks for one.
        client_cert = KeyPairFields::as_section();
        /// A path, such as /api, that is taken off the start of each path.
        strip_prefix: Vec<String> = text().read_by(|entry| entry.parse(prefix_segments)), default Vec::new();
        /// Active health checks.
        health = HealthFields::as_section().with("oneOf", json!([{"required": ["path"]}, {"required": ["grpc"]}]));
        /// How long a server may take.
        timeouts = TimeoutFields::as_section();
        /// Headers to set, or with null to remove. The client's own header of that name never gets through.
        set_headers = set_headers::shape();
        /// The model API that the servers speak.
        api: Api = choice(Api::ALL);
        /// Calls that pass a token rule although they can't be metered.
        unmetered = conditions::shape();
        /// Add stream_options to a stream that does not ask for its usage.
        ask_for_usage: bool = boolean(), default true;
    }

    struct HealthFields {
        /// What to request.
        path: PathAndQuery = parsed(probe_target);
        /// The service to ask grpc.health.v1 about; "" is the server.
        grpc: String = text();
        /// How often to check.
        every: Duration = time(10 * MILLISECOND), default Duration::from_secs(5);
    }

    struct TimeoutFields {
        /// For opening a connection.
        connect: Duration = time(MILLISECOND), default Duration::from_secs(5);
        /// From the request's end to the response's head.
        response: Duration = time(MILLISECOND), default Duration::from_secs(60);
    }
}

pub fn read(list: Entry, redaction: &Redaction, files: &mut NamedFiles) -> Option<Vec<UpstreamSettings>> {
    let mut names = HashSet::new();
    list.each(|entry| {
        let record = UpstreamFields::record(entry)?;
        let upstream = UpstreamSettings::read(&record, redaction, files);
        // A faulty name is empty.
        if !upstream.name.is_empty() && !names.insert(upstream.name.clone()) {
            return record.name().fail(format!("duplicate upstream name {}", quoted(&upstream.name)), "rename one");
        }
        Some(upstream)
    })
}

impl UpstreamSettings {
    /// An upstream that takes every request.
    pub fn new(name: &str, server: ServerUrl) -> Self {
        let defaults = Self::read(&UpstreamFields::default(), &Redaction::default(), &mut NamedFiles::default());
        Self { name: name.to_owned(), servers: vec![server.into()], ..defaults }
    }

    pub fn set_concurrency(&mut self, concurrency: Concurrency) {
        (self.capacity.bounds.concurrency, self.has_capacity) = (Some(concurrency), true);
    }

    /// Whether requests may have to wait. A model API's quota is learnt even if none is given.
    pub fn has_queue(&self) -> bool {
        self.has_capacity || self.model_api.is_some()
    }

    /// Whether a request may have to wait behind others, or go to a second server.
    pub fn is_pool(&self) -> bool {
        self.has_capacity || (self.model_api.is_some() && self.servers.len() > 1)
    }

    /// Whether a request that a server has answered may be sent again.
    pub fn resends(&self) -> bool {
        self.model_api.is_some() || (self.has_capacity && self.all_bounds().any(|bounds| bounds.limit.is_some()))
    }

    /// Its own, and then each server's.
    pub fn all_set_headers(&self) -> impl Iterator<Item = &SetHeaders> {
        [&self.set_headers].into_iter().chain(self.servers.iter().map(|server| &server.set_headers))
    }

    /// The request fields that it reads once it has been chosen.
    pub fn fields(&self) -> impl Iterator<Item = &Field> {
        self.all_set_headers().flat_map(SetHeaders::fields).chain(self.capacity.fields())
    }

    fn all_bounds(&self) -> impl Iterator<Item = Bounds> {
        self.servers.iter().map(|server| server.bounds).chain([self.capacity.bounds])
    }

    /// One for the calls of each model API, and one for all other requests. They lead nowhere.
    pub fn stand_ins() -> Vec<Self> {
        let Ok(nowhere) = "http://model.invalid".parse::<ServerUrl>() else { return Vec::new() };
        let any_model = conditions::text_test(Field::Model, &["*"], &Redaction::default());
        let of_api = |(name, api)| Self {
            condition: Condition::new(vec![vec![any_model.clone()]], Repeats::Any),
            model_api: Some(ModelApi { api, unmetered: None, ask_for_usage: false }),
            ..Self::new(name, nowhere.clone())
        };
        Api::ALL.into_iter().map(of_api).chain([Self::new("other", nowhere.clone())]).collect()
    }

    fn read(record: &UpstreamFields, redaction: &Redaction, files: &mut NamedFiles) -> Self {
        let model_api = model_api(record, redaction);
        let timeouts = record.timeouts().read(TimeoutFields::section).unwrap_or_default();
        let (host_header, response) = (record.host_header(), timeouts.response());
        let (host_header, response) = match model_api {
            Some(_) => {
                (host_header.given().unwrap_or(HostHeader::Server), response.given().unwrap_or(MODEL_RESPONSE_TIMEOUT))
            }
            None => (host_header.get(), response.get()),
        };
        let (api, is_model_api) = (model_api.as_ref().map(|it| it.api), record.api().is_given());
        let servers = record.servers().read(|list| servers::read(list, api, files)).unwrap_or_default();
        let capacity = record.capacity().read(|entry| capacity::read(entry, is_model_api, redaction));
        let has_server_bounds = servers.iter().any(|server| server.bounds != Bounds::default());
        let names_no_bound = record.capacity().entry().is_some_and(capacity::names_no_bound);
        if names_no_bound && !has_server_bounds && !is_model_api && !servers.is_empty() {
            record
                .capacity()
                .fail::<()>("this capacity has no bound, so nothing would wait", "add \"concurrency: auto\"");
        }
        Self {
            name: record.name().get().unwrap_or_default(),
            condition: record.r#match().read(|entry| condition(entry, redaction)).unwrap_or_else(Condition::always),
            servers,
            has_capacity: capacity.is_some() || has_server_bounds,
            capacity: capacity.unwrap_or_else(|| CapacitySettings::of(Bounds::default())),
            protocol: record.protocol().get(),
            host_header,
            ca: record.ca().read(|entry| files.roots(entry)),
            client_cert: record.client_cert().read(|entry| files.certified_key(entry)),
            strip_prefix: record.strip_prefix().get(),
            health: record.health().read(health_check),
            timeouts: Timeouts { connect: timeouts.connect().get(), response },
            set_headers: record.set_headers().read(|entry| set_headers::read(entry, files)).unwrap_or_default(),
            model_api,
        }
    }
}

fn condition(entry: Entry, redaction: &Redaction) -> Option<Condition> {
    let condition = conditions::read(entry, Repeats::Any, redaction)?;
    if let Some(field) = condition.fields().find(|field| matches!(field, Field::Body(_))) {
        let fix = "match on the path, the host, a header or, with api, the model";
        return entry.fail(format!("{field} can't choose an upstream"), fix);
    }
    Some(condition)
}

fn model_api(record: &UpstreamFields, redaction: &Redaction) -> Option<ModelApi> {
    if !record.api().is_given() {
        forbid_each!(record.{unmetered, ask_for_usage}, "without api", "add api: openai, anthropic or gemini");
        return None;
    }
    let unmetered = record.unmetered().read(|entry| conditions::read(entry, Repeats::All, redaction));
    Some(ModelApi { api: record.api().get()?, unmetered, ask_for_usage: record.ask_for_usage().get() })
}

fn prefix_segments(text: &str) -> Result<Vec<String>, ConfigError> {
    if !text.starts_with('/') || text.contains(['?', '#', '*', '{', '}']) {
        return Err(ConfigError::new(format!("invalid prefix {}", quoted(text)), "write a plain path, as in /api/v1"));
    }
    let decoded = |segment| {
        let mut text = String::new();
        path::decode_into(&mut text, segment);
        text
    };
    Ok(path::resolved_segments(text).into_iter().map(decoded).collect())
}

fn health_check(entry: Entry) -> Option<HealthCheck> {
    let section = HealthFields::section(entry)?;
    let every = section.every().get();
    let probe = if section.grpc().is_given() {
        section.path().forbid("beside \"grpc\"", "keep one of the two");
        Probe::Grpc(section.grpc().get()?)
    } else {
        Probe::Path(section.path().required("/healthz").get()?)
    };
    Some(HealthCheck { probe, every })
}

fn probe_target(text: &str) -> Result<PathAndQuery, ConfigError> {
    let path = text.parse().ok().filter(|_| text.starts_with('/'));
    path.ok_or_else(|| ConfigError::new(format!("invalid target {}", quoted(text)), "write a path, as in /healthz"))
}
