//! `penstock test`

use super::console::{CommandError, counted, print, warn};
use super::flags::GatewayFlags;
use crate::{config, offline};

#[derive(clap::Args)]
pub struct TestArgs {
    #[command(flatten)]
    flags: GatewayFlags,
}

pub fn run(args: TestArgs) -> Result<(), CommandError> {
    let loaded = config::load(&args.flags.for_checking()?)?;
    loaded.warnings.iter().for_each(warn);
    offline::run_tests(&loaded)?;
    if loaded.tests.is_empty() {
        warn("the rule files have no tests");
    }
    print(format!("ok: {} passed\n", counted(loaded.tests.len(), "test")))
}
