//! An operator's connection to a running daemon.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::{Context, Result, bail};
use cordage_link::calls::{Command, Reply, Request, SOCKET, Subject};
use cordage_link::socket;
use rustix::fs::{self, Mode, OFlags};
use rustix::net::{self, SocketFlags};

/// Root and the daemon's own user are its operators. Each call returns text for people.
#[derive(Debug)]
pub struct Operator(OwnedFd);

impl Operator {
    /// Connects to the daemon that serves a fabric directory.
    pub fn connect(fabric: &Path) -> Result<Self> {
        let connect = || -> std::io::Result<OwnedFd> {
            let folder = fs::open(
                fabric,
                OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            let socket = socket::new(SocketFlags::empty())?;
            net::connect(&socket, &socket::address(fabric, folder.as_fd(), SOCKET.as_ref())?)?;
            Ok(socket)
        };
        connect().map(Self).with_context(|| format!("no daemon answers for the fabric {fabric:?}"))
    }

    fn ask(&self, request: &Request) -> Result<String> {
        match socket::call(self.0.as_fd(), request).context("the daemon did not answer")?.0 {
            Reply::Text(text) => Ok(text),
            Reply::Refused(_, why) => bail!("{why}"),
            _ => bail!("the daemon is of another release"),
        }
    }

    /// The policy in force.
    pub fn show_policy(&self, json: bool) -> Result<String> {
        self.ask(&Request::ShowPolicy { json })
    }

    /// Has the daemon read its config file again. On an error the running policy stays as it is.
    pub fn reload(&self) -> Result<String> {
        self.ask(&Request::Reload)
    }

    /// Suspends, resumes or cuts off a tenant or a process.
    pub fn command(&self, command: Command, subject: Subject) -> Result<String> {
        self.ask(&Request::Command(command, subject))
    }
}
