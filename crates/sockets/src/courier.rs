//! The thread that sends by TCP what a peer leaves unread in a ring.
//!
//! This is what makes every reader right, even one that never calls through libc. The thread exists
//! only while the process is writing to channels, and for a second after.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use cordage_ring::{Guard, Lock};
use cordage_stream::{Outstanding, Reason, now};

use crate::border::{self, HeldSignals};
use crate::connection::Connection;
use crate::process;

/// Bytes are neglected if the reader makes no move for a whole tick.
const TICK: Duration = Duration::from_millis(10);
/// A connection that has not been written to for this long gives back its ring's memory.
const IDLE: Duration = Duration::from_secs(1);

pub struct Desk {
    arrivals: Vec<Weak<Connection>>,
    staffed: bool,
}

static DESK: Lock<Desk> = Lock::new(Desk { arrivals: Vec::new(), staffed: false });

struct Watch {
    connection: Weak<Connection>,
    /// What was outstanding at the last tick.
    seen: Option<Outstanding>,
    last_write: Duration,
}

/// Before `fd` writes to the ring. Without a thread to cover for that, the channel is given up.
#[inline]
pub fn cover(connection: &Arc<Connection>, fd: c_int) {
    connection.fd.store(fd, Relaxed);
    if !connection.written.load(SeqCst) {
        connection.written.store(true, SeqCst);
    }
    if !connection.watched.load(SeqCst) {
        enlist(connection);
    }
}

#[cold]
fn enlist(connection: &Arc<Connection>) {
    let mut desk = DESK.lock();
    if !desk.staffed {
        desk.staffed = spawn("cordage-courier", run);
    }
    if !desk.staffed {
        connection.channel.retire(Reason::Resources);
    } else if !connection.watched.swap(true, SeqCst) {
        desk.arrivals.push(Arc::downgrade(connection));
    }
}

/// Starts a thread that takes none of the program's signals, and whose calls meet no hook.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> bool {
    let _inherited = HeldSignals::new();
    let thread = std::thread::Builder::new().name(name.into()).stack_size(256 << 10);
    thread.spawn(|| border::inside(work)).is_ok()
}

fn run() {
    let Some(home) = process::home() else { return };
    let (mut watches, mut next_tick) = (Vec::<Watch>::new(), now() + TICK);
    loop {
        let (summons, time) = (home.summons(), now());
        let mut desk = DESK.lock();
        let arrive = |connection| Watch { connection, seen: None, last_write: time };
        watches.extend(desk.arrivals.drain(..).map(arrive));
        if watches.is_empty() || !process::is_active() {
            desk.staffed = false;
            return;
        }
        drop(desk);
        let ticked = time >= next_tick;
        watches.retain_mut(|watch| watch.tend(time, ticked));
        if ticked {
            next_tick = now() + TICK;
        }
        home.await_summons(summons, next_tick.saturating_sub(now()));
    }
}

impl Watch {
    /// False once there is nothing more to do for it.
    fn tend(&mut self, time: Duration, ticked: bool) -> bool {
        let Some(connection) = self.connection.upgrade() else { return false };
        let (channel, outstanding) = (&connection.channel, connection.channel.outstanding());
        let neglected = ticked && outstanding.is_some() && outstanding == self.seen;
        // A distant reader says for itself when it wants its bytes by TCP.
        if !channel.is_distant() && (neglected || (outstanding.is_some() && channel.is_wanted())) {
            let mut socket = connection.socket(connection.fd.load(Relaxed), 0);
            if !socket.is_same() {
                // That descriptor is closed. A write by another one enlists the connection again.
                connection.watched.store(false, SeqCst);
                return false;
            }
            channel.deliver(&mut socket, neglected);
        }
        if !ticked {
            return true;
        }
        self.seen = outstanding;
        if connection.written.swap(false, SeqCst) {
            self.last_write = time;
        }
        if time < self.last_write + IDLE
            || !channel.shrink(&mut connection.socket(connection.fd.load(Relaxed), 0))
        {
            return true;
        }
        connection.watched.store(false, SeqCst);
        // A writer that has just found it still watched relies on this thread.
        connection.written.load(SeqCst) && !connection.watched.swap(true, SeqCst)
    }
}

/// Keeps the list still for a fork.
pub fn lock() -> Guard<'static, Desk> {
    DESK.lock()
}

/// The thread is the parent's alone.
pub fn in_child() {
    *DESK.lock() = Desk { arrivals: Vec::new(), staffed: false };
    crate::table::connections().for_each(|(_, connection)| connection.watched.store(false, SeqCst));
}
