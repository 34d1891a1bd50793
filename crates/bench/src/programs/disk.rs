//! fio's nbd engine, on a cordage volume or on nbdkit's file plugin. Their files share a file system.

use std::time::Duration;

use cordage_testkit::{Command, Fabric, Process};
use serde_json::Value;

const SIZE: u64 = 256 << 20;

/// What is behind the socket.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Disk {
    Nbdkit,
    /// Two replicas.
    Mirrored,
    /// Two stripes.
    Striped,
    /// Two replicas behind a cache that has all of the volume, and an emulated delay of 1 ms each way.
    Cached,
}

fn start(fabric: &Fabric, disk: Disk) -> Vec<Process> {
    let spawn = |command: Command| command.timeout(Duration::from_secs(300)).spawn();
    if disk == Disk::Nbdkit {
        fabric.plain("fallocate").words(&format!("-l {SIZE} disk.img")).succeed();
        let mut nbdkit = spawn(fabric.plain("nbdkit").words("-f -U v.sock -P ready file disk.img"));
        nbdkit.wait_until("it listened", |_| fabric.scratch().join("ready").exists());
        return vec![nbdkit];
    }
    let block = |words: String| spawn(fabric.cordage().arg("block").words(&words));
    let store = |name| block(format!("store --name {name} --file {name}.img --size {}", 2 * SIZE));
    let mut processes = vec![store("a"), store("b")];
    let shape = match disk {
        Disk::Striped => "--stripes 2 --replicas 1",
        Disk::Cached => "--replicas 2 --cache v.cache --cache-size 512MiB",
        _ => "--replicas 2",
    };
    let mut server =
        block(format!("serve --volume v --size {SIZE} --stores a,b --nbd-socket v.sock {shape}"));
    server.wait_for_output("serving");
    processes.push(server);
    processes
}

/// Fills the disk, and then runs a job for two seconds. Returns its requests a second.
fn measure(disk: Disk, job: &str) -> f64 {
    let fabric = Fabric::embedded();
    let _processes = start(&fabric, disk);
    let fio =
        (fabric.plain("fio").words("--name=job --ioengine=nbd --uri=nbd+unix:///?socket=v.sock"))
            .words(&format!("--size={SIZE} --output-format=json --output=result"));
    fio.clone().words("--rw=write --bs=1m --iodepth=4 --end_fsync=1").succeed();
    if disk == Disk::Cached {
        fabric.cordage().words("fault add delay:time=1ms").succeed();
    }
    fio.words(job).words("--time_based --runtime=2").succeed();
    let result = std::fs::read(fabric.scratch().join("result")).expect("read fio's result");
    let result: Value = serde_json::from_slice(&result).expect("fio writes JSON");
    ["read", "write"].iter().filter_map(|way| result["jobs"][0][way]["iops"].as_f64()).sum()
}

/// In thousands a second.
pub(crate) fn random_reads(disk: Disk) -> f64 {
    measure(disk, "--rw=randread --bs=4k --iodepth=32") / 1e3
}

/// In thousands a second. Nothing is flushed.
pub(crate) fn random_writes(disk: Disk) -> f64 {
    measure(disk, "--rw=randwrite --bs=4k --iodepth=32") / 1e3
}

/// In GB/s.
pub(crate) fn sequential_reads(disk: Disk) -> f64 {
    measure(disk, "--rw=read --bs=1m --iodepth=8") * f64::from(1 << 20) / 1e9
}
