//! A running program, and what a finished one left.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ExitStatus};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, WaitId, WaitIdOptions};

use crate::{Command, Signal, port, wait};

/// A running program. Dropping it kills its process group and, in a failing test, shows its output.
pub struct Process {
    name: String,
    child: Child,
    // Files, unlike pipes, never make the program wait for a reader.
    stdout: File,
    stderr: File,
    deadline: Instant,
    status: Option<ExitStatus>,
}

impl Process {
    #[track_caller]
    pub(crate) fn start(command: Command) -> Self {
        let words: Vec<_> = command.words.iter().map(|word| word.to_string_lossy()).collect();
        let name = words.join(" ");
        let [stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().expect("make a file"));
        stdin.write_all_at(&command.input, 0).expect("store the input");
        let share = |file: &File| file.try_clone().expect("duplicate a descriptor");

        let mut process = std::process::Command::new(&command.words[0]);
        process.args(&command.words[1..]).env_clear().envs(command.environment.iter().cloned());
        process.stdin(stdin).stdout(share(&stdout)).stderr(share(&stderr)).process_group(0);
        command.confinement.apply(&mut process, &command.directory);
        let child = match process.spawn() {
            Ok(child) => child,
            Err(error) => panic!("cannot start `{name}`: {error}"),
        };
        let deadline = Instant::now() + command.timeout;
        Self { name, child, stdout, stderr, deadline, status: None }
    }

    /// The process ID, which is also that of its group.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal to the process alone.
    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).expect("signal the process");
    }

    /// What the program has written to its standard output so far.
    pub fn stdout(&self) -> String {
        contents(&self.stdout)
    }

    /// What the program has written to its standard error so far.
    pub fn stderr(&self) -> String {
        contents(&self.stderr)
    }

    /// Waits for `condition`, and panics naming `what` if the program ends or times out first.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&Self) -> bool) {
        let outcome = wait::poll(self.deadline, || {
            let ended = self.has_ended();
            if condition(self) { Some(true) } else { ended.then_some(false) }
        });
        match outcome {
            Some(true) => {}
            Some(false) => panic!("`{}` ended before {what}", self.name),
            None => panic!("`{}` timed out before {what}", self.name),
        }
    }

    /// Waits until something listens on the TCP `port`.
    #[track_caller]
    pub fn wait_for_port(&mut self, port: u16) {
        self.wait_until(&format!("it listened on port {port}"), |process| {
            port::is_listening(process.id(), port)
        });
    }

    /// Waits until either output stream holds `text`.
    ///
    /// C programs buffer their standard output here; start them through `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for_output(&mut self, text: &str) {
        self.wait_until(&format!("it printed {text:?}"), |process| {
            process.stdout().contains(text) || process.stderr().contains(text)
        });
    }

    /// Waits for the program to end, whatever its exit status.
    #[track_caller]
    pub fn output(mut self) -> Output {
        // Blocking, rather than probing, keeps this process off the cores during a benchmark.
        let pidfd = rustix::process::pidfd_open(self.pid(), PidfdFlags::empty());
        let pidfd = pidfd.expect("open a pidfd");
        while !self.has_ended() {
            let left = self.deadline.saturating_duration_since(Instant::now());
            assert!(!left.is_zero(), "`{}` timed out", self.name);
            let left = Timespec::try_from(left).expect("the timeout is in range");
            let _ = rustix::event::poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&left));
        }
        self.finish()
    }

    /// Waits for the program to end, and panics unless it succeeds.
    #[track_caller]
    pub fn succeed(self) -> Output {
        let output = self.output();
        assert!(output.status.success(), "{output}");
        output
    }

    /// Kills the process group and returns what it printed.
    pub fn kill(mut self) -> Output {
        self.finish()
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }

    /// Whether it has ended. It stays unreaped, so that its ID cannot pass to a stranger before the kill.
    pub fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        rustix::process::waitid(WaitId::Pid(self.pid()), options).expect("wait").is_some()
    }

    fn finish(&mut self) -> Output {
        let _ = rustix::process::kill_process_group(self.pid(), Signal::KILL);
        let _ = self.child.kill();
        let status = *self.status.insert(self.child.wait().expect("reap the process"));
        Output { name: self.name.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.status.is_none() {
            let output = self.finish();
            if std::thread::panicking() {
                eprintln!("{output}");
            }
        }
    }
}

/// Reads without moving the offset, which the program shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().expect("measure the output").len() as usize];
    file.read_exact_at(&mut bytes, 0).expect("read the output");
    String::from_utf8_lossy(&bytes).into_owned()
}

/// How a program ended and what it printed. It displays as a report for a failing test.
#[derive(Debug)]
pub struct Output {
    name: String,
    /// How it ended.
    pub status: ExitStatus,
    /// Its standard output.
    pub stdout: String,
    /// Its standard error.
    pub stderr: String,
}

impl Output {
    /// Panics unless either stream holds `text`.
    #[track_caller]
    pub fn assert_contains(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text) || self.stderr.contains(text), "no {text:?} in {self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, status, stdout, stderr } = self;
        write!(f, "`{name}` ({status})\n--- stdout\n{stdout}--- stderr\n{stderr}---")
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::{Command, wait_until};

    fn shell(script: &str) -> Command {
        Command::host("sh").args(["-c", script])
    }

    #[test]
    fn streams_and_status_are_kept_apart() {
        let output = shell("cat; echo err >&2; exit 3").input("in").output();
        assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("in", "err\n"));
        assert_eq!(output.status.code(), Some(3));
    }

    #[test]
    #[should_panic(expected = "timed out")]
    fn a_hang_fails_the_test() {
        shell("sleep 100").timeout(Duration::from_millis(20)).output();
    }

    #[test]
    #[should_panic(expected = "ended before it printed")]
    fn an_early_end_fails_a_wait() {
        shell("true").spawn().wait_for_output("ready");
    }

    #[test]
    fn children_die_with_the_process() {
        let mut process = shell("sleep 100 & echo $!; wait").spawn();
        process.wait_for_output("\n");
        let stat = format!("/proc/{}/stat", process.stdout().trim());
        drop(process);
        wait_until("the child is dead", || {
            std::fs::read_to_string(&stat).map_or(true, |stat| stat.contains(") Z "))
        });
    }
}
