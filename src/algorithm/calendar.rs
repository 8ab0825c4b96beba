//! Where fixed windows begin and end.

use std::ops::Range;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::{CalendarUnit, Millis, Window};

impl Window {
    /// The window that holds `now`.
    pub fn around(&self, now: Millis) -> Range<Millis> {
        let on_calendar = match self {
            Self::Calendar(unit, zone) => unit.around(now, zone).ok(),
            Self::Span(_) => None,
        };
        on_calendar.unwrap_or_else(|| {
            let start = now - now % self.length();
            start..start + self.length()
        })
    }
}

impl CalendarUnit {
    /// Fails only for a clock beyond the year 9999.
    fn around(self, now: Millis, zone: &TimeZone) -> Result<Range<Millis>, jiff::Error> {
        let today = zone.to_datetime(Timestamp::from_millisecond(now as i64)?).date();
        let (first_day, length) = match self {
            Self::Day => (today, 1.day()),
            Self::Week => (today.checked_sub(today.weekday().to_monday_zero_offset().days())?, 1.week()),
            Self::Month => (today.first_of_month(), 1.month()),
        };
        let boundary = |windows: i64| -> Result<Millis, jiff::Error> {
            let midnight = first_day.checked_add(length * windows)?.into();
            Ok(zone.to_timestamp(midnight)?.as_millisecond().max(0) as Millis)
        };
        let end = boundary(1)?;
        // Where clocks go back across midnight, yesterday's date returns for a while after the new day began.
        Ok(if now < end { boundary(0)?..end } else { end..boundary(2)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Millis {
        time.parse::<Timestamp>().unwrap().as_millisecond() as Millis
    }

    #[test]
    fn windows_run_from_local_midnight_to_local_midnight() {
        use CalendarUnit::*;
        for (unit, zone, now, start, end) in [
            (Day, "Europe/Berlin", "2027-03-28T12:00Z", "2027-03-28T00:00+01", "2027-03-29T00:00+02"),
            (Day, "Europe/Berlin", "2027-10-31T12:00Z", "2027-10-31T00:00+02", "2027-11-01T00:00+01"),
            (Day, "America/Havana", "2024-03-10T12:00Z", "2024-03-10T01:00-04", "2024-03-11T00:00-04"),
            (Day, "America/St_Johns", "2006-10-28T23:30-03:30", "2006-10-29T00:00-02:30", "2006-10-30T00:00-03:30"),
            (Week, "UTC", "2027-01-03T23:59Z", "2026-12-28T00:00Z", "2027-01-04T00:00Z"),
            (Month, "Asia/Kolkata", "2028-01-31T19:00Z", "2028-02-01T00:00+05:30", "2028-03-01T00:00+05:30"),
        ] {
            let window = Window::Calendar(unit, TimeZone::get(zone).unwrap());
            assert_eq!(window.around(at(now)), at(start)..at(end), "{unit:?} in {zone} at {now}");
        }
    }
}
