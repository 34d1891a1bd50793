//! Giving up what the daemon does not need.

use anyhow::{Context, Result};
use nix::unistd::{self, Gid, Uid, User};
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

/// Becomes `user`, and keeps no capability but the two that loading gates takes, if it does that.
/// Capabilities belong to a thread, so this comes before any other is started.
pub(crate) fn drop_all(user: Option<u32>, loads_gates: bool) -> Result<()> {
    let held = thread::capabilities(None)?.permitted;
    let mut kept = if loads_gates {
        held & (CapabilitySet::BPF | CapabilitySet::PERFMON)
    } else {
        CapabilitySet::empty()
    };
    if loads_gates && kept.is_empty() {
        // It stands in for the two.
        kept = held & CapabilitySet::SYS_ADMIN;
    }
    if held.contains(CapabilitySet::SETPCAP) {
        for capability in (CapabilitySet::all() - kept).iter() {
            // An older kernel does not know them all.
            let _ = thread::remove_capability_from_bounding_set(capability);
        }
    }
    if let Some(uid) = user.map(Uid::from_raw).filter(|uid| *uid != unistd::geteuid()) {
        let gid = User::from_uid(uid)?.map_or(Gid::from_raw(uid.as_raw()), |user| user.gid);
        thread::set_keep_capabilities(true)?;
        unistd::setgroups(&[])
            .and_then(|()| unistd::setresgid(gid, gid, gid))
            .and_then(|()| unistd::setresuid(uid, uid, uid))
            .with_context(|| {
                format!("cannot become user {uid}; start the daemon as root, or as that user")
            })?;
    }
    let inheritable = CapabilitySet::empty();
    thread::set_capabilities(
        None,
        CapabilitySets { effective: kept, permitted: kept, inheritable },
    )?;
    thread::set_no_new_privs(true)?;
    // A tenant who runs as the same user must not read or trace it.
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}
