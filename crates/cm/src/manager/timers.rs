//! What happens when a peer says nothing: retries, timewait and death.

use std::time::Duration;

use super::Manager;
use super::connection::State;
use crate::{ConnectionId, Event, Offer, Reason, ServiceStatus};

impl<P: Clone + Ord> Manager<P> {
    /// When [`tick`](Self::tick) next has work.
    pub fn deadline(&self) -> Option<Duration> {
        self.agenda.timers.first().map(|&(deadline, _)| deadline)
    }

    /// Acts on the timers that are due. `stalled` says whether a peer is alive but has yet to read what
    /// it was sent; nothing is repeated to such a peer, and no retry is counted against it.
    pub fn tick(&mut self, now: Duration, mut stalled: impl FnMut(&P) -> bool) {
        while let Some(&(deadline, id)) = self.agenda.timers.first()
            && deadline <= now
        {
            self.agenda.timers.pop_first();
            self.expire(now, id, &mut stalled);
        }
    }

    fn expire(&mut self, now: Duration, id: ConnectionId, stalled: &mut impl FnMut(&P) -> bool) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if connection.state == State::Timewait {
            if !connection.is_datagram() {
                self.agenda.report(connection, Event::TimewaitOver);
            }
            return self.close(id);
        }
        if !stalled(&connection.peer) {
            if connection.interval == connection.patience {
                let Some(left) = connection.retries_left.checked_sub(1) else {
                    return self.give_up(now, id);
                };
                connection.retries_left = left;
            }
            self.agenda.repeat(connection);
        }
        connection.interval = connection.patience.min(connection.interval * 2);
        let deadline = now + connection.interval;
        self.agenda.set_timer(connection, Some(deadline));
    }

    /// Stops waiting for the answer to the request that carried this number, as if no retry were left.
    pub fn time_out(&mut self, now: Duration, request: u32) {
        let id = ConnectionId(request);
        if self.connections.get(&id).is_some_and(|it| it.state == State::RequestSent) {
            self.give_up(now, id);
        }
    }

    fn give_up(&mut self, now: Duration, id: ConnectionId) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        if connection.state == State::DisconnectSent {
            self.agenda.report(connection, Event::Disconnected { timed_out: true });
            return self.agenda.finish(now, connection, None);
        }
        self.agenda.report(connection, Event::Unreachable);
        if !connection.is_datagram() {
            self.agenda
                .send(connection, connection.rejection(&self.config, Reason::TIMEOUT, [0; _]));
        }
        self.close(id);
    }

    /// Ends every connection with `peer`, with the events that its releasing them would have caused.
    pub fn peer_died(&mut self, now: Duration, peer: &P) {
        let rejected = |reason| Some(Event::Rejected { reason, private_data: Vec::new() });
        for id in self.select(|connection| connection.peer == *peer) {
            let Some(connection) = self.connections.get_mut(&id) else { continue };
            let event = match (connection.state, connection.is_datagram()) {
                (State::RequestSent, true) => Some(Event::Resolved {
                    status: ServiceStatus::REJECTED,
                    offer: Offer::default(),
                }),
                (State::Timewait | State::Closed, _) | (_, true) => continue,
                (State::RequestReceived, _) => rejected(Reason::TIMEOUT),
                (State::RequestSent | State::ReplySent | State::ReplyReceived, _) => {
                    rejected(Reason::CONSUMER)
                }
                (State::Established | State::DisconnectSent, _) => {
                    Some(Event::Disconnected { timed_out: false })
                }
                (State::DisconnectReceived, _) => None,
            };
            if let Some(event) = event {
                self.agenda.report(connection, event);
            }
            self.agenda.finish(now, connection, None);
        }
    }
}
