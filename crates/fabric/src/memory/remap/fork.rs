//! Giving a forked child its own copy of moved pages, while its parent waits.

use std::os::fd::OwnedFd;
use std::sync::Once;

use cordage_ring::Lock;
use rustix::mm::{MprotectFlags, mprotect};
use rustix::pipe::{PipeFlags, pipe_with};

use super::areas::Area;
use super::extent::Slot;
use super::others::Exclusive;

/// A fork under way. The pipe tells the parent that the child has its copy, or has died.
struct Fork {
    exclusive: Exclusive,
    pipe: Option<(OwnedFd, OwnedFd)>,
}

static UNDER_WAY: Lock<Option<Fork>> = Lock::new(None);

/// Installs the handlers. The earlier the better: those of others are to run outside them.
pub fn watch_forks() {
    static WATCH: Once = Once::new();
    WATCH.call_once(|| {
        // SAFETY: the handlers allocate nothing, and take only a lock that they hold across the fork.
        unsafe { libc::pthread_atfork(Some(before), Some(parent), Some(child)) };
    });
}

extern "C" fn before() {
    let exclusive = Exclusive::take();
    let pipe = Slot::in_use().next().and_then(|_| pipe_with(PipeFlags::CLOEXEC).ok());
    *UNDER_WAY.lock() = Some(Fork { exclusive, pipe });
}

extern "C" fn parent() {
    let Some(mut fork) = UNDER_WAY.lock().take() else { return };
    if let Some((reader, writer)) = fork.pipe.take() {
        drop(writer);
        let _ = rustix::io::retry_on_intr(|| rustix::io::read(&reader, &mut [0]));
    }
}

extern "C" fn child() {
    let Some(Fork { exclusive, pipe }) = UNDER_WAY.lock().take() else { return };
    exclusive.forget_threads();
    // Closing the files first leaves a descriptor for reading the mappings.
    if Slot::in_use().map(|slot| slot.close(&exclusive, false)).count() > 0 {
        let mend = |slot: &Slot, area: Area| {
            // SAFETY: this is the only thread. A page that cannot be copied is taken away, as under
            // `ibv_fork_init`, so that the parent's is safe.
            unsafe {
                if !slot.restore(&exclusive, &area) {
                    let _ = mprotect(area.span.start as _, area.span.len(), MprotectFlags::empty());
                }
            }
        };
        if !Slot::each_area(mend) {
            Slot::in_use().for_each(|slot| mend(slot, slot.first_area()));
        }
        Slot::in_use().for_each(|slot| slot.free(&exclusive));
    }
    // Closing would do, unless a child that another thread is spawning has the pipe too.
    let _ = pipe.map(|(_reader, writer)| rustix::io::write(writer, &[0]));
}
