//! `cordage run --trace` and `--explain`: watching a program's verbs from the C side.
//!
//! The exports ask [`is_on`]. The function tables are [wrapped](tables) when they are made, so a program
//! that is not watched pays nothing on the data path. Either way a verb becomes a [`Call`].

/// Runs the closure `$verb` as a call of `$name` with these arguments. It asks what [`observe`] does.
macro_rules! observed {
    ($name:ident, $returns:ident, ($($argument:ident),*), $verb:expr) => {
        $crate::watch::observe(
            &$crate::watch::Call {
                name: stringify!($name),
                returns: stringify!($returns),
                names: &[$(stringify!($argument)),*],
                arguments: &[$($argument.into()),*],
            },
            $verb,
        )
    };
}

mod arguments;
mod ledger;
mod refusals;
mod requests;
mod show;
pub mod tables;

use std::ffi::c_int;
use std::mem::ManuallyDrop;

use cordage_abi::verbs::ibv_wc;
use cordage_fabric::explain::Log;
use rustix::time::{ClockId, clock_gettime};

pub use self::arguments::{Arg, chain, pieces};
pub use self::refusals::{Because, note};
use crate::border::{catch, errno, keeping_errno, uncancellable};

/// A verb, as the program called it.
pub struct Call<'a> {
    pub name: &'static str,
    /// The name of its way of [returning](crate::border::returns) failure.
    pub returns: &'static str,
    pub names: &'a [&'static str],
    pub arguments: &'a [Arg],
}

/// What is noted before a call, for use after it.
#[derive(Default)]
struct Notes {
    /// The call as text, since it may destroy or change its arguments.
    text: Option<String>,
    undo: ledger::Undo,
}

/// Reads the environment.
pub fn prepare() {
    let _ = (Log::trace(), Log::explanations());
}

#[inline]
pub fn is_on() -> bool {
    Log::trace().is_some() || Log::explanations().is_some()
}

/// Runs work of our own that the program must not notice.
fn aside<T: Default>(work: impl FnOnce() -> T) -> T {
    keeping_errno(|| uncancellable(|| catch(|| Ok(work())).unwrap_or_default()))
}

/// Runs a verb, and traces and explains it.
///
/// # Safety
/// The program keeps the verb's contract, so the arguments' pointers are null or valid.
pub unsafe fn observe<R: Copy + Into<Arg>>(call: &Call<'_>, verb: impl FnOnce() -> R) -> R {
    // The thread may be cancelled in a verb that waits, and then nothing may need dropping.
    // SAFETY: the caller's promise.
    let notes = ManuallyDrop::new(aside(|| unsafe { call.begin() }));
    let result = verb();
    let failure = call.failure(result.into());
    // SAFETY: the caller's promise.
    aside(|| unsafe { call.end(ManuallyDrop::into_inner(notes), result.into(), failure) });
    result
}

/// Writes a line of the trace. The time is the machine's, so that processes' lines can be merged.
pub fn trace(text: impl FnOnce() -> String) {
    let Some(log) = Log::trace() else { return };
    let (time, thread) = (clock_gettime(ClockId::Monotonic), rustix::thread::gettid());
    let thread = Some(thread.as_raw_nonzero().get() as u32).filter(|id| *id != std::process::id());
    let thread = thread.map(|id| format!("[thread {id}] ")).unwrap_or_default();
    log.line(format_args!("{}.{:06} {thread}{}", time.tv_sec, time.tv_nsec / 1000, text()));
}

fn tell(sentence: &str) {
    Log::explanations().into_iter().for_each(|log| log.tell(sentence));
}

/// Traces and explains a command that librdmacm has written for the program.
pub fn command(code: u32, result: Result<(), c_int>) {
    aside(|| {
        let name = format!("rdma_cm {}", show::COMMANDS.short(code));
        trace(|| format!("{name} = {}", result.map_or_else(show::errno, |()| "0".into())));
        let cause = refusals::take_text();
        if let Some(errno) = result.err().filter(|errno| refusals::is_refusal(*errno)) {
            let why = cause.unwrap_or_else(|| refusals::meaning(errno));
            tell(&format!("{name} failed with {}: {why}", show::errno(errno)));
        }
    });
}

/// Says what the program has left behind.
pub fn at_exit() {
    if Log::explanations().is_some() {
        aside(ledger::report_leftovers);
    }
}

impl Call<'_> {
    fn is_poll(&self) -> bool {
        matches!(self.name, "ibv_poll_cq" | "ibv_start_poll" | "ibv_next_poll")
    }

    /// The error number, if the result says that the call has failed.
    fn failure(&self, result: Arg) -> Option<c_int> {
        match (self.returns, result) {
            // -1 is its answer for a device that the kernel does not number.
            _ if self.name == "ibv_get_device_index" => None,
            ("code", Arg::Number(code @ 1..)) => Some(code as c_int),
            ("count", Arg::Number(code @ ..0)) => Some(-code as c_int),
            ("status" | "value", Arg::Number(..0)) => Some(errno()),
            ("value", result) if result.pointer() == Some(0) => Some(errno()),
            _ => None,
        }
    }

    unsafe fn begin(&self) -> Notes {
        // A builder's mistake is reported when its batch ends.
        if !self.name.starts_with("ibv_wr_") || self.name == "ibv_wr_start" {
            refusals::take_text();
        }
        if self.is_poll() {
            return Notes::default();
        }
        // SAFETY: the caller's promise.
        unsafe {
            let text = Log::trace().map(|_| show::call(self));
            Notes {
                text,
                undo: Log::explanations().map(|_| ledger::before(self)).unwrap_or_default(),
            }
        }
    }

    unsafe fn end(&self, notes: Notes, result: Arg, failure: Option<c_int>) {
        // SAFETY: the caller's promise. A call that has failed has destroyed nothing.
        unsafe {
            match failure {
                Some(libc::ENOENT) if self.is_poll() => {}
                None if self.is_poll() => self.polled(result),
                None => {
                    trace(|| notes.text.unwrap_or_default() + &show::outcome(self, result));
                    Log::explanations().inspect(|_| ledger::after(self, result, notes.undo));
                }
                Some(errno) => {
                    let text = || notes.text.unwrap_or_else(|| show::call(self));
                    trace(|| format!("{} = {}", text(), show::errno(errno)));
                    if Log::explanations().is_some() {
                        ledger::undo(self, notes.undo);
                        refusals::is_refusal(errno).then(|| tell(&refusals::explain(self, errno)));
                    }
                }
            }
        }
    }

    /// Deals with the completions that a poll has returned. An empty one leaves no trace.
    unsafe fn polled(&self, result: Arg) {
        // SAFETY: the caller's promise, and the poll has filled in that many.
        unsafe {
            let (cq, current);
            let completions: &[ibv_wc] = match (self.arguments, result) {
                (&[Arg::Cq(queue), _, Arg::Completions(first)], Arg::Number(count @ 1..)) => {
                    cq = queue;
                    std::slice::from_raw_parts(first, count as usize)
                }
                (&[Arg::Cq(queue), ..], _) if self.name != "ibv_poll_cq" => {
                    (cq, current) = (queue, [arguments::current(queue.cast())]);
                    &current
                }
                _ => return,
            };
            for completion in completions {
                let (name, queue) = (self.name, Arg::Cq(cq));
                trace(|| {
                    format!("{name}({}) -> {}", show::value(queue), show::completion(completion))
                });
                Log::explanations().inspect(|_| ledger::completed((*cq).context, completion));
            }
        }
    }
}
