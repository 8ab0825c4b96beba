//! The flags that commands share. Each is also an environment variable.

use std::env::{self, VarError};
use std::fmt::Display;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;

use clap::builder::RangedU64ValueParser;
use clap::{Arg, Args, Command, ValueHint};

use super::console::CommandError;
use crate::config::{self, AccessLogTarget, Concurrency, GivenIdentity, LogFormat, MAX_WORKERS, Rate, Secret, Sources};
use crate::policy::request::Field;

/// Where the rules come from, and the user that they read.
#[derive(Args)]
pub struct RuleFlags {
    /// The configuration file
    #[arg(long, env = "PENSTOCK_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// A rule file, or a folder of them
    #[arg(long, env = "PENSTOCK_RULES", value_name = "PATH")]
    rules: Option<PathBuf>,
    /// Add a per-IP rule named "default", such as 100/minute
    #[arg(long, env = "PENSTOCK_LIMIT", value_name = "N/W")]
    limit: Option<Rate>,
    /// The request field that names the user, such as header.x-user-id
    #[arg(long, env = "PENSTOCK_USER", value_name = "FIELD", value_parser = config::user_field)]
    user: Option<Field>,
}

impl RuleFlags {
    /// For commands that have nothing to do without rules.
    pub fn sources(self) -> Result<Sources, CommandError> {
        if self.config.is_none() && self.rules.is_none() && self.limit.is_none() {
            return Err(CommandError::Usage(
                "name the rules with --config FILE, --rules PATH or --limit N/W".to_owned(),
            ));
        }
        self.optional_sources()
    }

    pub fn optional_sources(self) -> Result<Sources, CommandError> {
        let Self { config, rules, limit, user } = self;
        let jwt_secret = variable("PENSTOCK_JWT_SECRET")?.and_then(Secret::new);
        Ok(Sources {
            config,
            rules,
            limit,
            identity: GivenIdentity { user, fallback_user: None, jwt_secret },
            ..Sources::default()
        })
    }
}

/// Where counters and the books are.
#[derive(Args)]
pub struct StorageFlags {
    /// Keep counters in this Redis, not in memory
    #[arg(long, env = "PENSTOCK_REDIS", value_name = "URL", value_hint = ValueHint::Url, hide_env_values = true)]
    redis: Option<String>,
    /// The folder for what must outlast a restart, or none [default: penstock-data]
    #[arg(long, env = "PENSTOCK_DATA", value_name = "PATH")]
    data: Option<PathBuf>,
    /// Keep accounts, quotas, credits and bans safe in this database: postgres://… or sqlite:PATH
    #[arg(long, env = "PENSTOCK_DATABASE", value_name = "URL", value_hint = ValueHint::Url, hide_env_values = true)]
    database: Option<String>,
}

impl StorageFlags {
    pub fn add_to(self, sources: Sources) -> Result<Sources, CommandError> {
        Ok(Sources {
            redis: optional_url("--redis", self.redis)?,
            data: self.data,
            database: optional_url("--database", self.database)?,
            ..sources
        })
    }
}

/// All that a gateway can be told without a file.
#[derive(Args)]
#[command(after_help = "PENSTOCK_ADMIN_TOKEN, PENSTOCK_ADMIN_READ_TOKEN and PENSTOCK_JWT_SECRET have no flag. \
    A flag beats the environment, which beats the configuration file.")]
pub struct GatewayFlags {
    #[command(flatten)]
    rules: RuleFlags,
    /// The server to forward every request to
    #[arg(long, env = "PENSTOCK_UPSTREAM", value_name = "URL", value_hint = ValueHint::Url, hide_env_values = true)]
    upstream: Option<String>,
    /// How many requests the upstream gets at a time: auto, or a number. The others wait their turn
    #[arg(long, env = "PENSTOCK_CAPACITY", value_name = "auto|N")]
    capacity: Option<Concurrency>,
    #[command(flatten)]
    storage: StorageFlags,
    /// Where clients connect [default: 0.0.0.0:8080]
    #[arg(long, env = "PENSTOCK_LISTEN", value_name = "ADDR", value_parser = config::listen_address)]
    listen: Option<SocketAddr>,
    /// Where metrics, health checks and the dashboard are served [default: 127.0.0.1:9280]
    #[arg(long, env = "PENSTOCK_ADMIN", value_name = "ADDR", value_parser = config::listen_address)]
    admin: Option<SocketAddr>,
    /// Answer other proxies and applications that ask here whether a request may pass
    #[arg(long, env = "PENSTOCK_DECISIONS", value_name = "ADDR", value_parser = config::listen_address)]
    decisions: Option<SocketAddr>,
    /// How many threads serve requests [default: one per core]
    #[arg(long, env = "PENSTOCK_WORKERS", value_name = "N")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MAX_WORKERS))]
    workers: Option<usize>,
    /// The form of the log on standard error [default: text]
    #[arg(long, env = "PENSTOCK_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<LogFormat>,
    /// Write one JSON line per request here; - is standard output
    #[arg(long, env = "PENSTOCK_ACCESS_LOG", value_name = "PATH")]
    access_log: Option<PathBuf>,
}

impl GatewayFlags {
    pub fn sources(self) -> Result<Sources, CommandError> {
        let target = |path: PathBuf| match path.to_str() {
            Some("-") => AccessLogTarget::Stdout,
            _ => AccessLogTarget::File(path),
        };
        Ok(Sources {
            listen: self.listen,
            admin: self.admin,
            decisions: self.decisions,
            upstream: optional_url("--upstream", self.upstream)?,
            capacity: self.capacity,
            workers: self.workers,
            log_format: self.log_format,
            access_log: self.access_log.map(target),
            admin_token: token("PENSTOCK_ADMIN_TOKEN")?,
            admin_read_token: token("PENSTOCK_ADMIN_READ_TOKEN")?,
            ..self.storage.add_to(self.rules.optional_sources()?)?
        })
    }

    /// For `check` and `test`.
    pub fn for_checking(self) -> Result<Sources, CommandError> {
        let sources = self.sources()?;
        if sources.config.is_none() && sources.rules.is_none() && sources.limit.is_none() {
            let message = "name what to check with --config FILE, --rules PATH or --limit N/W";
            return Err(CommandError::Usage(message.to_owned()));
        }
        // Rules that are checked on their own may yet meet the right configuration.
        let stands_for_serve = sources.config.is_some() || sources.upstream.is_some() || sources.decisions.is_some();
        Ok(Sources { stands_for_serve, ..sources })
    }

    /// For a gateway, which needs an upstream, or else callers to decide for.
    pub fn serving(self) -> Result<Sources, CommandError> {
        if self.upstream.is_none() && self.decisions.is_none() && self.rules.config.is_none() {
            return Err(CommandError::Usage("name an upstream with --upstream URL, or in --config FILE".to_owned()));
        }
        Ok(Sources { serving: true, ..self.sources()? })
    }
}

/// Parsed here, since clap would print a faulty value, password and all.
pub fn url<T: FromStr<Err: Display>>(flag: &str, text: &str) -> Result<T, CommandError> {
    text.parse().map_err(|fault| CommandError::Usage(format!("{flag}: {fault}")))
}

fn optional_url<T: FromStr<Err: Display>>(flag: &str, text: Option<String>) -> Result<Option<T>, CommandError> {
    text.map(|text| url(flag, &text)).transpose()
}

/// An empty variable counts as unset, which is how container tools pass one on.
pub fn ignore_empty_variables(command: Command) -> Command {
    let is_empty = |flag: &Arg| flag.get_env().and_then(env::var_os).is_some_and(|value| value.is_empty());
    command.mut_args(|flag| if is_empty(&flag) { flag.env(None) } else { flag }).mut_subcommands(ignore_empty_variables)
}

/// No header can carry the newline that ends a token read from a file.
fn token(name: &str) -> Result<Option<Secret>, CommandError> {
    Ok(variable(name)?.and_then(|token| Secret::new(token.trim().to_owned())))
}

fn variable(name: &str) -> Result<Option<String>, CommandError> {
    match env::var(name) {
        Ok(text) => Ok(Some(text)),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(CommandError::Usage(format!("{name} is not UTF-8 text"))),
    }
}
