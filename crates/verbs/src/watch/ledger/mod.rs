//! The program's objects, kept in order to find the mistakes that hardware punishes only sometimes.
//!
//! Objects are known by their addresses. Whatever another thread could see the effect of is entered
//! before the call, and taken back if the call fails.

mod creation;
mod posting;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use cordage_abi::verbs::*;
use cordage_fabric::explain::names::{STATUSES, counted, list};

use super::arguments::chain;
use super::requests::{Region, Request, Requests};
use super::{Arg, Call, show, tell};
use crate::border::lock;
use cordage_ring::fork::PerProcess;

/// How many objects or requests a sentence names.
const MAX_NAMED: usize = 4;

#[derive(Default)]
struct Object {
    kind: &'static str,
    name: String,
    context: usize,
    /// The objects that it keeps from being destroyed.
    uses: Vec<usize>,
    /// A region's key or a queue pair's number.
    number: Option<Number>,
    region: Option<Region>,
    /// For a completion queue, the size that was asked for, and the completions that each queue can
    /// leave in it.
    size: u64,
    feeders: HashMap<(usize, bool), u64>,
    demand: u64,
    queues: Option<Box<Queues>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Number {
    Key(u32),
    QueuePair(u32),
}

/// Those of a queue pair, or a shared receive queue.
#[derive(Default)]
struct Queues {
    capacity: ibv_qp_cap,
    signal_all: bool,
    shared: usize,
    sends: Requests,
    receives: Requests,
    /// The requests since `ibv_wr_start`.
    batch: Vec<Request>,
    /// Why it is in the error state, and whether that has been said.
    fate: Option<String>,
    flushing: bool,
}

#[derive(Default)]
struct Ledger {
    objects: BTreeMap<usize, Object>,
    /// By context and number.
    numbered: HashMap<(usize, Number), usize>,
    serial: u64,
}

/// How to take back what was entered before a call.
#[derive(Default)]
pub struct Undo {
    removed: Vec<(usize, Object)>,
    posted: Range<u64>,
    /// What is to be said if the call succeeds.
    mistakes: Vec<String>,
}

static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();

fn ledger() -> MutexGuard<'static, Ledger> {
    lock(LEDGER.get())
}

fn address(object: Arg) -> usize {
    object.pointer().unwrap_or(0)
}

/// As in "a, b, c, d and 5 more".
fn some_of(names: impl IntoIterator<Item = String>) -> String {
    let mut names = names.into_iter();
    let mut named: Vec<_> = names.by_ref().take(MAX_NAMED).collect();
    named.extend(Some(names.count()).filter(|more| *more > 0).map(|more| format!("{more} more")));
    list(&named)
}

fn inventory<'a>(objects: impl Iterator<Item = &'a Object>) -> Option<String> {
    let mut kinds: BTreeMap<_, Vec<_>> = BTreeMap::new();
    objects.for_each(|object| kinds.entry(object.kind).or_default().push(object.name.clone()));
    let kinds = kinds.into_iter().map(|(kind, mut names)| {
        names.sort();
        format!("{} ({})", counted(names.len() as u64, kind), some_of(names))
    });
    Some(list(&kinds.collect::<Vec<_>>())).filter(|text| !text.is_empty())
}

fn destroys(name: &str) -> bool {
    ["ibv_destroy_", "ibv_dealloc_", "ibv_dereg_", "ibv_close_", "ibv_free_dm"]
        .iter()
        .any(|start| name.starts_with(start))
}

pub unsafe fn before(call: &Call<'_>) -> Undo {
    let (mut ledger, mut undo) = (ledger(), Undo::default());
    let (first, serial) = (call.arguments.first().map_or(0, |it| address(*it)), ledger.serial);
    if destroys(call.name) {
        ledger.remove(first, &mut undo);
    } else if let Some(mut queues) = ledger.objects.get_mut(&first).and_then(|it| it.queues.take())
    {
        // SAFETY: the caller's promise.
        unsafe { ledger.enter_requests(call, first, &mut queues) };
        ledger.objects.entry(first).and_modify(|object| object.queues = Some(queues));
    }
    undo.posted = serial..ledger.serial;
    undo
}

pub unsafe fn undo(call: &Call<'_>, mut undo: Undo) {
    let mut ledger = ledger();
    undo.removed.into_iter().for_each(|(address, object)| ledger.insert(address, object));
    // SAFETY: the caller's promise.
    undo.posted.start += unsafe {
        match *call.arguments {
            [_, Arg::Sends(first), Arg::BadSend(bad)] => {
                chain(first, |it| it.next).position(|it| std::ptr::eq(it, *bad))
            }
            [_, Arg::Receives(first), Arg::BadReceive(bad)] => {
                chain(first, |it| it.next).position(|it| std::ptr::eq(it, *bad))
            }
            _ => None,
        }
    }
    .unwrap_or(0) as u64;
    if let Some(queues) = call.arguments.first().and_then(|it| ledger.queues(address(*it))) {
        queues.sends.withdraw(&undo.posted);
        queues.receives.withdraw(&undo.posted);
    }
}

pub unsafe fn after(call: &Call<'_>, result: Arg, undo: Undo) {
    undo.mistakes.iter().for_each(|sentence| tell(sentence));
    let mut ledger = ledger();
    // SAFETY: the caller's promise.
    unsafe {
        match (call.name, call.arguments) {
            ("ibv_modify_qp", &[qp, Arg::QpAttributes(to), Arg::Number(mask)])
                if mask as u32 & IBV_QP_STATE != 0 =>
            {
                ledger.queues(address(qp)).into_iter().for_each(|it| it.enter((*to).qp_state));
            }
            ("ibv_resize_cq", &[cq, Arg::Number(size)]) => {
                ledger.objects.entry(address(cq)).and_modify(|cq| cq.size = size as u64);
                ledger.check_size(address(cq));
            }
            ("ibv_rereg_mr", &[Arg::Mr(mr), ..]) => {
                let (address, len) = ((*mr).addr as u64, (*mr).length as u64);
                let Some(object) = ledger.objects.get_mut(&mr.addr()) else { return };
                object.uses = vec![(*mr).pd.addr()];
                for it in
                    object.region.iter_mut().filter(|it| (it.address, it.len) != (address, len))
                {
                    (it.address, it.len, it.start) = (address, len, address);
                }
            }
            ("ibv_qp_to_qp_ex", _) => {}
            _ if result.kind().is_some() => ledger.create(call, result),
            _ => {}
        }
    }
}

pub unsafe fn completed(context: *mut ibv_context, completion: &ibv_wc) {
    let mut ledger = ledger();
    let key = (context.addr(), Number::QueuePair(completion.qp_num));
    let found = ledger.numbered.get(&key).copied();
    let Some(queues) = found.and_then(|qp| ledger.queues(qp)) else { return };
    let (id, name) = (completion.wr_id, format!("QP {:#08x}", completion.qp_num));
    match completion.status {
        IBV_WC_SUCCESS => {}
        IBV_WC_WR_FLUSH_ERR if std::mem::replace(&mut queues.flushing, true) => {}
        IBV_WC_WR_FLUSH_ERR => {
            // SAFETY: the context is that of a live completion queue.
            let why = queues.fate.as_deref().unwrap_or(
                match unsafe { crate::verbs::has_failed(context) } {
                    true => "its device has failed",
                    false => "a request from it or to it has failed, or a fault rule has ended it",
                },
            );
            tell(&format!(
                "wr_id {id} on {name} ended with IBV_WC_WR_FLUSH_ERR, as will all that follow: the \
                 queue pair is in the error state because {why}"
            ));
        }
        status => {
            queues.fate.get_or_insert(format!("wr_id {id} failed with {}", STATUSES.full(status)));
        }
    }
    match (completion.opcode & IBV_WC_RECV != 0, queues.shared) {
        (false, _) => queues.sends.sent(completion, &name),
        (true, 0) => queues.receives.received(id),
        (true, shared) => ledger.queues(shared).into_iter().for_each(|it| it.receives.received(id)),
    }
}

pub fn report_leftovers() {
    // The program may be exiting from a signal's handler, in the middle of a verb.
    let attempt = |_| LEDGER.get().try_lock().inspect_err(|_| std::thread::yield_now()).ok();
    let Some(ledger) = (0..1000).find_map(attempt) else { return };
    // librdmacm never closes the contexts that it opens, so those alone are nobody's mistake.
    let left = inventory(ledger.objects.values().filter(|object| object.kind != "context"));
    left.inspect(|left| tell(&format!("the process is exiting without having destroyed {left}")));
}

/// Why an object cannot be destroyed.
pub fn users(object: Arg) -> String {
    let ledger = ledger();
    let users = ledger.objects.values().filter(|other| other.uses.contains(&address(object)));
    match (inventory(users), object) {
        (Some(users), _) => format!("it is still used by {users}"),
        (None, Arg::Qp(_)) => "it is still attached to a multicast group".into(),
        (None, Arg::Mr(_)) => "a window is still bound to it, or it is published".into(),
        (None, _) => "another object still uses it".into(),
    }
}

/// What fills the queue that a post has found full.
pub fn occupancy(call: &Call<'_>) -> Option<String> {
    let mut ledger = ledger();
    let queues = ledger.queues(address(call.arguments[0]))?;
    let ibv_qp_cap { max_send_wr, max_recv_wr, .. } = queues.capacity;
    if call.name.ends_with("_recv") {
        return Some(format!(": it was made for {}", counted(max_recv_wr, "receive")));
    }
    let (posted, signalled) =
        (queues.sends.iter().count(), queues.sends.iter().filter(|it| it.signalled).count());
    Some(format!(
        ": max_send_wr is {max_send_wr}, and it has {posted} posted, {signalled} of them signalled. \
         A request keeps its place until its own completion or a later one has been polled"
    ))
}

/// The limits of the queue that has refused a post.
pub fn made_with(call: &Call<'_>) -> Option<String> {
    let capacity = ledger().queues(address(call.arguments[0]))?.capacity;
    Some(match call.arguments[0] {
        Arg::Srq(_) => format!(" (it has max_sge={})", capacity.max_recv_sge),
        _ => format!(" (it has {})", show::capacity(capacity)),
    })
}

impl Queues {
    fn enter(&mut self, state: u32) {
        match state {
            IBV_QPS_ERR => {
                let why = "the program moved it there, with ibv_modify_qp or rdma_disconnect";
                self.fate.get_or_insert(why.into());
            }
            IBV_QPS_RESET => {
                let Self { capacity, signal_all, shared, .. } = *self;
                *self = Self { capacity, signal_all, shared, ..Self::default() };
            }
            _ => (self.fate, self.flushing) = (None, false),
        }
    }
}

impl Ledger {
    fn queues(&mut self, address: usize) -> Option<&mut Queues> {
        self.objects.get_mut(&address)?.queues.as_deref_mut()
    }

    fn insert(&mut self, address: usize, object: Object) {
        self.numbered.extend(object.number.map(|number| ((object.context, number), address)));
        self.objects.insert(address, object);
    }

    fn take(&mut self, address: usize) -> Option<(usize, Object)> {
        let object = self.objects.remove(&address)?;
        object.number.and_then(|number| self.numbered.remove(&(object.context, number)));
        Some((address, object))
    }

    fn remove(&mut self, address: usize, undo: &mut Undo) {
        let Some((_, object)) = self.take(address) else { return };
        if object.kind == "context" {
            let within = self.objects.iter().filter(|(_, other)| other.context == address);
            let left = inventory(within.clone().map(|(_, other)| other));
            let name = &object.name;
            undo.mistakes
                .extend(left.map(|left| format!("{name} was closed while it still had {left}")));
            let within: Vec<_> = within.map(|(address, _)| *address).collect();
            undo.removed.extend(within.into_iter().filter_map(|address| self.take(address)));
        }
        if let Some(Number::Key(key)) = object.number {
            undo.mistakes.extend(self.uses_of_region(&object, key));
        }
        // It feeds the completion queues of whichever queue pairs have used it.
        if object.kind == "shared receive queue" {
            for cq in self.objects.values_mut() {
                cq.demand -= cq.feeders.remove(&(address, false)).unwrap_or(0);
            }
        }
        for used in &object.uses {
            let Some(cq) = self.objects.get_mut(used) else { continue };
            let fed = [true, false].map(|sends| cq.feeders.remove(&(address, sends)).unwrap_or(0));
            cq.demand -= fed[0] + fed[1];
        }
        undo.removed.push((address, object));
    }

    fn uses_of_region(&self, region: &Object, key: u32) -> Vec<String> {
        let name = &region.name;
        let mut mistakes = Vec::new();
        if let Some(Region { address, len, .. }) = region.region.filter(Region::has_been_unmapped) {
            mistakes.push(format!(
                "{name}, {len} bytes at {address:#x}, was unmapped while it was still registered. A \
                 card would have gone on using the old pages"
            ));
        }
        for user in self.objects.values().filter(|other| other.context == region.context) {
            // A queue pair in the error state touches no memory.
            let Some(queues) = user.queues.as_ref().filter(|it| it.fate.is_none() && !it.flushing)
            else {
                continue;
            };
            for (kind, requests) in [("send", &queues.sends), ("receive", &queues.receives)] {
                let count = requests.using(key).count() as u64;
                mistakes.extend((count > 0).then(|| {
                    format!(
                        "{name} was deregistered while in use by {} on {} (wr_id {}), for which no \
                         completion had been polled",
                        counted(count, &format!("{kind} request")),
                        user.name,
                        some_of(requests.using(key).map(|id| id.to_string())),
                    )
                }));
            }
        }
        mistakes
    }
}
