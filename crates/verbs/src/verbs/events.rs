//! Completion channels and asynchronous events.

use std::os::fd::{AsFd, AsRawFd};

use fabric::{AsyncEvent, CompletionChannel, EventQueue};

use super::completion::Cq;
use super::prelude::*;
use super::queue_pair::Qp;
use super::shared_receive::Srq;
use crate::border::{catch, errno};

/// An event's element when that is the number of the one port.
const PORT: *mut c_void = std::ptr::without_provenance_mut(1);

pub struct Channel(pub CompletionChannel);

impl Object for Channel {
    type C = ibv_comp_channel;
}

pub fn create_channel(context: &Context) -> Result<*mut ibv_comp_channel> {
    let channel = context.device.completion_channel()?;
    let c = ibv_comp_channel { fd: channel.events().as_fd().as_raw_fd(), ..Default::default() };
    Draft::new(context).finish(c, Channel(channel))
}

/// Waits for an event that `deliver` accepts.
///
/// Programs stop their event threads with `pthread_cancel`, so the wait is libc's `read`, outside
/// [`catch`] and with nothing to drop.
fn wait<T>(
    context: &Context,
    queue: &EventQueue<T>,
    mut deliver: impl FnMut(T) -> Option<()>,
) -> Result<()> {
    unsafe extern "C-unwind" {
        fn read(fd: c_int, into: *mut c_void, len: usize) -> isize;
    }
    // The descriptor is the parent's too, whose event this would take.
    require(!context.device.is_inherited(), Errno(libc::EACCES))
        .because("the context is the parent process's; open the device again")?;
    loop {
        let mut count = 0u64;
        // SAFETY: `count` has eight bytes.
        if unsafe { read(queue.as_fd().as_raw_fd(), (&raw mut count).cast(), 8) } < 0 {
            return Err(Errno(errno()));
        }
        if catch(|| Ok(queue.pop_after_read().and_then(&mut deliver)))?.is_some() {
            return Ok(());
        }
    }
}

pub fn next_completion(
    channel: Handle<Channel>,
    cq: Out<'_, *mut ibv_cq>,
    cq_context: Out<'_, *mut c_void>,
) -> Result<()> {
    let context = channel.context();
    context.device.prepare_to_block();
    wait(context, channel.0.events(), |tag| {
        let found = *cq.write(context.objects.deliver(tag)?.cast());
        // SAFETY: the queue cannot be destroyed until this event is acknowledged.
        cq_context.write(unsafe { (*found).cq_context });
        Some(())
    })
}

pub fn acknowledge_completions(cq: Handle<Cq>, events: u32) -> Result<()> {
    acknowledge(cq, events);
    Ok(())
}

pub fn next_asynchronous(context: &Context, result: Out<'_, ibv_async_event>) -> Result<()> {
    wait(context, context.device.events(), |event| {
        let object = |tag| context.objects.deliver(tag);
        let (element, event_type) = match event {
            AsyncEvent::QueuePair(tag, event) => (object(tag)?, event as u32),
            AsyncEvent::Overrun(tag) => (object(tag)?, IBV_EVENT_CQ_ERR),
            AsyncEvent::Limit(tag) => (object(tag)?, IBV_EVENT_SRQ_LIMIT_REACHED),
            AsyncEvent::DeviceFailed => (std::ptr::null_mut(), IBV_EVENT_DEVICE_FATAL),
            AsyncEvent::PortDown => (PORT, IBV_EVENT_PORT_ERR),
            AsyncEvent::PortUp => (PORT, IBV_EVENT_PORT_ACTIVE),
            _ => return None,
        };
        result.write(ibv_async_event { element, event_type });
        Some(())
    })
}

/// Whether an event's element is an object, and not a port's number or nothing.
pub fn has_object(event: &ibv_async_event) -> bool {
    matches!(
        event.event_type,
        IBV_EVENT_CQ_ERR..=IBV_EVENT_PATH_MIG_ERR
            | IBV_EVENT_SRQ_ERR..=IBV_EVENT_QP_LAST_WQE_REACHED
            | IBV_EVENT_WQ_FATAL
    )
}

pub unsafe fn acknowledge_asynchronous(event: &ibv_async_event) -> Result<()> {
    // SAFETY: the event is one that `next_asynchronous` gave, so its type tells its object's.
    unsafe {
        match event.event_type {
            IBV_EVENT_CQ_ERR => acknowledge::<Cq>(FromC::from_c(event.element)?, 1),
            IBV_EVENT_SRQ_LIMIT_REACHED => acknowledge::<Srq>(FromC::from_c(event.element)?, 1),
            _ => acknowledge::<Qp>(FromC::from_c(event.element)?, 1),
        }
    }
    Ok(())
}

fn acknowledge<T: Object>(object: Handle<T>, events: u32) {
    object.context().objects.acknowledge(object.tag(), events);
}
