use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use shortener::{Options, Shortener};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() -> ExitCode {
    match run(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: Options) -> Result<(), Box<dyn Error>> {
    let shortener = Shortener::new(&options).map_err(|error| format!("--redis: {error}"))?;
    let listener = TcpListener::bind(options.listen).await.map_err(|error| format!("--listen: {error}"))?;
    let mut terminate = signal(SignalKind::terminate())?;
    eprintln!("listening on {}", listener.local_addr()?);
    shortener::serve(shortener, listener, terminate.recv()).await;
    Ok(())
}
