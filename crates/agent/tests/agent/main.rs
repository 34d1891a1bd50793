//! A host and its agents, on a private fabric.

mod queues;
mod site;
mod watchdog;
