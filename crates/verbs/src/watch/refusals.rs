//! Why a call was refused. Whoever refuses it notes the reason, and the numbers are added here.

use std::cell::Cell;
use std::ffi::c_int;
use std::fmt::Display;

use cordage_abi::verbs::*;
use cordage_fabric::explain::Log;
use cordage_fabric::explain::names::{STATES, TYPES};
use cordage_fabric::{Error, Refusal, State};

use super::show::{self, ATTRIBUTES};
use super::{Arg, Call, ledger};
use crate::border::Result;

thread_local! {
    /// The reason for this thread's latest refusal.
    static REASON: Cell<Option<(String, Option<Refusal>)>> = const { Cell::new(None) };
}

#[cold]
fn keep(text: &dyn Display, refusal: Option<Refusal>) {
    if Log::explanations().is_some() {
        // A thread that is ending may have lost its variables.
        let _ = REASON.try_with(|reason| reason.set(Some((text.to_string(), refusal))));
    }
}

fn take() -> Option<(String, Option<Refusal>)> {
    Log::explanations().and_then(|_| REASON.try_with(Cell::take).ok()?)
}

pub fn take_text() -> Option<String> {
    take().map(|(text, _)| text)
}

/// Notes the error for which the present call is about to fail.
#[cold]
pub fn note(error: &(dyn std::error::Error + 'static)) {
    match error.downcast_ref() {
        Some(Error::Refused(refusal)) => keep(error, Some(*refusal)),
        _ => keep(error, None),
    }
}

/// Gives a failure its reason.
pub trait Because {
    fn because(self, why: &'static str) -> Self;
}

impl<T> Because for Result<T> {
    #[inline(always)]
    fn because(self, why: &'static str) -> Self {
        self.inspect_err(|_| keep(&why, None))
    }
}

/// Whether an error is more than "nothing yet".
pub fn is_refusal(errno: c_int) -> bool {
    !matches!(errno, libc::EAGAIN | libc::EINTR)
}

pub fn meaning(errno: c_int) -> String {
    match errno {
        libc::EOPNOTSUPP => "the device does not support that".into(),
        _ => {
            let text = std::io::Error::from_raw_os_error(errno).to_string().to_lowercase();
            text.split(" (os error").next().unwrap_or_default().into()
        }
    }
}

/// The sentence for a call that has failed.
pub unsafe fn explain(call: &Call<'_>, errno: c_int) -> String {
    // SAFETY: the caller's promise.
    unsafe {
        let why = match take() {
            Some((text, Some(refusal))) => with_numbers(call, refusal, text),
            Some((text, None)) => text,
            None => without_reason(call, errno),
        };
        format!("{} failed with {}: {why}", subject(call), show::errno(errno))
    }
}

/// The call, with only the refused one of a chain of requests.
unsafe fn subject(call: &Call<'_>) -> String {
    // SAFETY: the caller's promise. A post that fails on a live queue sets the bad request.
    unsafe {
        let bad = match *call.arguments {
            [Arg::Qp(qp), Arg::Sends(first), Arg::BadSend(bad)] => {
                let mut chain = super::arguments::chain(first, |it| it.next);
                chain.find(|it| std::ptr::eq(*it, *bad)).map(|it| show::send(it, (*qp).qp_type))
            }
            [_, Arg::Receives(first), Arg::BadReceive(bad)] => {
                let mut chain = super::arguments::chain(first, |it| it.next);
                chain.find(|it| std::ptr::eq(*it, *bad)).map(|it| show::receive(it))
            }
            _ => None,
        };
        match bad {
            Some(request) => {
                format!("{}({}, {request})", call.name, show::value(call.arguments[0]))
            }
            None => show::call(call),
        }
    }
}

unsafe fn with_numbers(call: &Call<'_>, refusal: Refusal, text: String) -> String {
    let name = |state: State| STATES.short(state as u32);
    // SAFETY: the caller's promise.
    let transition = || unsafe {
        let [Arg::Qp(qp), Arg::QpAttributes(to), Arg::Number(mask)] = *call.arguments else {
            return "the transition".into();
        };
        let from = crate::verbs::state_of(qp).unwrap_or((*qp).state);
        let to = if mask as u32 & IBV_QP_STATE != 0 { (*to).qp_state } else { from };
        let [from, to] = [from, to].map(|state| STATES.short(state));
        format!("on {}, the transition from {from} to {to}", TYPES.short((*qp).qp_type))
    };
    let posts = call.name.starts_with("ibv_post_") || call.name == "ibv_wr_complete";
    match refusal {
        Refusal::Missing(mask) => {
            format!("{} also needs {}", transition(), ATTRIBUTES.listed(mask.bits()))
        }
        Refusal::Unexpected(mask) => {
            format!("{} does not take {}", transition(), ATTRIBUTES.listed(mask.bits()))
        }
        Refusal::Transition(from, to) => format!(
            "there is no transition from {} to {}; the way is RESET, INIT, RTR, RTS",
            name(from),
            name(to)
        ),
        Refusal::State(state) if posts => {
            let needed = if call.name == "ibv_post_recv" { "INIT" } else { "RTS" };
            format!("the queue pair is in the state {}, and must first reach {needed}", name(state))
        }
        Refusal::Full(_) if posts => text + &ledger::occupancy(call).unwrap_or_default(),
        Refusal::Invalid(_) if posts => text + &ledger::made_with(call).unwrap_or_default(),
        _ => text,
    }
}

fn without_reason(call: &Call<'_>, errno: c_int) -> String {
    let null = call.arguments.iter().position(|argument| argument.pointer() == Some(0));
    match (errno, null) {
        (libc::EBUSY, _) => ledger::users(call.arguments[0]),
        (libc::EINVAL, Some(index)) => format!("its argument `{}` is null", call.names[index]),
        (libc::EINVAL, None) => "an object or a list that it names is null".into(),
        _ => meaning(errno),
    }
}
