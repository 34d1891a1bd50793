//! Enters the requests that calls post, with the regions that each of them uses.

use cordage_abi::verbs::*;

use super::{Ledger, Number, Queues};
use crate::watch::arguments::{chain, pieces};
use crate::watch::requests::{Request, Requests, builds};
use crate::watch::{Arg, Call};

impl Ledger {
    pub(super) unsafe fn enter_requests(
        &mut self,
        call: &Call<'_>,
        owner: usize,
        queues: &mut Queues,
    ) {
        let (context, mut serial) = (self.objects[&owner].context, self.serial);
        let region =
            |key| self.objects.get(self.numbered.get(&(context, Number::Key(key)))?)?.region;
        let mut post = |requests: &mut Requests, mut request: Request| {
            request.serial = serial;
            requests.push(request);
            serial += 1;
        };
        let signal_all = queues.signal_all;
        let signalled = |flags: u32| signal_all || flags & IBV_SEND_SIGNALED != 0;
        // SAFETY: the caller's promise. The builders are called on an extended queue pair.
        unsafe {
            match (call.name, call.arguments) {
                (_, &[_, Arg::Sends(first), _]) => {
                    for c in chain(first, |it| it.next) {
                        let is_source = matches!(
                            c.opcode,
                            IBV_WR_RDMA_WRITE..=IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV
                        );
                        let mut request = Request::new(c.wr_id, signalled(c.send_flags), is_source);
                        let is_local = matches!(c.opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW);
                        if !is_local && c.send_flags & IBV_SEND_INLINE == 0 {
                            request.set_pieces(pieces(c.sg_list, c.num_sge), region);
                        }
                        post(&mut queues.sends, request);
                    }
                }
                (_, &[_, Arg::Receives(first), _]) => {
                    for c in chain(first, |it| it.next) {
                        let mut request = Request::new(c.wr_id, true, false);
                        request.set_pieces(pieces(c.sg_list, c.num_sge), region);
                        post(&mut queues.receives, request);
                    }
                }
                ("ibv_bind_mw", &[_, _, Arg::Pointer(bind @ 1..)]) => {
                    let ibv_mw_bind { wr_id, send_flags, .. } = *(bind as *const _);
                    post(&mut queues.sends, Request::new(wr_id, signalled(send_flags), false));
                }
                ("ibv_wr_start" | "ibv_wr_abort", _) => queues.batch.clear(),
                ("ibv_wr_complete", _) => {
                    queues.batch.drain(..).for_each(|it| post(&mut queues.sends, it))
                }
                (
                    "ibv_wr_set_sge",
                    &[_, Arg::Number(lkey), Arg::Number(addr), Arg::Number(length)],
                ) => {
                    let sge =
                        ibv_sge { addr: addr as u64, length: length as u32, lkey: lkey as u32 };
                    queues
                        .batch
                        .last_mut()
                        .into_iter()
                        .for_each(|it| it.set_pieces(&[sge], region));
                }
                ("ibv_wr_set_sge_list", &[_, Arg::Number(len), Arg::Pieces(list)]) => {
                    let last = queues.batch.last_mut();
                    last.into_iter().for_each(|it| it.set_pieces(pieces(list, len), region));
                }
                (name, &[Arg::Qp(qp), ..]) if builds(name) => {
                    let ibv_qp_ex { wr_id, wr_flags, .. } = *qp.cast();
                    let is_source = name.contains("send") || name.contains("write");
                    queues.batch.push(Request::new(wr_id, signalled(wr_flags), is_source));
                }
                _ => {}
            }
        }
        self.serial = serial;
    }
}
