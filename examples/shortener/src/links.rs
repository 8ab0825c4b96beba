//! The links: in Redis, behind a cache in each direction. A link never changes, so a cached one is never stale.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use quick_cache::sync::Cache;
use redis::aio::{ConnectionManager, ConnectionManagerConfig};
use redis::{Cmd, FromRedisValue, RedisResult};

use crate::Options;
use crate::id::{Generator, Tick};

const TIMEOUT: Duration = Duration::from_secs(1);
const ATTEMPTS: usize = 8;

pub struct Unavailable;

pub struct Links {
    redis: ConnectionManager,
    generator: Generator,
    urls: Cache<Arc<str>, Arc<str>>,
    codes: Cache<Arc<str>, Arc<str>>,
}

impl Links {
    pub fn new(options: &Options) -> RedisResult<Self> {
        let config = ConnectionManagerConfig::new()
            .set_connection_timeout(Some(TIMEOUT))
            .set_response_timeout(Some(TIMEOUT))
            .set_number_of_retries(0);
        Ok(Self {
            redis: ConnectionManager::new_lazy_with_config(redis::Client::open(options.redis.as_str())?, config)?,
            generator: Generator::new(options.data_centre, options.machine),
            urls: Cache::new(options.cache),
            codes: Cache::new(options.cache),
        })
    }

    /// The URL's code, made now if it has none.
    pub async fn shorten(&self, url: &str) -> Result<Arc<str>, Unavailable> {
        if let Some(code) = self.codes.get(url) {
            return Ok(code);
        }
        let code: Arc<str> = self.create(url, SystemTime::now()).await?.into();
        self.remember(code.clone(), url.into());
        Ok(code)
    }

    pub async fn resolve(&self, code: &str) -> Result<Option<Arc<str>>, Unavailable> {
        if let Some(url) = self.urls.get(code) {
            return Ok(Some(url));
        }
        let url: Option<String> = self.query(redis::cmd("GET").arg(format!("url:{code}"))).await?;
        Ok(url.map(Arc::<str>::from).inspect(|url| self.remember(code.into(), url.clone())))
    }

    /// A code can be taken after a restart with the clock set back, or when two instances share their numbers.
    async fn create(&self, url: &str, now: SystemTime) -> Result<String, Unavailable> {
        for _ in 0..ATTEMPTS {
            let tick = self.generator.tick(now);
            let code = self.generator.code(tick);
            let keys = [format!("code:{url}"), format!("url:{code}"), format!("tick:{}", self.generator.node)];
            let mut create = redis::cmd("EVAL");
            create.arg(include_str!("create.lua")).arg(keys.len()).arg(&keys).arg(url).arg(code).arg(tick);
            match self.query::<(Option<String>, Option<Tick>)>(&create).await? {
                (Some(code), _) => return Ok(code),
                (None, latest) => self.generator.skip_past(latest.unwrap_or(tick)),
            }
        }
        Err(Unavailable)
    }

    fn remember(&self, code: Arc<str>, url: Arc<str>) {
        self.urls.insert(code.clone(), url.clone());
        self.codes.insert(url, code);
    }

    async fn query<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, Unavailable> {
        command.query_async(&mut self.redis.clone()).await.map_err(|_| Unavailable)
    }
}

#[cfg(test)]
#[allow(dead_code, reason = "shared with the gateway's tests, which use more of it")]
#[path = "../../../tests/it/harness/redis_server.rs"]
mod redis_server;

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use clap::Parser;

    use super::redis_server::RedisServer;
    use super::*;

    #[tokio::test]
    async fn a_restart_with_the_clock_set_back_repeats_no_code() {
        let redis = RedisServer::start();
        let (now, mut codes) = (SystemTime::now(), HashSet::new());
        for life in 0..3 {
            let links = Links::new(&Options::parse_from(["shortener", "--redis", &redis.url()])).unwrap();
            for link in 0..50 {
                let code = links.create(&format!("https://example.com/{life}/{link}"), now).await.ok().unwrap();
                assert!(codes.insert(code));
            }
        }
    }
}
