//! A program that is ready to start.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use crate::confine::Confinement;
use crate::wait::DEFAULT_TIMEOUT;
use crate::{Output, Process};

/// A program with its arguments and surroundings. [`Fabric`](crate::Fabric) makes most of them.
#[derive(Clone)]
#[must_use = "a command does nothing until it is started"]
pub struct Command {
    pub(crate) words: Vec<OsString>,
    pub(crate) environment: Vec<(OsString, OsString)>,
    pub(crate) directory: PathBuf,
    pub(crate) input: Vec<u8>,
    pub(crate) timeout: Duration,
    pub(crate) confinement: Confinement,
}

impl Command {
    /// A tool that runs as the tests' own user, in their environment and outside any fabric.
    pub fn host(program: impl AsRef<OsStr>) -> Self {
        Self {
            words: vec![program.as_ref().to_owned()],
            environment: std::env::vars_os().collect(),
            directory: crate::repository().to_owned(),
            input: Vec::new(),
            timeout: DEFAULT_TIMEOUT,
            confinement: Confinement::default(),
        }
    }

    /// Adds an argument.
    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.words.push(argument.as_ref().to_owned());
        self
    }

    /// Adds several arguments.
    pub fn args(self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        arguments.into_iter().fold(self, Self::arg)
    }

    /// Adds the arguments in `line`, split at white space. No shell sees them.
    pub fn words(self, line: &str) -> Self {
        self.args(line.split_whitespace())
    }

    /// Sets an environment variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.as_ref().to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Removes an environment variable.
    pub fn env_remove(mut self, name: impl AsRef<OsStr>) -> Self {
        self.environment.retain(|(other, _)| other != name.as_ref());
        self
    }

    /// Sets the working directory.
    pub fn current_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.directory = directory.into();
        self
    }

    /// Sets what the program reads on its standard input, which is otherwise empty.
    pub fn input(mut self, bytes: impl Into<Vec<u8>>) -> Self {
        self.input = bytes.into();
        self
    }

    /// Sets how long the program may run before it counts as hung. The default is a minute.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Confines the program and all its threads to one CPU.
    pub fn pin(mut self, cpu: usize) -> Self {
        self.confinement.cpu = Some(cpu);
        self
    }

    /// Makes `bpf()` fail, with a seccomp filter.
    pub fn deny_bpf(mut self) -> Self {
        self.confinement.deny_bpf = true;
        self
    }

    /// Keeps the tests' own user, even if that is root.
    pub fn privileged(mut self) -> Self {
        self.confinement.user = None;
        self
    }

    /// Starts the program in a process group of its own.
    #[track_caller]
    pub fn spawn(self) -> Process {
        Process::start(self)
    }

    /// Runs the program to its end, whatever its exit status.
    #[track_caller]
    pub fn output(self) -> Output {
        self.spawn().output()
    }

    /// Runs the program to its end, and panics unless it succeeds.
    #[track_caller]
    pub fn succeed(self) -> Output {
        self.spawn().succeed()
    }

    /// Runs this program as a server and, once it listens on the TCP `port`, runs `client`.
    ///
    /// Both must succeed. Returns the server's output and the client's.
    #[track_caller]
    pub fn serve(self, port: u16, client: Command) -> (Output, Output) {
        let mut server = self.spawn();
        server.wait_for_port(port);
        let client = client.succeed();
        (server.succeed(), client)
    }
}
