//! What the verbs that make, change and destroy a real device's objects mean to its endpoint.

use std::sync::{Arc, Mutex, Weak};

use cordage_abi::verbs::*;
use cordage_fabric::card::{Card, Pinned, Shadow};
use cordage_fabric::{Service, State};

use super::batch::{self, Batch};
use super::context::{self, Opened};
use super::registry::Registry;
use super::{check, lock, poll};
use crate::border::Result;
use crate::verbs::{family, stock};
use crate::watch::Arg;

pub static PAIRS: Registry<Pair> = Registry::new();

/// A real queue pair.
pub struct Pair {
    /// That of its `ibv_qp`, or zero once its destruction has begun.
    pub address: Mutex<usize>,
    pub shadow: Option<Shadow>,
    pub send_cq: usize,
    pub is_reliable: bool,
    /// The id of a request that has been posted to fail, and the status that it is to have.
    pub doomed: Mutex<Option<(u64, u32)>>,
    pub batch: Mutex<Batch>,
}

impl Pair {
    pub fn note_error(&self) {
        self.shadow.iter().for_each(|it| it.show(|shown| shown.state = State::Error));
    }

    /// Moves it to the error state, unless it is idle or there already. Any thread may call this.
    pub fn kill(&self) -> bool {
        let address = lock(&self.address);
        let qp = *address as *mut ibv_qp;
        let mut to = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        // SAFETY: it cannot be destroyed while its address is locked.
        let killed = unsafe {
            !qp.is_null()
                && !matches!((*qp).state, IBV_QPS_RESET | IBV_QPS_ERR)
                && stock::ibv_modify_qp(qp, &raw mut to, IBV_QP_STATE) == Some(0)
        };
        if killed {
            self.note_error();
        }
        killed
    }
}

/// What is left to do once the stock library has answered.
pub enum Pending {
    Nothing,
    Open(Arc<Card>),
    CreatePair(&'static Opened, Option<Shadow>),
    ModifyPair(*mut ibv_qp, *mut ibv_qp_attr, u32),
    DestroyPair(&'static Opened, *mut ibv_qp, u32, Arc<Pair>),
    /// With the region, if it exists already.
    Register(&'static Opened, Option<usize>, Pinned),
    Deregister(&'static Opened, usize, Pinned),
    DestroyQueue(usize, Arc<poll::Polling>),
}

/// An object is forgotten before it is destroyed, since its address may be used again at once.
pub unsafe fn before(name: &str, arguments: &[Arg]) -> Result<Pending> {
    // SAFETY: the caller's promise. Every object begins with its context.
    unsafe {
        let (context, qp) = match arguments[0] {
            Arg::Device(device) if name == "ibv_open_device" => {
                let Some(card) = context::join(&*device) else { return Ok(Pending::Nothing) };
                return check(&card, name, None, None).map(|()| Pending::Open(card));
            }
            Arg::Context(context) if name == "ibv_close_device" => {
                context::release(context);
                return Ok(Pending::Nothing);
            }
            Arg::Context(context) => (context, None),
            Arg::Qp(qp) => ((*qp).context, Some((*qp).qp_num)),
            object => match object.kind().and(object.pointer()) {
                Some(address) => (*(address as *const *mut ibv_context), None),
                None => return Ok(Pending::Nothing),
            },
        };
        let Some((opened, card)) = Opened::of(context).ok().and_then(|it| Some((it, it.card()?)))
        else {
            return Ok(Pending::Nothing);
        };
        check(card, family(name), None, qp)?;
        let pin = |region, len: i128, access: i128| -> Result<_> {
            let is_pinned = access as u32 & IBV_ACCESS_ON_DEMAND == 0;
            let pinned = card.pin(if is_pinned { len as u64 } else { 0 })?;
            Ok(pinned.map(|pinned| Pending::Register(opened, region, pinned)))
        };
        use Arg::Number;
        let pending = match (name, arguments) {
            ("ibv_create_qp", _) => Some(Pending::CreatePair(opened, card.shadow()?)),
            ("ibv_modify_qp", &[Arg::Qp(qp), Arg::QpAttributes(to), Number(mask)]) => {
                Some(Pending::ModifyPair(qp, to, mask as u32))
            }
            ("ibv_destroy_qp", &[Arg::Qp(qp)]) => PAIRS.remove(qp.addr()).map(|pair| {
                *lock(&pair.address) = 0;
                Pending::DestroyPair(opened, qp, (*qp).qp_num, pair)
            }),
            ("ibv_destroy_cq", &[Arg::Cq(cq)]) => {
                poll::QUEUES.remove(cq.addr()).map(|it| Pending::DestroyQueue(cq.addr(), it))
            }
            (
                "ibv_reg_mr" | "ibv_reg_mr_iova" | "ibv_reg_mr_iova2",
                &[_, _, Number(len), .., Number(access)],
            )
            | ("ibv_reg_buf_mr", &[.., Number(len), Number(access)]) => pin(None, len, access)?,
            ("ibv_reg_mr_ex", &[_, Arg::Pointer(request @ 1..)]) => {
                // The request begins with its length and its access flags.
                let len = request as *const usize;
                pin(None, *len as i128, (*len.add(1).cast::<u32>()).into())?
            }
            ("ibv_rereg_mr", &[Arg::Mr(mr), Number(what), _, _, Number(len), Number(access)])
                if what as u32 & IBV_REREG_MR_CHANGE_TRANSLATION != 0 =>
            {
                pin(Some(mr.addr()), len, access)?
            }
            ("ibv_dereg_mr", &[Arg::Mr(mr)]) => {
                let pinned = lock(&opened.regions).remove(&mr.addr());
                pinned.map(|pinned| Pending::Deregister(opened, mr.addr(), pinned))
            }
            _ => None,
        };
        Ok(pending.unwrap_or(Pending::Nothing))
    }
}

pub unsafe fn after(pending: Pending, result: Arg) {
    let succeeded = matches!(result, Arg::Number(0));
    // SAFETY: the caller's promise. A call that has failed has destroyed nothing.
    unsafe {
        match (pending, result) {
            (Pending::Open(card), Arg::Context(context)) => context::adopt(context, card),
            (Pending::CreatePair(opened, shadow), Arg::Qp(qp)) => adopt(opened, qp, shadow),
            (Pending::ModifyPair(qp, to, mask), _) if succeeded => modified(qp, to, mask),
            (Pending::DestroyPair(opened, _, number, pair), _) if succeeded => {
                let mut pairs = lock(&opened.pairs);
                if pairs.get(&number).is_some_and(|known| Arc::ptr_eq(known, &pair)) {
                    pairs.remove(&number);
                }
            }
            (Pending::DestroyPair(_, qp, _, pair), _) => {
                *lock(&pair.address) = qp.expose_provenance();
                PAIRS.insert(qp.addr(), pair);
            }
            (Pending::Register(opened, None, pinned), Arg::Mr(mr)) => {
                lock(&opened.regions).insert(mr.addr(), pinned);
            }
            (Pending::Register(opened, Some(mr), pinned), Arg::Number(0))
            | (Pending::Deregister(opened, mr, pinned), Arg::Number(..=-1 | 1..)) => {
                lock(&opened.regions).insert(mr, pinned);
            }
            (Pending::DestroyQueue(cq, kept), _) if !succeeded => poll::QUEUES.insert(cq, kept),
            _ => {}
        }
    }
}

unsafe fn adopt(opened: &Opened, qp: *mut ibv_qp, mut shadow: Option<Shadow>) {
    // SAFETY: it has just been made.
    let (number, service, send_cq) =
        unsafe { ((*qp).qp_num, Service::from_code((*qp).qp_type), (*qp).send_cq.addr()) };
    let pair = Arc::new_cyclic(|pair: &Weak<Pair>| {
        let pair = pair.clone();
        if let Some(shadow) = &mut shadow {
            shadow.publish(
                number,
                service,
                Box::new(move || pair.upgrade().is_some_and(|it| it.kill())),
            );
        }
        Pair {
            address: qp.expose_provenance().into(),
            shadow,
            send_cq,
            is_reliable: service.is_some_and(Service::is_reliable),
            doomed: Mutex::default(),
            batch: Mutex::default(),
        }
    });
    // SAFETY: as above.
    unsafe { batch::adopt(qp, &pair) };
    lock(&opened.pairs).insert(number, pair.clone());
    PAIRS.insert(qp.addr(), pair);
}

/// Only the fields that the mask names need have been set.
unsafe fn modified(qp: *mut ibv_qp, to: *mut ibv_qp_attr, mask: u32) {
    // SAFETY: the caller's promise.
    unsafe {
        let Some(pair) = PAIRS.get(qp.addr()) else { return };
        // A provider may change its builders with the state.
        batch::adopt(qp, pair);
        let state = (mask & IBV_QP_STATE != 0).then(|| State::from_code((*to).qp_state)).flatten();
        if state == Some(State::Reset) {
            *lock(&pair.doomed) = None;
        }
        let Some(shadow) = &pair.shadow else { return };
        shadow.show(|shown| {
            shown.state = state.unwrap_or(shown.state);
            if mask & IBV_QP_DEST_QPN != 0 {
                shown.peer_qp = (*to).dest_qp_num;
            }
            if mask & IBV_QP_AV != 0 {
                shown.address.lid = (*to).ah_attr.dlid;
            }
        });
    }
}
