//! Two queue pairs joined in memory, on a pretend clock.

mod errors;
mod garbage;
mod host;
mod memory;
mod messages;
mod model;
mod pair;
mod recovery;
mod simulation;
mod states;
mod unreliable;
mod wire;

use rand::SeedableRng;
use rand::rngs::SmallRng;

/// Runs `test` with `count` seeds, or with the one in `SEED`. `SEEDS` changes the count.
fn for_seeds(count: u64, test: impl Fn(&mut SmallRng)) {
    struct Running(u64);
    impl Drop for Running {
        fn drop(&mut self) {
            if std::thread::panicking() {
                eprintln!("replay this run with SEED={}", self.0);
            }
        }
    }
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let seeds = number("SEED").map_or(0..number("SEEDS").unwrap_or(count), |seed| seed..seed + 1);
    for seed in seeds {
        let running = Running(seed);
        test(&mut SmallRng::seed_from_u64(running.0));
    }
}
