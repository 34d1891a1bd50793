//! The connections of `cordage switch` commands, and the captures that go down them.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustix::net::{self, SocketFlags, sockopt};

use super::Switch;
use super::events::Token;
use crate::control::{self, Answer, MAX_MESSAGE, Order};
use crate::forwarding::PortId;

const MAX_CLIENTS: usize = 256;
/// The bytes that a capture may fall behind by. Beyond that it misses frames, and slows nobody.
const MAX_BACKLOG: usize = 16 << 20;

pub(super) fn listen(fabric: &Path, name: &str) -> Result<OwnedFd> {
    let socket = control::socket(SocketFlags::NONBLOCK)?;
    let bound = net::bind(&socket, &control::address(fabric, name)?);
    bound.with_context(|| format!("another process has the socket of the switch {name}"))?;
    net::listen(&socket, MAX_CLIENTS as i32)?;
    Ok(socket)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Asking,
    Capturing(PortId),
    /// It ends when its backlog has been sent.
    Answered,
}

pub(super) struct Client {
    socket: OwnedFd,
    phase: Phase,
    backlog: VecDeque<Vec<u8>>,
    bytes: usize,
    missed: u64,
}

impl Client {
    fn push(&mut self, message: Vec<u8>) {
        self.bytes += message.len();
        self.backlog.push_back(message);
    }

    pub fn say(&mut self, answer: &Answer) {
        self.push(control::encode(answer));
    }

    pub fn flush(&mut self) {
        while let Some(message) = self.backlog.front() {
            match control::send(&self.socket, message, None) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // A caller that has gone shows at the next read.
                _ => self.bytes -= self.backlog.pop_front().map_or(0, |sent| sent.len()),
            }
        }
    }

    pub fn start_capture(&mut self, port: PortId) {
        self.phase = Phase::Capturing(port);
        self.say(&Answer::Capturing);
    }

    /// Ends its capture, if that is of this port.
    pub fn end_capture(&mut self, port: PortId) {
        if self.phase == Phase::Capturing(port) {
            self.phase = Phase::Answered;
            self.say(&Answer::Missed(self.missed));
        }
    }

    pub fn finish(&mut self, outcome: Result<()>) {
        self.phase = Phase::Answered;
        self.say(
            &outcome.map_or_else(|error| Answer::Failed(format!("{error:#}")), |()| Answer::Done),
        );
        self.flush();
    }
}

/// Gives a frame to those who capture its port. It is inbound if the port has sent it to the switch.
pub(super) fn capture(
    clients: &mut [Client],
    port: PortId,
    is_inbound: bool,
    bytes: &[u8],
    tag: Option<[u8; 4]>,
) {
    for client in clients.iter_mut().filter(|client| client.phase == Phase::Capturing(port)) {
        if client.bytes > MAX_BACKLOG {
            client.missed += 1;
            continue;
        }
        let (addresses, rest) = bytes.split_at(bytes.len().min(12));
        let parts = [addresses, tag.as_ref().map_or(&[], |tag| &tag[..]), rest];
        let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let mut message = control::encode(&Answer::Captured);
        cordage_fabric::faults::put_parts(&mut message, time, is_inbound, "", &parts);
        client.push(message);
    }
}

impl Switch {
    fn accept(&mut self) {
        let (flags, own) =
            (SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, rustix::process::geteuid());
        // Those beyond the limits wait until the next event or tick.
        for _ in self.clients.len()..MAX_CLIENTS {
            let Ok(socket) = net::accept_with(&self.listener, flags) else { return };
            let user = sockopt::socket_peercred(&socket).map(|credentials| credentials.uid);
            let _ = sockopt::set_socket_send_buffer_size(&socket, 4 << 20);
            let mut client = Client {
                socket,
                phase: Phase::Asking,
                backlog: VecDeque::new(),
                bytes: 0,
                missed: 0,
            };
            if !user.is_ok_and(|user| user.is_root() || user == own) {
                let own = own.as_raw();
                client.finish(Err(anyhow::anyhow!(
                    "only root and its own user, {own}, command this switch"
                )));
            } else if self.events.add(&client.socket, Token::Control, true).is_ok() {
                self.clients.push(client);
            }
        }
    }

    pub(super) fn serve_clients(&mut self) {
        self.accept();
        let (mut buffer, mut orders) = (Vec::new(), Vec::new());
        for mut client in std::mem::take(&mut self.clients) {
            buffer.resize(if client.phase == Phase::Asking { MAX_MESSAGE } else { 1 }, 0);
            match (control::receive(&client.socket, &mut buffer), client.phase) {
                (Err(error), _) if error.kind() == ErrorKind::WouldBlock => {}
                (Ok((len @ 1.., device)), Phase::Asking) => {
                    let order = control::decode::<Order>(&buffer[..len]).map(|(order, _)| order);
                    orders.push((client, order, device));
                    continue;
                }
                (_, Phase::Capturing(port)) => client.end_capture(port),
                _ => client.phase = Phase::Answered,
            }
            self.clients.push(client);
        }
        for (client, order, device) in orders {
            self.obey(client, order, device);
        }
        self.clients.iter_mut().for_each(Client::flush);
        self.clients.retain(|client| client.phase != Phase::Answered || client.bytes > 0);
        for id in self.ports.ids() {
            self.ports[id].is_captured =
                self.clients.iter().any(|it| it.phase == Phase::Capturing(id));
        }
    }
}
