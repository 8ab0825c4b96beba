//! Accounts for the commands that run without a gateway: `check`, `explain` and `replay`.

use std::error::Error;

use tokio::runtime;

use super::expectations::Expectations;
use super::file::{self, Contents};
use super::formats::FileFormat;
use super::key::{admit, first_known, keys_of};
use super::register::export;
use super::service::unless_expired;
use super::table::TableBuilder;
use super::{FileError, Lookup, Table};
use crate::books::Books;
use crate::config::{AccountSource, LookupSettings, Settings};
use crate::counters::wall_clock;
use crate::policy::request::{Account, AccountFault, Facts};
use crate::policy::rules::RuleSet;

/// Reads the accounts file, if the settings name one.
pub fn read_file(settings: &Settings, rules: &RuleSet) -> Result<Option<Contents>, FileError> {
    match settings.accounts.as_ref().map(|accounts| &accounts.source) {
        Some(AccountSource::File(path)) => file::load(path, &Expectations::of(settings, rules)).map(Some),
        Some(AccountSource::Service(_) | AccountSource::Books) | None => Ok(None),
    }
}

impl Table {
    /// The accounts in the file or in the books, without the warnings.
    pub fn of(settings: &Settings, rules: &RuleSet) -> Result<Option<Self>, Box<dyn Error>> {
        Ok(read(settings, rules)?.map(|contents| contents.table))
    }
}

fn read(settings: &Settings, rules: &RuleSet) -> Result<Option<Contents>, Box<dyn Error>> {
    if !settings.keeps_accounts() {
        return Ok(read_file(settings, rules)?);
    }
    let (mut exported, mut builder) = (Vec::new(), TableBuilder::default());
    let visit = Books::visit(&settings.books, false, async |book| export(book, &mut exported).await);
    runtime::Builder::new_current_thread().enable_all().build()?.block_on(visit)?;
    let draft = FileFormat::Delimited.read(&exported[..], &mut |draft, line| builder.add(draft, line));
    let (table, _) = draft.and_then(|draft| builder.finish(draft.names())).map_err(|fault| fault.problem)?;
    Ok(Some(Contents { table, warnings: Vec::new() }))
}

/// Sets `facts.account` as a gateway would. It reads the books or the file, or asks the service. Returns warnings.
pub fn identify_once(settings: &Settings, rules: &RuleSet, facts: &mut Facts) -> Result<Vec<String>, Box<dyn Error>> {
    let Some(accounts) = &settings.accounts else { return Ok(Vec::new()) };
    let needs_table = !settings.keeps_accounts() || keys_of(accounts, facts).next().is_some();
    let contents = if needs_table { read(settings, rules)? } else { None };
    let mut warnings: Vec<_> = contents.iter().flat_map(|it| &it.warnings).map(FileError::to_string).collect();
    let expected = Expectations::of(settings, rules);
    let found = first_known(keys_of(accounts, facts), |key| match &accounts.source {
        AccountSource::File(_) | AccountSource::Books => {
            Ok(contents.as_ref().and_then(|it| it.table.by_key(key, wall_clock)))
        }
        AccountSource::Service(service) => ask(service, Lookup::Key(key), &expected).map_err(|error| {
            warnings.push(format!("the accounts service failed: {error}"));
            AccountFault::Unavailable
        }),
    });
    facts.account = admit(accounts, facts, found);
    Ok(warnings)
}

fn ask(service: &LookupSettings, question: Lookup, expected: &Expectations) -> Result<Option<Account>, String> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build().map_err(|error| error.to_string())?;
    let account = runtime.block_on(question.ask(service))?;
    account.iter().try_for_each(|account| expected.check_spellings_of(account))?;
    Ok(unless_expired(account))
}
