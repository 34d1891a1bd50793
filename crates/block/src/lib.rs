//! Replicated, striped and cached disks over a cordage fabric.
//!
//! A *store* keeps replicas of volumes in one file. A *server* makes one volume out of its stores, and
//! exports it by NBD and by ATA over Ethernet. Only `fabric`, `service` and an image's medium do I/O or
//! read a clock, so a seeded simulation drives the rest as it ships.

mod aoe;
mod blocks;
mod buffers;
mod cache;
mod export;
mod fabric;
mod image;
mod locks;
mod nbd;
mod protocol;
mod record;
pub mod report;
mod service;
mod store;
mod tasks;
#[cfg(test)]
mod tests;
mod volume;
mod world;

use cordage_units::show_size;

pub use self::aoe::Slot;
pub use self::fabric::Address;
pub use self::service::admin::Admin;
pub use self::service::server::{CacheOptions, ServerOptions, serve};
pub use self::service::store::{StoreOptions, store};

fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().expect("the range has N bytes")
}
