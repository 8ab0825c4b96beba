//! The header with which a TCP load balancer names the client, in versions 1 and 2.

use std::net::IpAddr;

use bytes::{Bytes, BytesMut};
use proxy_header::{Error, ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt;

use crate::proxy::Wire;
use crate::telemetry::Throttle;

/// Version 2's fixed part, and the most that its length field can state.
const SIZE_LIMIT: usize = 16 + u16::MAX as usize;

/// The client's address, and what was read past the header. A balancer's own health check names no client.
pub(super) async fn read(mut wire: Wire, balancer: IpAddr) -> Option<(IpAddr, Bytes)> {
    static INVALID: Throttle = Throttle::new();
    let mut received = BytesMut::with_capacity(512);
    while wire.read_buf(&mut received).await.ok()? > 0 {
        match ProxyHeader::parse(&received, ParseConfig { include_tlvs: false, allow_v1: true, allow_v2: true }) {
            Ok((header, length)) => {
                let client = header.proxied_address().map_or(balancer, |addresses| addresses.source.ip());
                return Some((client, received.split_off(length).freeze()));
            }
            Err(Error::BufferTooShort) if received.len() < SIZE_LIMIT => {}
            Err(_) => {
                if let Some(suppressed) = INVALID.admit() {
                    tracing::warn!(peer = %balancer, suppressed, "a trusted proxy sent no valid PROXY protocol header");
                }
                break;
            }
        }
    }
    None
}
