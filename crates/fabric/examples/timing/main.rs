//! Takes the `connect` suite's measurements, on cordage and on TCP alike, and prints the figures.
//!
//! ```text
//! timing warm|cold|mesh cordage|tcp COUNT    microseconds for one, or for the mesh milliseconds for all
//! timing first cordage|tcp PORT              microseconds to a reply from `server` on $TIMING_HOST
//! timing idle COUNT                          nanoseconds for one, and the KiB that all of them take
//! timing redis PORT load|c RECORDS [COUNT]   what the key-value example does, on Redis
//! ```

mod network;
mod redis;
#[path = "../../../../examples/key-value/ycsb.rs"]
mod ycsb;

use std::error::Error;
use std::io::{BufRead, BufReader, Read, Write, stdin};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use network::{Cordage, Network, Tcp};
use redis::Redis;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Connections are made this many at a time, and closed while the clock is stopped.
const BATCH: usize = 500;
/// Long enough for a process that has just spoken to be asleep.
const SETTLE: Duration = Duration::from_millis(5);

fn main() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["idle", count] => idle(count.parse()?),
        ["redis", port, "load", records] => {
            ycsb::load(&mut Redis::connect(port.parse()?)?, records.parse()?)
        }
        ["redis", port, "c", records, count] => {
            let mut redis = Redis::connect(port.parse()?)?;
            let rate = ycsb::run(&mut redis, false, records.parse()?, count.parse()?)?;
            println!("{rate:.0} operations a second");
            Ok(())
        }
        [task, Cordage::NAME, count] => run::<Cordage>(task, count.parse()?),
        [task, Tcp::NAME, count] => run::<Tcp>(task, count.parse()?),
        _ => Err("usage: timing warm|cold|mesh cordage|tcp COUNT, or timing idle COUNT".into()),
    }
}

fn run<N: Network>(task: &str, count: usize) -> Result<()> {
    let figure = match task {
        "warm" => warm::<N>(count)?.as_secs_f64() * 1e6,
        "cold" => cold::<N>(count)?.as_secs_f64() * 1e6,
        "mesh" => mesh::<N>(count)?.as_secs_f64() * 1e3,
        "first" => first::<N>(count.try_into()?)?.as_secs_f64() * 1e6,
        "server" => return server::<N>(count),
        "member" => return member::<N>(count),
        _ => return Err(format!("there is no measurement called {task:?}").into()),
    };
    println!("{figure}");
    Ok(())
}

/// Another process of this program's. It starts by saying its port, and ends when its input does.
struct Other {
    child: Child,
    output: BufReader<std::process::ChildStdout>,
}

impl Other {
    fn start<N: Network>(role: &str, count: usize, input: Stdio) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([role, N::NAME, &count.to_string()]).stdin(input).stdout(Stdio::piped());
        let mut child = command.spawn()?;
        Ok(Self { output: BufReader::new(child.stdout.take().ok_or("no pipe")?), child })
    }

    fn number(&mut self) -> Result<u16> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        Ok(line.trim().parse().map_err(|_| "a process has failed")?)
    }
}

impl Drop for Other {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

fn await_end() -> Result<()> {
    Ok(stdin().read_to_end(&mut Vec::new()).map(drop)?)
}

/// Answers `count` callers, and then takes connections that say nothing.
fn server<N: Network>(count: usize) -> Result<()> {
    let mut network = N::open()?;
    println!("{}", network.listen()?);
    (0..count).try_for_each(|_| network.answer())?;
    network.keep_accepting()?;
    await_end()
}

/// Starts a server and talks to it once.
fn acquaint<N: Network>(network: &mut N) -> Result<(Other, u16)> {
    let mut server = Other::start::<N>("server", 1, Stdio::piped())?;
    let port = server.number()?;
    let mut connection = network.connect(port)?;
    network.ask(&mut connection)?;
    network.hear(&mut connection)?;
    Ok((server, port))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

fn warm<N: Network>(count: usize) -> Result<Duration> {
    let mut network = N::open()?;
    let (_server, port) = acquaint(&mut network)?;
    let (mut times, mut open) = (Vec::new(), Vec::with_capacity(BATCH));
    for _ in 0..count.div_ceil(BATCH) {
        let start = Instant::now();
        for _ in 0..BATCH {
            open.push(network.connect(port)?);
        }
        times.push(start.elapsed() / BATCH as u32);
        open.clear();
        std::thread::sleep(SETTLE);
    }
    Ok(median(times))
}

/// Each server is a new process, which is asleep and has heard from nobody.
fn cold<N: Network>(count: usize) -> Result<Duration> {
    let (mut network, mut times) = (N::open()?, Vec::new());
    for _ in 0..count {
        let mut server = Other::start::<N>("server", 1, Stdio::piped())?;
        let port = server.number()?;
        std::thread::sleep(SETTLE);
        let start = Instant::now();
        let mut connection = network.connect(port)?;
        network.ask(&mut connection)?;
        network.hear(&mut connection)?;
        times.push(start.elapsed());
    }
    Ok(median(times))
}

/// This process's first connection, to a server that somebody else has started.
fn first<N: Network>(port: u16) -> Result<Duration> {
    let mut network = N::open()?;
    std::thread::sleep(SETTLE);
    let start = Instant::now();
    let mut connection = network.connect(port)?;
    network.ask(&mut connection)?;
    network.hear(&mut connection)?;
    Ok(start.elapsed())
}

/// The clock runs from when every process has a port until every process has heard from every other.
fn mesh<N: Network>(count: usize) -> Result<Duration> {
    let (input, mut orders) = std::io::pipe()?;
    let start_one = |_| Other::start::<N>("member", count, input.try_clone()?.into());
    let mut members = (0..count).map(start_one).collect::<Result<Vec<_>>>()?;
    let measure = || {
        let ports = members.iter_mut().map(Other::number).collect::<Result<Vec<_>>>()?;
        let list: Vec<_> = ports.into_iter().flat_map(u16::to_ne_bytes).collect();
        let start = Instant::now();
        (0..count).try_for_each(|_| orders.write_all(&list))?;
        members.iter_mut().try_for_each(|member| member.number().map(drop))?;
        let time = start.elapsed();
        drop(orders);
        Ok(time)
    };
    measure()
}

/// Calls half of the others, and is called by the other half.
fn member<N: Network>(count: usize) -> Result<()> {
    let mut network = N::open()?;
    let own = network.listen()?;
    println!("{own}");
    // Each takes one copy of the list from the pipe that all share.
    let mut list = vec![0; 2 * count];
    rustix::io::read(stdin(), &mut list)?;
    let ports: Vec<_> = list.as_chunks().0.iter().map(|port| u16::from_ne_bytes(*port)).collect();
    let me = ports.iter().position(|port| *port == own).ok_or("the list lacks this process")?;
    let calls = (count - usize::from(2 * me >= count)) / 2;
    let mut connections = Vec::new();
    for step in 1..=calls {
        let mut connection = network.connect(ports[(me + step) % count])?;
        network.ask(&mut connection)?;
        connections.push(connection);
    }
    (calls..count - 1).try_for_each(|_| network.answer())?;
    connections.iter_mut().try_for_each(|connection| network.hear(connection))?;
    println!("0");
    await_end()
}

/// Private and shared memory that is resident, in KiB.
fn resident() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = status.lines().find(|line| line.starts_with("Rss:"));
    Ok(line.and_then(|line| line.split_whitespace().nth(1)).ok_or("no Rss")?.parse()?)
}

/// Prints what connecting takes and costs, and what they cost once each has carried a message each way.
fn idle(count: usize) -> Result<()> {
    let mut network = Cordage::open()?;
    let mut server = Other::start::<Cordage>("server", count + 1, Stdio::piped())?;
    let port = server.number()?;
    let exchange = |network: &mut Cordage, connection: &mut _| {
        network.ask(connection)?;
        network.hear(connection)
    };
    let mut first = network.connect(port)?;
    exchange(&mut network, &mut first)?;
    let (before, start) = (resident()?, Instant::now());
    let mut all = Vec::with_capacity(count);
    for _ in 0..count {
        all.push(network.connect(port)?);
    }
    let (each, connected) = (start.elapsed() / count as u32, resident()? - before);
    all.iter_mut().try_for_each(|connection| exchange(&mut network, connection))?;
    println!("{} {connected} {}", each.as_nanos(), resident()? - before);
    Ok(())
}
