//! Growing a graph.
//!
//! C has no lifetimes, so systems and handles are `'static` here. What Rust would check when it compiles is
//! checked by a stamp, which each handle has from its system.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use cordage_tasks::limits::MAX_OPERANDS;
use cordage_tasks::{Body, Buffer, Draft, Error, Kernel, Operand, Result, Runtime, System, Task};
use rustix::time::{ClockId, clock_gettime};

use crate::border::{Foreign, Span, array, given, guard, invalid, text, unused, verdict};

const HOLD: u32 = 1;
const NO_WAIT: u32 = 2;

type Function = unsafe extern "C" fn(*mut c_void, *const Span) -> c_int;
type Generator = unsafe extern "C" fn(*mut Stamped, *mut c_void, *const Span) -> c_int;
type Spans = ArrayVec<Span, MAX_OPERANDS>;

/// `struct cordage_system`.
struct Stamped {
    system: &'static mut System<'static, 'static>,
    runtime: &'static Runtime,
    stamp: u64,
    /// Where a task's predecessors are gathered, when they are many.
    after: Vec<Task<'static>>,
}

/// `struct cordage_buffer` or `struct cordage_task`. The value is there if the stamp is a system's.
#[repr(C)]
struct Handle<T> {
    stamp: u64,
    value: MaybeUninit<T>,
}

type BufferHandle = Handle<Buffer<'static, u8>>;
type TaskHandle = Handle<Task<'static>>;
const _: () = assert!(size_of::<BufferHandle>() == 32 && size_of::<TaskHandle>() == 24);

#[repr(C)]
struct Use<'a> {
    buffer: Option<&'a BufferHandle>,
    mode: u32,
}

#[repr(C)]
struct Spec<'a> {
    function: Option<Function>,
    generator: Option<Generator>,
    kernel: Option<&'static Kernel>,
    context: *mut c_void,
    parameter: u64,
    uses: *const Use<'a>,
    use_count: usize,
    after: *const TaskHandle,
    after_count: usize,
    name: *const c_char,
    kind: *const c_char,
    deadline_ns: u64,
    worst_case_ns: u64,
    priority: i32,
    flags: u32,
    reserved: [u64; 2],
}

fn generate(
    system: &mut System<'_, '_>,
    runtime: &'static Runtime,
    generator: Generator,
    context: *mut c_void,
    buffers: &[Span],
) -> Result<()> {
    static STAMPS: AtomicU64 = AtomicU64::new(0x7461_736b_0000_0000);
    // SAFETY: the reference is used only during this call, and the stamp keeps its handles in it.
    let system = unsafe { &mut *std::ptr::from_mut(system).cast() };
    let stamp = STAMPS.fetch_add(1, Ordering::Relaxed);
    let mut stamped = Stamped { system, runtime, stamp, after: Vec::new() };
    // SAFETY: the program gave the function for this context.
    verdict(unsafe { generator(&raw mut stamped, context, buffers.as_ptr()) })
        .map_err(Error::Abandoned)
}

/// The same moment as this one of `CLOCK_MONOTONIC`.
fn instant(nanoseconds: u64) -> Instant {
    static ORIGIN: std::sync::LazyLock<(Instant, Duration)> = std::sync::LazyLock::new(|| {
        (Instant::now(), clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default())
    });
    ORIGIN.0 + Duration::from_nanos(nanoseconds) - ORIGIN.1
}

fn open<T: Copy>(stamp: u64, handle: Option<&Handle<T>>) -> Result<T> {
    let handle = Some(given(handle)?).filter(|handle| handle.stamp == stamp);
    // SAFETY: only this module writes the stamp, and together with the value.
    Ok(unsafe {
        handle.ok_or_else(|| invalid("the handle is not this system's"))?.value.assume_init()
    })
}

impl Spec<'_> {
    /// # Safety
    /// Its strings are as the header says.
    #[inline]
    unsafe fn push<'a, B: Body>(
        &self,
        runtime: &Runtime,
        mut draft: Draft<'a, 'static, &'a [Operand<'static>], B>,
        after: &'a [Task<'static>],
    ) -> Result<Task<'static>> {
        // SAFETY: the caller's promise.
        let (name, kind) = unsafe { (text(self.name)?, text(self.kind)?) };
        if let Some(name) = name {
            draft = draft.name(name);
        }
        if let Some(kind) = kind {
            draft = draft.kind(runtime.kind(kind)?);
        }
        if self.priority != 0 {
            draft = draft.priority(self.priority);
        }
        if self.deadline_ns != 0 {
            draft = draft.deadline(instant(self.deadline_ns));
        }
        if self.worst_case_ns != 0 {
            draft = draft.worst_case(Duration::from_nanos(self.worst_case_ns));
        }
        match self.flags {
            0 => draft.after(after).push(),
            HOLD => draft.after(after).hold(),
            NO_WAIT => draft.after(after).try_push(),
            _ => Err(invalid("the flags are CORDAGE_HOLD, CORDAGE_NO_WAIT or neither")),
        }
    }
}

/// A task's closure, with room for `N` buffers. A small one has fewer cache lines to move.
#[inline]
fn closure<const N: usize>(
    function: Function,
    context: *mut c_void,
    spans: &[Span],
) -> impl FnOnce(()) -> Result<(), String> + Send + use<N> {
    let call = Foreign::new((context, spans.iter().copied().collect::<ArrayVec<_, N>>()));
    // SAFETY: the program gave the function for this context and these buffers.
    move |()| verdict(unsafe { function(call.get().0, call.get().1.as_ptr()) })
}

impl Stamped {
    /// # Safety
    /// The pointers in `spec` are as the header says.
    unsafe fn push(&mut self, spec: &Spec<'_>) -> Result<Task<'static>> {
        unused(&spec.reserved)?;
        // SAFETY: the caller's promise.
        let (uses, handles) =
            unsafe { (array(spec.uses, spec.use_count)?, array(spec.after, spec.after_count)?) };
        if uses.len() > MAX_OPERANDS {
            return Err(Error::Invalid(format!("a task declares at most {MAX_OPERANDS} buffers")));
        }
        let (mut operands, mut spans) =
            (ArrayVec::<Operand<'_>, MAX_OPERANDS>::new(), Spans::new());
        for Use { buffer, mode } in uses {
            let buffer = open(self.stamp, *buffer)?;
            operands.push(match mode {
                0 => buffer.read().into(),
                1 => buffer.write().into(),
                2 => buffer.update().into(),
                _ => return Err(invalid("there is no such mode")),
            });
            spans.push(Span { data: buffer.as_ptr().cast(), size: buffer.as_ptr().len() });
        }
        let mut few = ArrayVec::<_, 16>::new();
        self.after.clear();
        for handle in handles {
            let task = open(self.stamp, Some(handle))?;
            if handles.len() <= few.capacity() { few.push(task) } else { self.after.push(task) }
        }
        let after = if few.is_empty() { &self.after[..] } else { &few[..] };
        let (system, runtime, operands, context) =
            (&mut *self.system, self.runtime, &operands[..], spec.context);
        // SAFETY: the caller's promise.
        unsafe {
            match (spec.function, spec.generator, spec.kernel) {
                (Some(function), None, None) if spans.len() <= 3 => spec.push(
                    runtime,
                    system.task(operands, closure::<3>(function, context, &spans)),
                    after,
                ),
                (Some(function), None, None) => {
                    let work = closure::<MAX_OPERANDS>(function, context, &spans);
                    spec.push(runtime, system.task(operands, work), after)
                }
                (None, Some(generator), None) => {
                    let call = Foreign::new((context, spans));
                    let inner = system.system(operands, move |inner, ()| {
                        generate(inner, runtime, generator, call.get().0, &call.get().1)
                    });
                    spec.push(runtime, inner, after)
                }
                (None, None, Some(kernel)) => {
                    spec.push(runtime, system.call(kernel, spec.parameter, operands)?, after)
                }
                _ => Err(invalid("a task has exactly one of a function, a generator and a kernel")),
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_run(
    runtime: Option<&'static Runtime>,
    generator: Option<Generator>,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let (runtime, generator) = (given(runtime)?, given(generator)?);
        runtime.run(|system| {
            // A generator that passes on what a wait has said has less to tell than the tasks.
            generate(system, runtime, generator, context, &[])
                .or_else(|own| system.wait().and(Err(own)))
        })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_lend(
    system: Option<&mut Stamped>,
    data: *mut c_void,
    size: usize,
    buffer: Option<&mut MaybeUninit<BufferHandle>>,
) -> c_int {
    guard(|| {
        let (Stamped { system, stamp, .. }, buffer) = (given(system)?, given(buffer)?);
        let data = if size == 0 { std::ptr::dangling_mut() } else { data.cast::<u8>() };
        // SAFETY: the header's contract.
        let memory = given(unsafe { std::ptr::slice_from_raw_parts_mut(data, size).as_mut() })?;
        buffer.write(Handle { stamp: *stamp, value: MaybeUninit::new(system.buffer(memory)) });
        Ok(())
    })
}

/// `task` is no reference, since it may be one of the predecessors.
#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_push(
    system: Option<&mut Stamped>,
    spec: Option<&Spec<'_>>,
    task: *mut TaskHandle,
) -> c_int {
    guard(|| {
        let system = given(system)?;
        // SAFETY: the header's contract.
        unsafe {
            let value = MaybeUninit::new(system.push(given(spec)?)?);
            if !task.is_null() {
                task.write(Handle { stamp: system.stamp, value });
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cordage_order(
    system: Option<&mut Stamped>,
    before: Option<&TaskHandle>,
    held: Option<&TaskHandle>,
) -> c_int {
    guard(|| {
        given(system).and_then(|it| it.system.order(open(it.stamp, before)?, open(it.stamp, held)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cordage_release(system: Option<&mut Stamped>, held: Option<&TaskHandle>) -> c_int {
    guard(|| given(system).and_then(|it| it.system.release(open(it.stamp, held)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cordage_barrier(system: Option<&mut Stamped>) -> c_int {
    guard(|| given(system).map(|it| it.system.barrier()))
}

#[unsafe(no_mangle)]
extern "C" fn cordage_wait(system: Option<&mut Stamped>, task: Option<&TaskHandle>) -> c_int {
    guard(|| match (given(system)?, task) {
        (it, None) => it.system.wait(),
        (it, task) => it.system.wait_for(open(it.stamp, task)?),
    })
}
