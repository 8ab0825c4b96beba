//! The counts that are not yet in the folder.
//!
//! Each worker adds to a batch of its own. The writer gathers those into one, which it journals, and which joins its
//! queue at each flush. A worker's batch goes straight to the queue if it is full before the writer comes. The batches
//! and the queue together stay within `usage.buffer`.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::SyncSender;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::batch::Batch;
use super::health::Health;
use super::label::Label;
use super::minute::Minute;
use super::sums::{Amounts, Counts};

/// How long a flood of late records waits for a disk that works to make room.
const LATE_PATIENCE: Duration = Duration::from_secs(2);

pub struct UsageBuffer {
    /// One for each worker, and `late`. Only the writer ever competes for a worker's lock.
    filling: Mutex<Vec<Arc<Mutex<Batch>>>>,
    late: Arc<Mutex<Batch>>,
    queue: Mutex<Queue>,
    has_drained: Condvar,
    /// What [`Queue::batch_limit`] last came to.
    batch_limit: AtomicUsize,
    wake_writer: SyncSender<()>,
    health: Arc<Health>,
}

#[derive(Default)]
struct Queue {
    batches: VecDeque<Batch>,
    /// Includes the batch that is being written.
    bytes: usize,
    limit: usize,
    gathered_bytes: usize,
    /// For the workers' batches and the writer's together.
    unflushed_limit: usize,
    workers: usize,
}

impl Queue {
    fn has_room_for(&self, batch: &Batch) -> bool {
        self.bytes + batch.bytes() <= self.limit
    }

    /// A worker's part of what the writer's batch leaves. Less than a quarter would have it hand over tiny batches.
    fn batch_limit(&self) -> usize {
        self.unflushed_limit.saturating_sub(self.gathered_bytes).max(self.unflushed_limit / 4) / self.workers.max(1)
    }
}

impl UsageBuffer {
    pub fn new(wake_writer: SyncSender<()>, health: Arc<Health>) -> Self {
        let late = Arc::<Mutex<Batch>>::default();
        Self {
            filling: vec![late.clone()].into(),
            late,
            queue: Mutex::default(),
            has_drained: Condvar::new(),
            batch_limit: 0.into(),
            wake_writer,
            health,
        }
    }

    /// The queue gets about half, so that all workers can hand over a batch while the last ones are written.
    pub fn set_limit(&self, bytes: usize, workers: usize) {
        let batch_limit = bytes / (3 * workers).max(8);
        let mut queue = self.queue.lock();
        (queue.workers, queue.unflushed_limit) = (workers, batch_limit * workers);
        queue.limit = bytes - queue.unflushed_limit - queue.unflushed_limit / 4 - batch_limit;
        self.batch_limit.store(queue.batch_limit(), Relaxed);
    }

    pub fn writer(self: &Arc<Self>) -> BufferWriter {
        let batch = Arc::<Mutex<Batch>>::default();
        self.filling.lock().push(batch.clone());
        BufferWriter { batch, buffer: self.clone() }
    }

    pub fn wake_writer(&self) {
        // If the channel is full, the writer will wake anyway.
        _ = self.wake_writer.try_send(());
    }

    /// Adds amounts without a request, and has them journalled at once. It waits only if it has filled the buffer.
    pub fn add_late(&self, minute: Minute, label: &Label, counts: Counts, paid: Option<(&str, Amounts)>) {
        let mut late = self.late.lock();
        late.add(minute, label, counts, paid.into_iter());
        let full = late.is_full(self.batch_limit.load(Relaxed)).then(|| mem::take(&mut *late));
        drop(late);
        if let Some(batch) = full {
            let must_wait = |queue: &mut Queue| !queue.has_room_for(&batch) && self.health.folder_error().is_none();
            self.has_drained.wait_while_for(&mut self.queue.lock(), must_wait, LATE_PATIENCE);
            self.hand_over(batch);
        }
        self.wake_writer();
    }

    /// Merges the workers' batches into the writer's, or each customer would get a record from every worker. Those for
    /// which it is too full are queued. This takes no more memory, so it needs no room.
    pub fn gather(&self, gathered: &mut Batch) {
        let filling: Vec<_> = self.filling.lock().iter().map(|batch| mem::take(&mut *batch.lock())).collect();
        let limit = self.queue.lock().unflushed_limit;
        for batch in filling.into_iter().filter(|batch| batch.records() > 0) {
            if gathered.is_full(limit) {
                self.push(&mut self.queue.lock(), batch);
            } else {
                gathered.absorb(batch);
            }
        }
        self.note_gathered(&mut self.queue.lock(), gathered.bytes());
    }

    /// Queues the writer's batch, to which nothing more is added.
    pub fn queue_gathered(&self, gathered: Batch) {
        let mut queue = self.queue.lock();
        self.note_gathered(&mut queue, 0);
        if gathered.records() > 0 {
            self.push(&mut queue, gathered);
        }
    }

    /// Whether it is time for an early flush.
    pub fn is_crowded(&self) -> bool {
        let queue = self.queue.lock();
        !queue.batches.is_empty() || queue.gathered_bytes >= queue.unflushed_limit
    }

    /// Hands the batches that are queued now to `write`, oldest first. One that fails stays in the queue.
    pub fn drain<E>(&self, mut write: impl FnMut(&mut Batch) -> Result<(), E>) -> Result<(), E> {
        let queued = self.queue.lock().batches.len();
        for _ in 0..queued {
            let Some(mut batch) = self.queue.lock().batches.pop_front() else { break };
            let outcome = write(&mut batch);
            let mut queue = self.queue.lock();
            if outcome.is_err() {
                queue.batches.push_front(batch);
                return outcome;
            }
            queue.bytes -= batch.bytes();
            self.health.queued_bytes.set(queue.bytes as i64);
            self.has_drained.notify_all();
        }
        Ok(())
    }

    fn note_gathered(&self, queue: &mut Queue, bytes: usize) {
        queue.gathered_bytes = bytes;
        self.batch_limit.store(queue.batch_limit(), Relaxed);
    }

    fn hand_over(&self, batch: Batch) {
        let mut queue = self.queue.lock();
        if queue.has_room_for(&batch) {
            return self.push(&mut queue, batch);
        }
        drop(queue);
        self.health.dropped(batch.unsaved());
    }

    fn push(&self, queue: &mut Queue, batch: Batch) {
        queue.bytes += batch.bytes();
        queue.batches.push_back(batch);
        self.health.queued_bytes.set(queue.bytes as i64);
    }
}

/// One worker's way into the buffer.
pub struct BufferWriter {
    batch: Arc<Mutex<Batch>>,
    buffer: Arc<UsageBuffer>,
}

impl BufferWriter {
    /// Counts in the current minute. `paid` is by the name of the rule. Never waits for the disk.
    pub fn add<'a>(&self, label: &Label, counts: Counts, paid: impl Iterator<Item = (&'a str, Amounts)>) {
        let (minute, mut batch) = (Minute::now(), self.batch.lock());
        if batch.is_full(self.buffer.batch_limit.load(Relaxed)) {
            self.buffer.hand_over(mem::take(&mut batch));
            self.buffer.wake_writer();
        }
        batch.add(minute, label, counts, paid);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::telemetry::Metrics;
    use crate::usage::label::Label;

    #[test]
    fn a_million_keys_stay_within_the_limit_and_none_is_lost() {
        const LIMIT: usize = 4 << 20;
        let (wake_writer, wakeups) = mpsc::sync_channel(1);
        let buffer = Arc::new(UsageBuffer::new(wake_writer, Health::new(&Metrics::new()).into()));
        buffer.set_limit(LIMIT, 4);
        let tallies = [(); 4].map(|()| buffer.writer());
        let mut written = 0;
        let mut write = |batch: &mut Batch| {
            written += batch.unsaved().requests;
            Ok::<_, ()>(())
        };
        for (key, writer) in (0..1_000_000).zip(tallies.iter().cycle()) {
            let label = Label::parse(&format!("meter-{key}{{}}")).unwrap();
            writer.add(&label, Counts { requests: 1, ..Counts::default() }, [].into_iter());
            // The writer comes late.
            if key % 2_000 == 0 {
                let filling: usize = tallies.iter().map(|writer| writer.batch.lock().bytes()).sum();
                assert!(filling + buffer.queue.lock().bytes <= LIMIT);
                wakeups.try_iter().for_each(|()| buffer.drain(&mut write).unwrap());
            }
        }
        let mut gathered = Batch::default();
        buffer.gather(&mut gathered);
        buffer.queue_gathered(gathered);
        buffer.drain(&mut write).unwrap();
        assert_eq!(written, 1_000_000);
    }
}
