//! Carries out a [`World`]'s actions on a fabric.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cordage_fabric::{Completion, Device, EventQueue};
use rustix::event::{PollFd, PollFlags};

use super::{Pace, log, random_word, wait};
use crate::fabric::{Address, Card, Dialler, Line};
use crate::protocol::Request;
use crate::world::{Action, End, LinkId, World};

/// The host of each store that is not on this one.
pub(super) type Hosts = Rc<RefCell<BTreeMap<String, String>>>;

#[derive(Default)]
struct Link {
    /// Once it has been dialled.
    line: Option<Line>,
    unsent: VecDeque<Request>,
}

pub(super) struct Driver {
    pub world: Rc<World>,
    pub hosts: Hosts,
    /// What the world's log lines start with. Without it they are dropped.
    pub label: Option<String>,
    links: BTreeMap<LinkId, Link>,
    dialler: Arc<Dialler>,
    /// Finding a store may wait for its host, so a thread does it.
    dialled: Arc<EventQueue<(LinkId, Result<Line>)>>,
    dialling: usize,
    completions: Vec<Completion>,
    start: Instant,
}

impl Driver {
    pub fn new(device: &Device, stores: &[Address], timeout: Duration) -> Result<Self> {
        for (index, store) in stores.iter().enumerate() {
            ensure!(
                stores[..index].iter().all(|other| other.name != store.name),
                "store {} is named twice",
                store.name
            );
        }
        let hosts = stores.iter().map(|store| (store.name.clone(), store.host.clone()));
        Ok(Self {
            world: World::new(random_word()?, timeout),
            hosts: Rc::new(RefCell::new(hosts.collect())),
            label: None,
            links: BTreeMap::new(),
            dialler: Arc::new(Dialler::new(device)?),
            dialled: Arc::new(EventQueue::new()?),
            dialling: 0,
            completions: Vec::new(),
            start: Instant::now(),
        })
    }

    /// Brings in what has arrived, runs the tasks and sends what they ask. Says whether anything moved.
    pub fn turn(&mut self) -> Result<bool> {
        ensure!(!self.dialler.device().has_failed(), "the fabric's daemon has ended");
        if self.dialling > 0 {
            // Dialling has a timeout of its own.
            let undialled = self.links.iter().filter(|(_, link)| link.line.is_none());
            undialled.for_each(|(&id, _)| self.world.excuse(id, self.start.elapsed()));
        }
        let mut worked = self.receive()?;
        worked |= self.world.run(self.start.elapsed());
        while let Some(action) = self.world.next_action() {
            self.act(action);
        }
        for (&id, Link { line, unsent }) in &mut self.links {
            let Some(line) = line else { continue };
            while let Some(request) = line.has_room().then(|| unsent.pop_front()).flatten() {
                line.put(&request);
            }
            if let Err(error) = line.flush() {
                self.world.end(id, End::Broken(format!("{error:#}")));
                worked = true;
            }
        }
        Ok(worked)
    }

    fn receive(&mut self) -> Result<bool> {
        let end = |id, error: anyhow::Error| self.world.end(id, End::Broken(format!("{error:#}")));
        for (id, dialled) in
            if self.dialling > 0 { self.dialled.remove(|_| true) } else { Vec::new() }
        {
            self.dialling -= 1;
            match (self.links.get_mut(&id), dialled) {
                (Some(link), Ok(line)) => link.line = Some(line),
                (_, Err(error)) => end(id, error),
                (None, Ok(_)) => {}
            }
        }
        let count = self
            .dialler
            .completions
            .poll_with(256, |completion| self.completions.push(*completion))?;
        let now = if count > 0 { self.start.elapsed() } else { Duration::ZERO };
        for completion in self.completions.drain(..) {
            let id = completion.id;
            let Some(line) = self.links.get_mut(&id).and_then(|link| link.line.as_mut()) else {
                continue;
            };
            let mut take_in = || {
                line.complete(&completion)?;
                while let Some(reply) = line.take()? {
                    self.world.deliver(id, reply, now);
                }
                Ok(())
            };
            take_in().unwrap_or_else(|error| end(id, error));
        }
        Ok(count > 0)
    }

    fn act(&mut self, action: Action) {
        match action {
            Action::Dial(id, store) => {
                let host = self.hosts.borrow().get(&store).cloned().unwrap_or_default();
                let (dialler, dialled, timeout) =
                    (self.dialler.clone(), self.dialled.clone(), self.world.timeout);
                let dial = move || {
                    let card = Card::of_store(dialler.device(), &host, &store, timeout);
                    dialled.push((id, card.and_then(|card| dialler.dial(&host, card.port, id))));
                };
                self.links.insert(id, Link::default());
                self.dialling += 1;
                if let Err(error) = std::thread::Builder::new().name("dial".into()).spawn(dial) {
                    self.dialled.push((id, Err(error.into())));
                }
            }
            Action::Send(id, request) => {
                _ = self.links.get_mut(&id).map(|link| link.unsent.push_back(request))
            }
            Action::HangUp(id) => _ = self.links.remove(&id),
            Action::Log(line) => {
                _ = self.label.as_ref().inspect(|label| log(format_args!("{label}: {line}")))
            }
        }
    }

    pub fn arm(&self) -> Result<()> {
        self.dialler.arm()
    }

    /// What to wait for after [`arm`](Self::arm), and for how long.
    pub fn descriptors(&self) -> [PollFd<'_>; 2] {
        [PollFd::new(&*self.dialler, PollFlags::IN), PollFd::new(&*self.dialled, PollFlags::IN)]
    }

    pub fn timeout(&self) -> Duration {
        let deadline = self.world.deadline();
        deadline.map_or(Duration::from_secs(1), |time| time.saturating_sub(self.start.elapsed()))
    }

    /// Starts a task, whose result appears in the cell.
    pub fn start<T: 'static>(
        &self,
        task: impl Future<Output = T> + 'static,
    ) -> Rc<RefCell<Option<T>>> {
        let result = Rc::new(RefCell::new(None));
        let cell = result.clone();
        self.world.tasks.spawn(async move { _ = cell.replace(Some(task.await)) });
        result
    }

    /// Turns until a task is done.
    pub fn run<T: 'static>(&mut self, task: impl Future<Output = T> + 'static) -> Result<T> {
        let (result, mut pace) = (self.start(task), Pace::new());
        loop {
            let worked = self.turn()?;
            if let Some(result) = result.take() {
                return Ok(result);
            }
            if pace.may_sleep(worked, || self.arm())? {
                wait(&mut self.descriptors(), self.timeout())?;
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.world.tasks.clear();
    }
}
