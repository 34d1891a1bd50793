//! Schedules threads and processes by the decisions of an agent.
//!
//! The mechanisms stay on the host: a [`Scheduler`] for closures on real, preemptible threads, and
//! [`processes`] for unmodified programs. A [`Policy`] orders the tasks, and a [`Dispatcher`] makes an
//! agent of it, which runs inside the host, on a spare core or on another machine.
//!
//! ```
//! use cordage_sched::{Scheduler, SchedulerOptions, policy::Shinjuku};
//!
//! let scheduler = Scheduler::new(&SchedulerOptions::default(), Shinjuku::default)?;
//! let sum = scheduler.spawn(None, || (1..=100).sum::<u32>())?;
//! assert_eq!(sum.join().unwrap(), 5050);
//! # Ok::<(), cordage_agent::Error>(())
//! ```

mod cores;
mod dispatcher;
pub mod policy;
pub mod processes;
mod protocol;
mod threads;

pub use self::cores::allowed_cores;
pub use self::dispatcher::{Answer, Dispatcher};
pub use self::policy::{Policy, Task};
pub use self::protocol::{Account, Decision, Scheduling, State};
pub use self::threads::{
    JoinHandle, MAX_TASKS, MAX_THREADS, Scheduler, SchedulerOptions, blocking, without_preemption,
    yield_now,
};
