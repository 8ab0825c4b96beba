//! `penstock report`: who sent the most, counted exactly.

use indicatif::HumanCount;

use super::console::{CommandError, warn};
use super::flags::RuleFlags;
use super::logs::LogFlags;
use super::times::RangeFlags;
use crate::config::{self, ConfigError, Loaded};
use crate::offline::{self, Grouping, Report, ReportQuery};
use crate::policy::algorithm::Millis;
use crate::policy::request::Field;
use crate::telemetry::printable;

/// The ranges of `--by range`: the smallest that are routed on the internet.
const IPV4_RANGE: u8 = 24;
const IPV6_RANGE: u8 = 48;

#[derive(Clone)]
enum RankBy {
    Range,
    Field(Field),
}

fn rank_by(text: &str) -> Result<RankBy, ConfigError> {
    if text.eq_ignore_ascii_case("range") { Ok(RankBy::Range) } else { config::log_field(text).map(RankBy::Field) }
}

#[derive(clap::Args)]
pub struct ReportArgs {
    #[command(flatten)]
    logs: LogFlags,
    /// What to count requests by: ip, range, user, account, path, or another field, such as header.x-tenant
    #[arg(long, value_name = "FIELD", default_value = "ip", value_parser = rank_by)]
    by: RankBy,
    /// Count IPv4 addresses that share this many bits together [default: 32, or 24 by range]
    #[arg(long, value_name = "BITS", value_parser = clap::value_parser!(u8).range(1..=32))]
    ipv4_prefix: Option<u8>,
    /// Count IPv6 addresses that share this many bits together [default: identity.ipv6_prefix, or 48 by range]
    #[arg(long, value_name = "BITS", value_parser = clap::value_parser!(u8).range(1..=128))]
    ipv6_prefix: Option<u8>,
    /// How many keys to list
    #[arg(long, value_name = "N", default_value_t = 200)]
    top: usize,
    #[command(flatten)]
    range: RangeFlags,
    #[command(flatten)]
    rules: RuleFlags,
}

pub fn run(
    ReportArgs { logs, by, ipv4_prefix, ipv6_prefix, top, range, rules }: ReportArgs,
) -> Result<(), CommandError> {
    let range = range.in_zone(&logs.timezone)?;
    let [since, until] = [range.start, range.end].map(|time| Millis::try_from(time.as_millisecond()).unwrap_or(0));
    let Loaded { settings, warnings, .. } = &config::load(&rules.optional_sources()?)?;
    let identity = &settings.identity;
    warnings.iter().for_each(warn);
    if matches!(by, RankBy::Field(Field::User)) && identity.user.is_none() {
        warn(
            "nothing says where the user comes from, so only those that the log itself names are counted; to take \
             them from a header, pass --user header.NAME",
        );
    }
    let addresses = |ipv4, ipv6| Grouping::Address {
        ipv4_prefix: ipv4_prefix.unwrap_or(ipv4),
        ipv6_prefix: ipv6_prefix.unwrap_or(ipv6),
    };
    let by = match &by {
        RankBy::Field(Field::Ip) => addresses(32, identity.ipv6_prefix),
        RankBy::Range => addresses(IPV4_RANGE, IPV6_RANGE),
        _ if ipv4_prefix.or(ipv6_prefix).is_some() => {
            return Err(CommandError::Usage("a prefix applies only with --by ip or --by range".to_owned()));
        }
        RankBy::Field(Field::User) => Grouping::User,
        RankBy::Field(Field::Account) => Grouping::Account,
        RankBy::Field(Field::Path) => Grouping::Path,
        RankBy::Field(field) => Grouping::Field(field),
    };
    let query = ReportQuery { by, top, period: since..until, identity, max_memory: logs.max_memory() };
    let report = logs.read(|logs| offline::report(logs, &query))?;
    logs.tell_skipped(report.requests + report.outside, &report.skipped)?;
    if let Grouping::Field(field) = by
        && report.top.is_empty()
        && report.requests > 0
    {
        warn(format_args!("no line has {field}; Penstock logs it once it is listed in log.fields"));
    }
    logs.print(&report, table)
}

fn table(Report { requests, skipped, top, .. }: &Report) -> String {
    let mut text = format!("{} requests, {} lines skipped\n\n", HumanCount(*requests), HumanCount(skipped.count));
    text += "RANK      REQUESTS   SHARE  KEY\n";
    for (rank, talker) in (1..).zip(top) {
        let (count, share) = (HumanCount(talker.count).to_string(), 100.0 * talker.count as f64 / *requests as f64);
        text += &format!("{rank:>4} {count:>13} {share:>6.1}%  {}\n", printable(&talker.key));
    }
    text
}
