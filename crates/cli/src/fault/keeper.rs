//! The process that keeps a run's rules on the board, and reports them when the program ends.
//!
//! `cordage run` becomes the program, which may end by a signal, so another process has to report. It is
//! nobody's child that the program could wait for, and in a session of its own. A program that exits
//! by itself waits for the report first.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::{Context, Result, bail};
use cordage_fabric::faults::{Board, Rule, farewell_address};
use cordage_fabric::{Fabric, Options};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{self, SendFlags};
use rustix::process::{self, Pid, PidfdFlags, WaitOptions};

/// What the keeper says when the rules stand. Anything else is why they do not.
const READY: u8 = 0;

/// The launcher's end. It closes on `exec`; dropping it withdraws the rules without a report.
pub struct Keeper {
    pub(super) run: u64,
    line: UnixStream,
}

/// Returns the child's id to the parent.
fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: the launcher has one thread, so its child may do anything.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(Pid::from_raw(pid)),
    }
}

impl Keeper {
    pub(super) fn start(fabric: &Options, rules: &[Rule]) -> Result<Self> {
        let (run, program) = (cordage_ring::process::random_word()?.max(1), process::getpid());
        let (mut line, theirs) = UnixStream::pair()?;
        let Some(child) = fork().context("cannot start the keeper of the rules")? else {
            drop(line);
            if let Ok(None) = fork()
                && let Err(error) = keep(fabric, (rules, run), program, &theirs)
            {
                let _ = write!(&theirs, "{error:#}");
            }
            // SAFETY: no precondition. What this copy of the launcher has inherited is not its own to end.
            unsafe { libc::_exit(0) }
        };
        drop(theirs);
        // It fails if SIGCHLD is ignored, and then there is nothing to reap.
        let _ = process::waitpid(Some(child), WaitOptions::empty());
        let mut first = [READY];
        line.read_exact(&mut first).context("the keeper of the rules did not start")?;
        if first != [READY] {
            let mut why = first.to_vec();
            line.read_to_end(&mut why)?;
            bail!("{}", String::from_utf8_lossy(&why));
        }
        Ok(Self { run, line })
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = net::send(&self.line, &[0], SendFlags::NOSIGNAL);
    }
}

/// Lets go of all that was inherited but standard error, so that no pipe waits for this process.
fn detach(kept: RawFd) -> Result<()> {
    process::setsid()?;
    let names = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = names.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| ![kept, libc::STDERR_FILENO].contains(fd)) {
        // SAFETY: their owners are in the launcher's frames, to which this process never returns.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

fn keep(
    fabric: &Options,
    (rules, run): (&[Rule], u64),
    program: Pid,
    mut line: &UnixStream,
) -> Result<()> {
    detach(line.as_raw_fd())?;
    let ended =
        process::pidfd_open(program, PidfdFlags::empty()).context("cannot watch the program")?;
    let farewells = UnixListener::bind_addr(&farewell_address(run)?)?;
    let fabric = Fabric::open(fabric)?;
    let mut board = Board::own(&fabric)?;
    let entries = board.add(rules, run)?;
    line.write_all(&[READY])?;
    if line.read(&mut [0])? != 0 {
        return Ok(());
    }

    let waiting = await_end(&ended, &farewells, program)?;
    for entry in entries.iter().map(|entry| board.recount(entry)) {
        let warning = if entry.fired == 0 { "warning: " } else { "" };
        let (id, rule, outcome) = (entry.id, &entry.rule, super::outcome(&entry));
        let report = format!("cordage: {warning}fault rule {id} ({rule}) {outcome}\n");
        let _ = io::stderr().write_all(report.as_bytes());
    }
    drop(board);
    drop(waiting);
    Ok(())
}

/// Returns when the program has ended, or with its connection when it is about to.
fn await_end(
    ended: &OwnedFd,
    farewells: &UnixListener,
    program: Pid,
) -> Result<Option<UnixStream>> {
    loop {
        let mut fds = [PollFd::new(ended, PollFlags::IN), PollFd::new(farewells, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Ok(None);
        }
        // Anybody on the machine can reach an abstract socket.
        let (caller, _) = farewells.accept()?;
        if caller_pid(&caller) == program.as_raw_pid() {
            return Ok(Some(caller));
        }
    }
}

/// Zero if the caller is in a PID namespace that cannot be seen from here.
fn caller_pid(socket: &UnixStream) -> libc::pid_t {
    let mut caller = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let (into, mut len) = ((&raw mut caller).cast(), size_of::<libc::ucred>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `len` bytes, which `caller` has.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, into, &mut len)
    };
    caller.pid
}
