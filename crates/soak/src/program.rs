//! A process that is started again when a fault has ended it.

use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use cordage_testkit::{Command, Output, Process, Signal};
use rustix::process::Pid;

use crate::cast::{MPI_PROGRAM, RANKS};
use crate::schedule::Cause;

/// So that one which cannot run yet does not take the machine.
const RESTART_PAUSE: Duration = Duration::from_millis(250);
/// The status with which `cordage run` refuses to start a program.
const LAUNCH_FAILED: i32 = 125;

pub struct Program {
    pub name: &'static str,
    /// Where it runs. An MPI job runs everywhere.
    pub host: Option<usize>,
    /// What may make it exit.
    excuses: Vec<Cause>,
    pub starts: u64,
    /// Its command for each start.
    command: Box<dyn Fn(u64) -> Command>,
    process: Option<Process>,
    started: Duration,
    had_all_ranks: bool,
    last: Option<Output>,
}

impl Program {
    pub fn new(
        name: &'static str,
        host: Option<usize>,
        excuses: Vec<Cause>,
        command: impl Fn(u64) -> Command + 'static,
    ) -> Self {
        Self {
            name,
            host,
            excuses,
            starts: 0,
            command: Box::new(command),
            process: None,
            started: Duration::ZERO,
            had_all_ranks: false,
            last: None,
        }
    }

    pub fn id(&self) -> Option<u32> {
        self.process.as_ref().map(Process::id)
    }

    /// Starts it, unless it runs or has only just been tried.
    pub fn start(&mut self, now: Duration) {
        if self.process.is_none() && (self.starts == 0 || now >= self.started + RESTART_PAUSE) {
            (self.starts, self.started, self.had_all_ranks) = (self.starts + 1, now, false);
            self.process = Some((self.command)(self.starts).spawn());
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.process.iter().for_each(|process| process.signal(signal));
    }

    /// `mpirun` can hang once it has lost a rank, so that counts as its end.
    pub fn has_ended(&mut self) -> bool {
        let ranks = self.ranks().len();
        self.had_all_ranks |= ranks == RANKS;
        let has_ended =
            |process: &Process| process.has_ended() || self.had_all_ranks && ranks < RANKS;
        self.process.as_ref().is_some_and(has_ended)
    }

    /// Kills what is left of it. No fault explains a panic or a crash.
    pub fn end(&mut self) -> Result<(), String> {
        let Some(process) = self.process.take() else { return Ok(()) };
        check_for_crash(self.name, self.last.insert(process.kill()))
    }

    /// Whether one of these explains its last exit. Any program can be caught starting as its daemon dies.
    pub fn is_excused(&self, causes: &[Cause]) -> bool {
        let was_refused = self.last.as_ref().and_then(|it| it.status.code()) == Some(LAUNCH_FAILED);
        let its_daemon = self.host.filter(|_| was_refused).map(Cause::Daemon);
        self.excuses.iter().chain(&its_daemon).any(|excuse| causes.contains(excuse))
    }

    pub fn kill_rank(&self, index: usize) {
        if let Some(pid) = self.ranks().get(index).and_then(|&pid| Pid::from_raw(pid as i32)) {
            let _ = rustix::process::kill_process(pid, Signal::KILL);
        }
    }

    fn ranks(&self) -> Vec<u32> {
        let mut pending = Vec::from_iter(self.id().filter(|_| self.host.is_none()));
        let mut ranks = Vec::new();
        while let Some(pid) = pending.pop() {
            let name = std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
            if name.trim_end() == MPI_PROGRAM {
                ranks.push(pid);
                continue;
            }
            for thread in
                std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten()
            {
                let children = std::fs::read_to_string(thread.path().join("children"));
                pending.extend(
                    children.unwrap_or_default().split_whitespace().flat_map(str::parse::<u32>),
                );
            }
        }
        ranks
    }

    /// What it printed the last time that it ended.
    pub fn last_words(&self) -> String {
        let show = |last: &Output| {
            log(
                &format!("{}, which ended with {}", self.name, last.status),
                &last.stdout,
                &last.stderr,
            )
        };
        self.last.as_ref().map(show).unwrap_or_default()
    }

    pub fn logs(&self) -> String {
        let show = |process: &Process| log(self.name, &process.stdout(), &process.stderr());
        self.last_words() + &self.process.as_ref().map(show).unwrap_or_default()
    }
}

pub fn check_for_crash(name: &str, output: &Output) -> Result<(), String> {
    if output.stderr.contains("panicked at") {
        return Err(format!("{name} panicked: {output}"));
    }
    match output.status.signal().filter(|&signal| signal != Signal::KILL.as_raw()) {
        Some(_) => Err(format!("{name} crashed: {output}")),
        None => Ok(()),
    }
}

/// The end of what a process has printed.
pub fn log(title: &str, stdout: &str, stderr: &str) -> String {
    let tail = |text: &str| {
        let lines: Vec<_> = text.split_inclusive('\n').collect();
        lines[lines.len().saturating_sub(25)..].concat()
    };
    format!("--- {title}\n{}{}", tail(stdout), tail(stderr))
}
