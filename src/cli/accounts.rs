//! `penstock keys` and `penstock accounts`, which work on the books while gateways run.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use jiff::tz::TimeZone;
use tokio::runtime;

use super::console::{CommandError, counted, print, tell, warn};
use super::flags::{RuleFlags, StorageFlags};
use crate::accounts::{self, Import, NewKey, Registrar};
use crate::books::{AccountBook, Books};
use crate::config::{self, Loaded, Settings, Time};
use crate::counters::wall_clock;
use crate::policy::algorithm::Millis;

#[derive(clap::Subcommand)]
pub enum KeysCommand {
    /// Print a new key, and make its account if need be
    Create {
        account: String,
        /// For people to tell keys apart by
        #[arg(long)]
        name: Option<String>,
        /// When it stops working: a date, a time, or a length of time such as 90d
        #[arg(long, value_name = "TIME", value_parser = expiry)]
        expires: Option<Millis>,
        #[command(flatten)]
        flags: BooksFlags,
    },
}

#[derive(clap::Subcommand)]
pub enum AccountsCommand {
    /// Add the accounts and keys of an accounts file
    Import {
        file: PathBuf,
        /// Bring back the keys in the file that have been revoked
        #[arg(long)]
        restore_revoked: bool,
        #[command(flatten)]
        flags: BooksFlags,
    },
    /// Write the accounts as CSV, with their keys as hashes
    Export {
        /// [default: standard output]
        file: Option<PathBuf>,
        #[command(flatten)]
        flags: BooksFlags,
    },
}

#[derive(clap::Args)]
pub struct BooksFlags {
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    storage: StorageFlags,
}

pub fn keys(KeysCommand::Create { account, name, expires, flags }: KeysCommand) -> Result<(), CommandError> {
    let Loaded { settings, rules, .. } = flags.load()?;
    if settings.accounts.is_some() && !settings.keeps_accounts() {
        return Err(
            "the gateway would not know the key, since identity.accounts has a file or a url; remove that".into()
        );
    }
    visit(&settings, true, async |book| {
        let new = NewKey { name, expires, makes_account: true, ..NewKey::default() };
        let (about, key) = Registrar::new(book.clone(), &settings, &rules).add_key(account, new).await?;
        tell(format_args!(
            "The key {} of {:?} is in {}. It is shown only this once.",
            about.id,
            about.account,
            book.url()
        ));
        print(key + "\n")
    })
}

pub fn run(command: AccountsCommand) -> Result<(), CommandError> {
    match command {
        AccountsCommand::Import { file, restore_revoked, flags } => {
            let Loaded { settings, rules, .. } = flags.load()?;
            visit(&settings, true, async |book| {
                let import = Registrar::new(book.clone(), &settings, &rules).import(&file, restore_revoked).await;
                let Import { accounts, keys, still_revoked, warnings } = import.map_err(CommandError::Other)?;
                warnings.iter().for_each(warn);
                if still_revoked > 0 {
                    warn(format_args!(
                        "left out {} that had been revoked; --restore-revoked brings those back",
                        counted(still_revoked, "key")
                    ));
                }
                let (keys, accounts) = (counted(keys - still_revoked, "key"), counted(accounts, "account"));
                print(format!("Imported {keys} of {accounts} into {}.\n", book.url()))
            })
        }
        AccountsCommand::Export { file, flags } => visit(&flags.load()?.settings, false, async |book| {
            if file.as_deref().is_some_and(|path| !accounts::is_read_as_csv(path)) {
                return Err(CommandError::Usage("an export is CSV, so end the file's name in .csv".to_owned()));
            }
            let mut text = Vec::new();
            accounts::export(book, &mut text).await.map_err(CommandError::Other)?;
            let Some(path) = file else { return print(text) };
            let written = OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(&path);
            Ok(written
                .and_then(|mut file| file.write_all(&text))
                .map_err(|error| format!("can't write {}: {error}", path.display()))?)
        }),
    }
}

impl BooksFlags {
    fn load(self) -> Result<Loaded, CommandError> {
        Ok(config::load(&self.storage.add_to(self.rules.optional_sources()?)?)?)
    }
}

fn visit(
    settings: &Settings,
    may_create: bool,
    work: impl AsyncFnOnce(&AccountBook) -> Result<(), CommandError>,
) -> Result<(), CommandError> {
    if settings.store.redis.is_some() && settings.books.database.is_none() {
        return Err("with Redis, the accounts are in a database; set \"database\", or pass --database URL".into());
    }
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(Books::visit(
        &settings.books,
        may_create,
        work,
    ))
}

fn expiry(text: &str) -> Result<Millis, &'static str> {
    let time = text.parse::<Time>().ok().and_then(|time| time.in_zone(&TimeZone::UTC).as_millisecond().try_into().ok());
    let time = time.or_else(|| Some(wall_clock() + config::duration(text).ok()?));
    time.filter(|&time| time > wall_clock())
        .ok_or("write a time to come, such as 2030-05-17, or a length of time, such as 90d")
}
