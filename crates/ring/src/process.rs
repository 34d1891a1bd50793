//! What several of cordage's parts ask of the kernel for their own process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::rand::{GetRandomFlags, getrandom};

/// A number that nobody can guess.
pub fn random_word() -> rustix::io::Result<u64> {
    let mut bytes = [0; 8];
    // So few bytes are never cut short.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Allows as many descriptors as the hard limit does. A server that is refused runs out sooner, and
/// says so then.
pub fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// How many threads it has, if `/proc` says.
pub fn threads() -> Option<u32> {
    u32::try_from(rustix::fs::stat(c"/proc/self/task").ok()?.st_nlink).ok()?.checked_sub(2)
}
