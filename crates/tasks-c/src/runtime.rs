//! Making a runtime, and asking it what has happened.

use std::ffi::{CString, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::mem::MaybeUninit;
use std::time::Duration;

use cordage_agent::HostOptions;
use cordage_fabric::Device;
use cordage_tasks::{Builder, Error, Policy, RemotePool, Result, Runtime};

use crate::border::{Foreign, array, given, guard, invalid, text, unused};

#[repr(C)]
struct Pool {
    kind: *const c_char,
    threads: usize,
    cores: *const usize,
    core_count: usize,
    host: *const c_char,
    port: u16,
    timeout_ns: u64,
    reserved: [u64; 2],
}

#[repr(C)]
struct Options {
    pools: *const Pool,
    pool_count: usize,
    policy: u32,
    capacity: usize,
    record: usize,
    on_missed_deadline: Option<unsafe extern "C" fn(*mut c_void, *const c_char, u64)>,
    context: *mut c_void,
    agent_address: *const c_char,
    agent_secret: *const c_char,
    reserved: [u64; 4],
}

/// The device, which is opened only if something needs the fabric.
fn device(opened: &mut Option<Device>) -> Result<&Device> {
    let open = || Device::open(&cordage_fabric::Options::from_env()?);
    let device = opened.take().map_or_else(open, Ok)?;
    Ok(opened.insert(device))
}

impl Pool {
    /// # Safety
    /// Its pointers are as the header says.
    unsafe fn add_to(&self, builder: Builder, opened: &mut Option<Device>) -> Result<Builder> {
        unused(&self.reserved)?;
        // SAFETY: the caller's promise.
        let (kind, host, cores) = unsafe {
            (given(text(self.kind)?)?, text(self.host)?, array(self.cores, self.core_count)?)
        };
        if self.port == 0 {
            let pool = cordage_tasks::Pool::new(kind, self.threads);
            return Ok(builder.pool(pool.cores(cores.iter().copied())));
        }
        let mut pool = RemotePool::new(kind, device(opened)?, host.unwrap_or_default(), self.port);
        if self.threads != 0 {
            pool = pool.calls(self.threads);
        }
        if self.timeout_ns != 0 {
            pool = pool.timeout(Duration::from_nanos(self.timeout_ns));
        }
        Ok(builder.remote_pool(pool))
    }
}

impl Options {
    /// # Safety
    /// Its pointers are as the header says.
    unsafe fn build(&self) -> Result<Runtime> {
        unused(&self.reserved)?;
        // SAFETY: the caller's promise.
        let (pools, address, secret) = unsafe {
            (
                array(self.pools, self.pool_count)?,
                text(self.agent_address)?,
                text(self.agent_secret)?,
            )
        };
        let policies = [Policy::Fifo, Policy::Priority, Policy::EarliestDeadline];
        let policy =
            policies.get(self.policy as usize).ok_or_else(|| invalid("there is no such policy"))?;
        let (mut builder, mut opened) =
            (Runtime::builder().policy(*policy).record(self.record), None);
        for pool in pools {
            // SAFETY: the caller's promise.
            builder = unsafe { pool.add_to(builder, &mut opened)? };
        }
        if self.capacity != 0 {
            builder = builder.capacity(self.capacity);
        }
        if let Some(report) = self.on_missed_deadline {
            let context = Foreign::new(self.context);
            builder = builder.on_missed_deadline(move |miss| {
                let name = CString::new(miss.task()).unwrap_or_default();
                // SAFETY: the program gave the function for this context.
                unsafe { report(*context.get(), name.as_ptr(), miss.late.as_nanos() as u64) };
            });
        }
        let Some(address) = address else { return builder.build() };
        let address = address.parse().map_err(|_| invalid("agent_address is not ADDRESS:PORT"))?;
        let mut options = HostOptions::default();
        options.secret = secret.unwrap_or_default().into();
        let runtime = builder.agent(options).build()?;
        let listening = given(runtime.host())?.listen(device(&mut opened)?, address);
        listening.map_err(|error| invalid(&error.to_string()))?;
        Ok(runtime)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_runtime_create(
    options: Option<&Options>,
    runtime: Option<&mut MaybeUninit<Box<Runtime>>>,
) -> c_int {
    guard(|| {
        // SAFETY: the header's contract.
        let made =
            options.map_or_else(|| Runtime::builder().build(), |it| unsafe { it.build() })?;
        given(runtime)?.write(Box::new(made));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cordage_runtime_destroy(runtime: Option<Box<Runtime>>) {
    guard(|| {
        drop(runtime);
        Ok(())
    });
}

#[unsafe(no_mangle)]
extern "C" fn cordage_statistics(
    runtime: Option<&Runtime>,
    statistics: Option<&mut MaybeUninit<[[u64; 8]; 2]>>,
) -> c_int {
    guard(|| {
        let it = given(runtime)?.statistics();
        let counts = [
            it.succeeded,
            it.failed,
            it.cancelled,
            it.missed_deadlines,
            it.overruns,
            it.remote_calls,
            it.repeated_calls,
            it.agent_decisions,
        ];
        given(statistics)?.write([counts, [0; 8]]);
        Ok(())
    })
}

fn write(
    path: Option<&str>,
    content: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>,
) -> Result<()> {
    let Some(path) = path else { return Ok(()) };
    let written = File::create(path).map(BufWriter::new).and_then(|mut file| {
        content(&mut file)?;
        file.flush()
    });
    written.map_err(|error| Error::Invalid(format!("cannot write {path:?}: {error}")))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cordage_write_recording(
    runtime: Option<&Runtime>,
    trace: *const c_char,
    graph: *const c_char,
) -> c_int {
    guard(|| {
        // SAFETY: the header's contract.
        let (trace, graph) = unsafe { (text(trace)?, text(graph)?) };
        let recording = given(runtime)?.take_recording();
        write(trace, |file| recording.write_trace(file))
            .and(write(graph, |file| recording.write_dot(file)))
    })
}
