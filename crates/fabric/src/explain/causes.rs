//! The words for a responder's reasons, whether it is this process or a peer.

use cordage_link::verdict::{Cause, Denial, KeyFault};
use cordage_transport::State;

use super::names::{RIGHTS, STATES, counted};

pub(super) fn bytes(count: impl Into<u64>) -> String {
    counted(count, "byte")
}

/// `subject` is what made the access, and `place` the process whose memory it is.
pub(super) fn denial(denial: Denial, subject: &str, place: &str) -> String {
    let Denial { key, addr, len, fault } = denial;
    let region = format!("the region with key {key:#x} in {place}");
    match fault {
        KeyFault::Unknown => {
            format!("{subject} has the key {key:#x}, which no region in {place} has")
        }
        KeyFault::Deregistered => format!("{region} has been deregistered"),
        KeyFault::Domain => format!("{region} is in another protection domain than the queue pair"),
        KeyFault::Right(bits) => format!("{region} was registered without {}", RIGHTS.listed(bits)),
        KeyFault::Window => format!(
            "the key {key:#x} is that of a window in {place} which is not bound for this access"
        ),
        KeyFault::Unmapped => format!(
            "{region} is still registered, but its memory at {addr:#x} has been unmapped or protected"
        ),
        KeyFault::Outside { start, len: size } => {
            let (end, limit) = (addr.saturating_add(len.into()), start.saturating_add(size));
            let miss = match start.checked_sub(addr) {
                Some(early @ 1..) => format!("began {} before", bytes(early)),
                _ if addr > limit => format!("began {} past", bytes(addr - limit)),
                _ => format!("ran {} past", bytes(end.saturating_sub(limit))),
            };
            let size = bytes(size);
            format!(
                "{subject} {miss} {region}. It starts at {addr:#x}, and the region has {size} at {start:#x}"
            )
        }
    }
}

/// Why the queue pair `number` of the process `place` did not carry out a request.
pub(super) fn cause(cause: Cause, number: u32, place: &str) -> String {
    let pair = format!("QP {number:#08x} in {place}");
    match cause {
        Cause::State(State::Error) => format!("{pair} is in the state ERR"),
        Cause::State(state) => {
            format!(
                "{pair} is in the state {}, and receives only from RTR on",
                STATES.short(state as u32)
            )
        }
        Cause::Stranger { lid, qp } => {
            format!("{pair} is connected to QP {qp:#08x} at LID {lid} instead")
        }
        Cause::QueueKey { own, given } => {
            format!("its qkey is {given:#x}, but {pair} has {own:#x}")
        }
        Cause::NoReceive => format!("{pair} had no receive posted"),
        Cause::TooLong { receive, room } => {
            format!("the receive with wr_id {receive} on {pair} has room for only {}", bytes(room))
        }
        Cause::Buffer { receive, denial: denied } => format!(
            "the receive with wr_id {receive} on {pair} has a bad buffer: {}",
            denial(denied, "it", place)
        ),
        Cause::Memory(denied) => denial(denied, "it", place),
        Cause::Right(bits) => {
            format!("{pair} lacks {} in its qp_access_flags", RIGHTS.listed(bits))
        }
        Cause::Mtu { own, given } => {
            format!("it was sent with a path_mtu of {given}, but {pair} has {own}")
        }
        Cause::Misaligned(addr) => format!("its address {addr:#x} is not a multiple of 8"),
        Cause::TooManyReads(most) => {
            format!(
                "it is one more READ or atomic than the max_dest_rd_atomic of {most} on {pair} allows"
            )
        }
        Cause::NoSharedQueue(srq) => {
            format!("the XRC domain of {pair} has no shared receive queue numbered {srq:#x}")
        }
        Cause::Invalidate(key) => format!(
            "it asks to invalidate the key {key:#x}, which is no window of type 2 in the domain of {pair}"
        ),
        Cause::Overrun => format!("the receive completion queue of {pair} has overrun"),
        Cause::Rule => format!("a fault rule picked the receive on {pair}"),
        Cause::Malformed => "a part of it is missing or has the wrong length".into(),
    }
}
