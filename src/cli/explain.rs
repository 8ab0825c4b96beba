//! `penstock explain`

use std::fs;
use std::net::IpAddr;

use http::Method;
use http::header::AUTHORIZATION;
use tokio::runtime;
use tokio::task::LocalSet;

use super::console::{CommandError, print, print_json, warn};
use super::flags::{RuleFlags, StorageFlags};
use super::prices::fetch_catalogue;
use crate::config::{self, Loaded};
use crate::doors::proxy::hygiene;
use crate::offline::explanation::{DryRun, Explanation, headers_of};
use crate::pipeline::KeySets;
use crate::policy::request::{Descriptor, Facts, Keys, Verifier, request_head};
use crate::{accounts, upstream};

#[derive(clap::Args)]
pub struct ExplainArgs {
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    storage: StorageFlags,
    /// The request's method
    #[arg(short = 'X', long, default_value = "GET")]
    method: Method,
    /// A header of the request; may be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// The address that the request comes from
    #[arg(long, default_value = "127.0.0.1")]
    ip: IpAddr,
    /// The request's body, or @FILE. Its type is that of the Content-Type header
    #[arg(long, value_name = "TEXT")]
    body: Option<String>,
    /// Ask about a descriptor of this domain, in place of a request
    #[arg(long, conflicts_with_all = ["url", "headers", "body"])]
    domain: Option<String>,
    /// An entry of that descriptor; may be repeated
    #[arg(long, value_name = "KEY=VALUE", requires = "domain")]
    descriptor: Vec<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The request's URL, or only its path
    #[arg(required_unless_present = "domain")]
    url: Option<String>,
}

pub fn run(args: ExplainArgs) -> Result<(), CommandError> {
    let url = args.url.as_deref().unwrap_or("/");
    let head = headers_of(&args.headers).and_then(|headers| request_head(args.method, url, headers));
    let mut head = head.map_err(|fault| CommandError::Usage(fault.to_string()))?;
    let Loaded { settings, rules, warnings, .. } = config::load(&args.storage.add_to(args.rules.sources()?)?)?;
    warnings.iter().for_each(warn);
    let show =
        |explanation: Explanation| if args.json { print_json(&explanation) } else { print(explanation.to_string()) };
    let runtime = runtime::Builder::new_current_thread().build()?;
    if let Some(domain) = &args.domain {
        let entries = args.descriptor.iter().map(|entry| entry.split_once('=')).collect::<Option<_>>();
        let entries =
            entries.ok_or_else(|| CommandError::Usage("an entry is written --descriptor KEY=VALUE".to_owned()))?;
        return show(runtime.block_on(DryRun::default().descriptor(
            &settings,
            &rules,
            &Descriptor { domain, entries },
        )));
    }
    hygiene::clean_request(&mut head, args.ip, &settings.identity)
        .map_err(|flaw| format!("{}. {flaw}", flaw.as_prediction()))?;
    if let Some(verifier) = &settings.identity.jwt
        && head.headers.contains_key(AUTHORIZATION)
        && let Err(error) = fetch_keys(verifier)
    {
        warn(format_args!("can't fetch the JWKS: {error}"));
    }

    let mut facts = Facts::new(&head.method, &head.uri, &head.headers, args.ip, &settings.identity);
    accounts::identify_once(&settings, &rules, &mut facts)?.iter().for_each(warn);
    if let Some(rejection) = facts.token_rejection() {
        warn(format_args!("the token is ignored: {rejection}"));
    }
    if args.body.is_some() {
        fetch_catalogue(&settings)?;
    }
    let body = match args.body {
        Some(body) => body
            .strip_prefix('@')
            .map_or_else(|| Ok(body.clone().into_bytes()), fs::read)
            .map_err(|error| format!("can't read {body}: {error}"))?,
        None => Vec::new(),
    };
    show(runtime.block_on(DryRun::default().request(&settings, &rules, facts, &body.into()))?)
}

fn fetch_keys(verifier: &Verifier) -> Result<(), upstream::Error> {
    if let Some(url) = verifier.url() {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        verifier.set_keys(Keys::from_jwks(&LocalSet::new().block_on(&runtime, KeySets::fetch(verifier, url))?)?);
    }
    Ok(())
}
