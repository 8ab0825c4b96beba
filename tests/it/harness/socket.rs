//! A bare connection, for bytes that no HTTP client would send.

use std::net::SocketAddr;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::in_time;

pub struct Socket {
    pub stream: TcpStream,
}

impl Socket {
    pub async fn connect(address: SocketAddr) -> Self {
        Self { stream: TcpStream::connect(address).await.unwrap() }
    }

    pub async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        in_time("the peer takes the bytes", self.stream.write_all(bytes.as_ref())).await.unwrap();
    }

    /// Reads through the first `end`, and no further.
    pub async fn read_until(&mut self, end: &str) -> String {
        let mut read = Vec::new();
        while !read.ends_with(end.as_bytes()) {
            match in_time(&format!("{end:?} arrives"), self.stream.read_u8()).await {
                Ok(byte) => read.push(byte),
                Err(error) => panic!("{error} before {end:?}, after {:?}", String::from_utf8_lossy(&read)),
            }
        }
        String::from_utf8_lossy(&read).into_owned()
    }

    pub async fn read_head(&mut self) -> String {
        self.read_until("\r\n\r\n").await
    }

    /// Reads until the peer closes or resets the connection.
    pub async fn read_to_end(&mut self) -> String {
        let mut read = Vec::new();
        in_time("the peer closes the connection", self.stream.read_to_end(&mut read)).await.ok();
        String::from_utf8_lossy(&read).into_owned()
    }
}
