//! NetPIPE and the HPC Challenge under Open MPI, with two ranks bound to a core each.

use std::time::{Duration, Instant};

use cordage_testkit::{Command, Fabric, Mode, hpcc};

use super::{Rate, numbers};

/// What carries the messages.
#[derive(Clone, Copy)]
pub(crate) enum Transport {
    /// UCX, allowed nothing but verbs on cordage.
    Cordage,
    /// The same, under a daemon.
    Managed(Mode),
    /// Open MPI's own shared memory.
    Vader,
    /// Open MPI's own TCP, on loopback.
    Tcp,
}

impl Transport {
    fn is_ours(self) -> bool {
        matches!(self, Self::Cordage | Self::Managed(_))
    }

    fn fabric(self) -> Fabric {
        super::fabric(if let Self::Managed(mode) = self { Some(mode) } else { None })
    }
}

/// Half a round trip, in microseconds.
pub(crate) fn latency(transport: Transport, bytes: u64, repeats: u64) -> f64 {
    1.0 / ping_pong(transport, bytes, repeats).millions_per_second()
}

/// The rate at which one message goes back and forth.
pub(crate) fn ping_pong(transport: Transport, bytes: u64, repeats: u64) -> Rate {
    let fabric = transport.fabric();
    let options = format!("-l {bytes} -u {bytes} -n {repeats} -p 0 -o np.out");
    mpirun(&fabric, transport).arg("NPopenmpi").words(&options).succeed();
    if transport.is_ours() {
        fabric.assert_carried(repeats, repeats * bytes);
    }
    // The time is rounded to 10 ns, so the throughput, in units of 2^20 bits, says more.
    let [_bytes, mebibits, _seconds] = numbers(&read(&fabric, "np.out"));
    Rate { messages_per_second: mebibits * f64::from(1 << 17) / bytes as f64, message_bytes: bytes }
}

/// How long a whole hpcc job takes, start-up included, in seconds.
pub(crate) fn hpcc_seconds(transport: Transport) -> f64 {
    let fabric = transport.fabric();
    hpcc::prepare(&fabric, 2000, [1, 2]);
    let start = Instant::now();
    mpirun(&fabric, transport).arg("hpcc").timeout(Duration::from_secs(300)).succeed();
    let elapsed = start.elapsed();
    hpcc::assert_passed(&fabric);
    if transport.is_ours() {
        fabric.assert_carried(1000, 1 << 20);
    }
    elapsed.as_secs_f64()
}

fn mpirun(fabric: &Fabric, transport: Transport) -> Command {
    let mpirun = match transport {
        Transport::Cordage | Transport::Managed(_) => fabric
            .run("mpirun")
            .words("--mca pml ucx --mca btl self")
            .words("-x UCX_TLS=rc_verbs,ud_verbs,self -x UCX_NET_DEVICES=cordage0:1"),
        Transport::Vader => fabric.plain("mpirun").words("--mca pml ob1 --mca btl vader,self"),
        Transport::Tcp => fabric
            .plain("mpirun")
            .words("--mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include lo"),
    };
    mpirun.words("--mca oob_tcp_if_include lo -np 2 --use-hwthread-cpus --bind-to hwthread")
}

fn read(fabric: &Fabric, name: &str) -> String {
    std::fs::read_to_string(fabric.scratch().join(name)).expect("read the program's results")
}
