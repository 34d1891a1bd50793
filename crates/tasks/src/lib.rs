//! A dataflow task runtime with deadlines.
//!
//! A generator lends memory to a [`System`] and pushes tasks, each of which declares the buffers that it
//! reads and writes. The order follows from that, so the result is that of running them one after another.
//!
//! ```
//! use cordage_tasks::Runtime;
//!
//! let runtime = Runtime::builder().build()?;
//! let (mut samples, mut sum) = ([0u64; 1000], [0u64]);
//! runtime.run(|system| {
//!     let sum = system.buffer(&mut sum);
//!     for part in samples.chunks_mut(100) {
//!         let part = system.buffer(part);
//!         system.task(part.write(), |part| part.fill(2)).name("fill").push()?;
//!         system
//!             .task((part.read(), sum.update()), |(part, sum)| sum[0] += part.iter().sum::<u64>())
//!             .push()?;
//!     }
//!     Ok(())
//! })?;
//! assert_eq!(sum, [2000]);
//! # Ok::<(), cordage_tasks::Error>(())
//! ```
//!
//! Tasks come from a preallocated pool, and run to their end. One that blocks on another task can deadlock
//! the runtime: declare the dependency instead.

pub mod agent;
mod buffer;
mod builder;
mod draft;
mod error;
mod generator;
mod hand;
mod kernel;
mod kind;
pub mod limits;
mod linking;
mod node;
mod queue;
mod recording;
mod remote;
mod runtime;
mod sleepers;
mod slots;
mod statistics;
mod system;

pub use self::buffer::{Arguments, Buffer, Input, Operand, Output};
pub use self::builder::{Builder, Pool};
pub use self::draft::{Body, Draft};
pub use self::error::{Error, Failure, Failures, Outcome, Result};
pub use self::kernel::Kernel;
pub use self::kind::Kind;
pub use self::queue::Policy;
pub use self::recording::Recording;
pub use self::remote::{RemotePool, Server};
pub use self::runtime::Runtime;
pub use self::statistics::{Miss, Statistics};
pub use self::system::{System, Task};
