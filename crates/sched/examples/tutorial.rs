//! A new policy, least attained service, running as an agent beside the scheduler that it governs.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cordage_agent::{Agent, Result};
use cordage_fabric::{Device, Options};
use cordage_sched::policy::Fifo;
use cordage_sched::{Account, Dispatcher, Policy, Scheduler, SchedulerOptions, Task};

/// Whoever has run the least goes next, so short tasks pass long ones without being labelled.
#[derive(Default)]
struct LeastServed(BinaryHeap<Reverse<(Duration, Task)>>);

impl Policy for LeastServed {
    fn push(&mut self, task: Task) {
        self.0.push(Reverse((task.account.ran, task)));
    }

    fn pop(&mut self, _now: Instant) -> Option<Task> {
        self.0.pop().map(|Reverse((_, task))| task)
    }

    fn slice(&self, running: &Account) -> Option<Duration> {
        // A newcomer gets in soon. Among old tasks, turns grow and preemptions become rare.
        let newcomer = self.0.peek().is_some_and(|next| next.0.0 < running.ran / 2);
        let shortest = Duration::from_micros(100);
        Some(if newcomer { shortest } else { running.ran.clamp(shortest, 50 * shortest) })
    }
}

fn main() -> Result<()> {
    // The host: one core, with FIFO to fall back on, and a watchdog that suits a busy machine.
    let fabric = Options::from_env()?;
    let mut options = SchedulerOptions::default();
    options.host.watchdog = Duration::from_secs(60);
    let scheduler = Scheduler::new(&options, Fifo::default)?;
    let address = scheduler.listen(&fabric, ([127, 0, 0, 1], 0).into())?;

    // The agent. These lines would be the same in another process, or on another host.
    let mut agent = Agent::connect(&Device::open(&fabric)?, address, "")?;
    let agent = std::thread::spawn(move || agent.run(&mut Dispatcher::new(LeastServed::default())));

    // The first task ends only after the second has run, which under FIFO is never.
    let done = Arc::new(AtomicBool::new(false));
    let seen = done.clone();
    let long = scheduler.spawn(None, move || while !seen.load(Ordering::Relaxed) {})?;
    scheduler.spawn(None, move || done.store(true, Ordering::Relaxed))?;
    long.join().expect("the task does not panic");
    println!("the short task passed the long one");

    drop(scheduler);
    println!("{}", agent.join().expect("the agent does not panic"));
    Ok(())
}
