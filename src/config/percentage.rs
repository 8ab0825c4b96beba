//! A share such as `0.1%`, kept exact.

use std::fmt;
use std::str::FromStr;

use super::{ConfigError, notation};

#[derive(Clone, Copy, Debug)]
pub struct Percentage {
    digits: u64,
    scale: u64,
}

impl Percentage {
    pub fn is_passed(self, part: u64, all: u64) -> bool {
        (u128::from(part) * 100).saturating_mul(self.scale.into()) > u128::from(all) * u128::from(self.digits)
    }
}

/// Without its sign, `0.1` might be a tenth or a thousandth.
impl FromStr for Percentage {
    type Err = ConfigError;

    fn from_str(text: &str) -> Result<Self, ConfigError> {
        let text = notation::squeezed(text);
        let number = text.strip_suffix('%').or((text == "0").then_some("0")).and_then(notation::fraction);
        let share = number.filter(|&(digits, scale)| digits.div_ceil(100) <= scale);
        share
            .map(|(digits, scale)| Self { digits, scale })
            .ok_or_else(|| ConfigError::new("not a percentage", "write one from 0% to 100% with its sign, as in 0.1%"))
    }
}

impl fmt::Display for Percentage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.digits as f64 / self.scale as f64)
    }
}
