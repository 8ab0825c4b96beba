//! Codes: base 62 of a 63-bit ID of time (41 bits), data centre (5), machine (5) and sequence (12).

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

const DIGITS: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
const LONGEST_CODE: usize = 11;
const SEQUENCE_BITS: u32 = 12;
const PLACE_BITS: u32 = 5;
/// The start of 2025. Milliseconds since then fill 41 bits in 2094.
const EPOCH: Duration = Duration::from_secs(1_735_689_600);

/// Milliseconds and sequence as one number, so that a full sequence borrows the next millisecond.
pub type Tick = u64;

pub struct Generator {
    /// Data centre and machine.
    pub node: u64,
    last: AtomicU64,
}

impl Generator {
    pub fn new(data_centre: u8, machine: u8) -> Self {
        Self { node: u64::from(data_centre) << PLACE_BITS | u64::from(machine), last: AtomicU64::new(0) }
    }

    /// Later than every tick before it, whatever the clock does.
    pub fn tick(&self, now: SystemTime) -> Tick {
        let elapsed = now.duration_since(SystemTime::UNIX_EPOCH + EPOCH).unwrap_or_default();
        self.skip_past((elapsed.as_millis() as u64) << SEQUENCE_BITS);
        self.last.fetch_add(1, Relaxed) + 1
    }

    pub fn skip_past(&self, tick: Tick) {
        self.last.fetch_max(tick, Relaxed);
    }

    pub fn code(&self, tick: Tick) -> String {
        let (time, sequence) = (tick >> SEQUENCE_BITS, tick % (1 << SEQUENCE_BITS));
        base62((time << (2 * PLACE_BITS) | self.node) << SEQUENCE_BITS | sequence)
    }
}

fn base62(id: u64) -> String {
    let quotients = std::iter::successors(Some(id), |&rest| (rest >= 62).then_some(rest / 62));
    let digits: Vec<_> = quotients.map(|rest| char::from(DIGITS[(rest % 62) as usize])).collect();
    digits.into_iter().rev().collect()
}

pub fn could_be_code(text: &str) -> bool {
    (1..=LONGEST_CODE).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn at(milliseconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + EPOCH + Duration::from_millis(milliseconds)
    }

    #[test]
    fn ids_are_written_in_base_62() {
        assert_eq!([0, 61, 62, 11_157].map(base62), ["0", "z", "10", "2tx"]);
        assert_eq!(base62(u64::MAX).len(), LONGEST_CODE);
    }

    #[test]
    fn an_id_holds_time_data_centre_machine_and_sequence() {
        let generator = Generator::new(3, 7);
        assert_eq!(generator.code(generator.tick(at(1000))), base62(1000 << 22 | 3 << 17 | 7 << 12 | 1));
    }

    #[test]
    fn codes_differ_across_instances_full_sequences_and_a_clock_that_steps_back() {
        let mut codes = HashSet::new();
        for generator in [Generator::new(0, 0), Generator::new(0, 1), Generator::new(1, 0)] {
            for now in [1000, 1001, 400, 1000, 1002] {
                for _ in 0..5000 {
                    assert!(codes.insert(generator.code(generator.tick(at(now)))));
                }
            }
        }
    }
}
