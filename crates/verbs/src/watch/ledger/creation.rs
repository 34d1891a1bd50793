//! Enters the objects that calls make, and finds completion queues that are too small for them.

use cordage_abi::verbs::*;
use cordage_fabric::explain::names::counted;

use super::{Ledger, Number, Object, Queues, address, some_of};
use crate::watch::requests::Region;
use crate::watch::{Arg, Call, show, tell};

impl Ledger {
    pub(super) unsafe fn create(&mut self, call: &Call<'_>, made: Arg) {
        let objects =
            call.arguments.iter().filter(|it| it.kind().is_some_and(|it| it != "context"));
        // SAFETY: the caller's promise. Every object but a context begins with its context.
        unsafe {
            let mut object = Object {
                kind: made.kind().unwrap_or_default(),
                name: show::value(made),
                context: if let Arg::Context(_) = made {
                    0
                } else {
                    *(address(made) as *const usize)
                },
                uses: objects.map(|it| address(*it)).collect(),
                ..Object::default()
            };
            match (made, call.arguments) {
                (Arg::Mr(mr), _) => {
                    (object.number, object.region) =
                        (Some(Number::Key((*mr).lkey)), region(call, &*mr));
                }
                (Arg::Cq(_), &[_, Arg::Number(size), ..]) => object.size = size as u64,
                (Arg::Cq(cq), &[_, Arg::CqRequest(request)]) => {
                    (object.size, object.uses) =
                        ((*request).cqe.into(), vec![(*cq).channel.addr()]);
                }
                (Arg::Srq(srq), &[_, Arg::SrqRequest(request)]) => {
                    let ibv_srq_attr { max_wr: max_recv_wr, max_sge: max_recv_sge, .. } =
                        (*request).attr;
                    let capacity = ibv_qp_cap { max_recv_wr, max_recv_sge, ..Default::default() };
                    object.uses = vec![(*srq).pd.addr()];
                    // An XRC queue's completions name targets that this process may not have.
                    let is_xrc = call.name == "ibv_create_srq_ex"
                        && (*request.cast::<ibv_srq_init_attr_ex>()).comp_mask
                            & IBV_SRQ_INIT_ATTR_XRCD
                            != 0;
                    object.queues =
                        (!is_xrc).then(|| Box::new(Queues { capacity, ..Queues::default() }));
                }
                (Arg::Qp(qp), &[_, Arg::QpRequest(request)])
                    if (*qp).qp_type != IBV_QPT_XRC_RECV =>
                {
                    return self.create_queue_pair(qp, &*request, object);
                }
                _ => {}
            }
            self.insert(address(made), object);
        }
    }

    unsafe fn create_queue_pair(
        &mut self,
        qp: *mut ibv_qp,
        request: &ibv_qp_init_attr,
        mut object: Object,
    ) {
        // SAFETY: it has just been made.
        let ibv_qp { pd, send_cq, recv_cq, srq, qp_num, .. } = unsafe { *qp };
        let (capacity, signal_all, shared) = (request.cap, request.sq_sig_all != 0, srq.addr());
        object.uses = vec![pd.addr(), send_cq.addr(), recv_cq.addr(), shared];
        object.number = Some(Number::QueuePair(qp_num));
        object.queues =
            Some(Box::new(Queues { capacity, signal_all, shared, ..Queues::default() }));
        self.insert(qp.addr(), object);
        let receives = match self.queues(shared) {
            Some(queues) => (shared, queues.capacity.max_recv_wr),
            None => (qp.addr(), capacity.max_recv_wr),
        };
        let feeds =
            [(send_cq, true, (qp.addr(), capacity.max_send_wr)), (recv_cq, false, receives)];
        let was_short = |cq: &Object| cq.demand > cq.size;
        let short_before =
            [send_cq, recv_cq].map(|cq| self.objects.get(&cq.addr()).is_some_and(was_short));
        for (cq, sends, (feeder, depth)) in feeds {
            let Some(cq) = self.objects.get_mut(&cq.addr()) else { continue };
            cq.demand += u64::from(depth);
            cq.demand -= cq.feeders.insert((feeder, sends), depth.into()).unwrap_or(0);
        }
        if !short_before[0] {
            self.check_size(send_cq.addr());
        }
        if !short_before[1] && recv_cq != send_cq {
            self.check_size(recv_cq.addr());
        }
    }

    pub(super) fn check_size(&self, cq: usize) {
        let Some(cq) = self.objects.get(&cq).filter(|cq| cq.demand > cq.size) else { return };
        let mut feeders: Vec<_> = cq.feeders.iter().filter(|(_, depth)| **depth > 0).collect();
        feeders.sort_by_key(|((address, sends), _)| (*address, !sends));
        let feeders = feeders.into_iter().filter_map(|((address, sends), depth)| {
            let requests = counted(*depth, if *sends { "send" } else { "receive" });
            Some(format!("{requests} of {}", self.objects.get(address)?.name))
        });
        tell(&format!(
            "{} is smaller than its queues: it was asked to hold {}, but they can leave {} in it ({}). \
             It overruns if it is polled too late",
            cq.name,
            counted(cq.size, "completion"),
            cq.demand,
            some_of(feeders),
        ));
    }
}

/// The memory of a region that has just been registered, if it is in the process's address space.
fn region(call: &Call<'_>, mr: &ibv_mr) -> Option<Region> {
    let (address, len) = (mr.addr as u64, mr.length as u64);
    let (start, access) = match (call.name, call.arguments) {
        ("ibv_reg_mr" | "ibv_reg_buf_mr", &[.., Arg::Number(access)]) => (address, access as u32),
        (
            "ibv_reg_mr_iova" | "ibv_reg_mr_iova2",
            &[.., Arg::Number(start), Arg::Number(access)],
        ) => (start as u64, access as u32),
        _ => return None,
    };
    let start = if access & IBV_ACCESS_ZERO_BASED != 0 { 0 } else { start };
    Some(Region { address, len, start, on_demand: access & IBV_ACCESS_ON_DEMAND != 0 })
}
