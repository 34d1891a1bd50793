//! Which modifications are legal (clause 11.2.4.2), as Linux's verbs layer judges them.

use crate::MAX_READS;
use crate::attributes::{Attributes, Mask, Refusal, Service, State};
use crate::frame::MASK_24;
use crate::request::Access;

const REQUESTER: Mask = Mask::MAX_READS.union(Mask::RETRIES).union(Mask::RNR_RETRIES);
const RESPONDER: Mask = Mask::MAX_PEER_READS.union(Mask::RNR_TIMER);

/// The attributes that mean nothing to one end of an XRC connection, and that it may be given anyway.
fn ignored(service: Service) -> Mask {
    match service {
        Service::XrcSend => RESPONDER,
        Service::XrcReceive => REQUESTER,
        _ => Mask::empty(),
    }
}

/// The required and the optional attributes of a transition, if it exists.
fn rule(service: Service, from: State, to: State) -> Option<(Mask, Mask)> {
    use State::{Error, Init, Reset, Rtr, Rts, Sqd, Sqe};
    let none = Mask::empty();
    let connected = |mask| if service == Service::Ud { none } else { mask };
    let reliable = |mask| if service.is_reliable() { mask } else { none };
    let admission = if service == Service::Ud { Mask::QKEY } else { Mask::ACCESS };
    let paths = connected(Mask::ALTERNATE_PATH | Mask::MIGRATION);
    let initial = Mask::PKEY_INDEX | Mask::PORT | admission;
    let running = Mask::CURRENT_STATE | admission | paths | reliable(Mask::RNR_TIMER);
    Some(match (from, to) {
        (Reset, Error) => return None,
        (_, Reset | Error) => (none, none),
        (Reset, Init) => (initial, none),
        (Init, Init) => (none, initial),
        (Init, Rtr) => (
            connected(Mask::ADDRESS | Mask::MTU | Mask::PEER_QP | Mask::RECEIVE_PSN)
                | reliable(RESPONDER),
            Mask::PKEY_INDEX | admission | connected(Mask::ALTERNATE_PATH),
        ),
        (Rtr, Rts) => (Mask::SEND_PSN | reliable(Mask::TIMEOUT | REQUESTER), running),
        (Rts | Sqd, Rts) => (none, running),
        (Rts, Sqd) => (none, Mask::NOTIFY_DRAINED),
        (Sqd, Sqd) => {
            let timers = reliable(Mask::PORT | Mask::TIMEOUT | REQUESTER | RESPONDER);
            (none, Mask::PKEY_INDEX | admission | paths | connected(Mask::ADDRESS) | timers)
        }
        (Sqe, Rts) => (none, Mask::CURRENT_STATE | admission),
        _ => return None,
    })
}

/// The attributes after setting those of `new` that `mask` selects.
pub(crate) fn apply(
    service: Service,
    old: &Attributes,
    new: &Attributes,
    mask: Mask,
) -> Result<Attributes, Refusal> {
    let mask = mask - ignored(service);
    let state = if mask.contains(Mask::STATE) { new.state } else { old.state };
    let (required, optional) =
        rule(service, old.state, state).ok_or(Refusal::Transition(old.state, state))?;
    let missing = required - ignored(service) - mask;
    let unexpected = mask - required - optional - Mask::STATE;
    if !missing.is_empty() {
        return Err(Refusal::Missing(missing));
    }
    if !unexpected.is_empty() {
        return Err(Refusal::Unexpected(unexpected));
    }
    check_values(old, new, mask)?;

    let mut result = if state == State::Reset { Attributes::default() } else { *old };
    macro_rules! take {
        ($($bit:ident => $field:ident),*) => {
            $(if mask.contains(Mask::$bit) { result.$field = new.$field; })*
        };
    }
    take!(ACCESS => access, PKEY_INDEX => pkey_index, PORT => port, QKEY => qkey, ADDRESS => address,
        MTU => mtu, TIMEOUT => timeout, RETRIES => retries, RNR_RETRIES => rnr_retries,
        RECEIVE_PSN => receive_psn, MAX_READS => max_reads, RNR_TIMER => rnr_timer,
        SEND_PSN => send_psn, MAX_PEER_READS => max_peer_reads, PEER_QP => peer_qp);
    if old.state != State::Sqd {
        result.notify_drained = mask.contains(Mask::NOTIFY_DRAINED) && new.notify_drained;
    }
    // Hardware keeps the bits that it has room for, and programs pass random numbers as PSNs.
    result.access &= Access::REMOTE | Access::LOCAL_WRITE;
    result.receive_psn &= MASK_24;
    result.send_psn &= MASK_24;
    result.peer_qp &= MASK_24;
    (result.state, result.current_state) = (state, state);
    Ok(result)
}

fn check_values(old: &Attributes, new: &Attributes, mask: Mask) -> Result<(), Refusal> {
    if mask.contains(Mask::ALTERNATE_PATH) {
        return Err(Refusal::Unsupported("an alternate path"));
    }
    let faults = [
        (Mask::CURRENT_STATE, new.current_state != old.state, "it is not in the state given"),
        (Mask::PORT, new.port != 1, "the only port is 1"),
        (Mask::PKEY_INDEX, new.pkey_index != 0, "the only partition index is 0"),
        (Mask::TIMEOUT, new.timeout > 31, "the timeout code is above 31"),
        (Mask::RNR_TIMER, new.rnr_timer > 31, "the RNR timer code is above 31"),
        (Mask::RETRIES, new.retries > 7, "the retry count is above 7"),
        (Mask::RNR_RETRIES, new.rnr_retries > 7, "the RNR retry count is above 7"),
        (Mask::MAX_READS, new.max_reads > MAX_READS, "too many outstanding READs"),
        (Mask::MAX_PEER_READS, new.max_peer_reads > MAX_READS, "too many incoming READs"),
    ];
    match faults.into_iter().find(|&(bit, wrong, _)| wrong && mask.contains(bit)) {
        Some((.., why)) => Err(Refusal::Invalid(why)),
        None => Ok(()),
    }
}
