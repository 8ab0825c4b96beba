//! The simulated network. As with TCP, a connection keeps its messages in order, and a partition only delays them.

use std::io::{Error, ErrorKind};
use std::panic::resume_unwind;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use redis::{Pipeline, Value};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::scenario::FaultKind;
use super::stand_in::{ScriptRequests, words};
use super::world::{Call, Origin, SharedWorld, World, wait_until};
use crate::counters::wire::{
    BatchReply, Channel, Dialer, Login, RedisAddress, ScriptBatch, ScriptOptions, ServerFault, within,
};
use crate::policy::algorithm::Millis;

/// One gateway's way to the servers.
pub struct SimulatedNetwork {
    pub world: SharedWorld,
    pub origin: Origin,
    pub timeout: Duration,
}

enum Message {
    Commands(Pipeline),
    Script { batches: Vec<ScriptRequests>, estimate: Millis, with_source: bool },
}

enum Answer {
    Commands(Vec<Value>),
    Script(Vec<BatchReply>),
}

/// The two ends of a connection. It leads to a server process, or else to the Sentinel.
#[derive(Clone, Copy)]
struct Ends {
    origin: Origin,
    process: Option<usize>,
}

struct SimulatedConnection {
    world: SharedWorld,
    ends: Ends,
    /// Each with the time at which it arrives.
    messages: UnboundedSender<(Millis, Message)>,
    answers: UnboundedReceiver<Answer>,
}

impl Dialer for SimulatedNetwork {
    fn connect<'a>(
        &'a self,
        address: &'a RedisAddress,
        _: &'a Login,
    ) -> LocalBoxFuture<'a, Result<Box<dyn Channel>, ServerFault>> {
        async { within(self.timeout, self.open(address.host().unwrap())).await? }.boxed_local()
    }
}

impl SimulatedNetwork {
    async fn open(&self, host: &str) -> Result<Box<dyn Channel>, ServerFault> {
        let (ends, arrival) = {
            let mut world = self.world.lock();
            let process = match host {
                "sentinel" => None,
                "name" => Some(world.master),
                host => world.processes.iter().rposition(|process| host == process.host.to_string()),
            };
            world.connections += 1;
            let origin = Origin { connection: world.connections, ..self.origin };
            (Ends { origin, process }, world.arrival(origin.gateway) + world.latency)
        };
        travel(&self.world, ends.origin.gateway, arrival).await;
        if !self.world.lock().is_alive(ends) {
            return Err(Error::from(ErrorKind::ConnectionRefused).into());
        }
        let ((messages, incoming), (outgoing, returning), (returned, answers)) =
            (unbounded_channel(), unbounded_channel(), unbounded_channel());
        // These outlive a gateway that is killed, as its packets would.
        tokio::spawn(serve(self.world.clone(), ends, incoming, outgoing));
        tokio::spawn(carry_back(self.world.clone(), ends.origin.gateway, returning, returned));
        Ok(Box::new(SimulatedConnection { world: self.world.clone(), ends, messages, answers }))
    }
}

impl SimulatedConnection {
    fn send(&self, message: Message) {
        let _ = self.messages.send((self.world.lock().arrival(self.ends.origin.gateway), message));
    }
}

impl Channel for SimulatedConnection {
    fn is_open(&mut self) -> bool {
        !self.answers.is_closed() && self.world.lock().is_alive(self.ends)
    }

    fn query(&mut self, commands: Pipeline) -> LocalBoxFuture<'_, Result<Vec<Value>, ServerFault>> {
        self.send(Message::Commands(commands));
        let read = |answer| if let Some(Answer::Commands(values)) = answer { Ok(values) } else { Err(reset()) };
        self.answers.recv().map(read).boxed_local()
    }

    fn send_batches(
        &mut self,
        batches: &[ScriptBatch],
        ScriptOptions { estimate, with_source, .. }: ScriptOptions<'_>,
    ) {
        let copy =
            |batch: &ScriptBatch| batch.requests().map(|it| (it.operation, it.hold, it.updates.clone())).collect();
        let batches: Vec<ScriptRequests> = batches.iter().map(copy).collect();
        let (mut world, origin) = (self.world.lock(), self.ends.origin);
        let now = world.now();
        world.sent.extend(batches.iter().flat_map(|requests| Call::list(origin, now, requests, &[])));
        if world.faults.contains(&FaultKind::SenderPanic(origin.gateway)) {
            resume_unwind(Box::new(()));
        }
        drop(world);
        self.send(Message::Script { batches, estimate, with_source });
    }

    fn poll_replies(&mut self, cx: &mut Context<'_>, _: &[ScriptBatch]) -> Poll<Result<Vec<BatchReply>, ServerFault>> {
        let read = |answer| if let Some(Answer::Script(replies)) = answer { Ok(replies) } else { Err(reset()) };
        self.answers.poll_recv(cx).map(read)
    }
}

fn reset() -> ServerFault {
    Error::from(ErrorKind::ConnectionReset).into()
}

async fn travel(world: &SharedWorld, gateway: usize, mut arrival: Millis) {
    loop {
        wait_until(world, arrival).await;
        let world = world.lock();
        arrival = world.partitioned_until[gateway];
        if arrival <= world.now() {
            return;
        }
    }
}

async fn serve(
    world: SharedWorld,
    ends: Ends,
    mut incoming: UnboundedReceiver<(Millis, Message)>,
    outgoing: UnboundedSender<(Millis, Answer)>,
) {
    let (gateway, mut is_silent) = (ends.origin.gateway, false);
    while let Some((arrival, message)) = incoming.recv().await {
        travel(&world, gateway, arrival).await;
        let thaw = ends.process.map_or(0, |process| world.lock().processes[process].frozen_until);
        wait_until(&world, thaw).await;
        let mut world = world.lock();
        if !world.is_alive(ends) {
            return;
        }
        let answer = world.answer(ends, message);
        if world.faults.contains(&FaultKind::LostReplies(gateway)) {
            // Either the connection is reset, or nothing comes back on it ever again.
            if world.rng.bool() {
                return;
            }
            is_silent = true;
        }
        if !is_silent {
            let _ = outgoing.send((world.arrival(gateway), answer));
        }
    }
}

async fn carry_back(
    world: SharedWorld,
    gateway: usize,
    mut returning: UnboundedReceiver<(Millis, Answer)>,
    returned: UnboundedSender<Answer>,
) {
    while let Some((arrival, answer)) = returning.recv().await {
        travel(&world, gateway, arrival).await;
        let _ = returned.send(answer);
    }
}

impl World {
    /// When a message that is sent now reaches the other end.
    fn arrival(&mut self, gateway: usize) -> Millis {
        let jitter = if self.faults.contains(&FaultKind::SlowLink(gateway)) { 150 } else { self.latency / 2 };
        self.now() + self.latency + self.rng.u64(..=jitter)
    }

    fn is_alive(&self, ends: Ends) -> bool {
        ends.process.is_none_or(|process| self.processes[process].is_alive)
    }

    fn answer(&mut self, ends: Ends, message: Message) -> Answer {
        let Some(process) = ends.process else {
            assert!(matches!(&message, Message::Commands(all) if all.cmd_iter().all(|it| words(it)[0] == "SENTINEL")));
            let host = Value::BulkString(self.processes[self.master].host.to_string().into());
            return Answer::Commands(vec![Value::Array(vec![host, Value::Int(6379)])]);
        };
        let (at, now) = (self.now(), self.clock(self.processes[process].clock_skew).now());
        let server = &mut self.processes[process].server;
        match message {
            Message::Commands(commands) => {
                Answer::Commands(commands.cmd_iter().map(|it| server.run_command(now, it)).collect())
            }
            Message::Script { batches, estimate, with_source } => {
                let run = |requests| {
                    let reply = server.run_script(now, requests, estimate, with_source);
                    if let BatchReply::Ran { standings, .. } = &reply {
                        self.executed.extend(Call::list(ends.origin, at, requests, standings));
                        assert!(self.executed.len() < 200_000, "a gateway calls Redis in a loop");
                    }
                    reply
                };
                Answer::Script(batches.iter().map(run).collect())
            }
        }
    }
}
