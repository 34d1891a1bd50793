//! A system: the graph that one generator grows.

use std::marker::PhantomData;
use std::ptr::NonNull;

use crate::buffer::{Arguments, Brand, Buffer, Input, Operand};
use crate::draft::{Body, Draft};
use crate::error::{Error, Outcome, Result};
use crate::generator::Generator;
use crate::hand::Hand;
use crate::kernel::{Call, Kernel};
use crate::node::{Handle, NodeRef, Role};

/// A task that has been added to a system.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Task<'s>(pub(crate) Handle, pub(crate) Brand<'s>);

/// What a generator adds tasks to. They start while it is still adding more.
///
/// `'s` lasts until all of them have finished, and they may borrow whatever lives for `'env`, as with
/// [`std::thread::scope`]. Tasks that share a buffer give the result of running in the order in which they
/// were added.
///
/// A task cannot keep what it was given:
///
/// ```compile_fail
/// # let runtime = cordage_tasks::Runtime::builder().build().unwrap();
/// let (mut data, mut leak) = ([0], None);
/// runtime.run(|system| {
///     let (data, leak) = (system.buffer(&mut data), &mut leak);
///     system.task(data.write(), move |data| *leak = Some(data)).push().map(drop)
/// });
/// ```
///
/// A buffer is of no use in another system:
///
/// ```compile_fail
/// # let runtime = cordage_tasks::Runtime::builder().build().unwrap();
/// let mut data = [0];
/// runtime.run(|outer| {
///     let data = outer.buffer(&mut data);
///     runtime.run(|inner| inner.task(data.write(), |data| data[0] = 1).push().map(drop))
/// });
/// ```
///
/// The generator's own variables end too soon to be lent:
///
/// ```compile_fail
/// # let runtime = cordage_tasks::Runtime::builder().build().unwrap();
/// runtime.run(|system| {
///     let mut data = [0];
///     system.buffer(&mut data);
///     Ok(())
/// });
/// ```
pub struct System<'s, 'env: 's> {
    pub(crate) generator: Generator<'s>,
    _brand: (Brand<'s>, Brand<'env>),
}

impl<'s, 'env> System<'s, 'env> {
    pub(crate) fn new(generator: Generator<'s>) -> Self {
        Self { generator, _brand: (PhantomData, PhantomData) }
    }

    /// Lends memory to the system's tasks. Lend the parts of a slice one by one to work on them at once.
    pub fn buffer<T: Send + Sync>(&mut self, memory: &'s mut [T]) -> Buffer<'s, T> {
        Buffer::new(memory.into(), self.generator.add_buffer())
    }

    /// A buffer that the system owns, and frees when it has finished.
    pub fn own<T: Send + Sync + 'static>(&mut self, mut memory: Vec<T>) -> Buffer<'s, T> {
        // The vector's elements stay where they are when it moves.
        let start = NonNull::new(memory.as_mut_ptr()).expect("a vector's pointer is never null");
        let slice = NonNull::slice_from_raw_parts(start, memory.len());
        self.generator.kept.push(Box::new(memory));
        Buffer::new(slice, self.generator.add_buffer())
    }

    /// An input that no task writes. A closure can simply borrow such memory; a kernel cannot.
    pub fn constant<T: Send + Sync>(&mut self, memory: &'s [T]) -> Input<'s, T> {
        Input::constant(memory)
    }

    /// Describes a task that runs `work` on the buffers that it declares.
    #[inline]
    pub fn task<A, F, R>(
        &mut self,
        arguments: A,
        work: F,
    ) -> Draft<'_, 's, A, impl Body + use<'s, A, F, R>>
    where
        A: Arguments<'s>,
        F: for<'a> FnOnce(A::Views<'a>) -> R + Send + 's,
        R: Outcome,
    {
        let raw = arguments.raw();
        // SAFETY: a body runs when the earlier users of its buffers have finished, and before later ones.
        let body = move |_: NodeRef, _: &mut Hand| work(unsafe { A::views(raw) }).into_result();
        Draft::new(&mut self.generator, Role::Task, arguments, body)
    }

    /// Describes a system within this one. When its buffers are ready, a worker runs `generator`, which may
    /// lend them on, whole or in parts. The system finishes when all that it has pushed has, and fails if
    /// any of that does. Its tasks start with its priority and its deadline.
    pub fn system<A, F>(
        &mut self,
        arguments: A,
        generator: F,
    ) -> Draft<'_, 's, A, impl Body + use<'s, A, F>>
    where
        A: Arguments<'s>,
        F: for<'t> FnOnce(&mut System<'t, 's>, A::Views<'t>) -> Result<()> + Send + 's,
    {
        let raw = arguments.raw();
        let body = move |node: NodeRef, hand: &mut Hand| {
            // SAFETY: the system's node does not finish until its tasks have, so its buffers and its run's
            // ledger outlast them. The hand is used only while the generator runs.
            let (hand, ledger, views) = unsafe {
                (&mut *std::ptr::from_mut(hand), &*std::ptr::from_ref(node.ledger()), A::views(raw))
            };
            match generator(&mut System::new(Generator::new(hand, ledger, Some(node))), views) {
                // Passing on what `wait` has said is no new failure.
                Err(Error::Failed(_)) => {
                    node.doom();
                    Ok(())
                }
                result => result.into_result(),
            }
        };
        Draft::new(&mut self.generator, Role::System, arguments, body)
    }

    /// Describes a task that runs a kernel, which a remote pool can do too. It has the kernel's name.
    pub fn call<'a>(
        &mut self,
        kernel: &'s Kernel,
        parameter: u64,
        operands: &'a [Operand<'s>],
    ) -> Result<Draft<'_, 's, &'a [Operand<'s>], impl Body + use<'s>>> {
        let call = Call::new(kernel, parameter, operands)?;
        Ok(Draft::new(&mut self.generator, Role::Call, operands, call).name(kernel.name()))
    }

    /// Makes a [held](Draft::hold) task wait for `before`, and be cancelled if that does not succeed.
    ///
    /// If `before` already waits for it, the error is [`Error::Cycle`] and nothing changes.
    pub fn order(&mut self, before: Task<'s>, held: Task<'s>) -> Result<()> {
        self.generator.order(before.0, held.0)
    }

    /// Lets a [held](Draft::hold) task start.
    pub fn release(&mut self, held: Task<'s>) -> Result<()> {
        self.generator.release(held.0)
    }

    /// Later tasks of this system start only when all earlier ones have ended, however they end. It does
    /// not wait.
    pub fn barrier(&mut self) {
        self.generator.barrier();
    }

    /// Works until all this system's tasks have ended. It fails if any task of the run has.
    pub fn wait(&mut self) -> Result<()> {
        self.generator.wait()
    }

    /// Works until one task has ended. It fails unless that succeeded.
    pub fn wait_for(&mut self, task: Task<'s>) -> Result<()> {
        self.generator.await_success(task.0)
    }

    /// Works until a buffer's last writer has ended, and shows what it left. This is how a graph's shape
    /// comes to depend on its data. It fails unless that writer succeeded.
    pub fn read<T>(&mut self, buffer: Buffer<'s, T>) -> Result<&[T]> {
        let (slice, index) = buffer.parts();
        self.generator.await_writer(index)?;
        // SAFETY: no writer is left, and none can be added while the system is borrowed.
        Ok(unsafe { slice.as_ref() })
    }
}
