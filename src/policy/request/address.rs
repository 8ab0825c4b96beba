//! Sets of IP addresses, and the text under which an address is counted.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// Sorted, disjoint ranges, so that a look-up is one binary search.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AddressSet {
    v4: Vec<(u32, u32)>,
    v6: Vec<(u128, u128)>,
}

impl AddressSet {
    pub fn contains(&self, address: IpAddr) -> bool {
        match address.to_canonical() {
            IpAddr::V4(address) => holds(&self.v4, (address.into(), address.into())),
            IpAddr::V6(address) => holds(&self.v6, (address.into(), address.into())),
        }
    }

    pub fn covers(&self, other: &Self) -> bool {
        other.v4.iter().all(|&range| holds(&self.v4, range)) && other.v6.iter().all(|&range| holds(&self.v6, range))
    }

    pub fn is_empty(&self) -> bool {
        self.v4.is_empty() && self.v6.is_empty()
    }
}

impl FromIterator<IpNet> for AddressSet {
    fn from_iter<I: IntoIterator<Item = IpNet>>(networks: I) -> Self {
        let (mut v4, mut v6) = (Vec::new(), Vec::new());
        for network in networks {
            match network {
                IpNet::V4(range) => v4.push((range.network().into(), range.broadcast().into())),
                IpNet::V6(range) => match (range.network().to_ipv4_mapped(), range.broadcast().to_ipv4_mapped()) {
                    (Some(first), Some(last)) => v4.push((first.into(), last.into())),
                    _ => v6.push((range.network().into(), range.broadcast().into())),
                },
            }
        }
        Self { v4: merged(v4), v6: merged(v6) }
    }
}

fn merged<T: Ord + Copy>(mut ranges: Vec<(T, T)>) -> Vec<(T, T)> {
    ranges.sort_unstable();
    ranges.dedup_by(|next, kept| {
        let overlaps = next.0 <= kept.1;
        if overlaps {
            kept.1 = kept.1.max(next.1);
        }
        overlaps
    });
    ranges
}

fn holds<T: Ord + Copy>(ranges: &[(T, T)], (from, to): (T, T)) -> bool {
    ranges.get(ranges.partition_point(|&(_, last)| last < to)).is_some_and(|&(first, _)| first <= from)
}

/// An address as a key: `192.0.2.1` or `2001:db8::/64`. The text is part of the stored format.
#[derive(Clone, Copy, Debug)]
pub struct AddressKey {
    text: [u8; Self::LONGEST],
    length: usize,
}

impl AddressKey {
    const LONGEST: usize = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff/128".len();

    pub fn new(address: IpAddr, ipv6_prefix: u8) -> Self {
        Self::of_range(address, 32, ipv6_prefix)
    }

    /// The range that holds the address: `192.0.2.0/24`. A whole IPv4 address has no `/32`.
    pub fn of_range(address: IpAddr, ipv4_prefix: u8, ipv6_prefix: u8) -> Self {
        let mut text = [0; Self::LONGEST];
        let mut rest = &mut text[..];
        let written = match address.to_canonical() {
            IpAddr::V4(address) if ipv4_prefix < 32 => {
                let mask = !(u32::MAX >> ipv4_prefix);
                write!(rest, "{}/{ipv4_prefix}", Ipv4Addr::from(u32::from(address) & mask))
            }
            // By hand, because nearly every request comes through here and `fmt` is slow.
            IpAddr::V4(address) => ["", ".", ".", "."].iter().zip(address.octets()).try_for_each(|(dot, octet)| {
                rest.write_all(dot.as_bytes())?;
                rest.write_all(itoa::Buffer::new().format(octet).as_bytes())
            }),
            IpAddr::V6(address) => {
                let mask = !u128::MAX.checked_shr(ipv6_prefix.into()).unwrap_or(0);
                write!(rest, "{}/{ipv6_prefix}", Ipv6Addr::from(u128::from(address) & mask))
            }
        };
        debug_assert!(written.is_ok(), "the buffer holds the longest address");
        let length = Self::LONGEST - rest.len();
        Self { text, length }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.text[..self.length]
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(self.as_bytes()).unwrap_or_default()
    }
}
