//! A pool in another process, or on another host: it sorts blocks of numbers.
//!
//!     offload serve 7400 &
//!     offload sort :7400 other-host:7400

use std::error::Error;

use cordage_fabric::{Device, Options};
use cordage_tasks::{Kernel, RemotePool, Runtime, Server};
use zerocopy::FromBytes;

fn kernel() -> cordage_tasks::Result<Kernel> {
    Kernel::new("sort", |_, _, outputs| {
        let numbers = outputs.first_mut().and_then(|bytes| <[u32]>::mut_from_bytes(bytes).ok());
        numbers.map(|numbers| numbers.sort_unstable()).ok_or("it takes one buffer of numbers")
    })
}

fn sort(device: &Device, pools: &[String]) -> Result<(), Box<dyn Error>> {
    let mut builder = Runtime::builder();
    for pool in pools {
        let (host, port) = pool.split_once(':').ok_or("a pool is [HOST]:PORT")?;
        builder = builder.remote_pool(RemotePool::new("sorter", device, host, port.parse()?));
    }
    let (runtime, kernel) = (builder.build()?, kernel()?);
    let sorter = runtime.kind("sorter")?;
    let mut numbers: Vec<u32> = (0..1 << 18).map(|at: u32| at.wrapping_mul(0x9e37_79b9)).collect();
    let mut expected = numbers.clone();
    expected.chunks_mut(1 << 12).for_each(<[u32]>::sort_unstable);
    runtime.run(|system| {
        numbers.chunks_mut(1 << 12).try_for_each(|block| {
            let operands = [system.buffer(block).update().into()];
            system.call(&kernel, 0, &operands)?.kind(sorter).push().map(drop)
        })
    })?;
    println!("{} blocks sorted remotely", runtime.statistics().remote_calls);
    if numbers == expected { Ok(()) } else { Err("the blocks are not in order".into()) }
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let device = Device::open(&Options::from_env()?)?;
    match arguments.split_first().map(|(verb, rest)| (verb.as_str(), rest)) {
        Some(("serve", [port])) => {
            let server = Server::bind(&device, port.parse()?, vec![kernel()?])?;
            println!("serving port {}", server.port());
            Ok(server.serve()?)
        }
        Some(("sort", pools)) => sort(&device, pools),
        _ => Err("usage: offload serve PORT | offload sort [HOST]:PORT...".into()),
    }
}
