//! A real `redis-server` for one test. `PENSTOCK_TEST_REDIS_SERVER` chooses the binary.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::sync::Mutex;
use std::time::{Duration, Instant};
use std::{env, thread};

use redis::{FromRedisValue, RedisResult};
use rustix::process::{Pid, Signal, kill_process};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(30);

/// A loopback TCP port that stays this test's own even while nothing listens on it.
pub struct Port {
    pub number: u16,
    /// Tests in any process claim a TCP port by binding its UDP twin.
    _claim: UdpSocket,
}

impl Port {
    /// With the Cluster bus 10,000 above, still below the ports that the system hands out by itself.
    const RANGE: Range<u16> = 12_000..22_000;

    pub fn reserve() -> Self {
        // It does not listen, because a fork in another thread may keep the socket open for a moment.
        let is_free = |port: u16| {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
            socket.set_reuse_address(true).unwrap();
            socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into()).is_ok()
        };
        let claim = |number| {
            let claim = UdpSocket::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
            (is_free(number) && is_free(number + 10_000)).then_some(Self { number, _claim: claim })
        };
        (0..1000).find_map(|_| claim(fastrand::u16(Self::RANGE))).expect("a free port")
    }
}

pub struct RedisServer {
    child: Mutex<Option<Child>>,
    arguments: &'static [&'static str],
    port: Port,
    folder: TempDir,
}

impl RedisServer {
    pub fn start() -> Self {
        Self::with("")
    }

    /// Keeps every write through a kill, as grants without a database need.
    pub fn lasting() -> Self {
        Self::with("appendonly yes\nappendfsync no")
    }

    /// Starts with more lines of `redis.conf`.
    pub fn with(directives: &str) -> Self {
        let server = Self::prepare(directives, &[]);
        server.restart();
        server
    }

    /// Has an address, where nothing listens until `restart`.
    pub fn absent() -> Self {
        Self::prepare("", &[])
    }

    pub fn sentinel(directives: &str) -> Self {
        let server = Self::prepare(directives, &["--sentinel"]);
        server.restart();
        server
    }

    fn prepare(directives: &str, arguments: &'static [&'static str]) -> Self {
        let (port, folder) = (Port::reserve(), TempDir::new().unwrap());
        let persistence = if arguments.is_empty() { "save \"\"\nrepl-diskless-sync-delay 0" } else { "" };
        let conf = format!("bind 127.0.0.1\nport {}\n{persistence}\n{directives}\n", port.number);
        fs::write(folder.path().join("redis.conf"), conf).unwrap();
        Self { child: Mutex::new(None), arguments, port, folder }
    }

    pub fn port(&self) -> u16 {
        self.port.number
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port())
    }

    pub fn url(&self) -> String {
        format!("redis://{}", self.address())
    }

    /// The server's working directory.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Kills the server if it runs, and starts it on the same port. It keeps only what it has saved.
    pub fn restart(&self) {
        self.kill();
        let program = env::var_os("PENSTOCK_TEST_REDIS_SERVER").map_or("redis-server".into(), PathBuf::from);
        let log = File::create(self.folder().join("log")).unwrap();
        let child = Command::new(&program)
            .arg(self.folder().join("redis.conf"))
            .args(self.arguments)
            .current_dir(self.folder())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .spawn()
            .unwrap_or_else(|error| panic!("can't start {}: {error}; scripts/test installs it", program.display()));
        *self.child.lock().unwrap() = Some(child);

        let deadline = Instant::now() + PATIENCE;
        while TcpStream::connect(self.address()).is_err() {
            assert!(Instant::now() < deadline, "Redis did not start:\n{}", self.log());
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn kill(&self) {
        let child = self.child.lock().unwrap().take();
        if let Some(mut child) = child {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    /// Stops the process, and leaves its sockets open.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        let pid = self.child.lock().unwrap().as_ref().map(Pid::from_child);
        kill_process(pid.expect("a running server"), signal).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder().join("log")).unwrap_or_default()
    }

    pub fn connection(&self) -> RedisResult<redis::Connection> {
        let connection = redis::Client::open(self.url())?.get_connection_with_timeout(PATIENCE)?;
        connection.set_read_timeout(Some(PATIENCE))?;
        Ok(connection)
    }

    /// Runs a command, written as words with spaces between them.
    pub fn try_query<T: FromRedisValue>(&self, command: &str) -> RedisResult<T> {
        redis::Cmd::new().arg(command.split_whitespace().collect::<Vec<_>>()).query(&mut self.connection()?)
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, command: &str) -> T {
        self.try_query(command).expect(command)
    }

    #[track_caller]
    pub fn run(&self, command: &str) {
        self.query::<redis::Value>(command);
    }

    /// The names of one rule's counters.
    pub fn counters(&self, rule: &str) -> Vec<String> {
        let client = "[0-9a-f]".repeat(32);
        self.query(&format!("KEYS *:v1:{{{client}}}:{rule}:*"))
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}
