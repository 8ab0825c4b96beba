//! Plain commands, for what is not counting: resets, top talkers and the census of gateways.

use std::sync::Arc;

use redis::{Cmd, Value};

use super::connection::Connections;
use super::fleet::Fleet;
use super::redirect::Redirect;
use super::script::write_key;
use crate::store::{Posting, Unavailable};

/// A stale route, then a slot that is moving on again.
const MOST_REDIRECTS: usize = 2;

/// These have connections of their own, so they never hold up a decision.
pub struct Commands {
    fleet: Arc<Fleet>,
    connections: Connections,
}

impl Commands {
    pub(in crate::store) fn new(fleet: Arc<Fleet>) -> Self {
        Self { fleet, connections: Connections::default() }
    }

    /// What every key must start with.
    pub fn prefix(&self) -> &str {
        &self.fleet.prefix
    }

    /// Runs `command` on the server that has `key`: at most once, and without waiting for one that is down.
    pub async fn query(&self, key: &str, command: Cmd) -> Result<Value, Unavailable> {
        let Fleet { connector, url, .. } = &*self.fleet;
        let mut address = self.fleet.master(self.fleet.slot_of_key(key)).ok_or(Unavailable)?.address.clone();
        let mut asking = false;
        for _ in 0..=MOST_REDIRECTS {
            let reply = self.connections.query(connector, (&address, &url.login), command.clone(), asking).await;
            let reply = reply.inspect_err(|fault| tracing::debug!(%address, %fault, "a command failed"));
            let reply = reply.map_err(|_| Unavailable)?;
            (address, asking) = match Redirect::parse(&reply, &address) {
                Some(Redirect::Moved(to)) => (to, false),
                Some(Redirect::Ask(to)) => (to, true),
                Some(Redirect::TryAgain) | None => {
                    let reply = reply.extract_error();
                    return reply
                        .inspect_err(|error| tracing::debug!(%address, %error, "a command was refused"))
                        .map_err(|_| Unavailable);
                }
            };
        }
        Err(Unavailable)
    }

    /// Deletes a client's counter and ban. Holds stay: their requests are still running.
    pub(in crate::store) async fn clear(&self, Posting { meter, client, .. }: &Posting) -> Result<(), Unavailable> {
        for record in [&meter.counter, &meter.ban] {
            let mut key = Vec::new();
            write_key(&mut key, self.prefix(), *client, record);
            self.query(&String::from_utf8_lossy(&key), redis::cmd("DEL").arg(&key).take()).await?;
        }
        Ok(())
    }
}
