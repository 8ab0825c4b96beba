//! The checked configuration, with every file that it names already read.
//!
//! A section's type, the declaration of its fields and its reader stand together: here for the top of the file and the
//! small sections, and else in a file named for the section.

mod accounts;
mod books;
mod capacity;
mod decisions;
mod identity;
mod kafka_client;
mod named_files;
mod prices;
mod secret;
mod servers;
mod set_headers;
mod store;
mod traces;
mod upstreams;
mod usage;

use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http::HeaderValue;
use indexmap::IndexSet;
use rustls::ServerConfig;

use self::accounts::UsageEndpointFields;
pub use self::accounts::{AccountSettings, AccountSource, LookupSettings, UnknownKeys, UsageEndpoint};
pub use self::books::{NO_DATA, data_folder};
pub use self::capacity::{Bounds, CapacitySettings, Concurrency, Priority, Throughput};
use self::decisions::DecisionFields;
pub use self::decisions::DecisionSettings;
use self::identity::IdentityFields;
pub use self::identity::{GivenIdentity, user_field};
use self::named_files::{NamedFiles, TlsFields};
pub use self::prices::PriceSettings;
use self::prices::PricesFields;
pub use self::secret::Secret;
pub use self::servers::{Api, ServerSettings};
pub use self::set_headers::{HeaderEdits, SetHeaders, frames_message};
use self::store::StoreFields;
use self::traces::TraceFields;
pub use self::traces::TraceSettings;
use self::upstreams::UpstreamFields;
pub use self::upstreams::{HostHeader, ModelApi, Probe, Protocol, UpstreamSettings};
use self::usage::UsageFields;
pub use self::usage::{KafkaSettings, MeterSettings, UsageSettings};
use super::catalogue::CatalogueSlot;
use super::declaration::{Declaration, declare};
use super::diagnostics::{Faults, quoted};
use super::yaml::{Entry, File};
use super::{ConfigError, Inputs, notation};
use crate::books::BooksSettings;
use crate::counters::StoreSettings;
use crate::policy::request::{Field, Identity};

pub const MAX_WORKERS: u64 = 1_024;
const DEFAULT_BODY_MEMORY: usize = 256 << 20;

/// A compressed body is in memory twice, and then a copy may be made that asks for usage.
const COPIES_OF_A_BODY: usize = 3;

#[derive(Clone, Debug)]
pub struct Settings {
    /// Tells this gateway from the others, for people.
    pub name: String,
    pub listen: SocketAddr,
    /// Absent: plain HTTP.
    pub tls: Option<Arc<ServerConfig>>,
    /// Whether `tls` asks clients for a certificate.
    pub has_client_ca: bool,
    pub admin: AdminSettings,
    pub workers: usize,
    pub max_connections: usize,
    pub max_requests: usize,
    /// How long a connection may stay open without a request.
    pub idle_timeout: Duration,
    /// The largest body, in bytes, that is read for the sake of a rule.
    pub max_body: usize,
    /// The bytes that all such bodies may take together.
    pub max_body_memory: usize,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
    /// Their names are unique.
    pub upstreams: Vec<UpstreamSettings>,
    pub prices: Option<PriceSettings>,
    pub store: StoreSettings,
    pub books: BooksSettings,
    pub identity: Identity,
    pub accounts: Option<AccountSettings>,
    pub decisions: Option<DecisionSettings>,
    pub usage: Option<UsageSettings>,
    pub usage_endpoint: Option<UsageEndpoint>,
    pub headers: LimitHeaders,
    pub cors: Option<Cors>,
    pub log: LogSettings,
    pub tracing: Option<TraceSettings>,
}

impl Settings {
    /// Whether the accounts are in the books.
    pub fn keeps_accounts(&self) -> bool {
        self.accounts.as_ref().is_some_and(|accounts| matches!(accounts.source, AccountSource::Books))
    }

    pub fn catalogue(&self) -> Option<&Arc<CatalogueSlot>> {
        self.prices.as_ref()?.catalogue.as_ref()
    }

    pub fn keeps_history(&self) -> bool {
        self.accounts.is_some() && (self.books.data.is_some() || self.books.database.is_some())
    }
}

declare! {
    pub struct SettingsFields {
        /// What the dashboard calls this gateway. Default: the name of its host.
        name: String = parsed(notation::gateway_name);
        /// Where clients connect.
        listen: SocketAddr = parsed(notation::listen_address), default (Ipv4Addr::UNSPECIFIED, 8080).into();
        /// Serve HTTPS.
        tls = TlsFields::as_section().named("tls");
        /// The listener for metrics, health checks, the API and the dashboard.
        admin = AdminFields::as_section();
        /// Threads that serve requests. Default: one per core.
        workers: usize = whole(1..=MAX_WORKERS);
        /// Client connections open at once.
        max_connections: usize = whole(1..=MAX_CAPACITY), default 50_000;
        /// Requests in flight or waiting.
        max_requests: usize = whole(1..=MAX_CAPACITY), default 100_000;
        /// The largest body that is read for a rule.
        max_body: usize = size(), default 32 << 20;
        /// The memory for all bodies that are read.
        max_body_memory: usize = size(), default DEFAULT_BODY_MEMORY;
        /// How long a connection may stay open without a request.
        idle_timeout: Duration = time(Duration::from_secs(1)), default Duration::from_secs(75);
        /// How long to keep accepting after SIGTERM.
        shutdown_delay: Duration = time(Duration::ZERO), default Duration::ZERO;
        /// How long to wait for requests in flight after that.
        shutdown_timeout: Duration = time(Duration::ZERO), default Duration::from_secs(25);
        /// A rule file, or a folder of them.
        rules = text();
        /// A request goes to the first whose match holds.
        upstreams = UpstreamFields::as_record().named("upstream").list();
        /// What model calls cost, in dollars.
        prices = PricesFields::as_section();
        /// Where counters live.
        store = StoreFields::as_section();
        /// The folder for what must outlast a restart, or none. Default: penstock-data in the working directory.
        data = text().with("examples", ["/var/lib/penstock", NO_DATA]);
        /// Where quotas, credits and bans are safe: a PostgreSQL URL, or sqlite:PATH.
        database = text().with("examples", ["postgres://penstock@db/penstock", "sqlite:/var/lib/penstock/books.db"]);
        /// How clients are told apart.
        identity = IdentityFields::as_section();
        /// Answer other proxies and applications that ask whether a request may pass.
        decisions = DecisionFields::as_section();
        /// Exact usage records, to bill from.
        usage = UsageFields::as_section();
        /// Let callers read their own usage.
        usage_endpoint = UsageEndpointFields::as_section();
        /// The limit headers that answers carry. Default: x-ratelimit.
        headers: Vec<HeaderFamily> = choice(HEADER_FAMILIES).list(), default vec![HeaderFamily::XRateLimit];
        /// Let browsers read the gateway's answers.
        cors = CorsFields::as_section();
        /// Logging.
        log = LogFields::as_section();
        /// Export a span for each sampled request.
        tracing = TraceFields::as_section();
    }
}

/// What the configuration file says.
pub struct Configuration {
    pub settings: Settings,
    /// Where the rules are.
    pub rules: Option<PathBuf>,
    pub inputs: Inputs,
    /// It still holds its faults, so that more can be found in it.
    pub file: Option<File>,
}

/// Without a file, the defaults.
pub fn read(path: Option<&Path>, identity: &GivenIdentity, faults: &mut Faults) -> Configuration {
    let mut files = NamedFiles::default();
    let file = path.and_then(|path| {
        files.folder = path.parent().unwrap_or(path).to_owned();
        let text = files.inputs.read_text(path).map_err(|flaw| faults.add_unplaced(flaw)).ok()?;
        Some(File::parse(&path.display().to_string(), text, "for the defaults, write \"{}\""))
    });
    let documents: Vec<_> = file.iter().flat_map(Entry::documents).collect();
    for extra in documents.iter().skip(1) {
        extra.reject("a second document in the configuration", "remove the \"---\" above it");
    }
    let top = documents.first().copied().and_then(SettingsFields::record).unwrap_or_default();
    let settings = Settings::read(&top, identity, &mut files);
    let rules = top.rules().read(|entry| match entry.scalar() {
        Some(_) => files.path(entry),
        None => entry.expected("the path of a rule file or folder; the rules themselves go there"),
    });
    Configuration { settings, rules, inputs: files.inputs, file }
}

impl Settings {
    fn read(top: &SettingsFields, given: &GivenIdentity, files: &mut NamedFiles) -> Self {
        let identity = top.identity().read(IdentityFields::section).unwrap_or_default();
        let (identity, accounts) = identity::read(&identity, given, files);
        let (max_body, body_memory) = (top.max_body().get(), top.max_body_memory().given());
        if body_memory.is_some_and(|total| total < max_body) {
            top.max_body_memory().fail::<()>("max_body_memory is less than max_body", "raise it");
        }
        Self {
            name: top.name().get().unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned()),
            listen: top.listen().get(),
            tls: top.tls().read(|entry| files.server_tls(entry)),
            has_client_ca: top.tls().entry().is_some_and(|tls| tls.has_field("client_ca")),
            admin: AdminSettings::read(&top.admin().read(AdminFields::section).unwrap_or_default()),
            workers: top
                .workers()
                .get()
                .unwrap_or_else(|| thread::available_parallelism().map_or(1, NonZeroUsize::get)),
            max_connections: top.max_connections().get(),
            max_requests: top.max_requests().get(),
            idle_timeout: top.idle_timeout().get(),
            max_body,
            max_body_memory: body_memory.unwrap_or(DEFAULT_BODY_MEMORY.max(max_body.saturating_mul(COPIES_OF_A_BODY))),
            shutdown_delay: top.shutdown_delay().get(),
            shutdown_timeout: top.shutdown_timeout().get(),
            upstreams: top
                .upstreams()
                .read(|list| upstreams::read(list, &identity.redaction, files))
                .unwrap_or_default(),
            prices: top.prices().read(|entry| PriceSettings::read(entry, files)),
            store: store::read(&top.store().read(StoreFields::section).unwrap_or_default(), files),
            books: BooksSettings {
                data: top.data().entry().map_or(Some(books::DEFAULT_DATA.into()), |entry| books::data(entry, files)),
                database: top.database().read(|entry| books::database(entry, files)),
            },
            decisions: top.decisions().read(|entry| decisions::read(entry, files)),
            usage: top.usage().read(|entry| usage::read(entry, &identity.redaction, files)),
            usage_endpoint: top.usage_endpoint().read(UsageEndpoint::read),
            headers: LimitHeaders::of(&top.headers().get()),
            cors: top.cors().read(Cors::read),
            log: LogSettings::read(&top.log().read(LogFields::section).unwrap_or_default(), files),
            tracing: top.tracing().read(|entry| traces::read(entry, files)),
            identity,
            accounts,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self::read(&SettingsFields::default(), &GivenIdentity::default(), &mut NamedFiles::default())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdminSettings {
    pub listen: SocketAddr,
    pub token: Option<Secret>,
    /// Opens only the routes that change nothing.
    pub read_token: Option<Secret>,
}

declare! {
    struct AdminFields {
        /// Its address.
        listen: SocketAddr = parsed(notation::listen_address), default (Ipv4Addr::LOCALHOST, 9280).into();
        /// The bearer token for /api.
        token = text();
        /// A bearer token that opens only the routes that read.
        read_token = text();
    }
}

impl AdminSettings {
    fn read(section: &AdminFields) -> Self {
        Self {
            listen: section.listen().get(),
            token: section.token().read(|entry| Secret::read(entry, "PENSTOCK_ADMIN_TOKEN")),
            read_token: section.read_token().read(|entry| Secret::read(entry, "PENSTOCK_ADMIN_READ_TOKEN")),
        }
    }
}

/// Which families of limit headers answers carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LimitHeaders {
    pub x_ratelimit: bool,
    pub ietf: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HeaderFamily {
    XRateLimit,
    Ietf,
}

const HEADER_FAMILIES: [(&str, HeaderFamily); 2] =
    [("x-ratelimit", HeaderFamily::XRateLimit), ("ietf", HeaderFamily::Ietf)];

impl LimitHeaders {
    fn of(families: &[HeaderFamily]) -> Self {
        Self { x_ratelimit: families.contains(&HeaderFamily::XRateLimit), ietf: families.contains(&HeaderFamily::Ietf) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cors {
    /// In lower case; `*` is any origin, and never comes with `credentials`.
    pub origins: Vec<String>,
    pub credentials: bool,
}

declare! {
    struct CorsFields {
        /// Allowed origins, or "*".
        origins = text().list(), required "[https://app.example.com]";
        /// Allow requests with credentials.
        credentials: bool = boolean(), default false;
    }
}

impl Cors {
    fn read(entry: Entry) -> Option<Self> {
        let section = CorsFields::section(entry)?;
        let credentials = section.credentials().get();
        let origins =
            section.origins().read(|list| list.each(|entry| entry.parse(|text| origin(text, credentials))))?;
        Some(Self { origins, credentials })
    }

    pub fn allows(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || allowed.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
    }
}

/// As browsers send it: without a final slash or the scheme's usual port.
fn origin(text: &str, credentials: bool) -> Result<String, ConfigError> {
    let invalid = |fix| Err(ConfigError::new(format!("invalid origin {}", quoted(text)), fix));
    let origin = text.trim_end_matches('/').to_ascii_lowercase();
    match origin.split_once("://") {
        None if origin == "*" && credentials => invalid("with credentials, list the origins one by one"),
        None if origin == "*" => Ok(origin),
        Some((scheme, host)) if !host.is_empty() && !host.contains(['/', '*', '?', '@', ' ']) => {
            let usual_port = if scheme == "https" { ":443" } else { ":80" };
            Ok(origin.strip_suffix(usual_port).unwrap_or(&origin).to_owned())
        }
        _ => invalid("write a scheme and a host, as in https://app.example.com, or \"*\" for all"),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LogSettings {
    pub format: LogFormat,
    pub access: Option<AccessLogTarget>,
    /// What the access log has of each request, besides its usual fields.
    pub fields: Vec<Field>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AccessLogTarget {
    Stdout,
    File(PathBuf),
}

declare! {
    struct LogFields {
        /// The form of the log on standard error.
        format: LogFormat = choice([("text", LogFormat::Text), ("json", LogFormat::Json)]), default LogFormat::Text;
        /// The access log's file; - is standard output.
        access = text();
        /// Request fields that the access log has too, such as header.x-tenant.
        fields: Vec<Field> = field().read_by(|entry| entry.parse(log_field)).list(), default Vec::new();
    }
}

impl LogSettings {
    fn read(section: &LogFields, files: &NamedFiles) -> Self {
        let access = section.access().read(|entry| match entry.text()? {
            "-" => Some(AccessLogTarget::Stdout),
            _ => files.path(entry).map(AccessLogTarget::File),
        });
        let fields = IndexSet::<_>::from_iter(section.fields().get()).into_iter().collect();
        Self { format: section.format().get(), access, fields }
    }
}

/// A field that a request has by itself.
pub fn log_field(text: &str) -> Result<Field, ConfigError> {
    match notation::field(text)? {
        Field::Param(_) => Err(ConfigError::new("only a rule knows a path parameter", "the log has the path already")),
        field => Ok(field),
    }
}
