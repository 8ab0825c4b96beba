//! The gateway from start-up to exit.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem};

use futures_util::future::join_all;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::accept::{Acceptor, FdBudget};
use super::service::ServiceKind;
use super::worker::WorkerHandle;
use super::{admin, listener};
use crate::admin::Admin;
use crate::books::Books;
use crate::config::{self, Loaded, Sources};
use crate::counters::{Keepers, Store};
use crate::doors::decisions;
use crate::offline::{run_tests, run_tests_while};
use crate::pipeline::{Gateway, Live, Reloader, Snapshot, SnapshotError};
use crate::telemetry::{self, Metrics};

const LOG_FLUSH_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct Addresses {
    pub proxy: SocketAddr,
    pub admin: SocketAddr,
}

/// Serves until a signal says to stop. If there is a proxy listener, `announce` is called once all listeners accept.
pub async fn run(sources: Sources, announce: impl FnOnce(Addresses, &Snapshot)) -> Result<(), SnapshotError> {
    let hangups = signal(SignalKind::hangup())?;
    let mut loaded = config::load(&sources)?;
    telemetry::init_diagnostics(loaded.settings.log.format);
    loaded.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    run_tests(&loaded)?;
    let tests = mem::take(&mut loaded.tests).len();
    let Loaded { settings, rules, inputs, .. } = loaded;
    // Before the listeners, which the gateway that has the books may have too.
    let books =
        Books::new(&settings.books, settings.store.redis.is_some(), settings.store.max_keys, settings.shutdown_timeout);
    books.start(rules.has_lasting_limit() || settings.keeps_accounts()).await?;
    // Only now, so that a start that hangs on a file can still be killed.
    let mut stop = StopSignals::new()?;

    let mut listeners = Vec::new();
    let mut listen = |service, address, purpose, flag| -> Result<_, SnapshotError> {
        let listener = listener::bind(address, purpose, flag)?;
        let address = listener.local_addr()?;
        listeners.push((service, listener));
        Ok(address)
    };
    let proxy = (!settings.upstreams.is_empty()).then_some(settings.listen);
    let proxy = proxy.map(|address| listen(ServiceKind::Proxy, address, "clients", "--listen")).transpose()?;
    let decisions = settings.decisions.as_ref().map(|decisions| decisions.listen);
    let decisions =
        decisions.map(|address| listen(ServiceKind::Decisions, address, "decisions", "--decisions")).transpose()?;
    let admin_listener = listener::bind(settings.admin.listen, "the admin API", "--admin")?;
    let admin = admin_listener.local_addr()?;
    let (budget, workers) = (FdBudget::claim(&settings), settings.workers);
    let (store, metrics) = (Store::open(&settings.store, Keepers::of(&books))?, Arc::new(Metrics::new()));
    if decisions.is_some() {
        decisions::register_metrics(&metrics);
    }
    let store_name = store.stats().redis.unwrap_or_else(|| "memory".to_owned());
    tracing::info!(store = %store_name, rules = rules.rules().len(), "starting");
    let live = Arc::new(Live::new(Snapshot::new(settings, rules, &books, &metrics).await?));
    let gateway = Gateway::start(live.clone(), store.clone(), books, metrics, budget.sockets, budget.clients)?;

    // Before the store starts, which may have late usage to tell.
    gateway.metering.open_history(&live.snapshot().settings, &gateway.books).await;
    let (reloader, started) =
        tokio::join!(Reloader::start(gateway.clone(), sources, inputs, tests, run_tests_while), store.start());
    started?;
    gateway.fleet.start().await?;
    gateway.open_gates(&live.snapshot());
    spawn_local(reloader.run(hangups));
    spawn_local(gateway.clone().export_spans());
    spawn_local(gateway.clone().follow_stale_accounts());
    spawn_local(gateway.clone().keep_reporting());
    spawn_local(admin::serve(admin_listener, Admin::new(gateway.clone(), admin), live.clone()));
    let workers = join_all((0..workers).map(|index| WorkerHandle::start(index, gateway.clone()))).await;
    let workers = workers.into_iter().collect::<io::Result<Vec<_>>>()?;
    let acceptor = Acceptor::new(&gateway, &workers, budget.clients);

    live.set_ready(true);
    tracing::info!(proxy = proxy.map(display), %admin, decisions = decisions.map(display), "listening");
    if let Some(proxy) = proxy {
        announce(Addresses { proxy, admin }, &live.snapshot());
    }
    acceptor.run(listeners, closing(&mut stop, &gateway)).await;

    tokio::select! {
        _ = join_all(workers.into_iter().map(WorkerHandle::drain)) => {}
        () = stop.interrupted() => tracing::warn!("interrupted again, so requests in flight are dropped"),
    }
    let saved = gateway.stop().await;
    live.snapshot().access_log.iter().for_each(|log| log.flush(LOG_FLUSH_TIME));
    tracing::info!("stopped");
    Ok(saved?)
}

/// Ends when it is time to stop accepting.
async fn closing(stop: &mut StopSignals, gateway: &Gateway) {
    let terminated = tokio::select! {
        _ = stop.terminate.recv() => true,
        _ = stop.interrupt.recv() => false,
    };
    gateway.live.set_ready(false);
    tracing::info!("shutting down");
    let snapshot = gateway.live.snapshot();
    let (delay, timeout) = (snapshot.settings.shutdown_delay, snapshot.settings.shutdown_timeout);
    if terminated && !delay.is_zero() {
        gateway.closing_time.send_replace(Some(Instant::now() + delay + timeout));
        tokio::select! {
            () = sleep(delay) => {}
            () = stop.interrupted() => {}
        }
    }
    gateway.closing_time.send_replace(Some(Instant::now() + timeout));
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    fn new() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    async fn interrupted(&mut self) {
        self.interrupt.recv().await;
    }
}
