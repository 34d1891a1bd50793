//! Registered memory: who may touch it, and touching it without a crash.

pub mod fault;
pub(crate) mod guarded;
pub(crate) mod keys;
pub(crate) mod mappable;
pub(crate) mod remap;
#[cfg(test)]
mod tests;
