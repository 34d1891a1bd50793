//! A real device's context, and the endpoint beside it.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::mem::offset_of;
use std::sync::{Arc, Mutex, Weak};

use cordage_abi::verbs::*;
use cordage_fabric::Options;
use cordage_fabric::card::{Card, Pinned};

use super::objects::{PAIRS, Pair};
use super::registry::Registry;
use super::{check, forward, lock, poll, post};
use crate::border::{INVALID, Result, UNSUPPORTED};
use cordage_ring::fork::PerProcess;

static CONTEXTS: Registry<Opened> = Registry::new();
static CARDS: PerProcess<Mutex<HashMap<String, Weak<Card>>>> = PerProcess::new();

pub struct Opened {
    card: Arc<Card>,
    /// The provider's functions.
    pub inner: verbs_context,
    /// By number, for completions.
    pub pairs: Mutex<HashMap<u32, Arc<Pair>>>,
    /// By the address of the `ibv_mr`.
    pub regions: Mutex<HashMap<usize, Pinned>>,
}

// SAFETY: of `inner` only the functions are ever set or used.
unsafe impl Send for Opened {}
// SAFETY: as above.
unsafe impl Sync for Opened {}

impl Opened {
    #[inline]
    pub unsafe fn of(context: *mut ibv_context) -> Result<&'static Self> {
        // SAFETY: the program does not close a context while it uses it.
        unsafe { CONTEXTS.get(context.addr()) }.ok_or(INVALID)
    }

    /// A forked child's calls on its parent's context go straight to the provider.
    #[inline]
    pub fn card(&self) -> Option<&Arc<Card>> {
        Some(&self.card).filter(|card| !card.is_inherited())
    }

    /// Fails if a rule says that this call does.
    #[inline]
    pub fn check(&self, verb: &str, qp: Option<u32>) -> Result<()> {
        self.card().map_or(Ok(()), |card| check(card, verb, None, qp))
    }
}

/// The process's endpoint beside a device, unless no fabric can be joined.
pub fn join(device: &ibv_device) -> Option<Arc<Card>> {
    let name = CStr::from_bytes_until_nul(&device.name).ok()?.to_string_lossy().into_owned();
    let mut cards = lock(CARDS.get());
    let open = cards.get(&name).and_then(Weak::upgrade).filter(|card| !card.is_orphaned());
    open.or_else(|| {
        let card = Options::from_env().and_then(|options| Card::open(options, &name));
        let tell = |why: &_| crate::watch::trace(|| format!("{name} goes unwatched: {why}"));
        let card = Arc::new(card.inspect_err(tell).ok()?);
        cards.insert(name, Arc::downgrade(&card));
        Some(card)
    })
}

/// Calls one of the provider's extended verbs as an export would.
macro_rules! extended {
    ($field:ident as $name:literal($context:ident $(, $argument:ident)*)) => {{
        let inner = Opened::of($context)?.inner.$field.ok_or(UNSUPPORTED)?;
        forward($name, &[$context.into() $(, $argument.into())*], || inner($context $(, $argument)*))
    }};
}

type Context = *mut ibv_context;
type Qp = *mut ibv_qp;

/// Puts us in front of a context that the stock library has just opened.
pub unsafe fn adopt(opened: Context, card: Arc<Card>) {
    let mut inner = verbs_context::default();
    // SAFETY: no other thread has the context yet.
    let ops = unsafe { &mut (*opened).ops };
    interpose! { ops, inner.context.ops;
        post_send as ibv_post_send(qp: Qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr)
            -> c_int, code, post::send(qp, wr, bad);
        post_recv as ibv_post_recv(qp: Qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr)
            -> c_int, code, post::receive(qp, wr, bad);
        post_srq_recv as ibv_post_srq_recv(
            srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr
        ) -> c_int, code, post::shared_receive(srq, wr, bad);
        poll_cq as ibv_poll_cq(cq: *mut ibv_cq, max: c_int, into: *mut ibv_wc)
            -> c_int, count, poll::poll(cq, max, into);
        req_notify_cq as ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int)
            -> c_int, code, poll::arm(cq, solicited_only);
    }
    // SAFETY: as above. The mark says that an extended table precedes it, and `sz` how much of one.
    let table = unsafe {
        let table = opened.wrapping_byte_sub(offset_of!(verbs_context, context));
        let table = table.cast::<verbs_context>();
        let is_whole =
            (*opened).abi_compat.addr() == usize::MAX && (*table).sz >= size_of::<verbs_context>();
        is_whole.then(|| &mut *table)
    };
    if let Some(table) = table {
        interpose! { table, inner;
            query_port as ibv_query_port(
                context: Context, port: u8, result: *mut ibv_port_attr, size: usize
            ) -> c_int, code, extended!(query_port as "ibv_query_port"(context, port, result, size));
            query_device_ex as ibv_query_device_ex(
                context: Context, input: *const c_void, result: *mut ibv_device_attr_ex, size: usize
            ) -> c_int, code,
                extended!(query_device_ex as "ibv_query_device"(context, input, result, size));
            create_qp_ex as ibv_create_qp_ex(context: Context, request: *mut ibv_qp_init_attr_ex)
                -> Qp, value, extended!(create_qp_ex as "ibv_create_qp"(context, request));
            create_srq_ex as ibv_create_srq_ex(context: Context, request: *mut ibv_srq_init_attr_ex)
                -> *mut ibv_srq, value, extended!(create_srq_ex as "ibv_create_srq"(context, request));
            create_cq_ex as ibv_create_cq_ex(context: Context, request: *mut ibv_cq_init_attr_ex)
                -> *mut ibv_cq_ex, value, poll::create(context, request);
        }
    }
    let (pairs, regions) = Default::default();
    CONTEXTS.insert(opened.addr(), Arc::new(Opened { card, inner, pairs, regions }));
}

/// Lets go of a context that is about to be closed, and of whatever the program has left in it.
pub unsafe fn release(context: Context) {
    let Some(opened) = CONTEXTS.remove(context.addr()) else { return };
    // The provider may post and poll while it tidies up.
    let ibv_context_ops { post_send, post_recv, post_srq_recv, poll_cq, req_notify_cq, .. } =
        opened.inner.context.ops;
    // SAFETY: the context is still open, and no other thread uses it.
    let ops = unsafe { &mut (*context).ops };
    *ops = ibv_context_ops { post_send, post_recv, post_srq_recv, poll_cq, req_notify_cq, ..*ops };
    if opened.card().is_none() {
        // A thread that a forked child lacks may hold its locks.
        return std::mem::forget(opened);
    }
    for pair in std::mem::take(&mut *lock(&opened.pairs)).into_values() {
        PAIRS.remove(std::mem::take(&mut *lock(&pair.address)));
    }
}
