//! The process's endpoint, which all of its distant connections share.
//!
//! The program's threads make progress while they wait. A thread of the station's own sets links up,
//! answers for a program that is busy elsewhere, and sleeps when nothing is happening.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use cordage_fabric::dial::{BindOptions, Bound, Caller, Event};
use cordage_fabric::{
    Access, Completion, CompletionQueue, CompletionQueueOptions, Device, Opcode, Options,
    ProtectionDomain, QueuePairOptions, Region, Service, Status, limits,
};
use cordage_ring::{Bell, Lock};
use cordage_stream::{Mirror, Note, Patience, Reason, Turn, Wire, now};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::link::{self, DEPTH, Fittings, Link};
use crate::connection::RETURN_WAIT;

const RECEIVES: usize = 512;
const RECEIVE_SIZE: usize = 256;
/// How often the thread looks while there is traffic, and how long a reader may leave bytes unread.
const TICK: Duration = Duration::from_millis(2);
const NEGLECT: Duration = Duration::from_millis(20);
/// The far end's name is looked for after each of these. An end that comes later finds this one's.
const RETRIES: [Duration; 4] =
    [Duration::ZERO, TICK, Duration::from_millis(50), Duration::from_secs(1)];

/// What the station has from the fabric.
struct Port {
    bound: Bound,
    memory: Region,
    completions: CompletionQueue,
    domain: ProtectionDomain,
    device: Device,
}

#[derive(Default)]
struct Books {
    /// By [`link::number`], and by the queue pair that the far end calls on.
    links: BTreeMap<u64, Arc<Link>>,
    callers: BTreeMap<u32, Arc<Link>>,
    /// Links that are to look for their far ends: when, and which try it is.
    searches: Vec<(Arc<Link>, Duration, usize)>,
}

type Bells = Vec<Arc<Bell>>;

pub struct Station {
    port: OnceLock<Port>,
    arrivals: Lock<Vec<Arc<Link>>>,
    books: Lock<Books>,
    bell: Bell,
    /// The thread sleeps without a timeout.
    parked: AtomicBool,
    /// Since the thread last looked: a program's thread has made progress, and something has moved.
    attended: AtomicBool,
    moved: AtomicBool,
    /// Requests that have been posted since their completions were last collected.
    posts: AtomicU32,
    /// The bells of the program's threads that are asleep, and some to spare.
    sleepers: Lock<(Bells, Bells)>,
}

fn bell() -> Option<Bell> {
    let fd: OwnedFd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
    Some(Bell::counter(fd))
}

/// The fabric puts a handler in front of the program's, for the sake of memory that a program
/// registers. Rings need none, so the program's is put back.
fn keeping_fault_handlers<T>(work: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        fn __sigaction(signal: i32, new: *const libc::sigaction, old: *mut libc::sigaction) -> i32;
    }
    // SAFETY: all zeros is an action, and each signal gets back the one that it had.
    unsafe {
        let mut actions = [libc::SIGSEGV, libc::SIGBUS].map(|signal| (signal, std::mem::zeroed()));
        actions.iter_mut().for_each(|it| _ = __sigaction(it.0, std::ptr::null(), &mut it.1));
        let result = work();
        actions.iter().for_each(|it| _ = __sigaction(it.0, &it.1, std::ptr::null_mut()));
        result
    }
}

impl Port {
    fn open(options: &Options) -> cordage_fabric::Result<Self> {
        let device = keeping_fault_handlers(|| Device::open(options))?;
        let domain = device.protection_domain()?;
        let memory = domain.register(RECEIVES * RECEIVE_SIZE, Access::LOCAL_WRITE)?;
        let mut binding = BindOptions::default();
        (binding.receive_size, binding.capacity.sends) = (RECEIVE_SIZE as u32, 1);
        let bound = domain.bind(0, &binding)?;
        let queue = CompletionQueueOptions::new(limits::MAX_COMPLETIONS);
        let completions = device.completion_queue(&queue)?;
        let port = Self { bound, memory, completions, domain, device };
        (0..RECEIVES).try_for_each(|index| port.post_receive(index))?;
        Ok(port)
    }

    fn post_receive(&self, index: usize) -> cordage_fabric::Result<()> {
        let start = index * RECEIVE_SIZE;
        self.bound.post_receive(index as u64, &[self.memory.piece(start..start + RECEIVE_SIZE)])
    }

    /// Claims the link's socket and registers its rings.
    fn fit(&self, link: &Link) -> cordage_fabric::Result<Fittings> {
        let cookie = link.channel().cookie();
        let claim = self.device.claim_socket(link.addresses, cookie, self.bound.port())?;
        let [out, back] = Mirror(link.channel()).rings();
        let register = |ring: &[_], start, access| {
            let (address, len) = (ring.as_ptr() as u64, size_of_val(ring) as u64);
            // SAFETY: the link keeps the mapping until after the region, and it is all atomics.
            unsafe { self.domain.register_raw(address, len, start, access | Access::ON_DEMAND) }
        };
        let writable = Access::LOCAL_WRITE | Access::REMOTE_WRITE;
        let regions = [
            register(out, 0, Access::empty())?,
            register(back, link::address(link.token), writable)?,
        ];
        Ok(Fittings { pair: None, claim: Some(claim), regions })
    }

    /// False if the far end has claimed nothing yet.
    fn call(&self, link: &Link) -> bool {
        let Some((lid, port)) = self.device.find_socket(link.addresses) else { return false };
        let mut options = QueuePairOptions::new(Service::Rc, &self.completions);
        (options.capacity.sends, options.capacity.receives) = (DEPTH, 1);
        match self.domain.connect(&lid.to_string(), port, &options) {
            Ok(pair) => link.call(pair),
            Err(_) => link.channel().retire(Reason::Policy),
        }
        true
    }
}

/// A sleeping thread's place among those that arrivals wake.
pub struct Sleeper(&'static Station, Arc<Bell>);

impl Sleeper {
    /// What becomes readable when there may be something new.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.port.get().map(|port| port.bound.as_fd()).into_iter().chain([self.1.as_fd()])
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        let (asleep, spare) = &mut *self.0.sleepers.lock();
        asleep.retain(|bell| !Arc::ptr_eq(bell, &self.1));
        self.1.silence();
        spare.push(self.1.clone());
    }
}

impl Station {
    pub fn start(options: Options) -> Option<&'static Self> {
        let station: &Self = Box::leak(Box::new(Self {
            port: OnceLock::new(),
            arrivals: Lock::default(),
            books: Lock::default(),
            bell: bell()?,
            parked: false.into(),
            attended: false.into(),
            moved: false.into(),
            posts: 0.into(),
            sleepers: Lock::default(),
        }));
        crate::courier::spawn("cordage-station", move || station.run(&options)).then_some(station)
    }

    pub fn adopt(&self, link: Arc<Link>) {
        self.arrivals.lock().push(link);
        self.ring();
    }

    /// Has the thread look now.
    pub fn ring(&self) {
        self.bell.ring();
    }

    /// Has it look soon.
    fn stir(&self) {
        self.moved.store(true, SeqCst);
        if self.parked.load(SeqCst) && self.parked.swap(false, SeqCst) {
            self.ring();
        }
    }

    pub fn note_post(&self) {
        self.posts.fetch_add(1, Relaxed);
        self.stir();
    }

    /// For a program's thread: follows what has arrived.
    #[inline]
    pub fn attend(&self, most: usize) {
        self.attended.store(true, Relaxed);
        self.advance(most, false);
    }

    /// Follows all that has arrived or completed.
    pub fn progress(&self) {
        self.advance(RECEIVES, true);
    }

    fn advance(&self, most: usize, thorough: bool) {
        let Some(port) = self.port.get() else { return };
        let books = if thorough { Some(self.books.lock()) } else { self.books.try_lock() };
        let Some(mut books) = books else { return };
        let mut any = false;
        // One turn is bounded, so that a stream does not keep its reader from reading.
        for _ in 0..most {
            match port.bound.pop() {
                Ok(Some(event)) => books.follow(port, event),
                Ok(None) => break,
                Err(_) => {
                    std::mem::take(&mut books.callers).values().for_each(|link| link.fall_silent());
                    break;
                }
            }
            any = true;
        }
        if thorough || self.posts.load(Relaxed) >= DEPTH / 4 {
            self.posts.store(0, Relaxed);
            // Posting may complete a request, so the queue must not be locked while links are.
            let mut done = Vec::new();
            let _ = port.completions.poll_with(usize::MAX, |it| done.push((it.id, it.status)));
            for (id, status) in done {
                books.links.get(&id).inspect(|link| link.completed(status == Status::Success));
            }
        }
        let searching = !books.searches.is_empty();
        drop(books);
        if any {
            if searching {
                self.ring()
            } else {
                self.stir()
            }
            self.sleepers.lock().0.iter().for_each(|bell| bell.ring());
        }
    }

    /// Before a program's thread looks at its rings for the last time and sleeps.
    pub fn sleeper(&'static self) -> Option<Sleeper> {
        self.port.get().inspect(|port| _ = port.bound.arm());
        let mut sleepers = self.sleepers.lock();
        let bell = sleepers.1.pop().or_else(|| bell().map(Arc::new))?;
        sleepers.0.push(bell.clone());
        drop(sleepers);
        self.progress();
        Some(Sleeper(self, bell))
    }

    /// Makes progress until `done`, or for [`RETURN_WAIT`].
    pub fn await_until(&'static self, done: impl Fn() -> bool) -> bool {
        let (deadline, mut spin) = (now() + RETURN_WAIT, { Patience::NEW }.spin(None));
        while !done() && now() < deadline {
            match spin.as_mut().map(|spin| (spin.turn(), spin)) {
                Some((Turn::Look, _)) => self.attend(1),
                Some((Turn::Pause, spin)) => {
                    spin.give_way();
                    self.attend(1);
                }
                _ => {
                    let sleeper = self.sleeper();
                    let fds = sleeper.iter().flat_map(Sleeper::descriptors);
                    if !done() {
                        await_any(fds, Some(TICK));
                    }
                }
            }
        }
        done()
    }

    fn run(&self, options: &Options) {
        let port = Port::open(options).ok().map(|port| self.port.get_or_init(|| port));
        let mut next_check = now();
        loop {
            self.bell.silence();
            let arrivals = std::mem::take(&mut *self.arrivals.lock());
            for link in arrivals {
                match port.map(|port| port.fit(&link)) {
                    Some(Ok(fittings)) => {
                        link.fit(fittings);
                        let mut books = self.books.lock();
                        books.searches.push((link.clone(), now(), 0));
                        books.links.insert(link::number(link.addresses), link);
                    }
                    Some(Err(error)) if error.errno() == libc::EACCES => {
                        link.channel().retire(Reason::Elsewhere);
                    }
                    _ => link.channel().retire(Reason::Resources),
                }
            }
            let Some(port) = port else {
                await_any([self.bell.as_fd()].into_iter(), None);
                continue;
            };
            // While the program polls, arming would only make each message wake two more threads.
            let attended = self.attended.swap(false, Relaxed);
            let watches = !attended && port.bound.arm().is_ok();
            self.progress();
            let checks = now() >= next_check;
            if checks {
                next_check = now() + NEGLECT;
            }
            let busy = self.search(port) | self.tend(checks) | attended;
            self.parked.store(true, SeqCst);
            let idle = !self.moved.swap(false, SeqCst) && !busy;
            self.parked.store(idle, SeqCst);
            let fds = watches.then(|| port.bound.as_fd()).into_iter().chain([self.bell.as_fd()]);
            await_any(fds, (!idle).then_some(TICK));
        }
    }

    /// Looks for far ends. True if some are still to be looked for.
    fn search(&self, port: &Port) -> bool {
        let mut searches = std::mem::take(&mut self.books.lock().searches);
        searches.retain_mut(|(link, when, tries)| {
            if now() >= *when {
                *tries += 1;
                match RETRIES.get(*tries).filter(|_| !link.has_called() && !port.call(link)) {
                    Some(pause) => *when = now() + *pause,
                    None => return false,
                }
            }
            true
        });
        let mut books = self.books.lock();
        books.searches.append(&mut searches);
        !books.searches.is_empty()
    }

    /// Does what each link needs. True if any will need more soon.
    fn tend(&self, checks: bool) -> bool {
        let links: Vec<_> = self.books.lock().links.values().cloned().collect();
        let mut busy = false;
        for link in links {
            drop(link.take_claim());
            link.report(true);
            busy |= link.check_reader(checks);
            if link.dismissed.swap(false, SeqCst) {
                let connection = link.connection.get().and_then(Weak::upgrade);
                if let Some(connection) = connection.as_ref().filter(|_| link.is_torn()) {
                    let socket = connection.socket(connection.fd.load(Relaxed), 0);
                    Some(socket).filter(|it| it.is_same()).iter_mut().for_each(Wire::abort);
                }
                match connection.is_none_or(|it| it.flush(it.fd.load(Relaxed))) {
                    true => link.tell(Note::Left),
                    false => link.dismissed.store(true, SeqCst),
                }
                busy = true;
            }
            match link.condition() {
                (false, true) => {
                    let (mut books, number) = (self.books.lock(), link::number(link.addresses));
                    if books.links.get(&number).is_some_and(|it| Arc::ptr_eq(it, &link)) {
                        books.links.remove(&number);
                    }
                    if let Some(caller) = link.take_caller() {
                        books.callers.remove(&caller.number());
                        caller.hang_up();
                    }
                }
                (posted, _) => busy |= posted,
            }
        }
        busy
    }
}

fn await_any<'a>(fds: impl Iterator<Item = BorrowedFd<'a>>, time: Option<Duration>) {
    let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    let _ = poll(&mut fds, time.and_then(|time| time.try_into().ok()).as_ref());
}

impl Books {
    fn follow(&mut self, port: &Port, event: Event) {
        let caller = match event {
            Event::Message(caller, completion) => {
                let possible = self.hear(port, &caller, &completion);
                let _ = port.post_receive(completion.id as usize);
                if possible {
                    return;
                }
                caller
            }
            Event::Closed(caller) | Event::Large(caller, _) => caller,
            _ => return,
        };
        caller.hang_up();
        self.callers.remove(&caller.number()).inspect(|link| link.fall_silent());
    }

    /// False if the caller is to be hung up on.
    fn hear(&mut self, port: &Port, caller: &Caller, completion: &Completion) -> bool {
        let heard = if completion.opcode == Opcode::Receive {
            let mut bytes = [0; Note::LEN];
            port.memory.read(completion.id as usize * RECEIVE_SIZE, &mut bytes);
            let note = Note::decode(&bytes).filter(|_| completion.len as usize == Note::LEN);
            let Some(note) = note else { return false };
            Ok(note)
        } else {
            Err(completion.immediate)
        };
        if let Some(link) = self.callers.get(&caller.number()) {
            return link.hear(heard);
        }
        let Ok(Note::Offer { connection, token, echo, key }) = heard else { return false };
        let Some(link) = self.links.get(&connection) else { return false };
        if link.offered(caller, token, echo, key) {
            self.callers.insert(caller.number(), link.clone());
        }
        if !link.has_called()
            && !self.searches.iter().any(|it| Arc::ptr_eq(&it.0, link) && it.2 == 0)
        {
            self.searches.push((link.clone(), now(), 0));
        }
        true
    }
}
