//! The runtime, as a program that uses it.

mod agent;
mod examples;
mod failures;
mod graphs;
mod order;
mod recording;
mod remote;

use std::sync::Mutex;

use cordage_tasks::{Builder, Pool, Runtime};
use cordage_testkit::example;

/// With no worker, nothing runs until the generator waits, and then in one order.
fn with_workers(workers: usize) -> Builder {
    Runtime::builder().pool(Pool::new("cpu", workers))
}

/// What has run, in order.
#[derive(Default)]
struct Log(Mutex<String>);

impl Log {
    fn writer(&self, letter: char) -> impl FnOnce(()) + Send {
        move |()| self.0.lock().unwrap().push(letter)
    }

    fn take(&self) -> String {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}
