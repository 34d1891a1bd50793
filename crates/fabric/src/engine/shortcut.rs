//! WRITE and READ without the target: a plain copy if its memory can be mapped, and otherwise, if it is
//! not polling, `process_vm_writev` or `process_vm_readv`.
//!
//! The initiator announces a copy in the target's inbox, and only then checks the target's published
//! queue pair and key. The target revokes first, and then waits for announced copies. Whatever is in
//! doubt goes by the link, which alone produces errors.

use std::sync::atomic::{Ordering, fence};
use std::time::Duration;

use cordage_transport::{Access, Host, Mtu, Service, Transfer};
use rustix::process::Pid;

use super::Turn;
use super::route::Route;
use crate::endpoint::Endpoint;
use crate::endpoint::Peer;
use crate::memory::guarded;
use crate::memory::keys::{self, Grant};
use crate::memory::mappable::{Mapped, Origin};
use cordage_link::clock;
use cordage_link::inbox::{Extra, Inbox, SharedGrant};

/// The longest copy. Beyond it, waking the target's thread costs less than the kernel's slower copy.
const MAX_LEN: u32 = 256 << 10;
/// The same in mapped memory, where it only bounds the wait of whoever revokes a key.
const MAX_MAPPED_LEN: u32 = 16 << 20;
/// Requests this close together, with no completion polled between them, are a stream.
const BACK_TO_BACK: Duration = Duration::from_micros(2);
/// A stream this long moves to the link, where the two copies overlap and need no system call.
const STREAM: u8 = 3;
/// Published keys are given memory this many at a time.
const KEY_BATCH: usize = 128;

/// The shortcuts that a requester has just taken.
#[derive(Clone, Copy, Default)]
pub(super) struct Streak {
    ended: u64,
    reaped: u32,
    len: u8,
}

/// What the target's record last said. Its line moves with every request of the target's own, so it is
/// read again only after a revocation, or after a request that went by the link.
#[derive(Clone, Copy)]
pub(super) struct Consent {
    /// The target's count of revocations, and the sequence number that it expected.
    when: (u32, u32),
    record: u32,
    domain: u32,
    access: Access,
    mtu: Mtu,
}

/// Copies between `local` and the target's `remote`. A write's tail goes last, as a piece of its own.
///
/// # Safety
/// Unless `write`, the device must be allowed to write `len` bytes at `local`.
unsafe fn copy(process: Pid, local: *mut u8, remote: u64, len: usize, write: bool) -> bool {
    let body = if write { len - guarded::tail_len(remote, len) } else { 0 };
    // SAFETY: the caller's promise. Each part lies within the range.
    let part = |at: usize, len, body| unsafe {
        copy_pieces(
            process,
            (local.wrapping_add(at), remote.wrapping_add(at as u64)),
            len,
            body,
            write,
        )
    };
    // The kernel puts no barrier between pieces, and only x86 shows stores in order without one.
    if cfg!(target_arch = "x86_64") || body == 0 {
        return part(0, len, body);
    }
    part(0, body, 0) && {
        fence(Ordering::Release);
        part(body, len - body, 0)
    }
}

/// One system call, for the first `body` bytes and then the rest.
///
/// # Safety
/// As for [`copy`].
unsafe fn copy_pieces(
    process: Pid,
    (local, remote): (*mut u8, u64),
    len: usize,
    body: usize,
    write: bool,
) -> bool {
    let piece = |address: u64, iov_len| libc::iovec { iov_base: address as *mut _, iov_len };
    let (here, pid) = (piece(local as u64, len), process.as_raw_nonzero().get());
    let there = [piece(remote, body), piece(remote.wrapping_add(body as u64), len - body)];
    let there = &there[usize::from(body == 0)..];
    let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the kernel checks both ranges, and the caller vouches for what is written here. The
    // program's errno is put back.
    unsafe {
        let errno = *libc::__errno_location();
        let copied = call(pid, &here, 1, there.as_ptr(), there.len() as _, 0);
        *libc::__errno_location() = errno;
        copied == len as isize
    }
}

/// The same between two ranges of this process.
///
/// # Safety
/// The device must be allowed to read the source, and to write the destination.
#[inline(always)]
unsafe fn copy_mapped(local: *mut u8, remote: *mut u8, len: usize, write: bool) -> bool {
    // SAFETY: the caller's promise.
    let copied = unsafe {
        match write {
            true if len > 0 => guarded::copy_in_order(remote, local, len),
            true => Ok(()),
            false => guarded::copy(local, remote, len),
        }
    };
    fence(Ordering::Acquire);
    copied.is_ok()
}

/// The peer's process, if it is the one that this PID names here, and its memory may be read.
fn find_process(inbox: &Inbox) -> Option<Pid> {
    let head = &inbox.head;
    let process = Pid::from_raw(i32::try_from(head.pid.load(Ordering::Relaxed)).ok()?)?;
    let (address, mut cookie) = (head.cookie_address.load(Ordering::Relaxed), 0u64);
    // SAFETY: the destination is a local of that size.
    let read =
        address != 0 && unsafe { copy(process, (&raw mut cookie).cast(), address, 8, false) };
    (read && cookie == head.cookie.load(Ordering::Relaxed)).then_some(process)
}

#[inline]
fn entry(inbox: &Inbox, key: u32) -> Option<&SharedGrant> {
    let index = Some(keys::index(key))
        .filter(|index| *index < inbox.head.key_count.load(Ordering::Acquire))?;
    inbox.keys.get(index as usize)
}

fn published(inbox: &Inbox, key: u32) -> Option<Grant> {
    Grant::shown(entry(inbox, key)?, key)
}

/// A request, and whom it is for.
#[derive(Clone, Copy)]
struct Target<'a> {
    peer: &'a Peer,
    inbox: &'a Inbox,
    transfer: &'a Transfer<'a>,
}

/// Where a target's bytes are, for the initiator.
#[derive(Clone, Copy)]
enum Way {
    Mapped,
    Kernel(Pid),
}

/// Shows a region to initiators, if there is room to, with the memory file that holds it or a part of it.
pub(crate) fn publish(endpoint: &Endpoint, key: u32, grant: &Grant, origin: Option<Origin>) {
    let (inbox, index) = (&endpoint.inbox, keys::index(key) as usize);
    let wanted = endpoint.cookie.is_some()
        && grant.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_READ);
    let Some(entry) = inbox.keys.get(index).filter(|_| wanted) else { return };
    let count = inbox.head.key_count.load(Ordering::Acquire) as usize;
    if index >= count {
        let end = (index + 1).next_multiple_of(KEY_BATCH);
        if endpoint.fabric.reserve(endpoint.id, inbox, &inbox.keys[count..end]).is_err() {
            return;
        }
        inbox.head.key_count.fetch_max(end as u32, Ordering::AcqRel);
    }
    Origin::show(origin, entry);
    grant.show(entry, key);
}

/// Hides a region from those who use it without its lock, and waits for those that are copying: this
/// endpoint's queue pairs, and initiators.
pub(crate) fn revoke(endpoint: &Endpoint, key: u32) {
    if endpoint.keys.hide(key) {
        endpoint.numbers.all().for_each(|pair| pair.machine.synchronise());
    }
    withdraw(endpoint, key);
}

/// Ends the shortcuts through a key, which stands.
pub(crate) fn withdraw(endpoint: &Endpoint, key: u32) {
    if published(&endpoint.inbox, key).is_some() {
        endpoint.inbox.keys[keys::index(key) as usize].key.store(0, Ordering::Relaxed);
        await_copies(endpoint, |_, through| through == key);
    }
}

/// Waits for the copies that live initiators have announced through a queue pair and key that `affected`
/// picks. Later ones see what the caller has just revoked.
pub(crate) fn await_copies(endpoint: &Endpoint, affected: impl Fn(u32, u32) -> bool) {
    endpoint.inbox.head.revocations.fetch_add(2, Ordering::SeqCst);
    fence(Ordering::SeqCst);
    for (lane, initiator) in endpoint.inbox.senders() {
        let announcement = &endpoint.inbox.head.copying[lane];
        for round in 0u32.. {
            let word = announcement.load(Ordering::Acquire);
            if word == 0 || !affected((word >> 32) as u32, word as u32) {
                break;
            }
            if round < 64 {
                std::thread::yield_now();
                continue;
            }
            // The sleep comes after the look, so that a killed initiator's last system call can end.
            let alive = endpoint.is_alive(initiator);
            std::thread::sleep(Duration::from_millis(if alive { 1 } else { 10 }));
            if !alive {
                break;
            }
        }
    }
}

impl Turn<'_> {
    #[inline(always)]
    pub(super) fn take_shortcut(&self, route: &mut Route, transfer: &Transfer<'_>) -> bool {
        if route.resolve(self.endpoint, self.pair, transfer.to).is_none() {
            return false;
        }
        let Route { to: Some((_, peer)), consent, streak, .. } = route else { return false };
        let (Some(door), ..=1) = (peer.neighbour.get(), transfer.list.len()) else { return false };
        let target = Target { peer, inbox: &door.inbox, transfer };
        entry(target.inbox, transfer.remote.key).and_then(Origin::shown).is_some()
            && transfer.len <= MAX_MAPPED_LEN
            && self.announce(target, consent, Way::Mapped).is_some()
            || !transfer.plain && self.ask_kernel(target, consent, streak)
    }

    #[inline(never)]
    fn ask_kernel(
        &self,
        target: Target<'_>,
        consent: &mut Option<Consent>,
        streak: &mut Streak,
    ) -> bool {
        let peer = target.peer;
        let distrusted_until = peer.passive_until.load(Ordering::Relaxed);
        let attended = peer.may_be_attended();
        if attended && distrusted_until == 0 || target.transfer.len > MAX_LEN {
            return false;
        }
        let now = clock::nanos(clock::now());
        if distrusted_until != 0 && now > distrusted_until {
            peer.passive_until.store(0, Ordering::Relaxed);
        }
        let continues =
            streak.reaped == self.reaped() && now < streak.ended + clock::nanos(BACK_TO_BACK);
        let len = if continues { streak.len + 1 } else { 0 };
        let process = || *peer.process.get_or_init(|| find_process(target.inbox));
        let copy = |process| self.announce(target, consent, Way::Kernel(process));
        let copied = len < STREAM && process().and_then(copy).is_some();
        if copied {
            *streak = Streak { ended: clock::nanos(clock::now()), reaped: self.reaped(), len };
        }
        copied
    }

    #[inline(always)]
    fn announce(&self, target: Target<'_>, consent: &mut Option<Consent>, way: Way) -> Option<()> {
        let Target { peer, inbox, transfer } = target;
        let announcement = &inbox.head.copying[*peer.direct_lane.get()?];
        // The lock also gives this thread the announcement.
        let mut mapped = peer.mapped.try_lock()?;
        let word = u64::from(transfer.to.qp) << 32 | u64::from(transfer.remote.key);
        announcement.store(word, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let when = (inbox.head.revocations.load(Ordering::Acquire), transfer.psn);
        if !consent.is_some_and(|consent| consent.when == when && when.0 != 0) {
            *consent = self.read_consent(target, when);
        }
        let copied = consent.and_then(|consent| self.copy(target, consent, way, &mut mapped));
        announcement.store(0, Ordering::Release);
        copied
    }

    #[inline(never)]
    fn read_consent(&self, target: Target<'_>, when: (u32, u32)) -> Option<Consent> {
        let Target { inbox, transfer, .. } = target;
        let (record, connection) = inbox.connected(transfer.to.qp, self.pair.number())?;
        let is_ours = connection.service == Service::Rc
            && record.peer_lid.load(Ordering::Relaxed) == self.pair.machine.config().lid.into()
            && record.standing_ack() == Some(transfer.psn);
        let mut access = connection.access;
        if connection.max_peer_reads == 0 {
            access.remove(Access::REMOTE_READ);
        }
        let (domain, mtu) = (record.domain.load(Ordering::Relaxed), connection.mtu);
        let record = inbox.record_index(transfer.to.qp)? as u32;
        is_ours.then_some(Consent { when, record, domain, access, mtu })
    }

    #[inline(always)]
    fn copy(
        &self,
        Target { inbox, transfer, .. }: Target<'_>,
        consent: Consent,
        way: Way,
        mapped: &mut Mapped,
    ) -> Option<()> {
        let Transfer { remote, need, len, .. } = *transfer;
        let write = need == Access::REMOTE_WRITE;
        let allowed = consent.access.contains(need)
            && (consent.mtu == transfer.mtu || len <= consent.mtu.min(transfer.mtu).bytes())
            && !inbox.head.faults.is_on()
            && !inbox.head.pulse.has_stopped();
        let entry = entry(inbox, remote.key).filter(|_| allowed)?;
        let grant = Grant::shown(entry, remote.key)?;
        let address = grant.locate(consent.domain, remote.addr, len.into(), need).ok()?;
        let record = inbox.records().get(consent.record as usize)?;

        let local = match transfer.list {
            [piece] => {
                let need = if write { Access::empty() } else { Access::LOCAL_WRITE };
                let (domain, grant) =
                    (self.pair.machine.config().domain, self.endpoint.keys.region(piece.key)?);
                grant.locate(domain, piece.addr, len.into(), need).ok()? as *mut u8
            }
            _ if write => transfer.inline.as_ptr().cast_mut(),
            _ => return None,
        };
        // SAFETY: a READ's destination is under a key that allows local writes, which stands while the
        // requester is locked. The target's key stands until the announcement is withdrawn.
        let copied = unsafe {
            match way {
                Way::Mapped => {
                    let owner = (inbox.head.pid.load(Ordering::Relaxed), Origin::shown(entry)?);
                    let theirs = mapped.find(owner, (address, len as usize))?;
                    let offset = theirs.addr().wrapping_sub(remote.addr as usize);
                    self.pair.view_offset.store(offset, Ordering::Relaxed);
                    copy_mapped(local, theirs, len as usize, write)
                }
                Way::Kernel(process) => copy(process, local, address, len as usize, write),
            }
        };
        copied.then(|| {
            self.pair.record().count(Extra::Shortcuts as usize, 1);
            record.count(Extra::Served as usize, 1);
            let bytes = if write { Extra::BytesAccepted } else { Extra::BytesReturned };
            record.count(bytes as usize, len.into());
        })
    }
}
