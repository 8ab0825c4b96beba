//! Child processes, with what they print.

use std::env;
use std::fs::File;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use super::{Folder, eventually};

/// The binary under test, deaf to the developer's own environment.
pub fn penstock<'a>(arguments: impl IntoIterator<Item = &'a str>) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_penstock"));
    for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PENSTOCK_")) {
        command.env_remove(name);
    }
    command.args(arguments).env_remove("RUST_LOG").stdin(Stdio::null());
    command
}

/// Runs a command to its end: `run(penstock(["check"]).current_dir(folder.root())).await`.
pub async fn run(command: &mut Command) -> Output {
    let mut process = Process::spawn(command);
    Output { code: process.exit().await.code(), stdout: process.stdout(), stderr: process.log() }
}

#[derive(Debug)]
pub struct Output {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// What a successful command printed.
    #[track_caller]
    pub fn success(&self) -> &str {
        assert_eq!(self.code, Some(0), "{}{}", self.stdout, self.stderr);
        &self.stdout
    }

    /// What a command that failed with status 1 complained of.
    #[track_caller]
    pub fn failure(&self) -> &str {
        assert_eq!(self.code, Some(1), "{}{}", self.stdout, self.stderr);
        &self.stderr
    }

    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(self.success()).expect(&self.stdout)
    }
}

pub struct Process {
    child: Child,
    output: Folder,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = Folder::new();
        let file = |name| File::create(output.path(name)).unwrap();
        let child = command.stdout(file("stdout")).stderr(file("stderr")).spawn();
        let child = child.unwrap_or_else(|error| panic!("can't start {:?}: {error}", command.get_program()));
        Self { child, output }
    }

    pub fn stdout(&self) -> String {
        self.output.read("stdout")
    }

    /// Standard error so far.
    pub fn log(&self) -> String {
        self.output.read("stderr")
    }

    /// Waits for a whole line of standard error that holds `text`.
    pub async fn logged(&self, text: &str) -> String {
        let find = || {
            let log = self.log();
            log.split_inclusive('\n').find(|line| line.ends_with('\n') && line.contains(text)).map(str::to_owned)
        };
        eventually(&format!("the log says {text:?}"), async || find().is_some()).await;
        find().unwrap()
    }

    pub fn id(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(self.id(), signal).unwrap();
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("the process exits", async || self.has_exited()).await;
        self.child.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        if std::thread::panicking() {
            eprintln!("--- log of process {} ---\n{}", self.child.id(), self.log());
        }
    }
}
