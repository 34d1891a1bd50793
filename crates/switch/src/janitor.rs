//! A process that removes the switch's sockets if the switch is killed. The kernel sees to all else.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{self, Pid, PidfdFlags, WaitOptions};

/// Removes a socket that nobody listens on. Any other file stays.
pub(crate) fn remove_if_dead(path: &Path) {
    let call = || {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        net::connect(socket, &SocketAddrUnix::new(path)?)
    };
    let is_socket = path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket());
    if is_socket && call() == Err(Errno::CONNREFUSED) {
        let _ = std::fs::remove_file(path);
    }
}

pub(crate) struct Janitor {
    paths: PipeWriter,
    process: Pid,
}

impl Janitor {
    /// The process must have no other thread yet.
    pub fn start() -> io::Result<Self> {
        let (reader, paths) = io::pipe()?;
        let switch = process::pidfd_open(process::getpid(), PidfdFlags::empty())?;
        // SAFETY: there is one thread, so the child can do anything.
        let child = unsafe { libc::fork() };
        if child < 0 {
            return Err(io::Error::last_os_error());
        }
        if let Some(process) = Pid::from_raw(child) {
            return Ok(Self { paths, process });
        }
        drop(paths);
        let _ = rustix::thread::set_name(c"cordage-janitor");
        let lines = BufReader::new(reader).split(0).map_while(Result::ok);
        let paths: HashSet<PathBuf> = lines.map(|line| OsStr::from_bytes(&line).into()).collect();
        // The sockets may close later than the pipe has.
        while rustix::event::poll(&mut [PollFd::new(&switch, PollFlags::IN)], None).is_err() {}
        paths.iter().for_each(|path| remove_if_dead(path));
        // SAFETY: it ends the child without running what the parent has left to run.
        unsafe { libc::_exit(0) }
    }

    pub fn mind(&mut self, path: &Path) {
        let _ = self.paths.write_all(&[path.as_os_str().as_bytes(), &[0]].concat());
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        let _ = process::kill_process(self.process, process::Signal::KILL);
        let _ = process::waitpid(Some(self.process), WaitOptions::empty());
    }
}
