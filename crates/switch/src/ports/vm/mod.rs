//! A virtual machine's virtio-net device, by vhost-user.
//!
//! A thread for each port talks to the monitor, so one that stops in mid-message holds up nobody. The
//! switch's own thread reads and writes the rings.

mod backend;
mod guard;
pub(crate) mod rings;

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::net::{self, RecvFlags, Shutdown};
use vhost::vhost_user::{BackendReqHandler, Error};

use self::backend::Backend;
pub(crate) use self::guard::install as guard_memory;
use self::rings::Nic;
use super::{Received, Sent};
use crate::engine::events::Bell;
use crate::forwarding::{Abilities, Frame, Reason};
use crate::{janitor, log};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Shared {
    listener: UnixListener,
    backend: Arc<Mutex<Backend>>,
    monitor: Mutex<Option<UnixStream>>,
    is_closed: AtomicBool,
}

pub(crate) struct Vm {
    shared: Arc<Shared>,
    path: PathBuf,
    thread: Option<JoinHandle<()>>,
}

impl Vm {
    /// `bell` is rung whenever the rings or their state may have changed.
    pub fn listen(name: &str, path: &Path, bell: Bell) -> Result<Self> {
        janitor::remove_if_dead(path);
        let listener = UnixListener::bind(path);
        let listener = listener.with_context(|| format!("cannot make the socket {path:?}"))?;
        let backend = Arc::new(Mutex::new(Backend::new(bell)));
        let (monitor, is_closed) = Default::default();
        let shared = Arc::new(Shared { listener, backend, monitor, is_closed });
        let mut this = Self { shared: shared.clone(), path: path.into(), thread: None };
        let (thread, name) =
            (std::thread::Builder::new().name("vhost-user".into()), name.to_owned());
        this.thread = Some(thread.spawn(move || shared.serve(&name))?);
        Ok(this)
    }

    fn with<T>(&self, action: impl FnOnce(&mut Nic) -> T) -> T {
        let nic = &mut lock(&self.shared.backend).nic;
        let (outcome, has_shrunk) = guard::run(&nic.memory.clone(), || action(nic));
        if has_shrunk {
            nic.fail();
        }
        outcome
    }

    /// Why it is down.
    pub fn trouble(&self) -> Option<&'static str> {
        let is_connected = lock(&self.shared.monitor).is_some();
        match &lock(&self.shared.backend).nic {
            _ if !is_connected => Some("no machine has connected"),
            nic if nic.is_broken() => Some("its rings are damaged, until its driver resets them"),
            nic => (!nic.is_running()).then_some("its driver has not started"),
        }
    }

    /// Whether the rings have stopped since the last call, even if they run again.
    pub fn has_stopped(&self) -> bool {
        std::mem::take(&mut lock(&self.shared.backend).has_stopped)
    }

    pub fn abilities(&self) -> Abilities {
        lock(&self.shared.backend).nic.abilities()
    }

    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Received<'a> {
        self.with(|nic| nic.receive(buffer))
    }

    pub fn send(&self, frame: &Frame<'_>, tag: Option<[u8; 4]>) -> Sent {
        // A frame that has waited may be for a driver that has since been replaced.
        self.with(|nic| match nic.abilities().cover(frame.meta.offload) {
            true => nic.send(frame, tag),
            false => Sent::Lost(Reason::Overflow),
        })
    }

    /// Shows the guest what has been done, with at most one interrupt for each ring.
    pub fn flush(&self) {
        self.with(Nic::flush);
    }
}

impl Shared {
    fn serve(&self, name: &str) {
        while !self.is_closed.load(Ordering::SeqCst) {
            let thrice = |(it, _): (UnixStream, _)| Ok([it.try_clone()?, it.try_clone()?, it]);
            let Ok([kept, socket, copy]) = self.listener.accept().and_then(thrice) else {
                if !self.is_closed.load(Ordering::SeqCst) {
                    // The process is out of descriptors.
                    std::thread::sleep(Duration::from_millis(100));
                }
                continue;
            };
            *lock(&self.monitor) = Some(kept);
            if !self.is_closed.load(Ordering::SeqCst) {
                match self.converse(socket, copy) {
                    Error::Disconnected | Error::SocketBroken(_) => {}
                    error => log(format_args!("port {name} has hung up on its machine: {error}")),
                }
            }
            *lock(&self.monitor) = None;
            let old = lock(&self.backend).reset();
            drop(old);
        }
    }

    /// Serves one monitor, and says why that has ended.
    fn converse(&self, mut socket: UnixStream, copy: UnixStream) -> Error {
        const SET_VRING_ENABLE: u32 = 18;
        const NEEDS_REPLY: u32 = 8;
        const IS_REPLY: u32 = 5;
        let mut handler = BackendReqHandler::from_stream(copy, self.backend.clone());
        loop {
            let mut next = [[0; 4]; 5];
            let _ = net::recv(&socket, next.as_flattened_mut(), RecvFlags::PEEK);
            match (handler.handle_request(), next.map(u32::from_ne_bytes)) {
                (Ok(()), _) => {}
                // QEMU enables a network device's rings before it has set the features that allow that.
                (Err(Error::InactiveFeature(_)), [SET_VRING_ENABLE, flags, _, ring, enable]) => {
                    let done = [SET_VRING_ENABLE, IS_REPLY, 8, 0, 0].map(u32::to_ne_bytes);
                    if let Err(error) = lock(&self.backend).enable(ring, enable != 0) {
                        return error;
                    }
                    if flags & NEEDS_REPLY != 0 && socket.write_all(done.as_flattened()).is_err() {
                        return Error::Disconnected;
                    }
                }
                (Err(error), _) => return error,
            }
            lock(&self.backend).bell.ring();
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::SeqCst);
        let _ = net::shutdown(self.shared.listener.as_fd(), Shutdown::Both);
        if let Some(monitor) = &*lock(&self.shared.monitor) {
            let _ = net::shutdown(monitor, Shutdown::Both);
        }
        let _ = self.thread.take().map(JoinHandle::join);
        janitor::remove_if_dead(&self.path);
    }
}
