//! What each party needs, and what it cannot get at.

use std::io::ErrorKind;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use cordage_ring::gate::{Outcome, probe};
use cordage_testkit::{is_root, require};
use rustix::process::{Pid, Uid, WaitOptions, waitpid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::*;

/// Makes this thread `nobody`, with these capabilities alone.
fn demote(kept: CapabilitySet) {
    let nobody = Uid::from_raw(65534);
    thread::set_keep_capabilities(true).unwrap();
    thread::set_thread_res_uid(nobody, nobody, nobody).unwrap();
    let sets =
        CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    thread::set_capabilities(None, sets).unwrap();
}

fn holding<T: Send>(kept: CapabilitySet, work: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(|| (demote(kept), work()).1).join().unwrap())
}

/// Starts a process without any privilege, and returns how to wait for its success.
fn unprivileged(work: impl FnOnce()) -> impl FnOnce() {
    // SAFETY: the child takes no lock but the allocator's, which `fork` leaves usable.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let failed = catch_unwind(AssertUnwindSafe(|| (demote(CapabilitySet::empty()), work())));
        // SAFETY: it ends the child without running the parent's handlers.
        unsafe { libc::_exit(failed.is_err().into()) };
    }
    assert!(child > 0);
    move || {
        let (_, status) = waitpid(Pid::from_raw(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));
    }
}

#[test]
fn two_unprivileged_processes_talk_through_the_gate() {
    require!(is_root(), "only root can become another user");
    let loader = loader!();
    let link = loader.link(CROSSING, STAMPED_LID).unwrap();
    let record = |header: Header| frame(ALIGNED_FRAME, header, &[header.psn as u8; 3000]);
    let deadline = Instant::now() + Duration::from_secs(60);
    let pause = || (assert!(Instant::now() < deadline), std::thread::yield_now()).1;
    let sent = unprivileged(|| {
        probe().unwrap();
        let sender = sender(&link);
        let mut producer = sender.ring().producer();
        for psn in 0..1000 {
            assert!(push(&mut producer, &record(header(Op::Send, psn))));
            while sender.call() != Outcome::Sent {
                pause();
            }
        }
    });
    let received = unprivileged(|| {
        let mut consumer = receiver(&link).ring().consumer();
        for psn in 0..1000 {
            let arrived =
                std::iter::repeat_with(|| (pause(), pop(&mut consumer)).1).flatten().next();
            assert!(arrived == Some(record(stamped(header(Op::Send, psn)))));
        }
    });
    sent();
    received();
}

#[test]
fn the_loader_needs_two_capabilities_and_names_those_that_it_lacks() {
    require!(is_root(), "only root can become another user");
    drop(loader!());
    let object = function::example();
    holding(CapabilitySet::BPF | CapabilitySet::PERFMON, || {
        let loader = Loader::new().unwrap();
        populate(loader.tables());
        loader.set_function(Some(&object)).unwrap();
        let mut rig = Rig::new(&loader);
        rig.stage_send(0);
        assert!(rig.sender.call() == Outcome::Sent && rig.pop().is_some());
    });
    for (kept, lacks) in [
        (CapabilitySet::empty(), "needs CAP_BPF and CAP_PERFMON:"),
        (CapabilitySet::BPF, "needs CAP_PERFMON:"),
        (CapabilitySet::PERFMON, "needs CAP_BPF:"),
    ] {
        let error = holding(kept, || Loader::new().err().unwrap());
        assert!(error.kind() == ErrorKind::PermissionDenied, "{error}");
        assert!(error.to_string().contains(lacks), "{error}");
    }
}

#[test]
fn knowing_the_id_of_a_links_map_does_not_open_it() {
    require!(is_root(), "only root can become another user");
    let loader = loader!();
    let link = loader.link(CROSSING, STAMPED_LID).unwrap();
    let id = |map: BorrowedFd<'_>| libbpf_rs::MapInfo::new(map).unwrap().info.id;
    let ring = id(link.receiver_fds()[0]);
    assert!(libbpf_rs::MapHandle::from_map_id(ring).is_ok());
    holding(CapabilitySet::empty(), || {
        assert!(libbpf_rs::MapHandle::from_map_id(ring).is_err());
        // Nor does an end's own array reach past its end, or the program map as anything.
        assert!(cordage_ring::gate::Delivery::create(link.sender_fds()[1]).is_err());
        assert!(cordage_ring::gate::Staging::create(link.sender_fds()[0]).is_err());
    });
}

#[test]
fn a_forked_child_inherits_no_mapping() {
    require!(is_root(), "only root can become another user");
    let loader = loader!();
    let rig = Rig::new(&loader);
    let maps_an_array = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("bpf-map");
    assert!(maps_an_array());
    // Another test's thread could be between its `mmap` and its `madvise`, so look at ours alone.
    let address =
        std::ptr::from_ref(rig.receiver.attention()).addr() & !(rustix::param::page_size() - 1);
    unprivileged(|| {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        assert!(!maps.contains(&format!("\n{address:x}-")));
    })();
}

#[test]
fn a_refused_call_says_why_and_leaves_errno_alone() {
    let loader = loader!();
    let link = loader.link(CROSSING, STAMPED_LID).unwrap();
    let staging = link.sender_fds()[1];
    let sender = Sender::new(staging.try_clone_to_owned().unwrap(), staging).unwrap();
    // SAFETY: it is this thread's own.
    unsafe { *libc::__errno_location() = libc::EDOM };
    assert_eq!((sender.call(), probe().is_ok()), (Outcome::Refused(libc::EINVAL), true));
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EDOM));
}

#[test]
fn the_probe_notices_a_seccomp_filter() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let probed = std::thread::spawn(|| {
        let op = |code: u32, k: u32, jt: u8| libc::sock_filter { code: code as u16, jt, jf: 0, k };
        let mut filter = [
            op(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            op(BPF_JMP | BPF_JEQ, libc::SYS_bpf as u32, 1),
            op(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
            op(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        ];
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        thread::set_no_new_privs(true).unwrap();
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the filter outlives the call, and binds this thread alone.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
        probe()
    });
    assert!(probed.join().unwrap().unwrap_err().to_string().contains("seccomp"));
}
