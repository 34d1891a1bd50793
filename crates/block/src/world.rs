//! Everything outside a server's logic: time, chance, the log and the links to stores.
//!
//! The logic leaves [`Action`]s here. Whoever drives it, the fabric or the simulation, carries them out
//! and brings back the replies.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::blocks::{Blocks, Span, Sum};
use crate::protocol::{Holding, Reply, Request, Survey};
use crate::tasks::{Signal, Tasks};

/// How often timers are looked at, and stores that are away are tried.
pub(crate) const TICK: Duration = Duration::from_millis(100);

pub(crate) type LinkId = u64;

pub(crate) enum Action {
    /// Make a link to the store with this name. Requests may follow at once.
    Dial(LinkId, String),
    Send(LinkId, Request),
    HangUp(LinkId),
    Log(String),
}

/// Why a link ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum End {
    Fenced,
    Refused(String),
    Broken(String),
}

impl std::fmt::Display for End {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Fenced => f.write_str("another server has taken the volume over"),
            Self::Refused(why) | Self::Broken(why) => f.write_str(why),
        }
    }
}

impl std::error::Error for End {}

#[derive(Default)]
struct Call {
    reply: Cell<Option<Reply>>,
    waiting: Cell<Option<Waker>>,
}

#[derive(Default)]
struct Line {
    calls: RefCell<VecDeque<Rc<Call>>>,
    /// Since when a reply has been awaited.
    silent_since: Cell<Duration>,
    end: RefCell<Option<End>>,
}

pub(crate) struct World {
    pub tasks: Tasks,
    /// How long a store may owe a reply.
    pub timeout: Duration,
    /// Raised when a link ends.
    pub ends: Signal,
    lines: RefCell<BTreeMap<LinkId, Rc<Line>>>,
    dialled: Cell<LinkId>,
    actions: RefCell<VecDeque<Action>>,
    chance: Cell<u64>,
}

impl World {
    pub fn new(seed: u64, timeout: Duration) -> Rc<Self> {
        Rc::new(Self {
            tasks: Tasks::default(),
            timeout,
            ends: Signal::default(),
            lines: RefCell::default(),
            dialled: Cell::new(0),
            actions: RefCell::default(),
            chance: Cell::new(seed),
        })
    }

    pub fn random(&self) -> u64 {
        self.chance.set(xxhash_rust::xxh3::xxh3_64(&self.chance.get().to_le_bytes()));
        self.chance.get()
    }

    pub fn log(&self, line: String) {
        self.act(Action::Log(line));
    }

    pub fn dial(self: &Rc<Self>, store: &str) -> Rc<Link> {
        let (id, line) = (self.dialled.replace(self.dialled.get() + 1), Rc::<Line>::default());
        self.lines.borrow_mut().insert(id, line.clone());
        self.act(Action::Dial(id, store.into()));
        Rc::new(Link { world: self.clone(), id, line })
    }

    fn act(&self, action: Action) {
        self.actions.borrow_mut().push_back(action);
    }

    pub fn next_action(&self) -> Option<Action> {
        self.actions.borrow_mut().pop_front()
    }

    /// Gives up on silent stores, runs the tasks, and says whether any ran.
    pub fn run(&self, now: Duration) -> bool {
        while let Some((_, id)) = self.first_timeout().filter(|(time, _)| *time <= now) {
            self.end(id, End::Broken(format!("it has not answered for {:?}", self.timeout)));
        }
        self.tasks.run(now)
    }

    fn first_timeout(&self) -> Option<(Duration, LinkId)> {
        let lines = self.lines.borrow();
        let busy = lines.iter().filter(|(_, line)| !line.calls.borrow().is_empty());
        busy.map(|(id, line)| (line.silent_since.get() + self.timeout, *id)).min()
    }

    /// When [`run`](Self::run) is due if nothing arrives.
    pub fn deadline(&self) -> Option<Duration> {
        self.tasks.deadline().into_iter().chain(self.first_timeout().map(|(time, _)| time)).min()
    }

    /// Starts a link's timeout afresh, since the delay so far was not its store's.
    pub fn excuse(&self, id: LinkId, now: Duration) {
        self.lines.borrow().get(&id).inspect(|line| line.silent_since.set(now));
    }

    pub fn deliver(&self, id: LinkId, reply: Reply, now: Duration) {
        let Some(line) = self.lines.borrow().get(&id).cloned() else { return };
        line.silent_since.set(now);
        let reply = match reply {
            Reply::Fenced => return self.end(id, End::Fenced),
            Reply::Refused(why) => {
                return self.end(id, End::Refused(why.replace(char::is_control, " ")));
            }
            reply => reply,
        };
        let Some(call) = line.calls.borrow_mut().pop_front() else {
            return self.end(id, End::Broken("it replied unasked".into()));
        };
        call.reply.set(Some(reply));
        call.waiting.take().into_iter().for_each(Waker::wake);
    }

    pub fn end(&self, id: LinkId, end: End) {
        let Some(line) = self.lines.borrow_mut().remove(&id) else { return };
        line.end.replace(Some(end));
        line.calls.take().iter().filter_map(|call| call.waiting.take()).for_each(Waker::wake);
        self.act(Action::HangUp(id));
        self.ends.raise();
    }
}

/// A link to a store. Any failure ends it, and so does dropping it.
///
/// A request is sent when its method is called, not when its reply is awaited.
pub(crate) struct Link {
    world: Rc<World>,
    id: LinkId,
    line: Rc<Line>,
}

impl Link {
    pub fn end(&self) -> Option<End> {
        self.line.end.borrow().clone()
    }

    pub fn hang_up(&self, why: &str) {
        self.world.end(self.id, End::Broken(why.into()));
    }

    pub fn outstanding(&self) -> usize {
        self.line.calls.borrow().len()
    }

    fn call<T, P: FnOnce(Reply) -> Option<T>>(
        self: &Rc<Self>,
        request: Request,
        pick: P,
    ) -> impl Future<Output = Result<T, End>> + use<T, P> {
        let (link, call) = (self.clone(), Rc::<Call>::default());
        if self.end().is_none() {
            if self.outstanding() == 0 {
                self.line.silent_since.set(self.world.tasks.now());
            }
            self.line.calls.borrow_mut().push_back(call.clone());
            self.world.act(Action::Send(self.id, request));
        }
        async move {
            let reply = poll_fn(|context| {
                let outcome = call.reply.take().map(Ok).or_else(|| link.end().map(Err));
                call.waiting.set(outcome.is_none().then(|| context.waker().clone()));
                outcome.map_or(Poll::Pending, Poll::Ready)
            });
            pick(reply.await?).ok_or_else(|| {
                link.hang_up("its reply does not fit the request");
                link.end().expect("it has just ended")
            })
        }
    }

    /// A request whose reply says nothing but that it is done.
    pub fn order(
        self: &Rc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<(), End>> + use<> {
        self.call(request, |reply| matches!(reply, Reply::Done).then_some(()))
    }

    pub fn survey(self: &Rc<Self>) -> impl Future<Output = Result<Survey, End>> + use<> {
        let is_sound =
            |survey: &Survey| survey.volumes.iter().all(|one| one.record.check().is_ok());
        self.call(Request::Survey, move |reply| match reply {
            Reply::Survey(survey) if is_sound(&survey) => Some(survey),
            _ => None,
        })
    }

    pub fn claim(
        self: &Rc<Self>,
        request: Request,
    ) -> impl Future<Output = Result<Holding, End>> + use<> {
        self.call(request, |reply| if let Reply::Claimed(held) = reply { Some(held) } else { None })
    }

    pub fn read(self: &Rc<Self>, span: Span) -> impl Future<Output = Result<Blocks, End>> + use<> {
        self.call(Request::Read(span), move |reply| match reply {
            Reply::Blocks(blocks) if blocks.len() == span.len() => Some(blocks),
            _ => None,
        })
    }

    /// A request for `count` checksums or digests.
    pub fn sums(
        self: &Rc<Self>,
        request: Request,
        count: usize,
    ) -> impl Future<Output = Result<Vec<Sum>, End>> + use<> {
        self.call(request, move |reply| match reply {
            Reply::Sums(sums) if sums.len() == count => Some(sums),
            _ => None,
        })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.hang_up("the link is no longer needed");
    }
}

/// Waits for every reply, and gives the first failure.
pub(crate) async fn all<T>(
    calls: impl IntoIterator<Item = impl Future<Output = Result<T, End>>>,
) -> Result<Vec<T>, End> {
    let (calls, mut outcomes): (Vec<_>, _) = (calls.into_iter().collect(), Vec::new());
    for call in calls {
        outcomes.push(call.await);
    }
    outcomes.into_iter().collect()
}
