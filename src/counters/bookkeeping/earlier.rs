//! Reads what Redis has had of a client since before there was a database. Those records are never changed again.

use redis::{FromRedisValue, cmd};

use super::folio::Earlier;
use crate::counters::CounterUpdate;
use crate::counters::credits::{Credits, Grant};
use crate::counters::redis::{Commands, Unavailable, script};
use crate::policy::RecordName;
use crate::policy::algorithm::Millis;

/// Each command has one key, so this works while a Cluster moves the slot too.
pub async fn read(commands: &Commands, update: &CounterUpdate) -> Result<Earlier, Unavailable> {
    let ask =
        async |command, name, arguments| ask::<Vec<Option<Vec<u8>>>>(commands, update, command, name, arguments).await;
    let fields = ask("HMGET", &update.tier.credits, &["grants", "debt"]).await?;
    let [lots, debt] = [0, 1].map(|index| numbers(fields.get(index).and_then(Option::as_deref)));
    let credits = Credits {
        by_expiry: lots.as_chunks().0.iter().map(|&[expires, amount]| (expires, amount)).collect(),
        debt: debt.first().copied().or((!lots.is_empty()).then_some(0)),
    };
    let counter = match update.tier.lasting_limit() {
        None => Vec::new(),
        Some(limit) if limit.algorithm.is_log() => {
            let amount = |entry: &Option<Vec<u8>>| {
                let [expires, before, after] = *numbers(entry.as_deref()).first_chunk()?;
                Some([expires, after.wrapping_sub(before) % (1 << 48)])
            };
            ask("LRANGE", &update.tier.counter, &["0", "-1"]).await?.iter().filter_map(amount).flatten().collect()
        }
        Some(_) => numbers(ask("MGET", &update.tier.counter, &[]).await?.first().and_then(Option::as_deref)),
    };
    Ok(Earlier { credits, counter })
}

/// Whether Redis remembers the grant's ID.
pub async fn has_grant(
    commands: &Commands,
    update: &CounterUpdate,
    grant: &Grant,
    now: Millis,
) -> Result<bool, Unavailable> {
    let Some(id) = &grant.id else { return Ok(false) };
    let found: Vec<Option<Vec<u8>>> = ask(commands, update, "MGET", &update.tier.grant(id), &[]).await?;
    Ok(numbers(found.first().and_then(Option::as_deref)).first().is_some_and(|&until| until > now))
}

async fn ask<T: FromRedisValue>(
    commands: &Commands,
    update: &CounterUpdate,
    command: &str,
    name: &RecordName,
    arguments: &[&str],
) -> Result<T, Unavailable> {
    let key = script::key(commands.prefix(), update.client, name);
    T::from_redis_value(commands.query(&key, cmd(command).arg(&key).arg(arguments).take()).await?)
        .map_err(|_| Unavailable)
}

fn numbers(stored: Option<&[u8]>) -> Vec<u64> {
    let number = |&[a, b, c, d, e, f]: &[u8; 6]| u64::from_be_bytes([0, 0, a, b, c, d, e, f]);
    stored.unwrap_or_default().as_chunks().0.iter().map(number).collect()
}
