//! Kernels, and servers of them.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;

use arrayvec::ArrayVec;
use cordage_fabric::{Device, Options};
use cordage_tasks::limits::MAX_OPERANDS;
use cordage_tasks::{Kernel, Server};

use crate::border::{Span, array, given, guard, text, verdict};

type Function = unsafe extern "C" fn(u64, *const Span, usize, *const Span, usize) -> c_int;
type Spans = ArrayVec<Span, MAX_OPERANDS>;

#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_kernel_create(
    name: *const c_char,
    function: Option<Function>,
    kernel: Option<&mut MaybeUninit<Box<Kernel>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's contract.
        let (name, function) = (given(unsafe { text(name)? })?, given(function)?);
        let made = Kernel::new(name, move |parameter, inputs, outputs| {
            let span = |data: *mut u8, size| Span { data: data.cast(), size };
            let inputs: Spans =
                inputs.iter().map(|it| span(it.as_ptr().cast_mut(), it.len())).collect();
            let outputs: Spans =
                outputs.iter_mut().map(|it| span(it.as_mut_ptr(), it.len())).collect();
            // SAFETY: the spans last for the call, which is all that the header promises.
            verdict(unsafe {
                function(parameter, inputs.as_ptr(), inputs.len(), outputs.as_ptr(), outputs.len())
            })
        })?;
        given(kernel)?.write(Box::new(made));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cordage_kernel_destroy(kernel: Option<Box<Kernel>>) {
    drop(kernel);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_server_create(
    port: Option<&mut u16>,
    kernels: *const Option<&Kernel>,
    count: usize,
    server: Option<&mut MaybeUninit<Box<Server>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's contract.
        let kernels = unsafe { array(kernels, count)? }.iter().map(|it| given(it.cloned()));
        let (port, server, kernels) =
            (given(port)?, given(server)?, kernels.collect::<Result<_, _>>()?);
        let bound = Server::bind(&Device::open(&Options::from_env()?)?, *port, kernels)?;
        *port = server.write(Box::new(bound)).port();
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cordage_serve(server: Option<&Server>) -> c_int {
    guard(|| given(server)?.serve())
}

#[unsafe(no_mangle)]
extern "C" fn cordage_server_stop(server: Option<&Server>) -> c_int {
    guard(|| given(server).map(Server::stop))
}

#[unsafe(no_mangle)]
extern "C" fn cordage_server_destroy(server: Option<Box<Server>>) {
    guard(|| {
        drop(server);
        Ok(())
    });
}
