//! A key-value store on passive memory nodes, in the manner of RACE hashing.

mod layout;
mod node;
mod store;
mod ycsb;

use std::process::ExitCode;
use std::sync::Arc;

use cordage_fabric::{Access, Device, Options};

use store::Store;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str = "\
usage: key-value node NAME [MIB]             be a memory node until killed (default 256 MiB)
       key-value NODES put KEY VALUE
       key-value NODES get KEY
       key-value NODES delete KEY
       key-value NODES add KEYS ROUNDS       add one to counter-0, counter-1 and so on, in turn
       key-value NODES load RECORDS          YCSB's load phase
       key-value NODES a|c RECORDS COUNT     YCSB's workload A or C
NODES is a list of [HOST/]NAME with commas between, in the same order for every client.";

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("key-value: {error}");
            ExitCode::FAILURE
        }
    }
}

fn number(text: &str) -> Result<u64> {
    Ok(text.parse().map_err(|_| format!("{text:?} is not a number"))?)
}

fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        ["node", name] => serve(name, 256)?,
        ["node", name, size] => serve(name, number(size)?)?,
        [nodes, "put", key, value] => {
            Store::open(nodes)?.change(key.as_bytes(), |_| Some(value.into()))?;
        }
        [nodes, "delete", key] => Store::open(nodes)?.change(key.as_bytes(), |_| None)?,
        [nodes, "get", key] => {
            let mut store = Store::open(nodes)?;
            let value = store.get(key.as_bytes())?.ok_or("there is no such key")?;
            println!("{}", String::from_utf8_lossy(value));
        }
        [nodes, "add", keys, rounds] => add(Store::open(nodes)?, number(keys)?, number(rounds)?)?,
        [nodes, "load", records] => ycsb::load(&mut Store::open(nodes)?, number(records)?)?,
        [nodes, workload @ ("a" | "c"), records, count] => {
            let (records, count) = (number(records)?, number(count)?);
            let rate = ycsb::run(&mut Store::open(nodes)?, workload == "a", records, count)?;
            println!("{rate:.0} operations a second");
        }
        _ => return Err(USAGE.into()),
    }
    Ok(())
}

/// All that a memory node ever does. Zeroed memory is an empty table.
fn serve(name: &str, mebibytes: u64) -> Result<()> {
    if !(1..=layout::MAX_BYTES >> 20).contains(&mebibytes) {
        return Err(format!("a node has from 1 to {} MiB", layout::MAX_BYTES >> 20).into());
    }
    let domain = Device::open(&Options::from_env()?)?.protection_domain()?;
    let size = (mebibytes << 20) as usize;
    let memory = Arc::new(domain.register_mappable(size, Access::LOCAL_WRITE)?);
    let _publication = memory.publish(name, Access::REMOTE)?;
    println!("serving {name}");
    loop {
        std::thread::park();
    }
}

fn add(mut store: Store, keys: u64, rounds: u64) -> Result<()> {
    for key in (0..rounds).flat_map(|_| 0..keys) {
        store.change(format!("counter-{key}").as_bytes(), |old| {
            let count: Option<u64> = old.and_then(|text| str::from_utf8(text).ok()?.parse().ok());
            Some((count.unwrap_or(0) + 1).to_string().into())
        })?;
    }
    Ok(())
}

impl ycsb::Database for Store {
    fn read(&mut self, key: &[u8]) -> Result<Option<&[u8]>> {
        self.get(key)
    }

    fn write(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        self.change(key, |_| Some(value.into()))
    }
}
