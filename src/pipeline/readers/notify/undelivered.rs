//! The events that no webhook has taken yet, and their copies in the outbox.

use std::error::Error;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use indexmap::IndexMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::books::{BooksError, Item, ItemKind, Outbox};

/// Events that come meanwhile share the next write.
const SAVE_PAUSE: Duration = Duration::from_millis(20);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// While the outbox fails. Forgetting a deletion only repeats an event, with its ID.
const MOST_DELETIONS: usize = 20_000;

/// Its JSON is a stored format: see `docs/stored-format.md`.
#[derive(Serialize, Deserialize)]
pub struct Event {
    pub id: String,
    /// The name that the rule's records are stored under. It leads to the URL, which may hold a secret.
    pub rule: String,
    pub body: String,
}

pub struct Undelivered {
    outbox: Arc<dyn Outbox>,
    state: Mutex<State>,
    changed: Notify,
    saving: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct State {
    ids: HashSet<String>,
    /// What the outbox has not heard yet: an event, or `None` for one that is over.
    unsaved: IndexMap<Vec<u8>, Option<Vec<u8>>>,
}

impl Undelivered {
    pub fn new(outbox: Arc<dyn Outbox>) -> Self {
        Self { outbox, state: Mutex::default(), changed: Notify::new(), saving: Default::default() }
    }

    /// False if that event is on its way already.
    pub fn add(&self, event: &Event) -> bool {
        let mut state = self.state.lock();
        let is_new = state.ids.insert(event.id.clone());
        if is_new {
            state.unsaved.insert(event.id.clone().into(), serde_json::to_vec(event).ok());
            self.changed.notify_one();
        }
        is_new
    }

    pub fn remove(&self, event: &Event) {
        let mut state = self.state.lock();
        state.ids.remove(&event.id);
        if self.outbox.lasts() && state.unsaved.len() < MOST_DELETIONS {
            state.unsaved.insert(event.id.clone().into(), None);
        } else {
            state.unsaved.swap_remove(event.id.as_bytes());
        }
        self.changed.notify_one();
    }

    /// The events of the gateway that had this outbox before.
    pub async fn inherit(&self) -> Vec<Event> {
        self.take_on(self.outbox.load(ItemKind::Event).await)
    }

    /// The events of other gateways that shared `data`, and are gone.
    pub async fn adopt(&self) -> Vec<Event> {
        self.take_on(self.outbox.adopt(ItemKind::Event).await)
    }

    fn take_on(&self, items: Result<Vec<Item>, BooksError>) -> Vec<Event> {
        let items = items.inspect_err(|error| tracing::warn!(%error, "can't read the notifications that were left"));
        let events = items.iter().flatten().filter_map(|(_, json)| serde_json::from_slice::<Event>(json).ok());
        let mut state = self.state.lock();
        events.filter(|event| state.ids.insert(event.id.clone())).collect()
    }

    /// Never ends.
    pub async fn keep_saving(&self) {
        let mut has_warned = false;
        loop {
            self.changed.notified().await;
            while let Err(error) = self.save().await {
                if !mem::replace(&mut has_warned, true) {
                    tracing::warn!(%error, "notifications that are not delivered will not outlast this gateway");
                }
                if !self.outbox.lasts() {
                    break;
                }
                sleep(RETRY_PAUSE).await;
            }
            sleep(if self.outbox.lasts() { SAVE_PAUSE } else { RETRY_PAUSE }).await;
        }
    }

    /// Fails if an event is neither delivered nor in the outbox.
    pub async fn close(&self) -> Result<(), Box<dyn Error + Send + Sync>> {
        let Err(error) = self.save().await else { return Ok(()) };
        match self.state.lock().unsaved.values().flatten().count() {
            0 => Ok(()),
            lost => Err(format!("{lost} of the notifications were neither delivered nor saved ({error})").into()),
        }
    }

    async fn save(&self) -> Result<(), BooksError> {
        let _saving = self.saving.lock().await;
        let items: Vec<_> = self.state.lock().unsaved.clone().into_iter().collect();
        if !items.is_empty() {
            self.outbox.write(ItemKind::Event, items.clone()).await?;
            let saved: IndexMap<_, _> = items.into_iter().collect();
            self.state.lock().unsaved.retain(|id, content| saved.get(id) != Some(content));
        }
        Ok(())
    }
}
