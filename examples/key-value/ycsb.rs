//! YCSB's workloads A (half reads, half updates) and C (reads), on records of 1,000 bytes whose
//! popularity is Zipfian. Every value that is read is checked.

use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::time::Instant;

use crate::Result;

const VALUE: usize = 1000;
const SKEW: f64 = 0.99;

pub trait Database {
    fn read(&mut self, key: &[u8]) -> Result<Option<&[u8]>>;
    fn write(&mut self, key: &[u8], value: &[u8]) -> Result<()>;
}

/// SplitMix64's output function.
fn scramble(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

fn name(record: u64, key: &mut Vec<u8>) -> Result<()> {
    key.clear();
    Ok(write!(key, "user{}", scramble(record))?)
}

/// The record's number, and then one word over and over, so a mixture of two writes shows.
fn value(record: u64, word: u64) -> Vec<u8> {
    [&record.to_le_bytes()[..], &word.to_le_bytes().repeat(VALUE / 8 - 1)].concat()
}

fn is_value_of(record: u64, value: &[u8]) -> bool {
    value.len() == VALUE
        && value.starts_with(&record.to_le_bytes())
        && value[8..VALUE - 8] == value[16..]
}

pub fn load(database: &mut impl Database, records: u64) -> Result<()> {
    let mut key = Vec::new();
    (0..records).try_for_each(|record| {
        name(record, &mut key)?;
        database.write(&key, &value(record, 0))
    })
}

/// Returns the operations a second.
pub fn run(database: &mut impl Database, updates: bool, records: u64, count: u64) -> Result<f64> {
    if records == 0 {
        return Err("there must be a record".into());
    }
    // The ranks are drawn by Gray's approximation, as YCSB's are.
    let zeta = |count: u64| (1..=count).map(|rank| (rank as f64).powf(-SKEW)).sum::<f64>();
    let (all, two, size) = (zeta(records), zeta(2), records as f64);
    let eta = (1.0 - (2.0 / size).powf(1.0 - SKEW)) / (1.0 - two / all);
    let rank = |uniform: f64| match uniform * all {
        weight if weight < 1.0 => 0,
        weight if weight < two => 1,
        _ => (size * (eta * uniform - eta + 1.0).powf(1.0 / (1.0 - SKEW))) as u64,
    };
    let (seed, mut key, start) = (RandomState::new().hash_one(0), Vec::new(), Instant::now());
    for step in 0..count {
        let random = scramble(seed.wrapping_add(step.wrapping_mul(0x9e37_79b9_7f4a_7c15)));
        let record = rank((random >> 11) as f64 / (1u64 << 53) as f64).min(records - 1);
        name(record, &mut key)?;
        if updates && random & 1 == 0 {
            database.write(&key, &value(record, random))?;
        } else if !database.read(&key)?.is_some_and(|value| is_value_of(record, value)) {
            return Err(format!("record {record} is missing or wrong").into());
        }
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}
