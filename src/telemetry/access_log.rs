//! The access log. Requests add lines to a bounded buffer, and a thread of its own writes them.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{mem, thread};

use parking_lot::{Condvar, Mutex};
use prometheus::IntCounter;

use super::{Entry, Metrics, Throttle, json};

/// Lines are dropped while this many bytes wait to be written.
const BACKLOG_LIMIT: usize = 2 << 20;
/// The writer rests this long after a write, so that busy workers need not wake it for every line.
const REST: Duration = Duration::from_millis(5);

/// Dropping it ends the writer, once what is waiting has been written.
pub struct AccessLog(Arc<Shared>);

struct Shared {
    path: PathBuf,
    state: Mutex<State>,
    work: Condvar,
    written: Condvar,
    dropped: IntCounter,
}

#[derive(Default)]
struct State {
    backlog: Vec<u8>,
    writing: bool,
    reopen: bool,
    closed: bool,
}

impl AccessLog {
    /// Appends to the file at `path`; `-` is standard output.
    pub fn open(path: &Path, metrics: &Metrics) -> io::Result<Self> {
        let sink = open_sink(path)?;
        let shared = Arc::new(Shared {
            path: path.to_owned(),
            state: Mutex::default(),
            work: Condvar::new(),
            written: Condvar::new(),
            dropped: metrics.access_log_dropped.clone(),
        });
        let writer = Arc::clone(&shared);
        thread::Builder::new().name("access-log".to_owned()).spawn(move || writer.write_until_closed(sink))?;
        Ok(Self(shared))
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Never waits for the file.
    pub fn write(&self, entry: &Entry<'_>) {
        let mut line = Vec::with_capacity(512);
        let encoded = json::write_line(&mut line, entry);
        let mut state = self.0.state.lock();
        if encoded.is_err() || state.backlog.len() >= BACKLOG_LIMIT {
            self.0.dropped.inc();
            return;
        }
        state.backlog.extend_from_slice(&line);
        self.0.work.notify_one();
    }

    /// Opens the path again before the next write, so that a rotated file is let go.
    pub fn reopen(&self) {
        self.0.state.lock().reopen = true;
        self.0.work.notify_one();
    }

    /// Blocks until all lines are written, for at most `patience`.
    pub fn flush(&self, patience: Duration) {
        let unwritten = |state: &mut State| state.writing || !state.backlog.is_empty();
        self.0.written.wait_while_for(&mut self.0.state.lock(), unwritten, patience);
    }
}

impl Drop for AccessLog {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.work.notify_one();
    }
}

impl Shared {
    fn write_until_closed(&self, mut sink: Box<dyn Write + Send>) {
        let mut lines = Vec::new();
        loop {
            let mut state = self.state.lock();
            self.work.wait_while(&mut state, |state| state.backlog.is_empty() && !state.reopen && !state.closed);
            mem::swap(&mut lines, &mut state.backlog);
            state.writing = true;
            let (reopen, closed) = (mem::take(&mut state.reopen), state.closed);
            drop(state);

            if reopen {
                match open_sink(&self.path) {
                    Ok(reopened) => sink = reopened,
                    Err(error) => tracing::error!(path = ?self.path, %error, "cannot reopen the access log"),
                }
            }
            self.write_lines(&mut sink, &lines);
            lines.clear();

            self.state.lock().writing = false;
            self.written.notify_all();
            if closed {
                return;
            }
            thread::sleep(REST);
        }
    }

    fn write_lines(&self, sink: &mut impl Write, lines: &[u8]) {
        static FAILED: Throttle = Throttle::new();
        if let Err(error) = sink.write_all(lines) {
            self.dropped.inc_by(memchr::memchr_iter(b'\n', lines).count() as u64);
            if let Some(suppressed) = FAILED.admit() {
                tracing::error!(path = ?self.path, %error, suppressed, "cannot write the access log");
            }
        }
    }
}

fn open_sink(path: &Path) -> io::Result<Box<dyn Write + Send>> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdout()));
    }
    Ok(Box::new(OpenOptions::new().append(true).create(true).open(path)?))
}
