//! Serving connections so that none can take the daemon's time or descriptors from the others.

use std::collections::HashMap;
use std::io;

use cordage_link::calls::{Reply, Request};
use cordage_link::{EndpointId, clock};
use rustix::event::epoll::{self, EventFlags};
use rustix::net::{self, SocketFlags};
use rustix::time::{ClockId, clock_gettime};

use super::{Kind, Server};
use crate::connection::{Connection, Payer};
use crate::fabric::Refusal;
use crate::listener::Listener;
use crate::requests::{Outcome, done_with};
use crate::{MILLISECOND, log, now, status};

/// The connections of one user, or of one tenant's socket.
const MAX_CONNECTIONS: usize = 1100;
/// Those of them for which the daemon keeps the rest of a long reply.
const MAX_UNFINISHED: usize = 8;
/// Their requests get one part in this many of the daemon's time, after a burst.
const TIME_SHARE: u64 = 4;
const TIME_BURST: u64 = 400 * MILLISECOND;
/// What loading a gate counts as.
const GATE_COST: u64 = 2 * MILLISECOND;

#[derive(Default)]
struct Usage {
    connections: usize,
    /// When the time spent on it will have been earned.
    paid_until: u64,
}

impl Usage {
    /// When its requests are read again.
    fn resumes(&self) -> u64 {
        self.paid_until.saturating_sub(TIME_BURST)
    }
}

#[derive(Default)]
pub(super) struct Clients {
    connections: HashMap<u32, Connection>,
    last_key: u32,
    usage: HashMap<Payer, Usage>,
    /// The connections that are not read until their time, and the listeners likewise.
    paused: Vec<(u64, u32)>,
    full_listeners: Vec<u32>,
    /// The connections that are waiting for a gateway's answer.
    asking: HashMap<EndpointId, u32>,
    /// Ended, but still counted, because descriptors in their unread replies are.
    lingering: Vec<Connection>,
    boards: crate::boards::Boards,
}

impl Clients {
    fn unfinished(&self, payer: &Payer) -> usize {
        self.connections.values().filter(|it| it.has_unsent() && it.caller.payer == *payer).count()
    }

    pub(super) fn is_quiet(&self) -> bool {
        self.lingering.is_empty() && self.full_listeners.is_empty()
    }
}

fn cpu_time() -> u64 {
    clock_gettime(ClockId::ThreadCPUTime).try_into().map_or(0, clock::nanos)
}

impl Server {
    pub(super) fn listen(&mut self, key: u32, listener: Listener) -> io::Result<()> {
        self.poller.add(&listener, Kind::Listener, key, EventFlags::IN | EventFlags::ONESHOT)?;
        self.listeners.insert(key, listener);
        Ok(())
    }

    pub(super) fn accept(&mut self, key: u32) {
        let Some(listener) = self.listeners.get(&key) else { return };
        let socket = net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
        if let Err(error @ (rustix::io::Errno::MFILE | rustix::io::Errno::NFILE)) = socket {
            log!("cannot accept a client: {error}");
            return self.clients.full_listeners.push(key);
        }
        self.poller.rearm(listener, Kind::Listener, key, EventFlags::IN);
        let tenant_socket = (key != 0).then(|| listener.path.clone());
        let Ok(mut connection) = socket
            .map_err(io::Error::from)
            .and_then(|socket| Connection::new(socket, tenant_socket))
        else {
            return;
        };
        let clients = &mut self.clients;
        let usage = clients.usage.entry(connection.caller.payer.clone()).or_default();
        if usage.connections >= MAX_CONNECTIONS {
            let why = format!("one user may have {MAX_CONNECTIONS} connections to the daemon");
            let _ = connection.reply((Reply::Refused(libc::ENOMEM, why), Vec::new()));
            return;
        }
        let mut keys =
            std::iter::successors(Some(clients.last_key), |key| Some(key.wrapping_add(1))).skip(1);
        clients.last_key =
            keys.find(|key| !clients.connections.contains_key(key)).unwrap_or_default();
        if self
            .poller
            .add(
                &connection,
                Kind::Connection,
                clients.last_key,
                EventFlags::IN | EventFlags::ONESHOT,
            )
            .is_ok()
        {
            usage.connections += 1;
            clients.connections.insert(clients.last_key, connection);
        }
    }

    /// Handles one request, or sends more of one reply.
    pub(super) fn serve_client(&mut self, key: u32) {
        let Some(mut connection) = self.clients.connections.remove(&key) else { return };
        // It may have been listened to before its payer's other connections used the time up.
        let resumes = self.clients.usage.get(&connection.caller.payer).map_or(0, Usage::resumes);
        if resumes > now() {
            self.clients.connections.insert(key, connection);
            return self.clients.paused.push((resumes, key));
        }
        let started = cpu_time();
        let outcome = match connection.has_unsent() {
            true => connection.flush().map(|()| Ok(Outcome::Nothing)),
            false => connection.receive().map(|request| {
                request
                    .map_or(Ok(Outcome::Nothing), |request| self.answer(&mut connection, request))
            }),
        };
        match outcome {
            Ok(outcome) => {
                self.conclude(key, connection, outcome, cpu_time().saturating_sub(started))
            }
            Err(_) => self.close(connection),
        }
    }

    fn answer(
        &mut self,
        connection: &mut Connection,
        request: Request,
    ) -> Result<Outcome, Refusal> {
        let caller = &connection.caller;
        let operators = self.operators();
        let is_operator = matches!(caller.payer, Payer::User(uid) if operators.contains(&uid));
        Ok(match (request, caller.endpoint) {
            (Request::Directory, _)
                if !is_operator && self.fabric.governor.tenant_name(&caller.identity).is_none() =>
            {
                return Err(cordage_policy::Refusal::Stranger.into());
            }
            (Request::Directory, _) => {
                done_with(&[std::os::fd::AsFd::as_fd(&self.fabric.directory_file)])?
            }
            (Request::Status, _) if self.clients.unfinished(&caller.payer) >= MAX_UNFINISHED => {
                let why = format!("one user may leave {MAX_UNFINISHED} long replies unread");
                return Err(Refusal(libc::EBUSY, why));
            }
            (Request::Status, _) => {
                let own = self.fabric.governor.tenant_name(&caller.identity);
                Reply::Status(status::snapshot(&self.fabric, own.as_deref(), is_operator)).into()
            }
            (Request::Board(tenant, call), _) => {
                self.clients.boards.serve(&self.fabric, (caller, is_operator), tenant, call)?
            }
            (Request::Ethernet, _) => {
                Reply::Ethernet(self.fabric.ethernet_for_caller(caller).cloned()).into()
            }
            (Request::IsAlive(id), _) => {
                if self.fabric.members.contains_key(&id) { Reply::Done } else { Reply::Gone }.into()
            }
            (Request::Check(wish), _) => self.fabric.join(now(), caller, &wish, true)?.1.into(),
            (Request::Join(wish), None) => {
                let (id, joined, fds) = self.fabric.join(now(), caller, &wish, false)?;
                connection.caller.endpoint = Some(id);
                self.rebalance_due = Some(0);
                let bell = self.fabric.members[&id].outbox.bell();
                self.poller.add(bell, Kind::Bell, id.get(), EventFlags::IN | EventFlags::ET)?;
                Outcome::Answer((joined, fds))
            }
            (
                request @ (Request::ShowPolicy { .. } | Request::Reload | Request::Command(..)),
                _,
            ) => {
                if !is_operator {
                    return Err(Refusal(
                        libc::EACCES,
                        "only root and the daemon's own user may do that".into(),
                    ));
                }
                Reply::Text(
                    self.operate(request)
                        .map_err(|error| Refusal(libc::EINVAL, format!("{error:#}")))?,
                )
                .into()
            }
            (request, Some(id)) => self.fabric.answer(id, request)?,
            (_, None) => return Err(Refusal(libc::EINVAL, "only an endpoint can ask that".into())),
        })
    }

    /// Acts on a request's outcome, and listens for the next once the caller has paid for `cost`.
    fn conclude(
        &mut self,
        key: u32,
        mut connection: Connection,
        outcome: Result<Outcome, Refusal>,
        mut cost: u64,
    ) {
        let mut loading = false;
        let sent =
            match outcome.unwrap_or_else(|Refusal(errno, why)| Reply::Refused(errno, why).into()) {
                Outcome::Answer(answer) => connection.reply(answer),
                Outcome::Nothing => Ok(()),
                Outcome::Later => {
                    loading = true;
                    self.clients.asking.extend(connection.caller.endpoint.map(|id| (id, key)));
                    Ok(())
                }
                Outcome::LoadGate(crossing, lid) => {
                    (loading, cost) = (true, cost + GATE_COST);
                    let ordered = self.claim.note_gates(true).is_ok()
                        && self.workshop.as_ref().is_some_and(|workshop| {
                            workshop.orders.send((key, crossing, lid)).is_ok()
                        });
                    if !ordered {
                        let outcome = self.fabric.finish_promotion(crossing, None);
                        return self.conclude(key, connection, outcome, cost);
                    }
                    Ok(())
                }
            };
        if sent.is_err() || connection.caller.endpoint.is_some_and(|id| self.fabric.is_cut_off(id))
        {
            return self.close(connection);
        }
        let time = now();
        let usage = self.clients.usage.entry(connection.caller.payer.clone()).or_default();
        usage.paid_until = usage.paid_until.max(time) + TIME_SHARE * cost;
        let resumes = usage.resumes();
        self.clients.connections.insert(key, connection);
        match (loading, resumes > time) {
            (true, _) => {}
            (false, true) => self.clients.paused.push((resumes, key)),
            (false, false) => self.rearm_client(key),
        }
    }

    fn rearm_client(&self, key: u32) {
        if let Some(connection) = self.clients.connections.get(&key) {
            let flags = if connection.has_unsent() { EventFlags::OUT } else { EventFlags::IN };
            self.poller.rearm(connection, Kind::Connection, key, flags);
        }
    }

    /// Listens again to the connections whose time has come, and returns when the next one's does.
    pub(super) fn resume_clients(&mut self, time: u64) -> Option<u64> {
        let due: Vec<_> =
            self.clients.paused.extract_if(.., |(resumes, _)| *resumes <= time).collect();
        due.into_iter().for_each(|(_, key)| self.rearm_client(key));
        self.clients.paused.iter().map(|(resumes, _)| *resumes).min()
    }

    pub(super) fn collect_gates(&mut self) {
        while let Some(((key, crossing, _), gate)) =
            self.workshop.as_ref().and_then(|it| it.finished.try_recv().ok())
        {
            let gate = gate.inspect_err(|error| {
                log!("cannot load a gate, so the relay takes its place: {error}")
            });
            let outcome = self.fabric.finish_promotion(crossing, gate.ok());
            if let Some(connection) = self.clients.connections.remove(&key) {
                self.conclude(key, connection, outcome, 0);
            }
        }
    }

    pub(super) fn collect_answers(&mut self) {
        for (id, reply) in std::mem::take(&mut self.fabric.gateways.answers) {
            let Some(key) = self.clients.asking.remove(&id) else { continue };
            if let Some(connection) = self.clients.connections.remove(&key) {
                self.conclude(key, connection, Ok(reply.into()), 0);
            }
        }
    }

    fn close(&mut self, mut connection: Connection) {
        let _ = epoll::delete(&self.poller.0, &connection);
        connection.hang_up();
        if let Some(id) = connection.caller.endpoint.take() {
            if let Some(member) = self.fabric.members.get(&id) {
                // Closing it would not do, since the client has it too.
                let _ = epoll::delete(&self.poller.0, member.outbox.bell());
            }
            self.fabric.leave(now(), id);
        }
        if connection.has_unread_reply() {
            return self.clients.lingering.push(connection);
        }
        self.clients
            .usage
            .entry(connection.caller.payer)
            .and_modify(|usage| usage.connections -= 1);
    }

    /// Ends the connections of the endpoints that have been cut off.
    pub(super) fn close_cut_off(&mut self) {
        let is_cut_off = |connection: &Connection| {
            connection.caller.endpoint.is_some_and(|id| self.fabric.is_cut_off(id))
        };
        let ended: Vec<_> =
            self.clients.connections.extract_if(|_, connection| is_cut_off(connection)).collect();
        ended.into_iter().for_each(|(_, connection)| self.close(connection));
    }

    pub(super) fn sweep_clients(&mut self) {
        for connection in std::mem::take(&mut self.clients.lingering) {
            self.close(connection);
        }
        for key in std::mem::take(&mut self.clients.full_listeners) {
            self.accept(key);
        }
        let time = now();
        self.clients.usage.retain(|_, usage| usage.connections > 0 || usage.paid_until > time);
    }
}
