//! `penstock demo`: a gateway that needs nothing else, in front of a server that echoes requests.

mod customers;
mod servers;

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use http::HeaderName;
use tokio::task::spawn_local;

use super::console::{CommandError, print};
use super::flags::GatewayFlags;
use super::serve::until_done;
use crate::accounts::Registrar;
use crate::books::{AccountBook, Books, BooksSettings};
use crate::config::{NO_DATA, Settings, Sources};
use crate::pipeline::Snapshot;
use crate::policy::request::Field;
use crate::policy::rules::RuleSet;
use crate::server::{self, Addresses};

const LISTEN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 8080);
const RULES_FOLDER: &str = "rules";
/// Lets a visitor be anyone, which is no default for a real gateway.
static USER: Field = Field::Header(HeaderName::from_static("x-user-id"));

#[derive(clap::Args)]
#[command(mut_arg("listen", |flag| flag.help("Where clients connect [default: 127.0.0.1:8080]")))]
#[command(mut_arg("data", |flag| flag.help("The folder for what must outlast a restart [default: a temporary one]")))]
pub struct DemoArgs {
    #[command(flatten)]
    gateway: GatewayFlags,
}

pub fn run(args: DemoArgs) -> Result<(), CommandError> {
    let mut sources = Sources { built_in_rules: true, serving: true, ..args.gateway.sources()? };
    sources.listen.get_or_insert(LISTEN.into());
    sources.identity.fallback_user = Some(USER.clone());
    // Sample traffic must never reach servers or counters that are somebody's own.
    let has_sample = sources.config.is_none()
        && sources.rules.is_none()
        && sources.upstream.is_none()
        && sources.capacity.is_none()
        && sources.redis.is_none()
        && sources.database.is_none()
        && sources.data.as_ref().is_none_or(|data| data == Path::new(NO_DATA))
        && sources.listen.is_some_and(|listen| listen.ip().is_loopback() || listen.ip().is_unspecified());
    if sources.config.is_none() && Path::new(RULES_FOLDER).is_dir() {
        sources.rules.get_or_insert(RULES_FOLDER.into());
    }
    let mut watched = sources.rules.clone();
    // Where no temporary folder can be written, the demo runs without customers and without `data`.
    let temporary = TemporaryFolder::new().ok();
    sources.data.get_or_insert_with(|| temporary.as_ref().map_or(NO_DATA.into(), TemporaryFolder::data));
    until_done(async {
        let mut sample = None;
        if sources.upstream.is_none() {
            let echo = servers::start_echo().await?;
            if has_sample && let Some(folder) = &temporary {
                let written = folder.write_sample(echo, servers::start_api().await?, sources.rules.as_deref());
                sample = (written.is_ok() && folder.import_accounts().await.is_ok()).then_some(folder);
            }
            match sample {
                Some(files) => {
                    (sources.config, sources.rules, sources.data) = (Some(files.config()), None, Some(files.data()));
                    watched.get_or_insert_with(|| files.rules());
                }
                None => sources.upstream = Some(format!("http://{echo}").parse()?),
            }
        }
        let announce = |addresses: Addresses, snapshot: &Snapshot| {
            let has_customers = sample.is_some() && customers::use_up_nothing_shared(&snapshot.rules);
            if has_customers {
                spawn_local(customers::play_support_desk(addresses.admin, snapshot.settings.admin.token.clone()));
                spawn_local(customers::keep_calling(addresses.proxy));
            }
            let text = welcome(addresses, snapshot, watched.as_deref(), has_customers);
            // The gateway is of use even if nobody reads this.
            std::thread::spawn(move || _ = print(text));
        };
        server::run(sources, announce).await
    })
}

fn welcome(
    Addresses { proxy, admin }: Addresses,
    snapshot: &Snapshot,
    watched: Option<&Path>,
    has_customers: bool,
) -> String {
    // Enough to spend the tightest limit that applies to everyone, even as it refills.
    let general = snapshot.rules.rules().iter().filter(|rule| rule.matching.is_always() && !rule.shadow);
    let capacity = general.filter_map(|rule| Some(rule.tier(None)?.allowance.limit()?.capacity)).min();
    let requests = capacity.map_or(100, |capacity| capacity + capacity / 10 + 4);
    let rules = match watched {
        Some(path) => format!(
            "Edit the rules in {} while it runs: changes apply within a second if their tests pass.",
            path.display()
        ),
        None => "To edit rules while it runs, start it with --rules PATH.".to_owned(),
    };
    let names_header = snapshot.settings.identity.user.as_ref() == Some(&USER);
    let user =
        if names_header { "The header X-User-Id names the user, as with serve --user header.x-user-id.\n" } else { "" };
    let customers = if has_customers {
        format!(
            "Sample customers are calling too. Search the dashboard for acme, or issue it a key and read its history:\n\n    \
             curl -X POST http://{admin}/api/accounts/acme/keys; curl 'http://{admin}/api/history?account=acme'\n\n\
             One of them overloads the export service, and waits or is shed. Your own request goes ahead of it:\n\n    \
             curl -i -H 'host: exports.example' http://{proxy}/; curl -s http://{admin}/metrics | grep -E 'capacity_(waiting|shed)'\n\n"
        )
    } else {
        String::new()
    };
    format!(
        "\nPenstock is limiting requests to an echo server. In another terminal, reach a 429:\n\n    \
         for i in $(seq {requests}); do curl -s -o /dev/null -w '%{{http_code}} ' http://{proxy}/; done; \
         curl -i http://{proxy}/\n\n{rules}\n{user}{customers}The dashboard is at http://{admin}/. \
         Ctrl-C stops the demo.\n\n"
    )
}

/// Has the demo's data, configuration, accounts and plans. It is removed when this is dropped.
struct TemporaryFolder(PathBuf);

impl TemporaryFolder {
    fn new() -> io::Result<Self> {
        let folder = env::temp_dir().join(format!("penstock-demo-{:08x}", fastrand::u32(..)));
        fs::DirBuilder::new().mode(0o700).create(&folder)?;
        Ok(Self(folder))
    }

    /// The folder `own_rules` takes the place of the rules that Penstock ships with.
    fn write_sample(&self, echo: SocketAddr, api: SocketAddr, own_rules: Option<&Path>) -> io::Result<()> {
        let config = include_str!("config.yaml").replace("$ECHO", &echo.to_string()).replace("$API", &api.to_string());
        fs::write(self.config(), config)?;
        fs::write(self.0.join("accounts.csv"), include_str!("accounts.csv"))?;
        fs::create_dir(self.rules())?;
        fs::write(self.rules().join("plans.yaml"), include_str!("plans.yaml"))?;
        match own_rules {
            Some(own) => symlink(own.canonicalize()?, self.rules().join("own")),
            None => fs::write(self.rules().join("default.yaml"), include_str!("../../../rules/default.yaml")),
        }
    }

    async fn import_accounts(&self) -> Result<(), Box<dyn Error>> {
        let import = async |book: &AccountBook| {
            let registrar = Registrar::new(book.clone(), &Settings::default(), &RuleSet::default());
            registrar.import(&self.0.join("accounts.csv"), false).await.map(drop)
        };
        Books::visit(&BooksSettings { data: Some(self.data()), database: None }, true, import).await
    }

    fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    fn config(&self) -> PathBuf {
        self.0.join("penstock.yaml")
    }

    fn rules(&self) -> PathBuf {
        self.0.join("rules")
    }
}

impl Drop for TemporaryFolder {
    fn drop(&mut self) {
        // This removes the link to the user's own rules, and does not follow it.
        _ = fs::remove_dir_all(&self.0);
    }
}
