//! Rates, sizes, counts and times, as people write them. An error is the end of a sentence about the
//! text.
#![forbid(unsafe_code)]

use std::time::Duration;

/// The slowest rate, in bits a second. A slower one's cost would not fit the tables.
pub const MIN_RATE: u64 = 1_000;
/// The fastest rate. Beyond it, the tables' rounding shows in small frames.
const MAX_RATE: u64 = 1_000_000_000_000;
const MAX_COUNT: u64 = 1_000_000_000;

const DECIMAL: [(&str, u64); 4] =
    [("T", 1_000_000_000_000), ("G", 1_000_000_000), ("M", 1_000_000), ("k", 1_000)];
const BINARY: [(&str, u64); 4] =
    [("Ti", 1 << 40), ("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)];

struct Quantity<'a> {
    /// The number as written.
    digits: &'a str,
    /// The number, times its prefix.
    value: f64,
    /// The prefix's proper spelling.
    prefix: &'static str,
    /// The prefix was written as a capital.
    capital: bool,
    /// What follows the prefix, without spaces.
    unit: String,
}

fn split<'a>(text: &'a str, example: &str) -> Result<Quantity<'a>, String> {
    if text.contains(',') {
        return Err("has a comma; write a decimal point, and no separator for thousands".into());
    }
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.' && c != '_');
    let (digits, rest) = text.split_at(end.unwrap_or(text.len()));
    let number: f64 = (digits.replace('_', "").parse())
        .map_err(|_| format!("must start with a positive number, as in \"{example}\""))?;
    let rest: String = rest.split_whitespace().collect();
    let lower = rest.to_ascii_lowercase();
    let (prefix, factor) = (BINARY.into_iter().chain(DECIMAL))
        .find(|(prefix, _)| lower.starts_with(&prefix.to_ascii_lowercase()))
        .filter(|_| !lower.starts_with("msg") && !lower.starts_with("message"))
        .unwrap_or(("", 1));
    let capital = !prefix.is_empty() && rest.starts_with(char::is_uppercase);
    let unit = rest[prefix.len()..].to_owned();
    Ok(Quantity { digits, value: number * factor as f64, prefix, capital, unit })
}

/// The unit without its "per second", and whether it had one.
fn per_second(unit: &str) -> (&str, bool) {
    let lower = unit.to_ascii_lowercase();
    let suffix = ["/s", "/sec", "/second", "ps"].into_iter().find(|suffix| lower.ends_with(suffix));
    (&unit[..unit.len() - suffix.map_or(0, str::len)], suffix.is_some())
}

fn within(value: f64, least: u64, most: u64, show: fn(u64) -> String) -> Result<u64, String> {
    match value.round() {
        value if (least as f64..=most as f64).contains(&value) => Ok(value as u64),
        _ => Err(format!("is out of range; it must be from {} to {}", show(least), show(most))),
    }
}

/// Bits a second.
pub fn rate(text: &str) -> Result<u64, String> {
    let Quantity { digits, value, prefix, capital, unit: whole } = split(text, "2 Gbit/s")?;
    let (unit, timed) = per_second(&whole);
    let bits = match unit.to_ascii_lowercase().as_str() {
        "bit" | "bits" => 1.0,
        "byte" | "bytes" if timed => 8.0,
        // A lone letter counts only where its case looks meant: `tc` reads "mbps" as bytes.
        "b" if timed && unit == "b" && capital => 1.0,
        "b" if timed && unit == "B" && whole != "BPS" => 8.0,
        "" | "b" | "byte" | "bytes" => {
            return Err(format!(
                "is ambiguous; write \"{digits} {prefix}bit/s\" for bits or \"{digits} {prefix}B/s\" for bytes"
            ));
        }
        _ => {
            return Err(
                "has an unknown unit; use bit/s or B/s, with k, M, G, T, Ki, Mi, Gi or Ti".into()
            );
        }
    };
    within(value * bits, MIN_RATE, MAX_RATE, show_rate)
}

/// Bytes.
pub fn size(text: &str) -> Result<u64, String> {
    let Quantity { digits, value, prefix, unit, .. } = split(text, "64 KiB")?;
    match unit.to_ascii_lowercase().as_str() {
        "" if prefix.len() == 1 => Err(format!(
            "is ambiguous; write \"{digits} {}iB\" for powers of 1024 or \"{digits} {prefix}B\" for powers of 1000",
            prefix.to_ascii_uppercase()
        )),
        "" | "b" | "byte" | "bytes" if prefix.is_empty() && value.fract() != 0.0 => {
            Err("is not a whole number of bytes".into())
        }
        "" | "b" | "byte" | "bytes" => within(value, 0, 1 << 53, show_size),
        _ => Err("has an unknown unit; use B, kB, MB, GB, TB, KiB, MiB, GiB or TiB".into()),
    }
}

fn messages(text: &str, may_be_timed: bool, example: &str) -> Result<u64, String> {
    let Quantity { value, unit, .. } = split(text, example)?;
    let (unit, timed) = per_second(&unit);
    let known = ["", "msg", "msgs", "message", "messages"].contains(&&*unit.to_ascii_lowercase());
    if !known || timed && !may_be_timed {
        return Err(format!("has an unknown unit; write a number, or one like \"{example}\""));
    }
    if (value - value.round()).abs() > 1e-3 {
        return Err("is not a whole number of messages".into());
    }
    within(value, 1, MAX_COUNT, |count| count.to_string())
}

/// Messages a second.
pub fn message_rate(text: &str) -> Result<u64, String> {
    messages(text, true, "100k/s")
}

/// Messages.
pub fn message_count(text: &str) -> Result<u64, String> {
    messages(text, false, "10k")
}

/// A time of at most a day.
pub fn duration(text: &str) -> Result<Duration, String> {
    let Quantity { digits, .. } = split(text, "5 ms")?;
    let Quantity { value, .. } = split(digits, "5 ms")?;
    let nanoseconds = match text[digits.len()..].trim().to_lowercase().as_str() {
        "ns" => 1.0,
        "us" | "µs" | "μs" | "usec" => 1e3,
        "ms" | "msec" => 1e6,
        "s" | "sec" | "second" | "seconds" => 1e9,
        "m" | "min" | "minute" | "minutes" => 60e9,
        "h" | "hour" | "hours" => 3600e9,
        "" if value == 0.0 => 0.0,
        _ => return Err("needs a unit of time: ns, us, ms, s, min or h".into()),
    };
    let hours = |time| format!("{} h", Duration::from_nanos(time).as_secs() / 3600);
    within(value * nanoseconds, 0, 24 * 3_600_000_000_000, hours).map(Duration::from_nanos)
}

fn show(value: u64, prefixes: [(&str, u64); 4], unit: &str) -> String {
    let (prefix, factor) = prefixes.into_iter().find(|(_, size)| value >= *size).unwrap_or(("", 1));
    format!("{} {prefix}{unit}", (value as f64 / factor as f64 * 1e3).round() / 1e3)
}

/// Bits a second, with the largest prefix that fits.
pub fn show_rate(bits: u64) -> String {
    show(bits, DECIMAL, "bit/s")
}

/// Bytes, likewise.
pub fn show_size(bytes: u64) -> String {
    show(bytes, if bytes.is_multiple_of(1000) { DECIMAL } else { BINARY }, "B")
}
