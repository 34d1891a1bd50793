//! Functions that are known by name, so that another process can run them.

use std::ptr::NonNull;
use std::sync::Arc;

use arrayvec::ArrayVec;

use crate::buffer::{Mode, Operand};
use crate::draft::Body;
use crate::error::{Error, Outcome, Result};
use crate::hand::Hand;
use crate::limits::{MAX_NAME, MAX_OPERANDS};
use crate::node::NodeRef;

type Function = dyn Fn(u64, &[&[u8]], &mut [&mut [u8]]) -> Result<(), String> + Send + Sync;

/// A function of bytes, with a name by which a [`Server`](crate::Server) finds its own copy.
#[derive(Clone)]
pub struct Kernel {
    name: String,
    function: Arc<Function>,
}

impl Kernel {
    /// `function` gets a call's parameter, its inputs, and its outputs, each in the order given. It must
    /// depend on nothing else, since a call may be repeated elsewhere. In a server the buffers start on
    /// 64-byte boundaries, and one that was declared with [`write`](crate::Buffer::write) starts as zeros.
    pub fn new<R: Outcome>(
        name: &str,
        function: impl Fn(u64, &[&[u8]], &mut [&mut [u8]]) -> R + Send + Sync + 'static,
    ) -> Result<Self> {
        if !(1..=MAX_NAME).contains(&name.len()) {
            return Err(Error::invalid(format!("a kernel's name has 1 to {MAX_NAME} bytes")));
        }
        let function = Arc::new(move |parameter, inputs: &[&[u8]], outputs: &mut [&mut [u8]]| {
            function(parameter, inputs, outputs).into_result()
        });
        Ok(Self { name: name.into(), function })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn run(
        &self,
        parameter: u64,
        inputs: &[&[u8]],
        outputs: &mut [&mut [u8]],
    ) -> Result<(), String> {
        (self.function)(parameter, inputs, outputs)
    }
}

/// The payload of a node whose role is `Call`.
pub(crate) struct Call<'s> {
    pub(crate) kernel: &'s Kernel,
    pub(crate) parameter: u64,
    buffers: ArrayVec<NonNull<[u8]>, MAX_OPERANDS>,
    modes: [Mode; MAX_OPERANDS],
    /// The remote pools that have been lost while they had it.
    pub(crate) attempts: u8,
}

const _: () = assert!(size_of::<Call<'_>>() <= crate::limits::MAX_INLINE);

// SAFETY: its buffers are plain bytes, and the order of the tasks says when it may use them.
unsafe impl Send for Call<'_> {}

impl<'s> Call<'s> {
    pub(crate) fn new(
        kernel: &'s Kernel,
        parameter: u64,
        operands: &[Operand<'s>],
    ) -> Result<Self> {
        if operands.len() > MAX_OPERANDS {
            return Err(Error::invalid(format!("a call has at most {MAX_OPERANDS} buffers")));
        }
        let buffers = operands.iter().map(|operand| operand.bytes).collect();
        let modes =
            std::array::from_fn(|index| operands.get(index).map_or(Mode::Read, |it| it.mode));
        Ok(Self { kernel, parameter, buffers, modes, attempts: 0 })
    }

    /// Its buffers, which may be used as their modes say while its task runs.
    pub(crate) fn operands(&self) -> impl Iterator<Item = (NonNull<[u8]>, Mode)> + Clone {
        self.buffers.iter().copied().zip(self.modes)
    }
}

impl Body for Call<'_> {
    fn run(self, _: NodeRef, _: &mut Hand) -> Result<(), String> {
        let (mut inputs, mut outputs) =
            (ArrayVec::<_, MAX_OPERANDS>::new(), ArrayVec::<_, MAX_OPERANDS>::new());
        for (mut bytes, mode) in self.operands() {
            // SAFETY: its task is running, and declared each output once.
            unsafe {
                match mode {
                    Mode::Read => inputs.push(bytes.as_ref()),
                    Mode::Write | Mode::Update => outputs.push(bytes.as_mut()),
                }
            }
        }
        self.kernel.run(self.parameter, &inputs, &mut outputs)
    }
}
