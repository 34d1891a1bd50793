//! Honest traffic, every byte of which is checked.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::JoinHandle;
use std::time::Duration;

use cordage_fabric::{
    Access, Address, Attributes, CompletionQueue, CompletionQueueOptions, Device, Mask, Operation,
    QueuePair, QueuePairOptions, Region, SendRequest, Service, State, Status,
};
use cordage_link::ports::DEFAULT_LID as LID;
use cordage_testkit::wait_until;

/// A flow's messages in flight are this many at most, and this large together unless they are two.
const DEPTH: usize = 100;
const IN_FLIGHT: usize = 256 << 10;

/// Timeouts: 67 ms, which is usual, and 17 s, with which a starved peer causes no retransmission.
const HASTY: u8 = 14;
const PATIENT: u8 = 22;

/// A reliable queue pair, with memory that is open to its peer.
pub struct End {
    pub pair: QueuePair,
    pub memory: Region,
    queue: CompletionQueue,
}

impl End {
    pub fn new(device: &Device, len: usize) -> Self {
        let domain = device.protection_domain().unwrap();
        let queue = device.completion_queue(&CompletionQueueOptions::new(255)).unwrap();
        let pair = domain.queue_pair(&QueuePairOptions::new(Service::Rc, &queue)).unwrap();
        let memory = domain.register(len, Access::LOCAL_WRITE | Access::REMOTE).unwrap();
        Self { pair, memory, queue }
    }

    pub fn connected(from: &Device, to: &Device, len: usize) -> (Self, Self) {
        Self::connected_with(HASTY, from, to, len)
    }

    fn connected_with(timeout: u8, from: &Device, to: &Device, len: usize) -> (Self, Self) {
        let (near, far) = (Self::new(from, len), Self::new(to, len));
        far.pair.connect(LID, near.pair.number()).unwrap();
        let mut set = Attributes::default();
        (set.port, set.address, set.peer_qp) = (1, Address::to(LID), far.pair.number());
        (set.timeout, set.retries, set.max_reads) = (timeout, 7, 16);
        let path = Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN;
        let retries = Mask::TIMEOUT | Mask::RETRIES | Mask::RNR_RETRIES;
        for (state, mask) in [
            (State::Init, Mask::PKEY_INDEX | Mask::PORT | Mask::ACCESS),
            (State::Rtr, path | Mask::MAX_PEER_READS | Mask::RNR_TIMER),
            (State::Rts, retries | Mask::MAX_READS | Mask::SEND_PSN),
        ] {
            set.state = state;
            near.pair.modify(&set, mask | Mask::STATE).unwrap();
        }
        (near, far)
    }

    pub fn bytes(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.memory.read(range.start, &mut bytes);
        bytes
    }

    pub fn post(&self, operation: Operation, range: Range<usize>) {
        self.pair.post_send(&SendRequest::new(0, operation, &[self.memory.piece(range)])).unwrap();
    }

    pub fn poll(&self) -> Option<Status> {
        self.queue.poll().unwrap().map(|completion| completion.status)
    }

    #[track_caller]
    pub fn next(&self) -> Status {
        let mut status = None;
        wait_until("a request completes", || {
            status = self.poll();
            status.is_some()
        });
        status.unwrap()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Send,
    Write,
    Read,
}

#[derive(Default)]
struct Progress {
    completed: AtomicU64,
    /// Post no more, and end when all has completed.
    finishing: AtomicBool,
    abandoned: AtomicBool,
}

/// A thread that keeps a connection full of messages.
pub struct Flow {
    progress: Arc<Progress>,
    thread: Option<JoinHandle<Status>>,
}

impl Flow {
    pub fn start(from: &Device, to: &Device, verb: Verb, len: usize) -> Self {
        Self::with_timeout(PATIENT, from, to, verb, len)
    }

    /// One whose retries are over in about half a second.
    pub fn hasty(from: &Device, to: &Device, verb: Verb, len: usize) -> Self {
        Self::with_timeout(HASTY, from, to, verb, len)
    }

    fn with_timeout(timeout: u8, from: &Device, to: &Device, verb: Verb, len: usize) -> Self {
        let depth = (IN_FLIGHT / len).clamp(2, DEPTH);
        let (ends, progress) =
            (End::connected_with(timeout, from, to, depth * len), Arc::<Progress>::default());
        let shared = progress.clone();
        let thread = std::thread::spawn(move || stream(ends, verb, len, depth, &shared));
        Self { progress, thread: Some(thread) }
    }

    pub fn completed(&self) -> u64 {
        self.progress.completed.load(SeqCst)
    }

    fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits until `count` more messages have completed.
    #[track_caller]
    pub fn advance(&self, count: u64) {
        let goal = self.completed() + count;
        wait_until("the flow advances", || self.completed() >= goal || self.has_ended());
        assert!(self.completed() >= goal, "the flow has failed");
    }

    /// Waits for the flow to end, and returns the status that ended it.
    #[track_caller]
    pub fn end(&mut self) -> Status {
        wait_until("the flow ends", || self.has_ended());
        self.thread.take().unwrap().join().unwrap()
    }

    /// Lets what is in flight complete, and returns how many messages there were. None may have failed.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        self.progress.finishing.store(true, SeqCst);
        assert_eq!(self.end(), Status::Success);
        self.completed()
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.progress.abandoned.store(true, SeqCst);
        let outcome = self.thread.take().map(JoinHandle::join);
        assert!(std::thread::panicking() || !matches!(outcome, Some(Err(_))), "the flow panicked");
    }
}

fn stream(
    (near, far): (End, End),
    verb: Verb,
    len: usize,
    depth: usize,
    progress: &Progress,
) -> Status {
    // A prime above the depth, so that no message looks like the last one in its place.
    const KINDS: usize = 251;
    let pattern: Vec<u8> = (0..len + KINDS).map(|at| (at * 31 + at / KINDS) as u8).collect();
    let content = |number: usize| &pattern[number % KINDS..][..len];
    let place = |number: usize| number % depth * len..(number % depth + 1) * len;
    let (source, sink) = if verb == Verb::Read { (&far, &near) } else { (&near, &far) };
    let (mut posted, mut completed) = (0, 0);
    while !progress.abandoned.load(SeqCst) {
        while posted < completed + depth && !progress.finishing.load(SeqCst) {
            source.memory.write(place(posted).start, content(posted));
            let remote = far.memory.remote(place(posted).start);
            let operation = match verb {
                Verb::Write => Operation::Write(remote),
                Verb::Read => Operation::Read(remote),
                Verb::Send => {
                    far.pair.post_receive(0, &[far.memory.piece(place(posted))]).unwrap();
                    Operation::Send
                }
            };
            near.post(operation, place(posted));
            posted += 1;
        }
        if posted == completed {
            break;
        }
        std::thread::sleep(Duration::from_millis(2));
        while let Some(status) = near.poll() {
            if status != Status::Success {
                return status;
            }
            if verb == Verb::Send {
                assert_eq!(far.next(), Status::Success);
            }
            assert!(
                sink.bytes(place(completed)) == content(completed),
                "message {completed} differs"
            );
            completed += 1;
            progress.completed.fetch_add(1, SeqCst);
        }
    }
    Status::Success
}
