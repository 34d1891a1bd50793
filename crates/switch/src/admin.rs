//! Telling a running switch what to do.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, SocketFlags};

use crate::control::{self, Answer, MAX_MESSAGE, Order};
use crate::forwarding::{MAX_MTU, Mac};
use crate::options::check_name;
use crate::ports::{tap, uplink};
use crate::report::{Settings, Station, Summary};
use crate::{Attach, Capture, PortOptions};

const TIMEOUT: Duration = Duration::from_secs(60);
pub(crate) const DEFAULT_MTU: u32 = 1500;

/// A connection to a switch, for one order.
pub struct Admin {
    pub(crate) socket: OwnedFd,
    buffer: Vec<u8>,
}

fn user_id(user: &str) -> Result<u32> {
    let named = || Some(nix::unistd::User::from_name(user).ok()??.uid.as_raw());
    user.parse().ok().or_else(named).with_context(|| format!("there is no user called {user:?}"))
}

/// A unicast address of the kind that is assigned locally.
fn random_mac() -> Result<Mac> {
    let [mut octets @ .., _, _] = cordage_ring::process::random_word()?.to_ne_bytes();
    octets[0] = octets[0] & !1 | 2;
    Ok(Mac(octets))
}

impl Admin {
    /// Connects to the switch of this name, in this network namespace. Anybody can take a free name, so
    /// it must be run by root, the caller, the fabric directory's owner or `user`.
    pub fn connect(fabric: &Path, name: &str, user: Option<&str>) -> Result<Self> {
        check_name(name)?;
        let socket = control::socket(SocketFlags::empty())?;
        for timeout in [Timeout::Recv, Timeout::Send] {
            sockopt::set_socket_timeout(&socket, timeout, Some(TIMEOUT))?;
        }
        net::connect(&socket, &control::address(fabric, name)?).ok().with_context(|| {
            format!("no switch called {name} is running on the fabric {fabric:?}; `cordage switch run` starts one")
        })?;
        let theirs = sockopt::socket_peercred(&socket)?.uid.as_raw();
        let (own, owner) =
            (rustix::process::geteuid().as_raw(), fabric.metadata().map(|it| it.uid()));
        ensure!(
            [Some(0), Some(own), owner.ok(), user.map(user_id).transpose()?]
                .contains(&Some(theirs)),
            "the switch {name} is run by user {theirs}; if you trust that user, add --user {theirs}"
        );
        Ok(Self { socket, buffer: vec![0; MAX_MESSAGE] })
    }

    pub(crate) fn order(&self, order: &Order, device: Option<&OwnedFd>) {
        // A switch that has hung up may have said why, and the next read shows that.
        let _ = control::send(&self.socket, &control::encode(order), device);
    }

    /// The next answer, with the bytes that follow it.
    pub(crate) fn answer(&mut self) -> Result<(Answer, &[u8])> {
        use std::io::ErrorKind::{ConnectionReset, Interrupted};
        let len = loop {
            match control::receive(&self.socket, &mut self.buffer) {
                Err(error) if matches!(error.kind(), Interrupted | ConnectionReset) => {}
                other => break other.context("the switch does not answer")?.0,
            }
        };
        ensure!(len > 0, "the switch has ended");
        match control::decode(&self.buffer[..len])? {
            (Answer::Failed(why), _) => bail!(why),
            other => Ok(other),
        }
    }

    fn ask(mut self, order: &Order, device: Option<OwnedFd>) -> Result<Vec<Answer>> {
        self.order(order, device.as_ref());
        let mut answers = Vec::new();
        loop {
            match self.answer()?.0 {
                Answer::Done => return Ok(answers),
                answer => answers.push(answer),
            }
        }
    }

    /// Adds a port. Its device is made or opened by this process, with this process's privileges.
    pub fn add_port(self, mut options: PortOptions) -> Result<()> {
        options.check()?;
        let device = match &options.attach {
            Attach::Tap { interface, netns } => {
                if options.macs.is_empty() {
                    options.macs.push(random_mac()?);
                }
                let mtu = options.mtu.unwrap_or(DEFAULT_MTU);
                Some(tap::create(interface, netns.as_deref(), options.macs[0], mtu)?)
            }
            Attach::Uplink(interface) => {
                let (socket, mac, mtu) = uplink::open(interface)?;
                let wanted = *options.mtu.get_or_insert(mtu.min(MAX_MTU));
                ensure!(wanted <= mtu, "the MTU of {interface} is only {mtu}");
                // No port may pose as the host.
                options.macs.push(mac);
                Some(socket)
            }
            Attach::Vm(_) | Attach::Peer(_) => None,
        };
        self.ask(&Order::Add(options.into()), device).map(drop)
    }

    /// Removes a port, and returns once its device or socket has gone.
    pub fn remove_port(self, port: &str) -> Result<()> {
        self.ask(&Order::Remove(port.into()), None).map(drop)
    }

    /// The ports, by name.
    pub fn ports(self) -> Result<Vec<(Summary, Settings)>> {
        let ports = self.ask(&Order::List, None)?.into_iter().filter_map(|answer| match answer {
            Answer::Port(port) => Some(*port),
            _ => None,
        });
        Ok(ports.collect())
    }

    /// The addresses that it knows, by port.
    pub fn stations(self) -> Result<Vec<Station>> {
        let mut all = Vec::new();
        for answer in self.ask(&Order::Addresses, None)? {
            if let Answer::Stations(some) = answer {
                all.extend(some);
            }
        }
        all.sort();
        Ok(all)
    }

    /// Has it read its policy again. On an error the running policy stays as it is.
    pub fn reload(self) -> Result<()> {
        self.ask(&Order::Reload, None).map(drop)
    }

    /// Starts to capture a port.
    pub fn capture(mut self, port: &str) -> Result<Capture> {
        self.order(&Order::Capture(port.into()), None);
        self.answer()?;
        Ok(Capture { admin: self, port: port.into(), missed: 0 })
    }
}
