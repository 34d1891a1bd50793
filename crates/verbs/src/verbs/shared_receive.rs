//! Shared receive queues.

use fabric::SharedReceiveQueue;

use super::completion::Cq;
use super::domain::{Pd, Xrcd};
use super::prelude::*;

pub struct Srq {
    pub queue: SharedReceiveQueue,
    pieces: u32,
}

impl Object for Srq {
    type C = ibv_srq;
}

pub fn create(pd: Handle<Pd>, request: &ibv_srq_init_attr) -> Result<*mut ibv_srq> {
    make(pd, request, None)
}

pub unsafe fn create_extended(
    context: &Context,
    request: *mut ibv_srq_init_attr_ex,
) -> Result<*mut ibv_srq> {
    const XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: the caller's promise. The structure begins like the plain one, and a later field is
    // read only if the mask names it.
    unsafe {
        let plain = FromC::from_c(request.cast::<ibv_srq_init_attr>())?;
        let mask = (*request).comp_mask;
        only(mask, IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | XRC, UNSUPPORTED)?;
        require(mask & IBV_SRQ_INIT_ATTR_PD != 0, INVALID)
            .because("comp_mask lacks IBV_SRQ_INIT_ATTR_PD")?;
        let pd = Handle::<Pd>::from_c((*request).pd)?;
        require(std::ptr::eq(pd.context(), context), INVALID)
            .because("the protection domain is another context's")?;
        let typed = mask & IBV_SRQ_INIT_ATTR_TYPE != 0;
        let xrc =
            match if typed { (*request).srq_type } else { IBV_SRQT_BASIC } {
                IBV_SRQT_BASIC => None,
                IBV_SRQT_XRC if mask & XRC == XRC => {
                    Some((FromC::from_c((*request).xrcd)?, FromC::from_c((*request).cq)?))
                }
                IBV_SRQT_TM => return Err(UNSUPPORTED).because("tag matching is not supported"),
                _ => return Err(INVALID).because(
                    "the type is unknown, or is XRC without an XRC domain and a completion queue",
                ),
            };
        make(pd, plain, xrc)
    }
}

fn make(
    pd: Handle<Pd>,
    request: &ibv_srq_init_attr,
    xrc: Option<(Handle<Xrcd>, Handle<Cq>)>,
) -> Result<*mut ibv_srq> {
    let mut draft = Draft::within(&pd);
    draft.allocate_from(pd);
    if let Some((xrcd, cq)) = xrc {
        draft.uses(xrcd)?;
        draft.uses(cq)?;
    }
    let ibv_srq_attr { max_wr, max_sge: pieces, .. } = request.attr;
    let xrc = xrc.as_ref().map(|(xrcd, cq)| (&xrcd.0, &cq.queue));
    let queue = pd.domain.shared_receive_queue(max_wr, pieces, draft.tag(), xrc)?;
    let (srq_context, handle) = (request.srq_context, draft.number());
    let c = ibv_srq { srq_context, pd: pd.c(), handle, ..Default::default() };
    draft.finish(c, Srq { queue, pieces })
}

pub fn modify(srq: Handle<Srq>, to: &ibv_srq_attr, mask: u32) -> Result<()> {
    only(mask, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT, INVALID)?;
    let selected = |bit, value| (mask & bit != 0).then_some(value);
    Ok(srq
        .queue
        .modify(selected(IBV_SRQ_MAX_WR, to.max_wr), selected(IBV_SRQ_LIMIT, to.srq_limit))?)
}

pub fn query(srq: Handle<Srq>, result: Out<'_, ibv_srq_attr>) -> Result<()> {
    let (max_wr, srq_limit) = srq.queue.query()?;
    result.write(ibv_srq_attr { max_wr, max_sge: srq.pieces, srq_limit });
    Ok(())
}

pub fn number(srq: Handle<Srq>, result: Out<'_, u32>) -> Result<()> {
    result.write(srq.queue.number().ok_or(UNSUPPORTED).because("only an XRC queue has a number")?);
    Ok(())
}
