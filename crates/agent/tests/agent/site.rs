//! A protocol for the tests, and a host that listens.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use cordage_agent::*;
use cordage_fabric::{Device, Options};
use tempfile::TempDir;

pub const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

/// Resources are numbers, and a decision names one of them.
pub struct Numbers;

impl Protocol for Numbers {
    const NAME: &'static str = "numbers/1";
    type State = u64;
    type Message = String;
    type Decision = u64;
    type Reply = u64;
}

/// Asks once for each version of each resource.
#[derive(Default)]
pub struct Each(Vec<(QueueId, Stamp)>);

impl Policy<Numbers> for Each {
    fn observe(&mut self, event: Event<Numbers>) {
        if let Event::Published { queue, stamp, .. } = event {
            self.0.push((queue, stamp));
        }
    }

    fn decide(&mut self, agent: &mut Agent<Numbers>) -> Result<Option<Instant>> {
        for (queue, stamp) in self.0.drain(..) {
            agent.create(queue, &[stamp], &stamp.resource)?;
            agent.commit(queue, Wake::No)?;
        }
        Ok(None)
    }
}

pub struct Site {
    pub host: Host<Numbers>,
    pub address: SocketAddr,
    pub directory: TempDir,
}

impl Site {
    /// A site whose watchdog never fires, unless `change` says so.
    pub fn new(change: impl FnOnce(&mut HostOptions)) -> Self {
        let mut options = HostOptions::default();
        options.watchdog = Duration::from_secs(3600);
        change(&mut options);
        let host = Host::new(&options, || Ok(Each::default())).unwrap();
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let device = Device::open(&Options::in_directory(directory.path())).unwrap();
        let address = host.listen(&device, ([127, 0, 0, 1], 0).into()).unwrap();
        Self { host, address, directory }
    }

    pub fn device(&self) -> Device {
        Device::open(&Options::in_directory(self.directory.path())).unwrap()
    }

    /// An agent, and the stamps that it was greeted with.
    pub fn agent(&self) -> (Agent<Numbers>, Vec<Stamp>) {
        let mut agent = Agent::connect(&self.device(), self.address, "").unwrap();
        let mut stamps = Vec::new();
        loop {
            match next(&mut agent).unwrap() {
                Event::Published { stamp, .. } => stamps.push(stamp),
                Event::Synced => return (agent, stamps),
                _ => {}
            }
        }
    }

    pub fn dismissal(&self) -> Dismissal {
        cordage_testkit::wait_until("an agent is dismissed", || self.host.status().dismissals > 0);
        self.host.status().last_dismissal.unwrap()
    }
}

pub fn next(agent: &mut Agent<Numbers>) -> Result<Event<Numbers>> {
    loop {
        assert!(agent.wait(PATIENCE)?);
        if let Some(event) = agent.poll()? {
            return Ok(event);
        }
    }
}

pub fn take(queue: &Queue<Numbers>) -> Transaction<Numbers> {
    loop {
        assert!(queue.wait(PATIENCE));
        if let Some(transaction) = queue.lock().poll() {
            return transaction;
        }
    }
}
