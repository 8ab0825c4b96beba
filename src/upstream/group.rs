//! An upstream and its servers, as all workers share them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use tokio::task::spawn_local;

use super::capacity::{Gate, ServerSet};
use super::report::{ServerReport, UpstreamReport, describe};
use super::server::{Manner, Server};
use super::turn::in_turn;
use crate::config::{ServerSettings, UpstreamSettings};

pub struct Upstream {
    pub settings: UpstreamSettings,
    pub(super) servers: Vec<Arc<Server>>,
    /// Set if requests may have to wait. It then chooses their servers too.
    pub gate: Option<Arc<Gate>>,
    /// That of the upstream which this one replaces.
    earlier_gate: Weak<Gate>,
    turn: AtomicU64,
}

impl Upstream {
    /// Takes over the queue of `previous`, and its servers that are reached as before, with their connections and health.
    /// Other gateways have parts of its capacity if it `is_shared`.
    pub fn new(settings: UpstreamSettings, is_shared: bool, previous: Option<&Self>) -> Self {
        let kept = previous.filter(|old| reached_alike(&old.settings, &settings)).map_or(&[][..], |old| &old.servers);
        let server = |wanted: &ServerSettings| match kept.iter().find(|server| server.settings == *wanted) {
            Some(server) => server.clone(),
            None => Arc::new(Server::new(wanted, &settings, kept)),
        };
        let servers: Vec<_> = settings.servers.iter().map(server).collect();
        let kept_gate = previous.and_then(|old| old.gate.clone());
        let earlier_gate = kept_gate.as_ref().map(Arc::downgrade).unwrap_or_default();
        let gate = settings.has_queue().then(|| kept_gate.unwrap_or_else(|| Gate::new(&settings, &servers, is_shared)));
        Self { settings, servers, gate, earlier_gate, turn: AtomicU64::new(0) }
    }

    /// Puts its capacity in force. Gives its gate if that is new, and has this thread keep that gate's time.
    pub fn open_gate(&self) -> Option<&Arc<Gate>> {
        // If the capacity is gone, that lets through all who still wait.
        if let Some(gate) = self.earlier_gate.upgrade() {
            gate.change_to(&self.settings, &self.servers);
            return None;
        }
        self.gate.as_ref().inspect(|gate| _ = spawn_local(Gate::keep_time(Arc::downgrade(gate))))
    }

    pub fn report(&self) -> UpstreamReport {
        let server = |server: &Arc<Server>| ServerReport {
            name: server.settings.name.to_string(),
            is_backup: server.settings.is_backup,
            capacity: describe(server.settings.bounds),
            up: server.is_up(),
            load: self.gate.as_ref().and_then(|gate| gate.load_of(server.id)),
        };
        UpstreamReport {
            name: self.settings.name.clone(),
            capacity: describe(self.settings.capacity.bounds),
            queue: self.gate.as_ref().map(|gate| gate.report()),
            servers: self.servers.iter().map(server).collect(),
        }
    }

    /// A queue outlasts a reload, and so may offer a later server. That must not get these credentials or these paths,
    /// unless it was meant to, nor a call that has no price for it.
    pub fn may_send_to(&self, server: &Server) -> bool {
        let is_own = |own: &Arc<Server>| {
            (&own.settings.url, &own.settings.path) == (&server.settings.url, &server.settings.path)
        };
        (self.servers.iter().any(is_own) || server.manner == Manner::of(&self.settings))
            && (self.settings.model_api.is_none() || self.priced_as(server).is_some())
    }

    /// The position of the server that sells the same models as this one, which may be of a later reload.
    pub fn priced_as(&self, server: &Server) -> Option<usize> {
        let (wanted, own) = (&server.settings, self.settings.servers.iter().enumerate());
        let alike = own.filter(|(_, own)| (&own.provider, &own.renames) == (&wanted.provider, &wanted.renames));
        alike.min_by_key(|(_, own)| (&own.url, &own.path) != (&wanted.url, &wanted.path)).map(|(position, _)| position)
    }

    /// The `preferred` server, or else the next in turn, that this request has not `tried`. One that is down is better
    /// than none.
    pub fn choose(&self, tried: ServerSet, preferred: Option<u64>) -> Option<(usize, &Arc<Server>)> {
        let mut untried = self.servers.iter().enumerate().filter(|&(index, _)| !tried.has(index));
        if self.servers.len() == 1 {
            return untried.next();
        } else if let Some(found) = untried.clone().find(|(_, server)| Some(server.id) == preferred) {
            return Some(found);
        }
        let turn = self.turn.fetch_add(1, Relaxed);
        [(true, false), (true, true), (false, false), (false, true)].into_iter().find_map(|wanted| {
            let alike = untried.clone().filter(|(_, server)| (server.is_up(), server.settings.is_backup) == wanted);
            in_turn(alike.map(|(index, server)| ((index, server), server.settings.weight)), turn)
        })
    }
}

fn reached_alike(old: &UpstreamSettings, new: &UpstreamSettings) -> bool {
    let [old_chain, new_chain] = [old, new].map(|settings| settings.client_cert.as_ref().map(|key| &key.cert));
    // A model API's health check carries its key.
    let [old_key, new_key] = [old, new].map(|settings| settings.model_api.as_ref().map(|_| &settings.set_headers));
    (old.protocol, &old.ca, old_chain, &old.health, old_key) == (new.protocol, &new.ca, new_chain, &new.health, new_key)
}
