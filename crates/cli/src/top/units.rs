//! Numbers in three digits and a unit.

use std::time::Duration;

use crate::status::sections::Unit;

/// `value` in the first of `units`, each `step` times the last, that needs no more than three digits.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut power = 0;
    while value >= 999.5 && power + 1 < units.len() {
        (value, power) = (value / step, power + 1);
    }
    let decimals = match value {
        99.95.. => 0,
        9.995.. => usize::from(power > 0),
        _ if power > 0 => 2,
        _ => usize::from(value.fract() != 0.0),
    };
    format!("{value:.decimals$}{}", units[power])
}

pub fn show(value: f64, unit: Unit) -> String {
    match unit {
        Unit::Count => scaled(value, 1e3, &["", "k", "M", "G", "T", "P", "E"]),
        Unit::Bytes => {
            scaled(value, 1024.0, &[" B", " KiB", " MiB", " GiB", " TiB", " PiB", " EiB"])
        }
        Unit::Nanoseconds => scaled(value, 1e3, &[" ns", " µs", " ms", " s"]),
    }
}

/// Reads `--interval`. A number alone is seconds, as for other programs of this kind.
pub fn interval(text: &str) -> Result<Duration, &'static str> {
    let is_bare = text.trim().ends_with(|last: char| last.is_ascii_digit());
    let time =
        cordage_units::duration(&format!("{}{}", text.trim(), if is_bare { "s" } else { "" }));
    let allowed = Duration::from_millis(100)..=Duration::from_secs(60);
    time.ok().filter(|time| allowed.contains(time)).ok_or("write a time from 100ms to 60s")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_number_outgrows_its_column() {
        for (value, text) in
            [(0.0, "0"), (0.26, "0.3"), (999.4, "999"), (999.6, "1.00k"), (9996e3, "10.0M")]
        {
            assert_eq!(show(value, Unit::Count), text);
        }
        assert_eq!(show(1000.0, Unit::Bytes), "0.98 KiB");
        assert_eq!(show(u64::MAX as f64, Unit::Bytes), "16.0 EiB");
        assert_eq!(show(2500.0, Unit::Nanoseconds), "2.50 µs");
    }

    #[test]
    fn an_interval_is_read_as_people_type_it() {
        for text in ["0.5", "0.5s", " 500 MS"] {
            assert_eq!(interval(text), Ok(Duration::from_millis(500)));
        }
        for text in ["0", "-1", "nan", "1h", "61", ""] {
            assert!(interval(text).is_err(), "{text}");
        }
    }
}
