//! Policy, driven by a pretend clock.

mod cluster;
mod config;
mod frames;
mod governor;
mod rates;
mod shares;
mod world;
