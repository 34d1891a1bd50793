//! `cordage/connect.h`.

use std::collections::HashMap;
use std::ffi::{CString, c_char};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use fabric::dial::{BindOptions, Bound, Caller, Event, Large, Publication};
use fabric::{Completion, CompletionQueueOptions, QueuePairOptions, Service, Sge};

use super::{because, explained, ours, text};
use crate::border::lock;
use crate::verbs::completion::to_c;
use crate::verbs::domain::Pd;
use crate::verbs::post::pieces;
use crate::verbs::prelude::*;
use crate::verbs::queue_pair::{self, Qp};
use crate::verbs::region::{self, Mr};

const MESSAGE: u32 = 1;
const LARGE: u32 = 2;
const COMPLETED: u32 = 3;
const CLOSED: u32 = 4;

#[repr(C)]
struct CEvent {
    kind: u32,
    qp: *mut ibv_qp,
    wc: ibv_wc,
}

#[repr(C)]
struct CIdentity {
    user: i64,
    process: i64,
    tenant: *const c_char,
    lid: u16,
}

#[repr(C)]
struct CRegion {
    qp: *mut ibv_qp,
    len: u64,
    key: u32,
    access: u32,
}

/// It begins with its context, as every object does.
#[repr(C)]
pub struct CPublication(*mut ibv_context);

struct Published {
    _publication: Publication,
    /// Tells the region that it is published.
    _mark: Arc<()>,
}

impl Object for Published {
    type C = CPublication;
}

/// What a queue pair is to a port.
pub enum Role {
    Bound(Arc<Port>),
    Reply(Reply),
}

pub struct Port {
    bound: Bound,
    /// The address of each open caller's queue pair by its number; zero if that has been destroyed.
    replies: Mutex<HashMap<u32, usize>>,
}

pub struct Reply {
    caller: Caller,
    port: Weak<Port>,
    tenant: Option<CString>,
    large: Mutex<Option<Large>>,
}

impl Role {
    pub fn post_receive(&self, id: u64, list: &[Sge]) -> Result<()> {
        let Self::Bound(port) = self else { return Err(INVALID) };
        Ok(port.bound.post_receive(id, list)?)
    }

    /// Follows `ibv_destroy_qp`, before the queue pair's memory goes.
    pub fn leave(&self) {
        if let Self::Reply(Reply { caller, port, .. }) = self {
            if let Some(port) = port.upgrade() {
                lock(&port.replies).entry(caller.number()).and_modify(|address| *address = 0);
            }
            caller.hang_up();
        }
    }
}

fn port_of(qp: &Qp) -> Result<&Arc<Port>> {
    match qp.role.as_deref() {
        Some(Role::Bound(port)) => Ok(port),
        _ => Err(because(libc::EINVAL, "the queue pair is not one that cordage_bind made")),
    }
}

fn reply_of(qp: &Qp) -> Result<&Reply> {
    match qp.role.as_deref() {
        Some(Role::Reply(reply)) => Ok(reply),
        _ => Err(because(libc::EINVAL, "the queue pair is not one that cordage_pop gave")),
    }
}

unsafe fn connect(
    pd: *mut ibv_pd,
    host: *const c_char,
    port: u16,
    request: &mut ibv_qp_init_attr,
    result: Out<'_, *mut ibv_qp>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        let (pd, host) = (ours::<Pd, _>(pd)?, text(host)?);
        let connect = |options: &QueuePairOptions<'_>| {
            pd.domain.connect(host, port, options).map_err(explained)
        };
        result.write(queue_pair::make_with(pd, request, None, IBV_QPS_RTS, connect)?);
    }
    Ok(())
}

unsafe fn bind(
    pd: *mut ibv_pd,
    port: &mut u16,
    capacity: *const ibv_qp_cap,
    receive_size: u32,
    result: Out<'_, *mut ibv_qp>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (pd, capacity) = unsafe { (ours::<Pd, _>(pd)?, capacity.as_ref()) };
    let mut options = BindOptions::default();
    options.capacity = capacity.map_or(options.capacity, queue_pair::capacity_from_c);
    if receive_size != 0 {
        options.receive_size = receive_size;
    }
    let bound = pd.domain.bind(*port, &options).map_err(explained)?;
    // The other verbs see a queue pair that stays in the reset state, and refuse to send on it.
    let unused = pd.domain.device().completion_queue(&CompletionQueueOptions::new(1))?;
    let face = pd.domain.queue_pair(&QueuePairOptions::new(Service::Rc, &unused))?;
    let number = bound.port();
    let role = Role::Bound(Arc::new(Port { bound, replies: Mutex::default() }));
    result.write(Qp::in_role(pd, face, role, IBV_QPS_RESET)?);
    *port = number;
    Ok(())
}

unsafe fn pop(bound: *mut ibv_qp, result: Out<'_, CEvent>, timeout_ms: c_int) -> Result<()> {
    // SAFETY: the caller's promise, and a queue pair's domain outlives it.
    let (qp, pd) = unsafe { (ours::<Qp, _>(bound)?, Handle::<Pd>::from_c((*bound).pd)?) };
    let (port, timeout) = (port_of(&qp)?, u64::try_from(timeout_ms).map(Duration::from_millis));
    let deadline = timeout.ok().map(|timeout| Instant::now() + timeout);
    loop {
        // One thread at a time takes an event and notes it, so that none comes after its caller's end.
        let mut replies = lock(&port.replies);
        let Some(event) = port.bound.pop().map_err(explained)? else {
            drop(replies);
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) || !port.bound.await_event(left).map_err(explained)? {
                return Err(Errno(libc::EAGAIN));
            }
            continue;
        };
        let (kind, caller, mut completion, large) = match event {
            Event::Message(caller, completion) => (MESSAGE, caller, completion, None),
            Event::Completed(caller, completion) => (COMPLETED, caller, completion, None),
            Event::Large(caller, large) => (LARGE, caller, Completion::default(), Some(large)),
            Event::Closed(caller) => (CLOSED, caller, Completion::default(), None),
            _ => continue,
        };
        completion.qp = caller.number();
        let known = match kind {
            CLOSED => replies.remove(&completion.qp).or(Some(0)),
            _ => replies.get(&completion.qp).copied(),
        };
        let reply = match known {
            Some(address) => address as *mut ibv_qp,
            None => {
                let made = make_reply(pd, port, &caller).inspect_err(|_| caller.hang_up());
                let reply = made.unwrap_or_default();
                replies.insert(completion.qp, reply as usize);
                reply
            }
        };
        if reply.is_null() && matches!(kind, LARGE | CLOSED) {
            continue;
        }
        if let Some(large) = large {
            completion.len = large.len();
            // SAFETY: destroying it would have to take the lock first.
            *lock(&reply_of(&*unsafe { Handle::<Qp>::from_c(reply)? })?.large) = Some(large);
        }
        result.write(CEvent { kind, qp: reply, wc: to_c(&completion) });
        return Ok(());
    }
}

fn make_reply(pd: Handle<Pd>, port: &Arc<Port>, caller: &Caller) -> Result<*mut ibv_qp> {
    let tenant = caller.identity().tenant.as_deref().and_then(|name| CString::new(name).ok());
    let (port, large) = (Arc::downgrade(port), Mutex::default());
    let role = Role::Reply(Reply { caller: caller.clone(), port, tenant, large });
    Qp::in_role(pd, caller.to_queue_pair(), role, IBV_QPS_RTS)
}

unsafe fn fetch(qp: *mut ibv_qp, id: u64, list: *mut ibv_sge, len: c_int) -> Result<()> {
    // SAFETY: the caller's promise.
    let (qp, list) = unsafe { (ours::<Qp, _>(qp)?, pieces(list, len as usize)?) };
    let reply = reply_of(&qp)?;
    let port =
        reply.port.upgrade().ok_or_else(|| because(libc::ECONNRESET, "the port is closed"))?;
    let mut large = lock(&reply.large);
    let room: u64 = list.iter().map(|piece| u64::from(piece.len)).sum();
    match large.take_if(|large| u64::from(large.len()) <= room) {
        Some(large) => port.bound.fetch(large, id, list).map_err(explained),
        None if large.is_some() => Err(because(libc::EMSGSIZE, "the list is too short")),
        None => Err(because(libc::EINVAL, "no large message is waiting")),
    }
}

unsafe fn arm(bound: *mut ibv_qp, fd: Out<'_, c_int>) -> Result<()> {
    // SAFETY: the caller's promise.
    let qp = unsafe { ours::<Qp, _>(bound)? };
    let bound = &port_of(&qp)?.bound;
    fd.write(bound.as_fd().as_raw_fd());
    bound.arm().map_err(explained)
}

unsafe fn identify(qp: *mut ibv_qp, result: Out<'_, CIdentity>) -> Result<()> {
    // SAFETY: the caller's promise.
    let qp = unsafe { ours::<Qp, _>(qp)? };
    let Reply { caller, tenant, .. } = reply_of(&qp)?;
    let identity = caller.identity();
    result.write(CIdentity {
        user: identity.user.map_or(-1, i64::from),
        process: identity.process.map_or(-1, i64::from),
        tenant: tenant.as_ref().map_or(std::ptr::null(), |name| name.as_ptr()),
        lid: identity.lid,
    });
    Ok(())
}

unsafe fn publish(
    mr: *mut ibv_mr,
    name: *const c_char,
    access: u32,
    result: Out<'_, *mut CPublication>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let (mr, name, access) = unsafe { (ours::<Mr, _>(mr)?, text(name)?, region::access(access)?) };
    // SAFETY: while the mark is held the region stays as it is, and closing the context ends the
    // publication before the region, which is older.
    let (publication, _mark) = mr.lend(|region| unsafe { region.publish(name, access) });
    let published = Published { _publication: publication.map_err(explained)?, _mark };
    result.write(Draft::new(mr.context()).finish(CPublication(std::ptr::null_mut()), published)?);
    Ok(())
}

unsafe fn look_up(
    pd: *mut ibv_pd,
    host: *const c_char,
    name: *const c_char,
    request: &mut ibv_qp_init_attr,
    result: Out<'_, CRegion>,
) -> Result<()> {
    let mut region = CRegion { qp: std::ptr::null_mut(), len: 0, key: 0, access: 0 };
    // SAFETY: the caller's promise.
    unsafe {
        let (pd, host, name) = (ours::<Pd, _>(pd)?, text(host)?, text(name)?);
        let connect = |options: &QueuePairOptions<'_>| {
            let found = pd.domain.look_up(host, name, options).map_err(explained)?;
            (region.len, region.key) = (found.len(), found.at(0).key);
            region.access = found.access().bits();
            Ok(found.into_queue_pair())
        };
        let qp = queue_pair::make_with(pd, request, None, IBV_QPS_RTS, connect)?;
        result.write(CRegion { qp, ..region });
    }
    Ok(())
}

native! {
    fn cordage_connect(
        pd: *mut ibv_pd, host: *const c_char, port: u16, request: *mut ibv_qp_init_attr,
        result: *mut *mut ibv_qp
    ) = connect;
    fn cordage_bind(
        pd: *mut ibv_pd, port: *mut u16, capacity: *const ibv_qp_cap, receive_size: u32,
        result: *mut *mut ibv_qp
    ) = bind;
    fn cordage_pop(bound: *mut ibv_qp, result: *mut CEvent, timeout_ms: c_int) = pop;
    fn cordage_fetch(qp: *mut ibv_qp, id: u64, list: *mut ibv_sge, len: c_int) = fetch;
    fn cordage_arm(bound: *mut ibv_qp, fd: *mut c_int) = arm;
    fn cordage_identify(qp: *mut ibv_qp, result: *mut CIdentity) = identify;
    fn cordage_publish(
        mr: *mut ibv_mr, name: *const c_char, access: u32, result: *mut *mut CPublication
    ) = publish;
    fn cordage_withdraw(publication: *mut CPublication) = Handle::<Published>::destroy;
    fn cordage_look_up(
        pd: *mut ibv_pd, host: *const c_char, name: *const c_char, request: *mut ibv_qp_init_attr,
        result: *mut CRegion
    ) = look_up;
}
