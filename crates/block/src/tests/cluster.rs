//! Stores and servers, joined by simulated links.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::disk::Disk;
use crate::export::Export;
use crate::image::Kind;
use crate::protocol::{Reply, Request};
use crate::report::CacheMode;
use crate::store::{Session, Store};
use crate::volume::open::Plan;
use crate::world::{Action, End, LinkId, World};

const STORE_SIZE: u64 = 3 << 20;
const TIMEOUT: Duration = Duration::from_secs(1);

pub type Slot<T> = Rc<RefCell<Option<T>>>;

pub struct Node {
    pub name: String,
    pub disk: Disk,
    pub store: Option<Store>,
    /// The servers that cannot reach it.
    pub cut_off: Vec<usize>,
    /// How many volumes have been made on it.
    pub creations: usize,
}

pub struct Server {
    pub world: Rc<World>,
    pub opened: Slot<anyhow::Result<Rc<Export>>>,
}

impl Drop for Server {
    fn drop(&mut self) {
        self.world.tasks.clear();
    }
}

struct Wire {
    node: usize,
    /// Until the store dies.
    session: Option<Session>,
    requests: VecDeque<Request>,
    replies: VecDeque<Reply>,
    /// What the server had sent may still arrive.
    hung_up: bool,
}

pub struct Cluster {
    pub random: SmallRng,
    pub nodes: Vec<Node>,
    pub servers: BTreeMap<usize, Server>,
    pub log: Vec<String>,
    pub now: Duration,
    wires: BTreeMap<(usize, LinkId), Wire>,
    started: usize,
}

impl Cluster {
    /// The stores are called a, b, c and so on.
    pub fn new(seed: u64, stores: usize) -> Self {
        let node = |index: usize| {
            let name = char::from(b'a' + index as u8).to_string();
            Node {
                disk: Disk::new(Kind::Store, &name, STORE_SIZE),
                name,
                store: None,
                cut_off: vec![],
                creations: 0,
            }
        };
        let mut cluster = Self {
            random: SmallRng::seed_from_u64(seed),
            nodes: (0..stores).map(node).collect(),
            servers: BTreeMap::new(),
            log: Vec::new(),
            now: Duration::ZERO,
            wires: BTreeMap::new(),
            started: 0,
        };
        (0..stores).for_each(|node| cluster.start_store(node));
        cluster
    }

    pub fn plan(&self, stores: usize, (size, stripes, replicas): (u64, u8, u8)) -> Plan {
        Plan {
            volume: "v".into(),
            stores: self.nodes[..stores].iter().map(|node| node.name.clone()).collect(),
            size: Some(size),
            stripes: Some(stripes),
            replicas: Some(replicas),
            patience: 3 * TIMEOUT,
            ..Plan::default()
        }
    }

    pub fn note(&mut self, line: String) {
        self.log.push(format!("{:?} {line}", self.now));
    }

    pub fn start_store(&mut self, node: usize) {
        let Node { name, disk, store, .. } = &mut self.nodes[node];
        if store.is_none() {
            match disk.open(Kind::Store, name) {
                Ok(image) => *store = Some(Store::new(image)),
                Err(error) => assert!(disk.is_blown(), "{error:#}"),
            }
        }
    }

    pub fn kill_store(&mut self, node: usize, lose_power: bool) {
        self.note(format!("store {node} dies; power lost: {lose_power}"));
        self.nodes[node].store = None;
        if lose_power {
            self.nodes[node].disk.lose_power(&mut self.random);
        }
        self.wires
            .values_mut()
            .filter(|wire| wire.node == node)
            .for_each(|wire| wire.session = None);
    }

    /// Gives a store a new, empty disk.
    pub fn wipe(&mut self, node: usize) {
        self.kill_store(node, false);
        self.nodes[node].disk = Disk::new(Kind::Store, &self.nodes[node].name, STORE_SIZE);
    }

    pub fn start_server(&mut self, plan: Plan, cache: Option<(&Disk, CacheMode, u8)>) -> usize {
        self.started += 1;
        self.note(format!("server {} starts without {:?}", self.started, plan.without));
        let cache = cache.map(|(disk, mode, threshold)| {
            disk.set_fuse(None);
            (disk.open(Kind::Cache, "v").unwrap(), (mode, threshold))
        });
        let world = World::new(self.random.random(), TIMEOUT);
        world.run(self.now);
        let opened = spawn(&world, {
            let world = world.clone();
            async move { Export::open(&world, plan, cache).await }
        });
        self.servers.insert(self.started, Server { world, opened });
        self.started
    }

    pub fn kill_server(&mut self, server: usize) {
        self.note(format!("server {server} dies"));
        self.servers.remove(&server);
        for (_, wire) in self.wires.range_mut((server, 0)..(server + 1, 0)) {
            wire.requests.truncate(self.random.random_range(0..=wire.requests.len()));
            wire.hung_up = true;
        }
    }

    pub fn export(&self, server: usize) -> Option<Rc<Export>> {
        self.servers.get(&server)?.opened.borrow().as_ref()?.as_ref().ok().cloned()
    }

    fn run_servers(&mut self) {
        for (&server, Server { world, .. }) in &self.servers {
            world.run(self.now);
            while let Some(action) = world.next_action() {
                match action {
                    Action::Dial(id, name) => {
                        let Some(node) = self.nodes.iter().position(|node| node.name == name)
                        else {
                            world.end(id, End::Broken("there is no such store".into()));
                            continue;
                        };
                        let session = self.nodes[node].store.as_mut().map(|store| store.open(""));
                        let (requests, replies) = Default::default();
                        self.wires.insert(
                            (server, id),
                            Wire { node, session, requests, replies, hung_up: false },
                        );
                    }
                    Action::Send(id, request) => {
                        _ = self
                            .wires
                            .get_mut(&(server, id))
                            .map(|wire| wire.requests.push_back(request))
                    }
                    Action::HangUp(id) => {
                        _ = self.wires.get_mut(&(server, id)).map(|wire| wire.hung_up = true)
                    }
                    Action::Log(line) => {
                        self.log.push(format!("{:?} server {server}: {line}", self.now))
                    }
                }
            }
        }
    }

    /// Runs the servers, and moves a few messages on one link. With none to move, time passes. Returns a
    /// store whose disk has failed, and whose process is therefore to be killed.
    pub fn step(&mut self) -> Option<usize> {
        self.run_servers();
        let is_busy = |&(&(server, _), wire): &(&(usize, LinkId), &Wire)| {
            !self.nodes[wire.node].cut_off.contains(&server)
                && (wire.session.is_none()
                    || wire.hung_up
                    || !wire.requests.is_empty()
                    || !wire.replies.is_empty())
        };
        let busy: Vec<_> = self.wires.iter().filter(is_busy).map(|(key, _)| *key).collect();
        self.now += Duration::from_micros(if busy.is_empty() { 50_000 } else { 100 });
        let key @ (server, id) = *busy.get(self.random.random_range(0..busy.len().max(1)))?;
        let (wire, world) =
            (self.wires.get_mut(&key).unwrap(), self.servers.get(&server).map(|one| &one.world));
        let (count, node) = (self.random.random_range(1..6), &mut self.nodes[wire.node]);
        if !wire.replies.is_empty() && (wire.requests.is_empty() || self.random.random()) {
            for reply in wire.replies.drain(..count.min(wire.replies.len())) {
                world.inspect(|world| world.deliver(id, reply, self.now));
            }
        } else if let Some((store, session)) = node.store.as_mut().zip(wire.session.as_mut()) {
            let requests: Vec<_> = wire.requests.drain(..count.min(wire.requests.len())).collect();
            node.creations += requests.iter().filter(|it| matches!(it, Request::Create(_))).count();
            let (mut requests, mut replies) = (requests.into_iter(), Vec::new());
            while let Some(group) = crate::store::Group::gather(|| requests.next()) {
                replies.extend(store.answer_group(session, group));
            }
            if node.disk.is_blown() {
                return Some(wire.node);
            }
            wire.replies.extend(replies);
            if wire.hung_up && wire.requests.is_empty() {
                store.close(session);
                self.wires.remove(&key);
            }
        } else {
            world.inspect(|world| world.end(id, End::Broken("the store is dead".into())));
            self.wires.remove(&key);
        }
        None
    }

    #[track_caller]
    pub fn until<T>(&mut self, what: &str, mut probe: impl FnMut(&mut Self) -> Option<T>) -> T {
        for _ in 0..50_000 {
            if let Some(found) = probe(self) {
                return found;
            }
            assert_eq!(self.step(), None);
        }
        panic!("waited in vain until {what}");
    }

    /// The replies that are on their way.
    pub fn replies(&mut self) -> impl Iterator<Item = &mut Reply> {
        self.wires.values_mut().flat_map(|wire| &mut wire.replies)
    }

    /// Lets time pass.
    pub fn idle(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.until("time has passed", |cluster| (cluster.now >= end).then_some(()));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.log[self.log.len().saturating_sub(50)..].join("\n"));
        }
    }
}

pub fn spawn<T: 'static>(world: &World, task: impl Future<Output = T> + 'static) -> Slot<T> {
    let result = Slot::default();
    let slot = result.clone();
    world.tasks.spawn(async move { _ = slot.replace(Some(task.await)) });
    result
}
