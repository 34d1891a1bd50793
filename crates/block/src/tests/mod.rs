//! Tests of the logic, on simulated disks and links.

mod aoe;
mod cluster;
mod disk;
mod image;
mod model;
mod nbd;
mod scenarios;
mod simulation;

use rand::Rng;
use rand::rngs::SmallRng;

/// Damages a message in a few of the ways that a fuzzer would.
fn mutate(bytes: &mut Vec<u8>, random: &mut SmallRng) {
    for _ in 0..random.random_range(1..4) {
        let at = random.random_range(0..=bytes.len().saturating_sub(1).min(160));
        match random.random_range(0..8) {
            _ if bytes.is_empty() => return,
            0 => bytes.truncate(at),
            1 => _ = bytes.remove(at),
            2 => bytes.insert(at, random.random()),
            3 => bytes[at] ^= 1 << random.random_range(0..8),
            4 => bytes.iter_mut().skip(at).take(8).for_each(|byte| *byte = 0xff),
            5 => bytes[at] = random.random_range(0..8),
            _ => bytes[at] = random.random(),
        }
    }
}
