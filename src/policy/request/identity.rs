//! How clients are told apart.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName};

use super::{AddressSet, Field, Redaction, Verifier, canonical_authorization, forwarding};

#[derive(Clone, Debug)]
pub struct Identity {
    pub trusted_proxies: AddressSet,
    pub client_ip_header: HeaderName,
    pub proxy_protocol: bool,
    pub ipv6_prefix: u8,
    /// Where `user` comes from. Never `user` itself, nor a path parameter. Absent: no request has a user.
    pub user: Option<Field>,
    pub jwt: Option<Arc<Verifier>>,
    pub redaction: Redaction,
}

impl Default for Identity {
    fn default() -> Self {
        Self {
            trusted_proxies: AddressSet::default(),
            client_ip_header: HeaderName::from_static("x-forwarded-for"),
            proxy_protocol: false,
            ipv6_prefix: 64,
            user: None,
            jwt: None,
            redaction: Redaction::default(),
        }
    }
}

impl Identity {
    pub fn trusts(&self, peer: IpAddr) -> bool {
        self.trusted_proxies.contains(peer)
    }

    /// The nearest hop that is not a trusted proxy.
    pub fn client_address(&self, peer: IpAddr, headers: &HeaderMap) -> IpAddr {
        let peer = peer.to_canonical();
        if self.trusts(peer) {
            self.first_untrusted(peer, forwarding::hops(headers, &self.client_ip_header))
        } else {
            peer
        }
    }

    /// Walks from `nearest` through the `further` hops, and stops at the first that is not trusted, or at the last.
    pub fn first_untrusted(&self, nearest: IpAddr, mut further: impl Iterator<Item = IpAddr>) -> IpAddr {
        let mut client = nearest;
        while self.trusts(client)
            && let Some(hop) = further.next()
        {
            client = hop;
        }
        client
    }

    /// Whether the peer looks like a load balancer that is missing from `trusted_proxies`.
    pub fn overlooks_proxy(&self, peer: IpAddr, headers: &HeaderMap) -> bool {
        headers.contains_key(&self.client_ip_header) && is_private(peer) && !self.trusts(peer)
    }

    /// The field that `field` takes its value from. That is `user` only if the user has no source.
    pub fn source_of<'a>(&'a self, field: &'a Field) -> &'a Field {
        match (field, &self.user) {
            (Field::User, Some(source)) => source,
            _ => field,
        }
    }

    /// A value of `field` that an operator has typed, as rules see it in a request.
    pub fn as_sent<'a>(&self, field: &Field, value: &'a str) -> Cow<'a, [u8]> {
        match self.source_of(field) {
            Field::Header(name) if name == AUTHORIZATION => canonical_authorization(value.as_bytes()),
            _ => value.as_bytes().into(),
        }
    }

    /// Whether `field` is the user, under that name or as its source.
    pub fn names_user(&self, field: &Field) -> bool {
        matches!(field, Field::User) || self.user.as_ref() == Some(field)
    }
}

fn is_private(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            // 100.64.0.0/10, which many Kubernetes networks use.
            let shared = matches!(v4.octets(), [100, 64..128, ..]);
            v4.is_private() || v4.is_loopback() || v4.is_link_local() || shared
        }
        IpAddr::V6(v6) => v6.is_unique_local() || v6.is_loopback() || v6.is_unicast_link_local(),
    }
}
