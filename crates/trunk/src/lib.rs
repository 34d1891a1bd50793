//! What passes between the daemons of a cluster, what carries it, and how they learn of each other.
//!
//! A [`Carrier`] makes ordered byte streams between two daemons, and a [`Wire`] turns one into records.
//! What the records mean to a fabric is the daemon's business.
#![allow(missing_docs, reason = "the insides of the daemon, documented where a name is not enough")]

mod carrier;
pub mod catalog;
pub mod certificates;
pub mod etcd;
pub mod message;
mod rdma;
mod tcp;
mod wire;

pub use self::carrier::{Carrier, Stream, open};
pub use self::wire::{Kind, MAX_RECORD, Record, Wire};
