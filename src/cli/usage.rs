//! `penstock usage`: exact totals from usage records.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::Timestamp;
use jiff::tz::TimeZone;

use super::console::{CommandError, printed, warn};
use super::times::RangeFlags;
use crate::config::zone;
use crate::telemetry::printable;
use crate::usage::{self, PeriodLength, RecordFiles, Totals, TotalsPrinter, TotalsQuery};

#[derive(clap::Args)]
pub struct UsageArgs {
    /// Folders of usage records, or single files
    #[arg(required = true, value_name = "FOLDER")]
    folders: Vec<PathBuf>,
    /// Count only this meter's records
    #[arg(long, value_name = "NAME")]
    meter: Option<String>,
    #[command(flatten)]
    range: RangeFlags,
    /// The fields that get a row for each value; by default all that the records have, and "" for none
    #[arg(long, value_name = "FIELD,...", value_delimiter = ',')]
    by: Option<Vec<String>>,
    /// Give each period its own rows
    #[arg(long, ignore_case = true)]
    every: Option<PeriodLength>,
    /// Start each customer's month on the day that this field of the records holds
    #[arg(long, value_name = "FIELD")]
    resets_on: Option<String>,
    /// The time zone of periods, and of times without an offset, such as Europe/Berlin
    #[arg(long, value_name = "ZONE", default_value = "UTC", value_parser = zone)]
    timezone: TimeZone,
    /// Keep only the K rows with the most requests, in each period
    #[arg(long, value_name = "K")]
    top: Option<usize>,
    /// Leave damaged files out, with a warning, instead of failing
    #[arg(long)]
    skip_damaged: bool,
    /// Print JSON, not a table
    #[arg(long)]
    json: bool,
    /// Print CSV, not a table
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub fn run(args: UsageArgs) -> Result<(), CommandError> {
    let query = args.query()?;
    let mut files = RecordFiles::find(&args.folders, &query.times)?;
    let totals = add_up(&mut files, &query, args.skip_damaged)?;
    check_fields(&query, &totals)?;
    if totals.rows.is_empty() {
        warn(format_args!("no record fits, in {} file(s)", files.count()));
    }

    let (output, mut out) = (TotalsPrinter::new(&totals, &query), BufWriter::new(io::stdout().lock()));
    let written = match (args.json, args.csv) {
        (true, _) => output.json(&mut out),
        (_, true) => output.csv(&mut out, io::stdout().is_terminal()),
        _ => output.table(&mut out),
    };
    printed(written.and_then(|()| out.flush()))
}

impl UsageArgs {
    fn query(&self) -> Result<TotalsQuery, CommandError> {
        let times = self.range.in_zone(&self.timezone)?;
        let every = match (self.every, &self.resets_on) {
            (every, None) => every,
            (None | Some(PeriodLength::Month), Some(_)) => Some(PeriodLength::Month),
            _ => return Err(CommandError::Usage("--resets-on goes only with --every month".to_owned())),
        };
        let by = self.by.as_ref().map(|names| {
            let names = names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty());
            names.collect::<indexmap::IndexSet<_>>().into_iter().collect()
        });
        let (meter, resets_on, zone) = (self.meter.clone(), self.resets_on.clone(), self.timezone.clone());
        Ok(TotalsQuery { meter, times, by, every, resets_on, zone, top: self.top, now: Timestamp::now() })
    }
}

/// A damaged file is left out whole, so the other files are read again without it.
fn add_up(files: &mut RecordFiles, query: &TotalsQuery, skip_damaged: bool) -> Result<Totals, CommandError> {
    let style = ProgressStyle::with_template("{wide_bar} {bytes} of {total_bytes}, {eta} left")?;
    loop {
        let progress = ProgressBar::new(files.bytes()).with_style(style.clone()).with_finish(ProgressFinish::AndClear);
        let damaged = match usage::add_up(files, query, &progress) {
            Ok(totals) => return Ok(totals),
            Err(damaged) => damaged,
        };
        drop(progress);
        let list: String = damaged.iter().map(|file| format!("\n  {}", printable(&file.to_string()))).collect();
        if !skip_damaged {
            let fix = "restore them, or pass --skip-damaged to count the other files";
            return Err(format!("{} damaged file(s); {fix}{list}", damaged.len()).into());
        }
        warn(format_args!("the totals leave out {} damaged file(s):{list}", damaged.len()));
        files.retain(|path| damaged.binary_search_by(|file| file.path.cmp(path)).is_err());
    }
}

/// A misspelt field would put all customers in one row, or bill them all from the first of the month.
fn check_fields(query: &TotalsQuery, totals: &Totals) -> Result<(), CommandError> {
    match query.by.iter().flatten().chain(&query.resets_on).find(|name| !totals.fields.contains(*name)) {
        Some(name) if !totals.rows.is_empty() => {
            let known = Vec::from_iter(totals.fields.iter().map(|name| printable(name))).join(", ");
            Err(format!("no record has the field {name:?}; their fields are [{known}]").into())
        }
        _ => Ok(()),
    }
}
