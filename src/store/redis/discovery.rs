//! Finds out which server is the master of which slots.

use std::collections::VecDeque;
use std::sync::Arc;

use redis::{Value, cmd, from_redis_value_ref};

use super::connection::{Connections, Fault};
use super::fleet::{Fleet, Route, Slot};
use super::url::{Address, Deployment};

/// Each run of slots, by its first, with its master.
type Masters = Vec<(Slot, Address)>;

pub(super) struct Discovery {
    /// Those who can be asked. The first is asked for as long as its answers work, so that two Sentinels that
    /// disagree for a moment don't send the gateway back and forth.
    informants: VecDeque<Address>,
    connections: Connections,
}

impl Discovery {
    pub fn new(deployment: &Deployment) -> Self {
        let informants = match deployment {
            Deployment::Single(server) => vec![server.clone()],
            Deployment::Sentinel { sentinels: servers, .. } | Deployment::Cluster { seeds: servers } => servers.clone(),
        };
        Self { informants: informants.into(), connections: Connections::default() }
    }

    /// Brings the fleet's routes up to date. If nobody answers, the old ones stay.
    pub async fn refresh(&mut self, fleet: &Fleet) {
        if !fleet.is_up() {
            self.informants.rotate_left(1);
        }
        for _ in 0..self.informants.len() {
            let informant = self.informants[0].clone();
            match self.ask(fleet, &informant).await {
                Ok(masters) => return self.adopt(fleet, masters),
                Err(fault) if fleet.routes.load().is_empty() => fleet.report(format!("{informant}: {fault}")),
                Err(fault) => tracing::debug!(%informant, %fault, "could not learn where Redis's masters are"),
            }
            self.informants.rotate_left(1);
        }
    }

    async fn ask(&self, fleet: &Fleet, informant: &Address) -> Result<Masters, Fault> {
        let query = async |login, command| {
            Ok::<_, Fault>(
                self.connections.query(&fleet.connector, (informant, login), command, false).await?.extract_error()?,
            )
        };
        match &fleet.url.deployment {
            Deployment::Single(server) => Ok(vec![(0, server.clone())]),
            Deployment::Sentinel { master, login, .. } => {
                let reply = query(login, cmd("SENTINEL").arg("get-master-addr-by-name").arg(master).take()).await?;
                let master =
                    server(&reply, informant).ok_or(Fault::Unexpected("Sentinel knows no master of that name"))?;
                Ok(vec![(0, master)])
            }
            Deployment::Cluster { .. } => {
                let reply = query(&fleet.url.login, cmd("CLUSTER").arg("SLOTS").take()).await?;
                slot_masters(&reply, informant).ok_or(Fault::Unexpected("the Cluster has assigned no slots"))
            }
        }
    }

    fn adopt(&mut self, fleet: &Fleet, masters: Masters) {
        if let Deployment::Cluster { seeds } = &fleet.url.deployment {
            // The seeds may all be replaced in time, so every master is worth asking.
            let known = || seeds.iter().chain(masters.iter().map(|(_, master)| master));
            self.informants.retain(|informant| known().any(|server| server == informant));
            for server in known() {
                if !self.informants.contains(server) {
                    self.informants.push_back(server.clone());
                }
            }
        }
        let current = fleet.routes.load();
        if !current
            .iter()
            .map(|route| (route.first, &route.node.address))
            .eq(masters.iter().map(|(first, master)| (*first, master)))
        {
            let routes = masters.into_iter().map(|(first, master)| Route { first, node: fleet.node(master) });
            fleet.routes.store(Arc::new(routes.collect()));
        }
    }
}

/// Reads `[host, port, ...]`.
fn server(reply: &Value, informant: &Address) -> Option<Address> {
    let [host, port, ..] = reply.as_sequence()? else { return None };
    let host: Option<String> = from_redis_value_ref(host).ok()?;
    Some(informant.peer(&host.unwrap_or_default(), from_redis_value_ref(port).ok()?))
}

/// Reads `[[first, last, master, replica...]...]`.
fn slot_masters(reply: &Value, informant: &Address) -> Option<Masters> {
    let runs = reply.as_sequence()?.iter().map(|run| {
        let [first, _, master, ..] = run.as_sequence()? else { return None };
        Some((from_redis_value_ref(first).ok()?, server(master, informant)?))
    });
    let mut masters: Masters = runs.collect::<Option<_>>()?;
    masters.sort_by_key(|(first, _)| *first);
    (!masters.is_empty()).then_some(masters)
}
