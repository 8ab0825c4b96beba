//! How a command prints, warns and ends badly.

use std::env;
use std::error::Error;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use crate::config::Diagnostics;
use crate::telemetry;

#[derive(Debug)]
pub enum CommandError {
    /// The command line makes no sense. Exit status 2, as for the faults that clap finds.
    Usage(String),
    Other(Box<dyn Error>),
}

/// Lets `?` take any error, or a message.
impl<E: Into<Box<dyn Error>>> From<E> for CommandError {
    fn from(error: E) -> Self {
        Self::Other(error.into())
    }
}

impl CommandError {
    pub fn report(self) -> ExitCode {
        let wants_colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
        let (text, status) = match self {
            Self::Usage(message) => (format!("error: {message}\n\nFor more information, try '--help'."), 2),
            Self::Other(error) => match error.downcast_ref::<Diagnostics>() {
                Some(diagnostics) if wants_colour => (diagnostics.styled(), 1),
                Some(diagnostics) => (diagnostics.to_string(), 1),
                None => (format!("error: {error}"), 1),
            },
        };
        telemetry::write_stderr(text + "\n");
        ExitCode::from(status)
    }
}

pub fn print(text: impl AsRef<[u8]>) -> Result<(), CommandError> {
    let mut stdout = io::stdout().lock();
    printed(stdout.write_all(text.as_ref()).and_then(|()| stdout.flush()))
}

/// A reader of standard output that has seen enough, such as `head`, is no failure.
pub fn printed(outcome: io::Result<()>) -> Result<(), CommandError> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

pub fn print_json(value: &impl serde::Serialize) -> Result<(), CommandError> {
    print(serde_json::to_string_pretty(value)? + "\n")
}

pub fn warn(text: impl Display) {
    _ = writeln!(io::stderr(), "warning: {text}");
}

/// For people, where standard output is for a program.
pub fn tell(text: impl Display) {
    _ = writeln!(io::stderr(), "{text}");
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
