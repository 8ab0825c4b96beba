//! The gateway's handle on usage records, from start to stop.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;

use super::buffer::BufferWriter;
use super::folder::Folder;
use super::health::UsageStatus;
use super::label::Label;
use super::minute::Minute;
use super::running::RunningRecords;
use super::sums::{Amounts, Counts, Tally};
use super::thread::Thread;
use super::writer::{Control, Writer};
use crate::config::UsageSettings;
use crate::policy::algorithm::Millis;
use crate::telemetry::Metrics;

/// A disk that hangs must not keep the process from ending.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Debug, thiserror::Error)]
#[error("cannot write usage records to {}: {cause}", folder.display())]
pub struct FolderError {
    folder: PathBuf,
    cause: io::Error,
}

/// What a stop could not save.
#[derive(Debug, thiserror::Error)]
pub enum LostRecords {
    #[error("{} usage record(s) with {} request(s) are lost, since {} cannot be written: {cause}",
        lost.records, lost.requests, folder.display())]
    Unwritten { lost: Tally, folder: PathBuf, cause: String },
    #[error("the last usage records may be lost, since the disk of {} does not answer", .0.display())]
    Unanswered(PathBuf),
}

/// A process has at most one, since it owns the metrics.
pub struct Recorder {
    control: Arc<Control>,
    workers: usize,
    writer: Mutex<Thread>,
}

impl Recorder {
    pub fn start(settings: &UsageSettings, workers: usize, metrics: &Metrics) -> Result<Self, FolderError> {
        prepare_folder(settings)?;
        let (wake_writer, wakeups) = mpsc::sync_channel(1);
        let failed = |cause| FolderError { folder: settings.folder.clone(), cause };
        let control = Arc::new(Control::new(settings, wake_writer, metrics).map_err(failed)?);
        control.follow(settings, workers);
        let writer = Writer::new(control.clone()).map_err(failed)?;
        let writer = Thread::spawn("usage-writer", move || writer.run(&wakeups)).map_err(failed)?;
        Ok(Self { control, workers, writer: writer.into() })
    }

    /// Counts that no journal has yet go to the new folder.
    pub fn reconfigure(&self, settings: &UsageSettings) -> Result<(), FolderError> {
        prepare_folder(settings)?;
        self.control.follow(settings, self.workers);
        self.control.buffer.wake_writer();
        Ok(())
    }

    /// Call it once for each worker.
    pub fn writer(&self) -> BufferWriter {
        self.control.buffer.writer()
    }

    pub fn running(&self) -> &RunningRecords {
        &self.control.running
    }

    /// Adds amounts to the minute of `time`, however long ago that was.
    pub fn add_late(&self, time: Millis, label: &Label, counts: Counts, paid: Option<(&str, Amounts)>) {
        self.control.buffer.add_late(Minute::at(time), label, counts, paid);
    }

    pub fn status(&self) -> UsageStatus {
        self.control.health.status(self.control.settings.load().kafka.is_some())
    }

    /// Blocks until all that was counted is in finished files, and Kafka has had a moment to take them.
    pub fn stop(&self) -> Result<(), LostRecords> {
        self.control.stopping.store(true, SeqCst);
        self.control.buffer.wake_writer();
        self.writer.lock().ends_within(STOP_TIMEOUT);
        let folder = self.control.settings.load().folder.clone();
        match self.control.lost_at_stop.get() {
            Some(Tally { records: 0, .. }) => Ok(()),
            Some(&lost) => {
                let cause = self.control.health.folder_error().unwrap_or_default();
                Err(LostRecords::Unwritten { lost, folder, cause })
            }
            None => Err(LostRecords::Unanswered(folder)),
        }
    }
}

fn prepare_folder(UsageSettings { folder, .. }: &UsageSettings) -> Result<(), FolderError> {
    Folder(folder.clone()).prepare().map_err(|cause| FolderError { folder: folder.clone(), cause })
}

#[cfg(test)]
mod tests {
    use indicatif::ProgressBar;
    use jiff::Timestamp;
    use jiff::tz::TimeZone;

    use super::*;
    use crate::usage::{PeriodLength, RecordFiles, TotalsQuery, add_up};

    const DAY: Millis = 86_400_000;

    /// The credits of each day from the fourth of 1970 on, which files are left out of by their names.
    fn credits_by_day(folder: &std::path::Path) -> Vec<u64> {
        let times = Timestamp::from_millisecond(3 * DAY as i64).unwrap()..Timestamp::MAX;
        let files = RecordFiles::find(&[folder.into()], &times).unwrap();
        let (by, every, zone, now) = (Some(Vec::new()), Some(PeriodLength::Day), TimeZone::UTC, Timestamp::now());
        let query = TotalsQuery { meter: None, times, by, every, resets_on: None, zone, top: None, now };
        let totals = add_up(&files, &query, &ProgressBar::hidden()).unwrap();
        totals.rows.iter().map(|row| totals.amounts(row)["monthly"].credits).collect()
    }

    #[test]
    fn a_flood_of_late_records_reaches_the_days_that_they_are_of_without_a_flush() {
        let folder = tempfile::tempdir().unwrap();
        let settings = UsageSettings {
            folder: folder.path().into(),
            meters: Vec::new(),
            flush: Duration::from_secs(3600),
            keep: None,
            buffer: 8 << 20,
            kafka: None,
        };
        let recorder = Recorder::start(&settings, 2, &Metrics::new()).unwrap();
        for number in 0..100_000 {
            let label = Label::parse(&format!(r#"api{{"account":"{number}"}}"#)).unwrap();
            let time = number % 5 * DAY + number * 600;
            recorder.add_late(
                time,
                &label,
                Counts::default(),
                Some(("monthly", Amounts { credits: 2, ..Amounts::default() })),
            );
        }
        assert!((0..100).any(|_| credits_by_day(folder.path()) == [40_000; 2]));
        recorder.stop().unwrap();
        assert_eq!(credits_by_day(folder.path()), [40_000; 2]);
    }
}
