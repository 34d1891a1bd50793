//! The stacks and programs that people bring, unmodified.
//!
//! Every option given here would be given on hardware too. Most say "use the card, although both
//! ends are on one host". The fabric's counters then show that the traffic did cross it.

mod conda;
mod fio;
mod libfabric;
mod mpi;
mod qperf;
mod real_devices;
mod ucx;
mod xrc;

use cordage_testkit::{Fabric, Setup};

/// Runs `test` on a fabric in a private network, since these stacks use any interface they find.
fn on_a_fabric(test: impl FnOnce(&Fabric)) {
    if let Some(fabric) = Setup::default().private_network().start() {
        test(&fabric);
    }
}
