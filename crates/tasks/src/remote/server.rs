//! A pool that other processes use.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use arrayvec::ArrayVec;
use cordage_agent::wait::{self, Bell};
use cordage_fabric::dial::{BindOptions, Bound, Caller, Event};
use cordage_fabric::{
    Access, Device, Operation, Payload, ProtectionDomain, Region, Remote, SendRequest, Status,
};

use super::{ALIGN, Layout, MESSAGE, Request, Verdict};
use crate::buffer::Mode;
use crate::error::{Error, Result, catching};
use crate::kernel::Kernel;
use crate::limits::{MAX_CALLERS, MAX_OPERANDS};

const RECEIVES: usize = 64;
const SPIN: Duration = Duration::from_micros(50);
/// The ids of requests: the READ of a call's inputs, and the rest.
const FETCH: u64 = 1;
const ANSWER: u64 = 2;

/// A call whose inputs are on their way.
struct Job {
    kernel: usize,
    parameter: u64,
    at: Remote,
    layout: Layout,
}

/// One caller's memory, which grows to its largest call.
struct Desk {
    region: Arc<Region>,
    room: usize,
    job: Option<Job>,
}

/// Runs [kernels](Kernel) for the [remote pools](crate::RemotePool) of other processes.
///
/// Whoever policy lets reach its port may call them.
pub struct Server {
    bound: Bound,
    /// By caller. Whoever has the lock is the one thread that waits for events.
    desks: Mutex<HashMap<u32, Desk>>,
    requests: Region,
    domain: ProtectionDomain,
    kernels: Vec<Kernel>,
    stopped: AtomicBool,
    bell: Bell,
}

impl Server {
    /// Takes a port of this host, or for zero any that is free.
    pub fn bind(device: &Device, port: u16, kernels: Vec<Kernel>) -> Result<Self> {
        let named = |name| kernels.iter().filter(|kernel| kernel.name() == name).count();
        if let Some(twice) = kernels.iter().find(|kernel| named(kernel.name()) > 1) {
            return Err(Error::invalid(format!("two kernels are named {:?}", twice.name())));
        }
        let (domain, mut options) = (device.protection_domain()?, BindOptions::default());
        (options.receive_size, options.capacity.inline) = (MESSAGE as u32, MESSAGE as u32);
        let server = Self {
            bound: domain.bind(port, &options)?,
            desks: Mutex::default(),
            requests: domain.register(RECEIVES * MESSAGE, Access::LOCAL_WRITE)?,
            domain,
            kernels,
            stopped: false.into(),
            bell: Bell::new().map_err(Error::System)?,
        };
        (0..RECEIVES).try_for_each(|index| server.post_receive(index))?;
        Ok(server)
    }

    /// Its port.
    pub fn port(&self) -> u16 {
        self.bound.port()
    }

    /// Runs calls on this thread until [`stop`](Self::stop). Each further thread that calls it is one more
    /// processor of the pool.
    pub fn serve(&self) -> Result<()> {
        let mut memory = Vec::new();
        while let Some((caller, job, region)) = self.next_job()? {
            let verdict = self.compute(&job, &region, &mut memory);
            let outbound = &job.layout.outbound;
            if verdict.is_ok() && !outbound.is_empty() {
                let to = Remote { addr: job.at.addr.wrapping_add(outbound.start as u64), ..job.at };
                let list = [region.piece(outbound.clone())];
                post(&caller, SendRequest::new(ANSWER, Operation::Write(to), &list));
            }
            answer(&caller, verdict);
        }
        Ok(())
    }

    /// Makes every [`serve`](Self::serve) return, once its present call is done.
    pub fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
        self.bell.ring();
    }

    fn post_receive(&self, index: usize) -> Result<()> {
        let piece = self.requests.piece(index * MESSAGE..(index + 1) * MESSAGE);
        Ok(self.bound.post_receive(index as u64, &[piece])?)
    }

    /// `None` once it has been stopped.
    fn next_event(&self) -> Result<Option<Event>> {
        while !self.stopped.load(Ordering::SeqCst) {
            if let Some(event) = self.bound.wait(Some(SPIN))? {
                return Ok(Some(event));
            }
            self.bound.arm()?;
            if let Some(event) = self.bound.pop()? {
                return Ok(Some(event));
            }
            wait::sleep([self.bound.as_fd(), self.bell.as_fd()], None);
        }
        Ok(None)
    }

    /// Takes events until a call has its inputs.
    fn next_job(&self) -> Result<Option<(Caller, Job, Arc<Region>)>> {
        let mut desks = self.desks.lock().unwrap_or_else(PoisonError::into_inner);
        while let Some(event) = self.next_event()? {
            match event {
                Event::Message(caller, receive) => {
                    let (index, mut bytes) = (receive.id as usize, [0; MESSAGE]);
                    let bytes = &mut bytes[..MESSAGE.min(receive.len as usize)];
                    self.requests.read(index * MESSAGE, bytes);
                    self.post_receive(index)?;
                    if let Err(why) = self.fetch(&mut desks, &caller, bytes) {
                        answer(&caller, Err(why));
                    }
                }
                Event::Completed(caller, done)
                    if done.id == FETCH && done.status == Status::Success =>
                {
                    if let Some(desk) = desks.get_mut(&caller.number())
                        && let Some(job) = desk.job.take()
                    {
                        return Ok(Some((caller, job, desk.region.clone())));
                    }
                }
                Event::Closed(caller) => _ = desks.remove(&caller.number()),
                // Dropping a message that is too large hangs up on its sender.
                _ => {}
            }
        }
        Ok(None)
    }

    /// Starts to READ a request's inputs.
    fn fetch(
        &self,
        desks: &mut HashMap<u32, Desk>,
        caller: &Caller,
        bytes: &[u8],
    ) -> Result<(), String> {
        let (request, layout) = Request::parse(bytes)?;
        let kernel = self.kernels.iter().position(|kernel| kernel.name() == request.kernel);
        let kernel = kernel.ok_or_else(|| format!("it has no kernel {:?}", request.kernel))?;
        let desk = desks.get(&caller.number());
        if desk.is_some_and(|desk| desk.job.is_some()) {
            return Err("a connection carries one call at a time".into());
        }
        if desk.is_none() && desks.len() == MAX_CALLERS {
            return Err(format!("it has {MAX_CALLERS} callers already"));
        }
        let (region, room) = match desk.filter(|desk| desk.room >= layout.len()) {
            Some(desk) => (desk.region.clone(), desk.room),
            None => {
                let region = self.domain.register(layout.len(), Access::LOCAL_WRITE);
                (Arc::new(region.map_err(|error| error.to_string())?), layout.len())
            }
        };
        let at = Remote { addr: request.address, key: request.key };
        let list = [region.piece(layout.inbound.clone())];
        post(caller, SendRequest::new(FETCH, Operation::Read(at), &list));
        let job = Some(Job { kernel, parameter: request.parameter, at, layout });
        desks.insert(caller.number(), Desk { region, room, job });
        Ok(())
    }

    /// Runs the kernel on a copy, since the device could still write to the region.
    fn compute(&self, job: &Job, region: &Region, memory: &mut Vec<u8>) -> Result<(), String> {
        let Layout { places, inbound, outbound } = &job.layout;
        memory.resize(memory.len().max(job.layout.len() + ALIGN), 0);
        let start = memory.as_ptr().align_offset(ALIGN);
        let all = &mut memory[start..][..job.layout.len()];
        region.read(0, &mut all[inbound.clone()]);
        all[inbound.end..].fill(0);

        let mut order: ArrayVec<_, MAX_OPERANDS> = (0..places.len()).collect();
        order.sort_by_key(|index| (places[*index].0.start, places[*index].0.end));
        let (mut parts, mut rest, mut offset) = ([const { None }; MAX_OPERANDS], &mut *all, 0);
        for index in order {
            let place = &places[index].0;
            let (part, tail) = rest[place.start - offset..].split_at_mut(place.len());
            (parts[index], rest, offset) = (Some(part), tail, place.end);
        }
        let (mut inputs, mut outputs) =
            (ArrayVec::<&[u8], MAX_OPERANDS>::new(), ArrayVec::<_, MAX_OPERANDS>::new());
        for (part, (_, mode)) in parts.into_iter().flatten().zip(places) {
            if *mode == Mode::Read { inputs.push(part) } else { outputs.push(part) }
        }
        catching(|| self.kernels[job.kernel].run(job.parameter, &inputs, &mut outputs))?;
        drop((inputs, outputs));
        region.write(outbound.start, &all[outbound.clone()]);
        Ok(())
    }
}

/// A caller for which a request cannot be posted would wait for ever.
fn post(caller: &Caller, request: SendRequest<'_>) {
    if caller.post_send(&request).is_err() {
        caller.hang_up();
    }
}

fn answer(caller: &Caller, verdict: Result<(), String>) {
    let cut =
        |why: &String| (0..=why.len().min(MESSAGE - 8)).rfind(|len| why.is_char_boundary(*len));
    let verdict: Verdict<'_> =
        verdict.as_ref().copied().map_err(|why| &why[..cut(why).unwrap_or(0)]);
    let mut message = [0; MESSAGE];
    let pieces = [&*postcard::to_slice(&verdict, &mut message).expect("it has been cut to fit")];
    let payload = Payload::Inline(&pieces);
    post(caller, SendRequest { payload, ..SendRequest::new(ANSWER, Operation::Send, &[]) });
}
