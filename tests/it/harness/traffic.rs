//! Many requests: a crowd that is waited for, and traffic that flows while a test breaks things.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use futures_util::{StreamExt, stream};
use tokio::task::JoinSet;

use super::{Call, Client, Gateway, Reply, eventually, pause};

/// Sends `requests` numbered calls, a few dozen at a time.
pub async fn crowd(requests: usize, call: impl Fn(usize) -> Call) -> Vec<Reply> {
    stream::iter(0..requests).map(|number| call(number).into_future()).buffered(32).collect().await
}

pub struct Traffic {
    lanes: JoinSet<()>,
    progress: Arc<Progress>,
}

#[derive(Default)]
struct Progress {
    next: AtomicUsize,
    stopping: AtomicBool,
    answers: Mutex<Vec<(usize, u16)>>,
}

impl Traffic {
    /// How many requests are in flight at most.
    pub const LANES: usize = 6;

    /// Sends numbered calls to the gateways in turn.
    pub fn start(gateways: &[Gateway], call: fn(&Client, usize) -> Call) -> Self {
        let (mut lanes, progress) = (JoinSet::new(), Arc::<Progress>::default());
        for _ in 0..Self::LANES {
            let clients: Vec<_> = gateways.iter().map(|gateway| gateway.proxy.clone()).collect();
            let progress = progress.clone();
            lanes.spawn(async move {
                while !progress.stopping.load(SeqCst) {
                    let number = progress.next.fetch_add(1, SeqCst);
                    let status = call(&clients[number % clients.len()], number).await.status;
                    progress.answers.lock().unwrap().push((number, status));
                    pause(15).await;
                }
            });
        }
        Self { lanes, progress }
    }

    pub fn answered(&self) -> usize {
        self.progress.answers.lock().unwrap().len()
    }

    /// Waits for so many more answers.
    pub async fn flows(&self, requests: usize) {
        let goal = self.answered() + requests;
        eventually("traffic flows", async || self.answered() >= goal).await;
    }

    /// The numbers of the requests that passed. All others must have got 429.
    pub async fn stop(self) -> Vec<usize> {
        self.progress.stopping.store(true, SeqCst);
        self.lanes.join_all().await;
        let answers = self.progress.answers.lock().unwrap();
        assert_eq!(answers.iter().find(|(_, status)| !matches!(status, 200 | 429)), None);
        answers.iter().filter(|(_, status)| *status == 200).map(|&(number, _)| number).collect()
    }
}
