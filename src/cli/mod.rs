//! The command line.
//!
//! Each command has a file with its arguments and a `run`, which calls the module that does the work and prints the
//! result. `flags` and `logs` hold the arguments that commands share, and `console` how they print and fail.

mod accounts;
mod books;
mod check;
mod console;
mod demo;
mod explain;
mod flags;
mod logs;
mod prices;
mod replay;
mod report;
mod schema;
mod serve;
mod test;
mod times;
mod usage;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;

use self::console::{CommandError, print};
use crate::telemetry;

/// An HTTP reverse proxy that enforces exact rate limits across any number of gateways.
#[derive(Parser)]
#[command(name = "penstock", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::ServeArgs),
    /// Run a gateway in front of a built-in echo server, to try it out
    Demo(demo::DemoArgs),
    /// Validate the configuration and the rules, and run their tests, without using the network
    Check(check::CheckArgs),
    /// Run the tests in the rule files
    Test(test::TestArgs),
    /// Show what rules would have done to the traffic in access logs
    Replay(replay::ReplayArgs),
    /// Count exactly who sent the most requests in access logs
    Report(report::ReportArgs),
    /// Total usage records exactly, to bill from
    Usage(usage::UsageArgs),
    /// Issue API keys
    #[command(subcommand)]
    Keys(accounts::KeysCommand),
    /// Move accounts from a file into the database, and back
    #[command(subcommand)]
    Accounts(accounts::AccountsCommand),
    /// Back up or move the database
    #[command(subcommand)]
    Books(books::BooksCommand),
    /// Show which rules apply to a request, and why
    Explain(explain::ExplainArgs),
    /// Show the price of a model, and where it comes from
    Prices(prices::PricesArgs),
    /// Print the JSON Schema of a file, for editors
    Schema(schema::SchemaArgs),
    /// Print a completion script for a shell
    Completions(CompletionsArgs),
}

/// Runs the command that the process's arguments name.
pub fn run() -> ExitCode {
    let matches = Cli::command().mut_subcommands(flags::ignore_empty_variables).get_matches();
    let outcome = match Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command {
        Command::Serve(args) => serve::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Check(args) => check::run(args),
        Command::Test(args) => test::run(args),
        Command::Replay(args) => replay::run(args),
        Command::Report(args) => report::run(args),
        Command::Usage(args) => usage::run(args),
        Command::Keys(command) => accounts::keys(command),
        Command::Accounts(command) => accounts::run(command),
        Command::Books(command) => books::run(command),
        Command::Explain(args) => explain::run(args),
        Command::Prices(args) => prices::run(args),
        Command::Schema(args) => schema::run(args),
        Command::Completions(args) => completions(args),
    };
    let status = outcome.map_or_else(CommandError::report, |()| ExitCode::SUCCESS);
    telemetry::flush_diagnostics();
    status
}

#[derive(clap::Args)]
struct CompletionsArgs {
    shell: Shell,
}

fn completions(args: CompletionsArgs) -> Result<(), CommandError> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "penstock", &mut script);
    print(script)
}
