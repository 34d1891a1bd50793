//! An endpoint with one of everything.

use std::time::{Duration, Instant};

use cordage_fabric::status::Snapshot;
use cordage_fabric::*;
use tempfile::TempDir;

pub const EVERYTHING: Access = Access::LOCAL_WRITE.union(Access::REMOTE).union(Access::BIND);
pub const LID: u16 = Port::EMBEDDED.lid;

/// Polls `ready` until it gives something.
#[track_caller]
pub fn until<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::yield_now();
    }
}

pub struct Net(pub TempDir);

impl Net {
    pub fn new() -> Self {
        Self(tempfile::tempdir_in("/dev/shm").unwrap())
    }

    pub fn options(&self) -> Options {
        Options::in_directory(self.0.path())
    }

    pub fn node(&self) -> Node {
        let device = Device::open(&self.options()).unwrap();
        let domain = device.protection_domain().unwrap();
        let queue = device.completion_queue(&CompletionQueueOptions::new(4095)).unwrap();
        let memory = domain.register(4 << 20, EVERYTHING).unwrap();
        Node { device, domain, queue, memory }
    }

    pub fn snapshot(&self) -> Snapshot {
        Fabric::open(&self.options()).unwrap().snapshot().unwrap()
    }

    pub fn dedicated_links(&self) -> usize {
        let endpoints = self.snapshot().endpoints;
        endpoints.iter().flat_map(|endpoint| &endpoint.links).filter(|link| link.dedicated).count()
    }
}

pub struct Node {
    pub device: Device,
    pub domain: ProtectionDomain,
    pub queue: CompletionQueue,
    pub memory: Region,
}

impl Node {
    pub fn pair(&self, service: Service) -> QueuePair {
        self.domain.queue_pair(&QueuePairOptions::new(service, &self.queue)).unwrap()
    }

    pub fn connect(&self, other: &Self) -> (QueuePair, QueuePair) {
        let (mine, theirs) = (self.pair(Service::Rc), other.pair(Service::Rc));
        mine.connect(LID, theirs.number()).unwrap();
        theirs.connect(LID, mine.number()).unwrap();
        (mine, theirs)
    }

    #[track_caller]
    pub fn next(&self) -> Completion {
        until("a completion", || self.queue.poll().unwrap())
    }

    /// Posts a request on the first `len` bytes of the node's memory, and waits for its status.
    #[track_caller]
    pub fn run(&self, pair: &QueuePair, operation: Operation, len: usize) -> Status {
        pair.post_send(&SendRequest::new(0, operation, &[self.memory.piece(0..len)])).unwrap();
        self.next().status
    }

    pub fn bytes(&self, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory.read(offset, &mut bytes);
        bytes
    }
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| (at * 31 + at / 251 + seed) as u8).collect()
}
