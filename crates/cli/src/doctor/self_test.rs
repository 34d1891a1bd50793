//! The self-test. This process is a target that makes no calls, and a child under `cordage run`
//! is the initiator. They use a fabric of their own inside the user's, which counts none of it, or
//! else the managed fabric itself, so as to test its daemon.

use std::io::{self, BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cordage_abi::view::DEVICE;
use cordage_fabric::{
    Access, CompletionQueue, CompletionQueueOptions, Device, Fabric, Operation, Options, QueuePair,
    QueuePairOptions, Region, Remote, SendRequest, Service, Status,
};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(10);

// The target's memory: a block to write and read, a word to add to, and a word to receive.
const BLOCK: usize = 64 << 10;
const COUNTER: usize = BLOCK;
const MAILBOX: usize = BLOCK + 8;
const LEN: usize = BLOCK + 16;
const ADDEND: u64 = 7;

struct Side {
    completions: CompletionQueue,
    pair: QueuePair,
    memory: Region,
}

impl Side {
    fn new(settings: &Options) -> Result<Self> {
        let device = Device::open(settings)?;
        let domain = device.protection_domain()?;
        let completions = device.completion_queue(&CompletionQueueOptions::new(4))?;
        let pair = domain.queue_pair(&QueuePairOptions::new(Service::Rc, &completions))?;
        let memory = domain.register(LEN, Access::LOCAL_WRITE | Access::REMOTE)?;
        Ok(Self { completions, pair, memory })
    }

    fn perform(&self, operation: Operation, len: usize) -> Result<()> {
        self.pair.post_send(&SendRequest::new(0, operation, &[self.memory.piece(0..len)]))?;
        let deadline = Instant::now() + PATIENCE;
        loop {
            if let Some(completion) = self.completions.poll()? {
                let status = completion.status;
                ensure!(status == Status::Success, "{operation:?} ended in {status:?}");
                return Ok(());
            }
            ensure!(Instant::now() < deadline, "{operation:?} did not complete");
        }
    }

    fn holds(&self, offset: usize, expected: &[u8]) -> bool {
        let mut found = vec![0; expected.len()];
        self.memory.read(offset, &mut found);
        found == expected
    }
}

fn pattern() -> Vec<u8> {
    (0..BLOCK).map(|index| (index % 251 + 1) as u8).collect()
}

/// Runs the test, and says whether the shortcut was used.
pub fn run(within: &Fabric, settings: &Options) -> Result<bool> {
    let private =
        (!within.is_managed()).then(|| tempfile::tempdir_in(within.path())).transpose()?;
    let directory = private.as_ref().map_or(within.path(), TempDir::path);
    let mut settings = settings.clone();
    settings.fabric = Some(directory.to_owned());
    let fabric = Fabric::open(&settings)?;
    let shortcuts = || fabric.snapshot().map(|snapshot| snapshot.totals.shortcut_operations);
    let before = shortcuts()?;
    let target = Side::new(&settings)?;
    let Remote { addr, key } = target.memory.remote(0);

    let cordage = std::env::current_exe()?;
    let mut child = Command::new(&cordage)
        .args(["run".as_ref(), "--fabric".as_ref(), directory, &cordage])
        .args(["doctor", "--initiate"])
        .args([target.pair.number().to_string(), addr.to_string(), key.to_string()])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut line = String::new();
    BufReader::new(child.stdout.take().context("no pipe")?).read_line(&mut line)?;
    if let Ok(peer) = line.trim().parse() {
        target.pair.connect(fabric.port(&settings)?.lid, peer)?;
        target.pair.post_receive(0, &[target.memory.piece(MAILBOX..LEN)])?;
    }
    // This closes the child's input, which is its signal to start.
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "the initiator failed ({}): {}",
        output.status,
        complaint.trim()
    );

    ensure!(target.holds(0, &pattern()), "the WRITE left other data");
    ensure!(target.holds(COUNTER, &ADDEND.to_ne_bytes()), "the atomic add left another sum");
    ensure!(target.holds(MAILBOX, &pattern()[..8]), "the SEND delivered other data");
    Ok(shortcuts()? > before)
}

/// The child's part.
pub fn initiate(settings: &Options, peer: u32, addr: u64, key: u32) -> Result<()> {
    let visible = Path::new("/sys/class/infiniband").join(DEVICE).exists();
    ensure!(visible, "the stand-in for libibverbs was not loaded");
    let side = Side::new(settings)?;
    side.pair.connect(Fabric::open(settings)?.port(settings)?.lid, peer)?;
    writeln!(io::stdout(), "{}", side.pair.number())?;
    io::copy(&mut io::stdin(), &mut io::sink())?;

    let at = |offset: usize| Remote { addr: addr.wrapping_add(offset as u64), key };
    side.memory.write(0, &pattern());
    side.perform(Operation::Write(at(0)), BLOCK)?;
    side.memory.write(0, &[0; BLOCK]);
    side.perform(Operation::Read(at(0)), BLOCK)?;
    ensure!(side.holds(0, &pattern()), "the READ brought other data");
    side.perform(Operation::Send, 8)?;
    side.perform(Operation::FetchAdd(at(COUNTER), ADDEND), 8)
}
