//! Real devices that the program uses directly: counters, the trace, fault rules and limits, on trust.
//!
//! The stock library and its provider do the work. The exports pass through [`forward`], and the
//! function tables of a context, an extended queue pair and an extended completion queue are
//! rewritten in place, with the provider's functions kept for each object.
//!
//! A function here is `unsafe` when it follows the program's pointers, which the verb's contract covers.

/// Replaces entries of the table at `$table`, and keeps the provider's in `$kept`. A line gives the
/// entry, the verb's name in C, its signature, its way of [returning](crate::border::returns) failure,
/// and what serves it. An entry that is missing or already replaced is left alone.
macro_rules! interpose {
    ($table:expr, $kept:expr; $(
        $field:ident as $name:ident($($argument:ident: $type:ty),*) -> $result:ty, $returns:ident,
            $body:expr;
    )*) => {$({
        static ENTRY: unsafe extern "C" fn($($type),*) -> $result = {
            #[allow(clippy::unused_unit)]
            unsafe extern "C" fn entry($($argument: $type),*) -> $result {
                // SAFETY: the program keeps the verb's contract.
                unsafe {
                    let verb = || {
                        $crate::border::catch(|| $body)
                            .unwrap_or_else(|errno| $crate::border::returns::$returns(Err(errno)))
                    };
                    match $crate::watch::is_on() {
                        true => observed!($name, $returns, ($($argument),*), verb),
                        false => verb(),
                    }
                }
            }
            entry
        };
        if let Some(inner) = $table.$field.filter(|inner| *inner as usize != ENTRY as usize) {
            $kept.$field = Some(inner);
            $table.$field = Some(ENTRY);
        }
    })*};
}

mod batch;
mod context;
mod objects;
mod poll;
mod post;
mod registry;

use std::cell::Cell;

use cordage_fabric::card::{Card, Op};

use crate::border::{Errno, Result, catch, keeping_errno, lock, uncancellable};
use crate::watch::{Arg, Because};

thread_local! {
    /// The stock library builds some verbs from others, which must not count again.
    static INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs work of our own that may make system calls.
fn quietly<T>(work: impl FnOnce() -> T) -> T {
    keeping_errno(|| uncancellable(work))
}

/// Fails if a rule says that this call does.
#[inline]
fn check(card: &Card, verb: &str, op: Option<Op>, qp: Option<u32>) -> Result<()> {
    let errno = card.injected_errno(verb, op, qp);
    errno.map_or(Ok(()), |errno| Err(Errno(errno))).because("a fault rule picked it")
}

/// Runs a real device's verb that is not on the data path, unless a rule or a quota refuses it.
///
/// # Safety
/// The program keeps the verb's contract.
pub unsafe fn forward<R: Copy + Into<Arg>>(
    name: &str,
    arguments: &[Arg],
    verb: impl FnOnce() -> R,
) -> Result<R> {
    // A thread may be cancelled while it waits for an event.
    if name.ends_with("_event") || name == "ibv_ack_cq_events" || INSIDE.replace(true) {
        return Ok(verb());
    }
    let result = uncancellable(|| {
        // SAFETY: the caller's promise.
        let pending = keeping_errno(|| catch(|| unsafe { objects::before(name, arguments) }))?;
        let result = verb();
        let _ = keeping_errno(|| {
            catch(|| {
                // SAFETY: the caller's promise, and the verb has returned this.
                unsafe { objects::after(pending, result.into()) };
                Ok(())
            })
        });
        Ok(result)
    });
    INSIDE.set(false);
    result
}
