//! Keeps a gateway's roll, and its mirror in `data`, in step with the books.

use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{io, mem, thread};

use futures_util::future::join;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::roll::Roll;
use crate::accounts::key::KeyDigest;
use crate::accounts::metrics::METRICS;
use crate::books::{AccountBook, Bookmark, BooksError, Mirror};
use crate::counters::wall_clock;
use crate::policy::algorithm::Millis;
use crate::policy::request::Account;

const READ_EVERY: Duration = Duration::from_millis(400);
/// However many unknown keys come.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(1);
const NOTE_USES_EVERY: Duration = Duration::from_secs(2);
const USES_AT_ONCE: usize = 5_000;
const ACCOUNTS_AT_ONCE: usize = 512;
const KEYS_AT_ONCE: usize = 16_384;
const MOST_USES: usize = 1_000_000;
const MIRROR_RETRY: Duration = Duration::from_secs(5);

/// Its thread ends when it is dropped.
pub struct Register {
    pub book: AccountBook,
    pub roll: RwLock<Roll>,
    uses: Mutex<Vec<(KeyDigest, Millis)>>,
    signals: Arc<Signals>,
}

struct Signals {
    wanted: Notify,
    /// This gateway has made a change, and need not wait for its turn.
    changed: Notify,
    /// When the latest reading that has ended began, and whether it succeeded.
    readings: watch::Sender<Option<(Instant, bool)>>,
    /// The latest that the roll has reached.
    bookmarks: watch::Sender<Option<Bookmark>>,
    /// The thread does nothing until this.
    begun: Notify,
}

impl Register {
    /// Reads nothing before [`Self::load`].
    pub fn new(book: AccountBook, mirror: Option<PathBuf>) -> io::Result<Arc<Self>> {
        let (wanted, changed, begun, readings, bookmarks) = Default::default();
        let signals = Arc::new(Signals { wanted, changed, begun, readings, bookmarks });
        let register = Arc::new(Self {
            book: book.clone(),
            roll: RwLock::default(),
            uses: Mutex::default(),
            signals: signals.clone(),
        });
        let follower = Follower { register: Arc::downgrade(&register), book, signals, mirror };
        thread::Builder::new().name("accounts".into()).spawn(
            move || match tokio::runtime::Builder::new_current_thread().enable_time().build() {
                Ok(runtime) => runtime.block_on(follower.run()),
                Err(error) => {
                    tracing::error!(%error, "cannot read the accounts");
                    follower.signals.readings.send_replace(Some((Instant::now(), false)));
                }
            },
        )?;
        Ok(register)
    }

    /// Waits until it has all accounts, or all that it can get. Call it once the books are open.
    pub async fn load(&self) {
        self.signals.begun.notify_one();
        _ = self.signals.readings.subscribe().wait_for(Option::is_some).await;
    }

    /// `None` for a key that the roll lacks, and `Some(None)` for one that has ended.
    pub fn by_key(&self, digest: &KeyDigest, is_used: bool) -> Option<Option<Account>> {
        let (roll, now) = (self.roll.read(), wall_clock());
        let key = roll.key(digest)?;
        let account = roll.account_of(key, now);
        if account.is_some() && is_used && key.is_news(now) {
            let mut uses = self.uses.lock();
            if uses.len() < MOST_USES {
                uses.push((*digest, now));
            }
        }
        Some(account)
    }

    /// Each account, and once more for each key with fields of its own. It locks the roll for a few at a time, since a
    /// change that waits for the lock keeps all requests waiting.
    pub fn accounts(&self) -> impl Iterator<Item = Account> {
        let some = |first| self.roll.read().some(first, ACCOUNTS_AT_ONCE, wall_clock());
        (0..).step_by(ACCOUNTS_AT_ONCE).map_while(some).flatten()
    }

    /// The account as each of its keys has it.
    pub fn by_each_key(&self, id: &str) -> impl Iterator<Item = Account> {
        let some = move |first| self.roll.read().by_each_key(id, first, KEYS_AT_ONCE, wall_clock());
        (0..).step_by(KEYS_AT_ONCE).map_while(some).flatten()
    }

    /// The number of the latest change that the roll has.
    pub fn latest_change(&self) -> Option<u64> {
        self.signals.bookmarks.borrow().map(|bookmark| bookmark.latest_change())
    }

    /// Waits for a reading that begins after this call, and tells whether there was one in time. Callers share it.
    pub async fn catch_up(&self, deadline: Option<Instant>) -> bool {
        let (asked, mut readings) = (Instant::now(), self.signals.readings.subscribe());
        if !self.book.is_up() {
            return false;
        }
        self.signals.wanted.notify_one();
        let reading = readings.wait_for(|reading| reading.is_some_and(|(began, _)| began >= asked));
        let deadline = deadline.map_or(asked + LONGEST_WAIT, |deadline| deadline.min(asked + LONGEST_WAIT));
        matches!(timeout_at(deadline, reading).await, Ok(Ok(reading)) if matches!(*reading, Some((_, true))))
    }

    /// Waits until a change that this gateway has just made is live here.
    pub async fn take_own_change(&self) {
        join(self.catch_up(None), async { self.signals.changed.notify_one() }).await;
    }

    /// Tells the database when keys were last used. What fails is told at each key's next use in another minute.
    pub async fn note_uses(&self) {
        let uses = if self.book.is_up() { mem::take(&mut *self.uses.lock()) } else { Vec::new() };
        for uses in uses.rchunks(USES_AT_ONCE) {
            _ = self.book.note_uses(uses.iter().map(|(digest, time)| (digest.id(), *time)).collect()).await;
        }
    }
}

impl Drop for Register {
    fn drop(&mut self) {
        self.signals.begun.notify_one();
    }
}

struct Follower {
    register: Weak<Register>,
    book: AccountBook,
    signals: Arc<Signals>,
    mirror: Option<PathBuf>,
}

/// How far the database has been read, and into what.
#[derive(Default)]
struct Progress {
    bookmark: Bookmark,
    /// A roll that starts over takes the other's place only once it is whole.
    successor: Option<Roll>,
}

impl Follower {
    async fn run(&self) {
        self.signals.begun.notified().await;
        let noting = async {
            while let Some(register) = self.register.upgrade() {
                register.note_uses().await;
                drop(register);
                sleep(NOTE_USES_EVERY).await;
            }
        };
        tokio::select! {
            () = self.follow() => {}
            _ = join(noting, self.keep_mirror()) => {}
        }
    }

    async fn follow(&self) {
        let (signals, mut progress) = (&*self.signals, Progress::default());
        while let Some(register) = self.register.upgrade() {
            let began = Instant::now();
            let has_read = self.read(&register, &mut progress).await.is_ok();
            if has_read {
                signals.bookmarks.send_if_modified(|known| known.replace(progress.bookmark) != Some(progress.bookmark));
            } else if signals.readings.borrow().is_none() {
                self.fall_back_on_mirror(&register, &mut progress);
            }
            METRICS.keys.set(register.roll.read().key_count as i64);
            signals.readings.send_replace(Some((began, has_read)));
            drop(register);
            let wanted = async {
                signals.wanted.notified().await;
                sleep_until(began + SHORTEST_PAUSE).await;
            };
            tokio::select! {
                () = sleep(READ_EVERY) => {}
                () = wanted => {}
                () = signals.changed.notified() => {}
            }
        }
    }

    async fn read(&self, register: &Register, progress: &mut Progress) -> Result<(), BooksError> {
        let mut coming = self.book.feed(progress.bookmark);
        loop {
            let page = coming.await?;
            // The database reads the next page while this one is applied.
            let next = (!page.is_last).then(|| self.book.feed(page.next));
            if page.starts_over {
                tracing::warn!(
                    "the database has lost changes that this gateway had seen, so all accounts are read again"
                );
                progress.successor = Some(Roll::default());
            }
            for entry in page.entries {
                match &mut progress.successor {
                    Some(successor) => successor.apply(entry),
                    None => register.roll.write().apply(entry),
                }
            }
            progress.bookmark = page.next;
            let Some(next) = next else { break };
            coming = next;
        }
        if let Some(successor) = progress.successor.take() {
            let _freed_without_the_lock = mem::replace(&mut *register.roll.write(), successor.whole(true));
        } else if !register.roll.read().is_whole {
            register.roll.write().is_whole = true;
        }
        Ok(())
    }

    fn fall_back_on_mirror(&self, register: &Register, progress: &mut Progress) {
        let (Some(path), mut roll) = (self.mirror.as_deref().filter(|path| path.exists()), Roll::default()) else {
            return tracing::error!(
                "the accounts can't be read, so requests with a key get 503 until the database is back"
            );
        };
        match Mirror::open(path).and_then(|mut mirror| mirror.load(|entry| roll.apply(entry))) {
            Ok((bookmark, is_whole)) => {
                tracing::warn!(keys = roll.key_count, "the database is away, so the accounts are those that data has");
                (*progress, *register.roll.write()) = (Progress { bookmark, successor: None }, roll.whole(is_whole));
            }
            Err(error) => tracing::error!(%error, "requests with a key get 503 until the database is back"),
        }
    }

    /// The mirror follows the database by itself, since gateways may share it, and its disk must hold up no request.
    async fn keep_mirror(&self) {
        let (Some(path), mut bookmarks, mut has_warned) = (&self.mirror, self.signals.bookmarks.subscribe(), false)
        else {
            return;
        };
        bookmarks.mark_changed();
        while bookmarks.changed().await.is_ok() {
            let is_ready = bookmarks.borrow().is_some();
            if is_ready && let Err(error) = self.update_mirror(path.clone()).await {
                if self.book.is_up() && !mem::replace(&mut has_warned, true) {
                    tracing::warn!(%error, "a start while the database is away would lack the latest accounts");
                }
                sleep(MIRROR_RETRY).await;
                bookmarks.mark_changed();
            }
        }
    }

    async fn update_mirror(&self, path: PathBuf) -> Result<(), BooksError> {
        let mut mirror = on_disk(move || Mirror::open(&path)).await?;
        loop {
            let bookmark = mirror.bookmark()?;
            let page = self.book.feed(bookmark).await?;
            let is_last = page.is_last;
            mirror = on_disk(move || mirror.apply(bookmark, page).map(|()| mirror)).await?;
            // Another gateway may have put in an older page in place of this one.
            if is_last && self.book.feed(mirror.bookmark()?).await?.entries.is_empty() {
                return Ok(());
            }
        }
    }
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, BooksError> + Send + 'static,
) -> Result<T, BooksError> {
    spawn_blocking(work).await.map_err(|error| BooksError(error.to_string()))?
}
