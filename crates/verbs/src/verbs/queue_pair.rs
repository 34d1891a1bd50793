//! Making queue pairs, and their multicast groups.

use std::cell::UnsafeCell;

use fabric::{Capacity, Gid, QueuePair, QueuePairOptions, Service};

use super::attributes::capacity_to_c;
use super::batch::{self, Batch};
use super::completion::Cq;
use super::domain::{Pd, Xrcd};
use super::native::connect::Role;
use super::prelude::*;
use super::shared_receive::Srq;

pub struct Qp {
    pub pair: QueuePair,
    pub service: Service,
    pub signal_all: bool,
    /// Whether `ibv_wr_start` must keep other threads out, which it does with the C side's mutex.
    pub shared: bool,
    /// Whether it was made for the `ibv_wr_*` calls.
    extended: bool,
    pub batch: UnsafeCell<Option<Box<Batch>>>,
    pub role: Option<Box<Role>>,
}

impl Object for Qp {
    type C = batch::Table;

    fn is_busy(&self) -> bool {
        self.pair.is_in_use()
    }

    fn c_size(&self) -> usize {
        if self.extended { size_of::<batch::Table>() } else { size_of::<ibv_qp>() }
    }

    fn leave(&self) {
        self.role.iter().for_each(|role| role.leave());
    }
}

impl Qp {
    fn new(pair: QueuePair, service: Service) -> Self {
        let batch = UnsafeCell::default();
        Self { pair, service, signal_all: false, shared: true, extended: false, batch, role: None }
    }

    /// A port's queue pair, or one of its callers'.
    pub fn in_role(pd: Handle<Pd>, pair: QueuePair, role: Role, state: u32) -> Result<*mut ibv_qp> {
        let c = ibv_qp { pd: pd.c(), state, ..Default::default() };
        Self { role: Some(Box::new(role)), ..Self::new(pair, Service::Rc) }
            .finish(Draft::within(&pd), c)
    }

    fn finish(self, draft: Draft<'_>, c: ibv_qp) -> Result<*mut ibv_qp> {
        let (qp_num, qp_type) = (self.pair.number(), self.service as u32);
        let c = ibv_qp { handle: draft.number(), qp_num, qp_type, ..c };
        Ok(draft.finish(batch::table(c), self)?.cast())
    }
}

pub unsafe fn create(pd: Handle<Pd>, request: &mut ibv_qp_init_attr) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    unsafe { make(pd, request, None) }
}

pub unsafe fn create_extended(
    context: &Context,
    request: *mut ibv_qp_init_attr_ex,
) -> Result<*mut ibv_qp> {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    require(!request.is_null(), INVALID)?;
    // SAFETY: the caller's promise. The structure begins like the plain one, and a later field is
    // read only if the mask names it.
    unsafe {
        let mask = (*request).comp_mask;
        let has = |field| mask & field != 0;
        only(mask, KNOWN, UNSUPPORTED)?;
        require(!has(IBV_QP_INIT_ATTR_CREATE_FLAGS) || (*request).create_flags == 0, UNSUPPORTED)
            .because("no create_flags are supported")?;
        if (*request).qp_type == IBV_QPT_XRC_RECV {
            require(has(IBV_QP_INIT_ATTR_XRCD), INVALID)
                .because("an XRC target needs IBV_QP_INIT_ATTR_XRCD")?;
            let (xrcd, mut draft) = (Handle::<Xrcd>::from_c((*request).xrcd)?, Draft::new(context));
            draft.uses(xrcd)?;
            // The target has no use for the domain, but librdmacm reads it back from here.
            let pd = if has(IBV_QP_INIT_ATTR_PD) { (*request).pd } else { std::ptr::null_mut() };
            let c = ibv_qp { qp_context: (*request).qp_context, pd, ..Default::default() };
            return Qp::new(xrcd.0.target(draft.tag())?, Service::XrcReceive).finish(draft, c);
        }
        require(has(IBV_QP_INIT_ATTR_PD), INVALID)
            .because("comp_mask lacks IBV_QP_INIT_ATTR_PD")?;
        let pd = Handle::<Pd>::from_c((*request).pd)?;
        require(std::ptr::eq(pd.context(), context), INVALID)
            .because("the protection domain is another context's")?;
        let operations = has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*request).send_ops_flags);
        // The plain structure's padding is the extended one's mask, which is left as it is.
        make(pd, &mut *request.cast(), operations)
    }
}

unsafe fn make(
    pd: Handle<Pd>,
    request: &mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    let create = |options: &QueuePairOptions<'_>| Ok(pd.domain.queue_pair(options)?);
    // SAFETY: the caller's promise.
    unsafe { make_with(pd, request, operations, IBV_QPS_RESET, create) }
}

/// Makes a queue pair around the one that `create` gives, which is in `state`.
pub unsafe fn make_with(
    pd: Handle<Pd>,
    request: &mut ibv_qp_init_attr,
    operations: Option<u64>,
    state: u32,
    create: impl FnOnce(&QueuePairOptions<'_>) -> Result<QueuePair>,
) -> Result<*mut ibv_qp> {
    let service = match request.qp_type {
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => {
            return Err(UNSUPPORTED)
                .because("raw packet and vendors' queue pairs are not supported");
        }
        code => Service::from_code(code)
            .ok_or(INVALID)
            .because("there is no such type of queue pair")?,
    };
    require(operations.unwrap_or(0) & !batch::operations(service) == 0, UNSUPPORTED)
        .because("send_ops_flags has an operation that this type of queue pair lacks")?;
    let receiving = service != Service::XrcSend;
    // SAFETY: the caller's promise.
    let (sends, receives, shared): (Handle<Cq>, Handle<Cq>, Option<Handle<Srq>>) = unsafe {
        let receives = if receiving { request.recv_cq } else { request.send_cq };
        let shared = if receiving { FromC::from_c(request.srq)? } else { None };
        (FromC::from_c(request.send_cq)?, FromC::from_c(receives)?, shared)
    };
    let mut draft = Draft::within(&pd);
    draft.allocate_from(pd);
    draft.uses(sends)?;
    draft.uses(receives)?;
    shared.map_or(Ok(()), |shared| draft.uses(shared))?;

    let mut options = QueuePairOptions::new(service, &sends.queue);
    options.receives = &receives.queue;
    options.shared = shared.as_ref().map(|shared| &shared.queue);
    options.capacity = capacity_from_c(&request.cap);
    (options.signal_all, options.tag) = (request.sq_sig_all != 0, draft.tag());
    let pair = create(&options)?;
    request.cap = capacity_to_c(pair.capacity());

    let c = ibv_qp {
        qp_context: request.qp_context,
        pd: pd.c(),
        send_cq: request.send_cq,
        recv_cq: request.recv_cq,
        srq: request.srq,
        state,
        ..Default::default()
    };
    let (signal_all, extended) = (options.signal_all, operations.is_some());
    Qp { signal_all, extended, shared: !pd.single_threaded, ..Qp::new(pair, service) }
        .finish(draft, c)
}

/// A device may give more than was asked for. This one always has room for one piece, or for
/// as many inline bytes as a piece takes, which programs written for cards use without asking.
pub fn capacity_from_c(asked: &ibv_qp_cap) -> Capacity {
    Capacity {
        sends: asked.max_send_wr,
        receives: asked.max_recv_wr,
        send_pieces: asked.max_send_sge.max(1),
        receive_pieces: asked.max_recv_sge.max(1),
        inline: asked.max_inline_data.max(size_of::<ibv_sge>() as u32),
    }
}

pub unsafe fn open(context: &Context, request: &ibv_qp_open_attr) -> Result<*mut ibv_qp> {
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    only(request.comp_mask, NEEDED | IBV_QP_OPEN_ATTR_CONTEXT, UNSUPPORTED)?;
    require(request.comp_mask & NEEDED == NEEDED && request.qp_type == IBV_QPT_XRC_RECV, INVALID)
        .because("it takes the number, the XRC domain and the type IBV_QPT_XRC_RECV")?;
    // SAFETY: the caller's promise.
    let xrcd = unsafe { Handle::<Xrcd>::from_c(request.xrcd)? };
    let mut draft = Draft::new(context);
    draft.uses(xrcd)?;
    let pair = xrcd.0.open_target(request.qp_num)?;
    let mut c = ibv_qp { state: pair.query()?.state as u32, ..Default::default() };
    if request.comp_mask & IBV_QP_OPEN_ATTR_CONTEXT != 0 {
        c.qp_context = request.qp_context;
    }
    Qp::new(pair, Service::XrcReceive).finish(draft, c)
}

pub fn extended(qp: Handle<Qp>) -> Result<*mut ibv_qp_ex> {
    require(qp.extended, UNSUPPORTED)
        .because("the queue pair was made without send_ops_flags")
        .map(|()| qp.c().cast())
}

/// Only the last byte of a message is sure to become visible in order, so this promises nothing.
pub fn data_in_order(_: Handle<Qp>, _opcode: u32, _flags: u32) -> Result<c_int> {
    Ok(0)
}

/// A group is known by its GID alone.
pub fn attach(qp: Handle<Qp>, group: &[u8; 16], _lid: u16) -> Result<()> {
    Ok(qp.pair.join(Gid(*group))?)
}

pub fn detach(qp: Handle<Qp>, group: &[u8; 16], _lid: u16) -> Result<()> {
    Ok(qp.pair.leave(Gid(*group))?)
}
