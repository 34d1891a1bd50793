//! The Rust API, between endpoints of one process. What needs separate processes is tested end to end.

mod connection;
mod dial;
mod directory;
mod links;
mod memory;
mod node;
mod pool;
mod sharing;
