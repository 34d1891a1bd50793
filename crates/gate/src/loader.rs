//! The daemon's side of the gate.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use cordage_policy::tables::MANAGEMENT_LEN;
use cordage_policy::{Crossing, Frame, Reason, Tables, Verdict};
use cordage_ring::{Segment, Shared};
use zerocopy::{FromBytes, IntoBytes};

use crate::kernel::{self, Code};
use crate::link::{self, Link, Settings, State};

#[repr(C)]
struct SharedTables(Tables);

// SAFETY: the tables are `repr(C)` and hold only atomics.
unsafe impl Shared for SharedTables {}

/// `struct question` in `bpf/gate.c`.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct Question {
    now: u64,
    crossing: [u32; 4],
    is_management: u32,
    payload: u32,
    header: [u64; 6],
}

/// The program in force, and the links that were made from it.
struct Edition {
    code: Arc<Code>,
    links: Vec<Weak<Segment<State>>>,
}

/// Owns the tables and makes links. Threads may share it, and none waits while another loads.
pub struct Loader {
    array: OwnedFd,
    tables: Segment<SharedTables>,
    edition: Mutex<Edition>,
    /// Whether the edition has an operator's function, for frames to learn without the lock.
    has_function: AtomicBool,
}

impl Loader {
    /// Makes empty tables, which let nothing pass, and checks that the kernel takes the program.
    ///
    /// It needs `CAP_BPF` and `CAP_PERFMON`, as [`Loader::link`] and [`Loader::set_function`] do. The
    /// error says what is missing.
    pub fn new() -> io::Result<Self> {
        let array = kernel::array("cordage_tables", size_of::<Tables>())?;
        let code = Arc::new(Code::new(array.as_fd(), None)?);
        let edition = Mutex::new(Edition { code, links: Vec::new() });
        Ok(Self {
            tables: Segment::open_array(array.as_fd())?,
            array,
            edition,
            has_function: false.into(),
        })
    }

    /// The tables that every link obeys. Their clock is `CLOCK_MONOTONIC`, outside any time namespace.
    #[inline]
    pub fn tables(&self) -> &Tables {
        &self.tables.0
    }

    /// Loads a program for one direction between two endpoints. It takes about ten milliseconds.
    pub fn link(&self, crossing: Crossing, source_lid: u16) -> io::Result<Link> {
        loop {
            let code = self.edition().code.clone();
            let link = Link::new(&code, Settings::new(&crossing, source_lid))?;
            let mut edition = self.edition();
            // Otherwise the function was replaced meanwhile.
            if Arc::ptr_eq(&code, &edition.code) {
                edition.links.retain(|state| state.strong_count() != 0);
                edition.links.push(Arc::downgrade(&link.state));
                return Ok(link);
            }
        }
    }

    /// Replaces the operator's function with the one in this BPF object file, or removes it.
    ///
    /// If the object is refused, nothing changes. Otherwise every link is revoked before this
    /// returns, and new ones have the new function, whose variables and maps start afresh.
    pub fn set_function(&self, object: Option<&[u8]>) -> io::Result<()> {
        let code = Arc::new(Code::new(self.array.as_fd(), object)?);
        let mut edition = self.edition();
        edition
            .links
            .drain(..)
            .filter_map(|state| state.upgrade())
            .for_each(|state| state.revoke());
        edition.code = code;
        self.has_function.store(object.is_some(), Ordering::Release);
        Ok(())
    }

    /// The gate's whole decision, for a frame that is relayed: [`Tables::admit`], and then the
    /// operator's function. The latter, if there is one, costs a system call.
    #[inline]
    pub fn judge(&self, now: u64, crossing: &Crossing, frame: &Frame<'_>) -> Verdict {
        let verdict = self.tables().admit(now, crossing, frame);
        if verdict == Verdict::Pass { self.consult(now, crossing, frame) } else { verdict }
    }

    /// The operator's function alone, for a frame that the tables have passed.
    #[inline]
    pub fn consult(&self, now: u64, crossing: &Crossing, frame: &Frame<'_>) -> Verdict {
        if !self.has_function.load(Ordering::Acquire) {
            return Verdict::Pass;
        }
        let (is_management, payload, header) = match *frame {
            Frame::Transport { header, payload } => (0, payload, zerocopy::transmute!(*header)),
            Frame::Management => (1, MANAGEMENT_LEN, [0; 6]),
        };
        let crossing = link::words(crossing);
        let question = Question { now, crossing, is_management, payload, header };
        if self.edition().code.allows(question) {
            Verdict::Pass
        } else {
            Verdict::Drop(Reason::Denied)
        }
    }

    fn edition(&self) -> MutexGuard<'_, Edition> {
        self.edition.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
