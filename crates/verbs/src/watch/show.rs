//! Calls, results and completions as text. The functions here follow the program's pointers, and read
//! only the fields that the verb does.

use std::ffi::{CStr, c_int};
use std::fmt::Write;
use std::net::Ipv6Addr;

use cordage_abi::verbs::*;
use cordage_fabric::explain::names::{Names, RIGHTS, STATES, STATUSES, TYPES};

use super::arguments::{chain, pieces};
use super::{Arg, Call};

pub const ATTRIBUTES: Names = Names::new(
    "IBV_QP_",
    "STATE CUR_STATE EN_SQD_ASYNC_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT \
     RETRY_CNT RNR_RETRY RQ_PSN MAX_QP_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN MAX_DEST_RD_ATOMIC \
     PATH_MIG_STATE CAP DEST_QPN - - - - RATE_LIMIT",
);
pub const COMMANDS: Names = Names::new(
    "",
    "create_id destroy_id bind_addr resolve_addr resolve_route query_route connect listen accept \
     reject disconnect init_qp_attr get_cm_event get_option set_option notify join_multicast \
     leave_multicast migrate_id query bind_addr resolve_addr join_multicast",
);
const OPERATIONS: Names = Names::new(
    "IBV_WR_",
    "RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP \
     ATOMIC_FETCH_AND_ADD LOCAL_INV BIND_MW SEND_WITH_INV TSO",
);
const COMPLETED: Names = Names::new(
    "IBV_WC_",
    "SEND RDMA_WRITE RDMA_READ COMP_SWAP FETCH_ADD BIND_MW LOCAL_INV TSO FLUSH ATOMIC_WRITE",
);
const SEND_FLAGS: Names = Names::new("IBV_SEND_", "FENCE SIGNALED SOLICITED INLINE IP_CSUM");
const EVENTS: Names = Names::new(
    "IBV_EVENT_",
    "CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED PATH_MIG PATH_MIG_ERR DEVICE_FATAL \
     PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE SM_CHANGE SRQ_ERR SRQ_LIMIT_REACHED \
     QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE WQ_FATAL",
);
/// A longer chain of requests is cut short.
const MAX_CHAIN: usize = 16;

pub fn errno(errno: c_int) -> String {
    macro_rules! names {
        ($($name:ident)*) => {
            match errno {
                $(libc::$name => stringify!($name).into(),)*
                _ => format!("errno {errno}"),
            }
        };
    }
    names!(EPERM ENOENT EINTR EIO EBADF EAGAIN ENOMEM EACCES EFAULT EBUSY EEXIST ENODEV EINVAL EMFILE
        ENOSPC ENOSYS ENODATA EPROTO EOPNOTSUPP EAFNOSUPPORT EADDRINUSE EADDRNOTAVAIL ENETUNREACH
        ETIMEDOUT ECONNREFUSED)
}

pub unsafe fn call(call: &Call<'_>) -> String {
    // SAFETY: the caller's promise.
    let shown = call.names.iter().zip(call.arguments).filter_map(|(&name, &argument)| unsafe {
        Some(match (name, argument) {
            ("result" | "count" | "now" | "init" | "into" | "bad" | "cq_context", _) => {
                return None;
            }
            (_, Arg::EventSource(_)) => return None,
            ("mask", _) if call.name == "ibv_modify_qp" => return None,
            (_, Arg::QpAttributes(to)) => match call.arguments {
                [_, _, Arg::Number(mask)] => attributes(to, *mask as u32),
                _ => return None,
            },
            (_, Arg::Sends(first)) => {
                let Arg::Qp(qp) = call.arguments[0] else { return None };
                several(chain(first, |it| it.next), |request| send(request, (*qp).qp_type))
            }
            ("access", Arg::Number(bits)) => format!("access={}", RIGHTS.flags(bits as u32)),
            ("mask" | "start" | "addr" | "key" | "lkey" | "rkey" | "qkey", Arg::Number(number)) => {
                format!("{name}={number:#x}")
            }
            (_, Arg::Pieces(list)) => match call.arguments.iter().rev().find_map(number) {
                Some(len) => scatter(list, len as c_int),
                None => format!("{name}={list:p}"),
            },
            (_, Arg::Number(_) | Arg::Pointer(_)) => format!("{name}={}", value(argument)),
            _ => value(argument),
        })
    });
    let mut shown: Vec<_> = shown.collect();
    if let [Arg::Qp(qp), ..] = call.arguments
        && super::requests::builds(call.name)
    {
        // SAFETY: the builders are called on an extended queue pair.
        let ibv_qp_ex { wr_id, wr_flags, .. } = unsafe { *qp.cast() };
        shown.insert(1, format!("wr_id={wr_id}, flags={}", SEND_FLAGS.flags(wr_flags)));
    }
    format!("{}({})", call.name, shown.join(", "))
}

fn number(argument: &Arg) -> Option<i128> {
    if let Arg::Number(number) = argument { Some(*number) } else { None }
}

/// What follows a call that has succeeded.
pub unsafe fn outcome(call: &Call<'_>, result: Arg) -> String {
    // SAFETY: the caller's promise.
    unsafe {
        match (call.name, call.arguments, result) {
            (_, _, Arg::Nothing) => String::new(),
            ("ibv_get_async_event", [_, event], _) => format!(" -> {}", value(*event)),
            ("ibv_get_cq_event", [_, Arg::EventSource(cq), _], _) => {
                format!(" -> {}", value((**cq).into()))
            }
            ("ibv_query_qp", [_, Arg::QpAttributes(now), ..], _) => {
                format!(" -> {}", attributes(*now, IBV_QP_STATE))
            }
            ("ibv_get_device_name", _, Arg::Pointer(name)) => {
                format!(" = {:?}", CStr::from_ptr(name as *const _))
            }
            ("ibv_get_device_guid", _, Arg::Number(guid)) => {
                format!(" = {:#018x}", u64::from_be(guid as u64))
            }
            (.., Arg::Cq(cq)) => format!(" = {}, cqe={}", value(result), (*cq).cqe),
            _ => format!(" = {}", value(result)),
        }
    }
}

/// An object is named by the number that others know it by, or else by its handle.
pub unsafe fn value(argument: Arg) -> String {
    // SAFETY: the caller's promise.
    unsafe {
        match argument {
            Arg::Number(number) => number.to_string(),
            Arg::Device(device) => {
                let name = CStr::from_ptr((&raw const (*device).name).cast());
                name.to_string_lossy().escape_debug().to_string()
            }
            Arg::Context(context) => value((*context).device.into()),
            Arg::Pd(pd) => format!("PD {}", (*pd).handle),
            Arg::Td(td) => format!("TD {td:p}"),
            Arg::Xrcd(xrcd) => format!("XRCD {xrcd:p}"),
            Arg::Mr(mr) => format!("MR {:#x}", (*mr).lkey),
            Arg::Mw(mw) => format!("MW {:#x}", (*mw).rkey),
            Arg::Dm(dm) => format!("DM {}", (*dm).handle),
            Arg::Channel(channel) => format!("channel {}", (*channel).fd),
            Arg::Cq(cq) => format!("CQ {}", (*cq).handle),
            Arg::Srq(srq) => format!("SRQ {}", (*srq).handle),
            Arg::Qp(qp) => format!("QP {:#08x}", (*qp).qp_num),
            Arg::Ah(ah) => format!("AH {}", (*ah).handle),
            Arg::CqRequest(it) => format!("{{cqe={} wc_flags={:#x}}}", (*it).cqe, (*it).wc_flags),
            Arg::SrqRequest(it) => value((&raw mut (*it).attr).into()),
            Arg::SrqAttributes(it) => {
                let ibv_srq_attr { max_wr, max_sge, srq_limit } = *it;
                format!("{{max_wr={max_wr} max_sge={max_sge} srq_limit={srq_limit}}}")
            }
            Arg::QpRequest(it) => queue_pair(&*it),
            Arg::Address(it) => address(it),
            Arg::Receives(first) => several(chain(first, |it| it.next), |request| receive(request)),
            Arg::Event(event) => match ((*event).event_type, (*event).element) {
                (kind @ IBV_EVENT_CQ_ERR, cq) => event_on(kind, cq.cast::<ibv_cq>().into()),
                (kind @ (IBV_EVENT_SRQ_ERR | IBV_EVENT_SRQ_LIMIT_REACHED), srq) => {
                    event_on(kind, srq.cast::<ibv_srq>().into())
                }
                (kind @ (..=IBV_EVENT_PATH_MIG_ERR | IBV_EVENT_QP_LAST_WQE_REACHED), qp) => {
                    event_on(kind, qp.cast::<ibv_qp>().into())
                }
                (kind, _) => EVENTS.full(kind),
            },
            other => match other.pointer() {
                None | Some(0) => "NULL".into(),
                Some(address) => format!("{address:#x}"),
            },
        }
    }
}

unsafe fn event_on(kind: u32, object: Arg) -> String {
    // SAFETY: an object lives until its event has been acknowledged.
    format!("{} on {}", EVENTS.full(kind), unsafe { value(object) })
}

fn several<T>(mut items: impl Iterator<Item = T>, show: impl FnMut(T) -> String) -> String {
    let shown: Vec<_> = items.by_ref().take(MAX_CHAIN).map(show).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

unsafe fn queue_pair(request: &ibv_qp_init_attr) -> String {
    let (mut text, cap) = (format!("{{{}", TYPES.short(request.qp_type)), request.cap);
    // SAFETY: the caller's promise. The ends of an XRC connection leave some of these unset.
    unsafe {
        if request.qp_type != IBV_QPT_XRC_RECV {
            let _ = write!(text, " send_cq={}", value(request.send_cq.into()));
        }
        if !matches!(request.qp_type, IBV_QPT_XRC_SEND | IBV_QPT_XRC_RECV) {
            let (cq, srq) = (value(request.recv_cq.into()), value(request.srq.into()));
            let _ = write!(text, " recv_cq={cq} srq={srq}");
        }
    }
    format!("{text} {} sq_sig_all={}}}", capacity(cap), request.sq_sig_all)
}

pub fn capacity(cap: ibv_qp_cap) -> String {
    let ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data } = cap;
    format!(
        "max_send_wr={max_send_wr} max_recv_wr={max_recv_wr} max_send_sge={max_send_sge} \
         max_recv_sge={max_recv_sge} max_inline_data={max_inline_data}"
    )
}

unsafe fn address(c: *const ibv_ah_attr) -> String {
    // SAFETY: the caller's promise.
    unsafe {
        let global = ((*c).is_global != 0).then(|| {
            let (gid, index) = (Ipv6Addr::from((*c).grh.dgid.raw), (*c).grh.sgid_index);
            format!(" dgid={gid} sgid_index={index}")
        });
        let (lid, level, port) = ((*c).dlid, (*c).sl, (*c).port_num);
        format!("{{dlid={lid} sl={level} port_num={port}{}}}", global.unwrap_or_default())
    }
}

unsafe fn attributes(c: *const ibv_qp_attr, mask: u32) -> String {
    let (mut fields, mut rest) = (Vec::new(), mask);
    macro_rules! show {
        ($($bit:ident: $($field:ident)+ => $show:expr;)*) => {$(
            if mask & $bit != 0 {
                rest &= !$bit;
                // SAFETY: the caller's promise, and the mask names the field.
                $(fields.push(format!("{}={}", stringify!($field), $show(unsafe { (*c).$field })));)+
            }
        )*};
    }
    let hex = |number: u32| format!("{number:#x}");
    show! {
        IBV_QP_STATE: qp_state => |state| STATES.short(state);
        IBV_QP_CUR_STATE: cur_qp_state => |state| STATES.short(state);
        IBV_QP_ACCESS_FLAGS: qp_access_flags => |bits| RIGHTS.flags(bits);
        IBV_QP_PKEY_INDEX: pkey_index => u32::from;
        IBV_QP_PORT: port_num => u32::from;
        IBV_QP_QKEY: qkey => hex;
        IBV_QP_PATH_MTU: path_mtu => |code| Names::new("", "- 256 512 1024 2048 4096").short(code);
        IBV_QP_DEST_QPN: dest_qp_num => |number| format!("{number:#08x}");
        IBV_QP_RQ_PSN: rq_psn => hex;
        IBV_QP_SQ_PSN: sq_psn => hex;
        IBV_QP_TIMEOUT: timeout => u32::from;
        IBV_QP_RETRY_CNT: retry_cnt => u32::from;
        IBV_QP_RNR_RETRY: rnr_retry => u32::from;
        IBV_QP_MIN_RNR_TIMER: min_rnr_timer => u32::from;
        IBV_QP_MAX_QP_RD_ATOMIC: max_rd_atomic => u32::from;
        IBV_QP_MAX_DEST_RD_ATOMIC: max_dest_rd_atomic => u32::from;
    }
    if mask & IBV_QP_AV != 0 {
        // SAFETY: as above.
        fields.push(format!("ah_attr={}", unsafe { address(&raw const (*c).ah_attr) }));
    }
    fields.extend(Some(rest & !IBV_QP_AV).filter(|rest| *rest != 0).map(|it| ATTRIBUTES.flags(it)));
    format!("{{{}}}", fields.join(" "))
}

unsafe fn scatter(list: *const ibv_sge, len: c_int) -> String {
    let piece = |it: &ibv_sge| format!("{} B at {:#x} lkey={:#x}", it.length, it.addr, it.lkey);
    // SAFETY: the caller's promise.
    match unsafe { pieces(list, len) } {
        [] if len != 0 => format!("num_sge={len}"),
        list => format!("[{}]", several(list.iter(), piece)),
    }
}

pub unsafe fn receive(c: &ibv_recv_wr) -> String {
    // SAFETY: the caller's promise.
    format!("{{wr_id={} {}}}", c.wr_id, unsafe { scatter(c.sg_list, c.num_sge) })
}

pub unsafe fn send(c: &ibv_send_wr, service: u32) -> String {
    let mut parts = vec![format!("wr_id={}", c.wr_id), OPERATIONS.short(c.opcode)];
    // SAFETY: the caller's promise. The opcode and the type select the unions' members.
    unsafe {
        if !matches!(c.opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW) {
            parts.push(scatter(c.sg_list, c.num_sge));
        }
        parts.extend(match c.opcode {
            _ if service == IBV_QPT_UD => {
                let send_wr_ud { ah, remote_qpn, remote_qkey } = c.wr.ud;
                Some(format!(
                    "to QP {remote_qpn:#08x} qkey={remote_qkey:#x} by {}",
                    value(ah.into())
                ))
            }
            IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM | IBV_WR_RDMA_READ => {
                Some(format!("remote={:#x} rkey={:#x}", c.wr.rdma.remote_addr, c.wr.rdma.rkey))
            }
            IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                let send_wr_atomic { remote_addr, compare_add, swap, rkey } = c.wr.atomic;
                let operands = match c.opcode {
                    IBV_WR_ATOMIC_FETCH_AND_ADD => format!("add={compare_add}"),
                    _ => format!("compare={compare_add} swap={swap}"),
                };
                Some(format!("remote={remote_addr:#x} rkey={rkey:#x} {operands}"))
            }
            IBV_WR_BIND_MW => {
                let ibv_mw_bind_info { addr, length, .. } = c.bind_mw.bind_info;
                Some(format!("rkey={:#x} to {length} B at {addr:#x}", c.bind_mw.rkey))
            }
            _ => None,
        });
    }
    parts.extend(match c.opcode {
        IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM => Some(immediate(c.imm_data)),
        IBV_WR_SEND_WITH_INV | IBV_WR_LOCAL_INV => Some(format!("invalidate={:#x}", c.imm_data)),
        _ => None,
    });
    parts.extend((service == IBV_QPT_XRC_SEND).then(|| format!("remote_srqn={:#x}", c.qp_type)));
    parts.extend((c.send_flags != 0).then(|| SEND_FLAGS.flags(c.send_flags)));
    format!("{{{}}}", parts.join(" "))
}

/// It travels in network byte order.
fn immediate(value: u32) -> String {
    format!("imm={:#x}", u32::from_be(value))
}

pub fn completion(c: &ibv_wc) -> String {
    let head = format!("{{wr_id={} on QP {:#08x}", c.wr_id, c.qp_num);
    let what = match c.opcode {
        _ if c.status != IBV_WC_SUCCESS => return format!("{head} {}}}", STATUSES.full(c.status)),
        IBV_WC_RECV => format!("RECV from QP {:#08x}", c.src_qp),
        IBV_WC_RECV_RDMA_WITH_IMM => "RECV_RDMA_WITH_IMM".into(),
        opcode => COMPLETED.short(opcode),
    };
    let extra = match c.wc_flags {
        flags if flags & IBV_WC_WITH_IMM != 0 => format!(" {}", immediate(c.imm_data)),
        flags if flags & IBV_WC_WITH_INV != 0 => format!(" invalidated={:#x}", c.imm_data),
        _ => String::new(),
    };
    format!("{head} {what} {} B{extra} SUCCESS}}", c.byte_len)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lists_of_names_agree_with_the_header() {
        macro_rules! check {
            ($($names:ident.$how:ident: $($constant:ident)*;)*) => {
                $($(assert_eq!($names.$how($constant), stringify!($constant));)*)*
            };
        }
        check! {
            ATTRIBUTES.listed: IBV_QP_AV IBV_QP_SQ_PSN IBV_QP_DEST_QPN IBV_QP_RATE_LIMIT;
            RIGHTS.listed: IBV_ACCESS_REMOTE_ATOMIC IBV_ACCESS_HUGETLB;
            SEND_FLAGS.listed: IBV_SEND_INLINE;
            STATUSES.full: IBV_WC_REM_ACCESS_ERR IBV_WC_RNR_RETRY_EXC_ERR IBV_WC_GENERAL_ERR;
            STATES.full: IBV_QPS_ERR;
            TYPES.full: IBV_QPT_UD IBV_QPT_XRC_RECV;
            OPERATIONS.full: IBV_WR_RDMA_READ IBV_WR_TSO;
            COMPLETED.full: IBV_WC_LOCAL_INV;
            EVENTS.full: IBV_EVENT_DEVICE_FATAL IBV_EVENT_WQ_FATAL;
        }
    }
}
