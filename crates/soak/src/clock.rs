//! Time that stands still while the machine does.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Well below the trunks' timeout, so that a stall which can break one is never missed.
const STALL: Duration = Duration::from_secs(1);

/// A machine that is suspended or overwhelmed looks like a partition to the daemons, and like a hang
/// to the soak. A thread that does nothing else notices it.
pub struct Clock(Arc<Mutex<Reading>>);

#[derive(Clone, Copy)]
pub struct Reading {
    taken: Instant,
    pub time: Duration,
    pub stalls: u32,
}

fn advance(reading: &Mutex<Reading>) -> Reading {
    let mut reading = reading.lock().expect("no holder panics");
    let now = Instant::now();
    match now - std::mem::replace(&mut reading.taken, now) {
        step if step < STALL => reading.time += step,
        _ => reading.stalls += 1,
    }
    *reading
}

impl Clock {
    pub fn start() -> Self {
        let reading = Reading { taken: Instant::now(), time: Duration::ZERO, stalls: 0 };
        let clock = Self(Arc::new(Mutex::new(reading)));
        let shared = Arc::downgrade(&clock.0);
        std::thread::spawn(move || {
            while shared.upgrade().map(|reading| advance(&reading)).is_some() {
                std::thread::sleep(STALL / 10);
            }
        });
        clock
    }

    pub fn read(&self) -> Reading {
        advance(&self.0)
    }

    pub fn now(&self) -> Duration {
        self.read().time
    }
}
