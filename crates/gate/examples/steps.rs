//! Times the gate, and the variants of it in `bpf/steps.c`, for the suite `gate-steps`.
//!
//! Each argument names a measurement, and its nanoseconds are printed on a line. It needs root.

use std::convert::Infallible;
use std::hint::black_box;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use cordage_gate::Loader;
use cordage_policy::tables::{Occupant, allow};
use cordage_policy::{Crossing, Tables};
use cordage_ring::gate::{
    DELIVERY_BYTES, Delivery, MAX_PAYLOAD, Outcome, Receiver, Sender, Staging,
};
use cordage_ring::{Consumer, Control, Producer, Ring, Segment, Shared, Space};
use cordage_transport::Service;
use cordage_transport::frame::{Flags, Header, Op, VERSION};
use libbpf_rs::{MapCore, MapFlags, Object, ObjectBuilder};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use zerocopy::IntoBytes;

const CROSSING: Crossing =
    Crossing { source_slot: 0, source_id: 1, destination_slot: 1, destination_id: 2 };

#[repr(C)]
struct SharedTables(Tables);

// SAFETY: the tables are `repr(C)` and hold only atomics.
unsafe impl Shared for SharedTables {}

/// A payload that starts on a cache line.
#[repr(C, align(64))]
struct Buffer([u8; 2 * MAX_PAYLOAD]);

fn buffer() -> Box<Buffer> {
    Box::new(Buffer([1; _]))
}

/// Two tenants, and a limit on bytes that is checked and charged but is too high to be reached.
fn configure(tables: &Tables) {
    tables.valid_until.store(u64::MAX, Relaxed);
    for slot in 0..2 {
        let occupant = Occupant { id: slot as u32 + 1, lid: 1, tenant: slot as u8, state: 0 };
        tables.endpoints[slot].store(occupant.pack(), Relaxed);
    }
    tables.blocks[0].store(1, Relaxed);
    tables.reach[0][1].store(allow::ALL, Relaxed);
    // 256 GB/s, with a burst of a millisecond.
    tables.limits[0].bytes.cost.store(1 << 12, Relaxed);
    tables.limits[0].bytes.tolerance.store(1 << 32, Relaxed);
}

fn header() -> Header {
    let (kind, flags) = ((Service::Rc as u8) << 4 | Op::Send as u8, Flags::FIRST | Flags::LAST);
    Header { version: VERSION, kind, flags, source_lid: 1, ..Header::default() }
}

#[inline(always)]
fn push(producer: &mut Producer, payload: &[u8]) -> bool {
    let gap = if payload.len() > 256 { 8 } else { 0 };
    let fill = |space: Space<'_>| {
        space.put(header()).split(gap).1.fill(payload.into());
        Ok::<_, Infallible>(())
    };
    producer.push(gap as u8 / 8, 48 + gap + payload.len(), fill).unwrap().is_some()
}

#[inline(always)]
fn pop(consumer: &mut Consumer, into: &mut [u8]) -> bool {
    let popped = consumer.pop(|tag, bytes| {
        Space::from(black_box(into)).fill(bytes.split(48 + 8 * usize::from(tag)).1);
    });
    popped.unwrap().is_some()
}

/// The sending side of a link: through a program, or with none straight into the receiver's ring.
struct Outbound {
    producer: Producer,
    gate: Option<(Sender, OwnedFd, Receiver)>,
}

impl Outbound {
    #[inline]
    fn call(&self) -> Outcome {
        let outcome = self.gate.as_ref().map_or(Outcome::Sent, |gate| gate.0.call());
        assert!(matches!(outcome, Outcome::Sent | Outcome::More | Outcome::Full), "{outcome:?}");
        outcome
    }
}

fn direct() -> (Outbound, Consumer) {
    #[repr(C)]
    struct Memory(Control, [AtomicU64; DELIVERY_BYTES / 8]);
    let memory = Arc::new(Memory(Control::default(), [const { AtomicU64::new(0) }; _]));
    let ring = || Ring::new(memory.clone(), |memory| (&memory.0, &memory.1));
    (Outbound { producer: ring().producer(), gate: None }, ring().consumer())
}

/// A link through one program of `bpf/steps.c`. It lasts as long as the process.
fn gated(program: &str, user_memory: &[u8]) -> (Outbound, Consumer) {
    let code = include_bytes!(concat!(env!("OUT_DIR"), "/steps.o"));
    let mut object = ObjectBuilder::default().open_memory(code).unwrap();
    for mut map in object.maps_mut() {
        match map.name().to_str().unwrap() {
            ".rodata.gate" => map.set_initial_value([0u32, 1, 1, 2, 1, 0].as_bytes()),
            ".data.caller" => map.set_initial_value((user_memory.as_ptr() as u64).as_bytes()),
            "gate_bell" => map.set_max_entries(rustix::param::page_size() as u32),
            _ => Ok(()),
        }
        .unwrap();
    }
    for mut other in object.progs_mut() {
        other.set_autoload(other.name() == program || other.name() == "cordage_gate");
    }
    let object: &Object = Box::leak(Box::new(object.load().expect("loading needs root")));
    let map = |name| object.maps().find(|map| map.name() == name).unwrap();
    let fd = |name| map(name).as_fd().try_clone_to_owned().unwrap();
    map("routes").update(&[0; 4], &[0; 4], MapFlags::ANY).unwrap();
    configure(&Segment::<SharedTables>::open_array(fd(".bss.tables").as_fd()).unwrap().0);
    let (staging, delivery) = (fd(".bss.staging"), fd(".bss.delivery"));
    Staging::create(staging.as_fd()).unwrap();
    Delivery::create(delivery.as_fd()).unwrap();
    let program = object.progs().find(|other| other.name() == program).unwrap();
    let program = || program.as_fd().try_clone_to_owned().unwrap();
    let sender = Sender::new(program(), staging.as_fd()).unwrap();
    let receiver = Receiver::new(delivery.as_fd(), fd("gate_bell")).unwrap();
    let (producer, consumer) = (sender.ring().producer(), receiver.ring().consumer());
    (Outbound { producer, gate: Some((sender, program(), receiver)) }, consumer)
}

fn link(way: &str, user_memory: &[u8]) -> (Outbound, Consumer) {
    match way {
        "direct" => direct(),
        "gate" => gated("cordage_gate", user_memory),
        variant => gated(variant, user_memory),
    }
}

/// The nanoseconds of `work`: the first decile of runs of `times` in a third of a second. On a shared
/// machine the median moves by more than the variants differ.
fn time(times: u32, mut work: impl FnMut()) -> f64 {
    let (start, mut samples) = (Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(333) {
        let start = Instant::now();
        (0..times).for_each(|_| work());
        samples.push(start.elapsed());
    }
    samples.sort();
    samples[samples.len() / 10].as_nanos() as f64 / f64::from(times)
}

/// Runs `measure` on one core while another repeats `serve`.
fn on_two_cores(mut serve: impl FnMut() + Send, measure: impl FnOnce() -> f64) -> f64 {
    #[repr(align(128))]
    struct Done(AtomicBool);
    let allowed = sched_getaffinity(None).unwrap();
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    assert!(cores.len() >= 2, "this measurement needs two cores");
    let pin = |core| {
        let mut set = CpuSet::new();
        set.set(core);
        sched_setaffinity(None, &set).unwrap();
    };
    let done = Box::new(Done(AtomicBool::new(false)));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            pin(cores[1]);
            while !done.0.load(Relaxed) {
                serve();
            }
        });
        let figure = (pin(cores[0]), measure()).1;
        done.0.store(true, Relaxed);
        sched_setaffinity(None, &allowed).unwrap();
        figure
    })
}

/// What an 8-byte frame costs when one core stages a batch, calls once and reads it back.
fn cost(way: &str, batch: u32) -> f64 {
    let mut request = [header().as_bytes(), &[1; 8]].concat();
    let (mut out, mut consumer) = link(way, &request);
    let mut options = libbpf_sys::bpf_test_run_opts {
        sz: size_of::<libbpf_sys::bpf_test_run_opts>() as _,
        ctx_in: request.as_mut_ptr().cast_const().cast(),
        ctx_size_in: request.len() as u32,
        ..Default::default()
    };
    let (stages, in_context) = (!way.starts_with("from_"), way == "from_context");
    let per_batch = time(200, || {
        (0..batch).for_each(|_| assert!(!stages || push(&mut out.producer, &[1; 8])));
        let (_, program, receiver) = out.gate.as_ref().expect("a way through the gate");
        if in_context {
            // SAFETY: the options lead to nothing but `request`, which is ours to have written.
            unsafe { libbpf_sys::bpf_prog_test_run_opts(program.as_raw_fd(), &mut options) };
        } else {
            let _ = out.call();
        }
        // This frees what `allocating` has used. Every way does it, so it favours none.
        receiver.silence();
        (0..batch).for_each(|_| assert!(pop(&mut consumer, &mut [0; 8])));
    });
    per_batch / f64::from(batch)
}

/// Half the round trip of an 8-byte frame between two cores.
fn latency(way: &str) -> f64 {
    let ((mut ping, mut pinged), (mut pong, mut ponged)) = (link(way, &[]), link(way, &[]));
    let send = |out: &mut Outbound| {
        assert!(push(&mut out.producer, &[1; 8]) && out.call() == Outcome::Sent)
    };
    let serve = move || {
        if pop(&mut pinged, &mut [0; 8]) {
            send(&mut pong);
        }
    };
    let round_trip = || {
        send(&mut ping);
        while !pop(&mut ponged, &mut [0; 8]) {}
    };
    on_two_cores(serve, || time(200, round_trip)) / 2.0
}

/// The time for `frames` frames of `size` bytes in a stream to another core, which copies them out.
fn stream(way: &str, frames: usize, size: usize) -> f64 {
    let (message, mut into) = (buffer(), buffer());
    let (mut out, mut consumer) = link(way, &message.0);
    let by_reference = way == "by_reference";
    // That variant finds its header in the first record.
    assert!(!by_reference || push(&mut out.producer, &[]));
    let send = || {
        for payload in message.0.chunks(size).take(frames) {
            if by_reference {
                while out.call() != Outcome::Sent {}
                continue;
            }
            while !push(&mut out.producer, payload) {
                let _ = out.call();
            }
        }
        while !by_reference && out.call() != Outcome::Sent {}
    };
    on_two_cores(move || _ = pop(&mut consumer, &mut into.0), || time(100, send))
}

/// The time for 64 KiB when one core stages it, calls and reads it back.
fn bulk_cost(way: &str) -> f64 {
    let (message, mut into) = (buffer(), buffer());
    let (mut out, mut consumer) = link(way, &message.0);
    let by_reference = way == "by_reference";
    assert!(!by_reference || push(&mut out.producer, &[]));
    time(100, || {
        for payload in message.0.chunks(MAX_PAYLOAD) {
            if by_reference {
                let _ = out.call();
            }
            while !by_reference && !push(&mut out.producer, payload) {
                let _ = out.call();
            }
        }
        assert!(by_reference || out.call() == Outcome::Sent);
        assert!(pop(&mut consumer, &mut into.0) && pop(&mut consumer, &mut into.0));
    })
}

fn measure(name: &str) -> f64 {
    let number = |text: &str| text.parse().expect("a number");
    match name.split(':').collect::<Vec<_>>()[..] {
        ["syscall"] => time(1000, || _ = black_box(rustix::process::getppid())),
        ["empty"] => {
            let (out, _) = link("empty", &[]);
            time(1000, || _ = out.call())
        }
        ["load"] => {
            let loader = Loader::new().unwrap();
            time(1, || drop(loader.link(CROSSING, 1).unwrap()))
        }
        ["cost", way, batch] => cost(way, number(batch)),
        ["latency", way] => latency(way),
        ["stream", way, batch] => stream(way, number(batch) as usize, 8) / f64::from(number(batch)),
        ["bulk-cost", way] => bulk_cost(way),
        ["bulk", way] => stream(way, 2, MAX_PAYLOAD),
        _ => panic!("there is no measurement {name:?}"),
    }
}

fn main() {
    for name in std::env::args().skip(1) {
        println!("{:.1} {name}", measure(&name));
    }
}
