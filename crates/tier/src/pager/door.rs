//! Lets the program's processes in, on threads of their own so that none holds up a fault.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixListener;
use std::sync::Arc;
use std::thread;

use anyhow::Result;
use cordage_fabric::EventQueue;

use crate::kernel::faults::Faults;
use crate::mover::Mover;
use crate::say;

/// The processes that may be half-way in. Further ones are not tiered.
const GREETINGS: usize = 256;

pub struct Door(Arc<Hall>);

struct Hall {
    token: String,
    device: Option<File>,
    arrivals: EventQueue<(Mover, Faults)>,
}

impl Door {
    pub fn open(listener: UnixListener, token: String, device: Option<File>) -> Result<Self> {
        let door = Self(Arc::new(Hall { token, device, arrivals: EventQueue::new()? }));
        rustix::io::ioctl_fionbio(&door, true)?;
        let hall = door.0.clone();
        thread::Builder::new().name("door".into()).spawn(move || {
            for socket in
                listener.incoming().flatten().filter(|_| Arc::strong_count(&hall) < GREETINGS)
            {
                let hall = hall.clone();
                let greet = move || match Mover::greet(socket, &hall.token, hall.device.as_ref()) {
                    Ok(arrival) => arrival.into_iter().for_each(|it| hall.arrivals.push(it)),
                    Err(error) => say(format_args!("{error:#}")),
                };
                let _ = thread::Builder::new().spawn(greet);
            }
        })?;
        Ok(door)
    }

    pub(super) fn next(&self) -> Option<(Mover, Faults)> {
        self.0.arrivals.pop().ok()
    }

    /// Whether a process is on its way in.
    pub(super) fn is_busy(&self) -> bool {
        Arc::strong_count(&self.0) > 2 || !self.0.arrivals.is_empty()
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.arrivals.as_fd()
    }
}
