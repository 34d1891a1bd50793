//! Reliable connections in a few calls that wait.

use std::cell::OnceCell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};

use cordage_cm::{ConnectionId, Event, Offer, Reason};
use cordage_transport::{MAX_READS, Service, State};

use super::{Error, Id, Sink, Space};
use crate::api::handle;
use crate::endpoint::FAILURE_CHECK;
use crate::{Device, QueuePair};

/// An id's events.
struct Events {
    device: Device,
    receiver: Receiver<(ConnectionId, Event)>,
}

impl Events {
    fn new(device: &Device) -> (Self, Sink) {
        let (sender, receiver) = mpsc::channel();
        (
            Self { device: device.clone(), receiver },
            Arc::new(move |connection, event| _ = sender.send((connection, event))),
        )
    }

    /// Waits for the next, and turns a failure into an error.
    fn next(&self) -> Result<(ConnectionId, Event), Error> {
        self.device.endpoint.check()?;
        let early = OnceCell::new();
        self.device.look_out(|| self.receiver.try_recv().is_ok_and(|it| early.set(it).is_ok()));
        let block = || {
            self.device.prepare_to_block();
            loop {
                match self.receiver.recv_timeout(FAILURE_CHECK) {
                    Ok(event) => return Ok::<_, Error>(event),
                    Err(_) => self.device.endpoint.check_usable()?,
                }
            }
        };
        match early.into_inner().map_or_else(block, Ok)? {
            (_, Event::Rejected { reason, private_data }) => {
                Err(Error::Rejected(reason, private_data))
            }
            (_, Event::Unreachable) => Err(Error::TimedOut),
            other => Ok(other),
        }
    }
}

/// The most patient terms, and all the READs that the device allows.
fn offer(pair: &QueuePair, private_data: &[u8]) -> Offer {
    let mut offer = Offer::default();
    offer.qpn = pair.number();
    (offer.responder_resources, offer.initiator_depth) = (MAX_READS, MAX_READS);
    (offer.retry_count, offer.rnr_retry_count) = (7, 7);
    offer.private_data = private_data.to_vec();
    offer
}

fn make_ready(id: &Id, pair: &QueuePair) -> Result<(), Error> {
    /// 0.64 ms, where Linux's connection manager has a sender wait 655 ms for a receive to be posted.
    const RNR_TIMER: u8 = 12;
    [State::Init, State::Rtr, State::Rts].into_iter().try_for_each(|state| {
        let (mut attributes, mask) = id.attributes(state)?;
        attributes.rnr_timer = RNR_TIMER;
        Ok(pair.modify(&attributes, mask)?)
    })
}

/// A port of the TCP port space that takes requests. Dropping it rejects those that wait.
pub struct Listener {
    id: Id,
    address: SocketAddr,
    events: Events,
}

handle!(Listener);

impl Listener {
    /// Listens on an address of this host, or a wildcard. Port 0 picks a free port.
    pub fn bind(device: &Device, address: SocketAddr) -> Result<Self, Error> {
        let (events, sink) = Events::new(device);
        let mut id = Id::new(device, Space::Tcp, Service::Rc, sink);
        let address = id.bind(address)?;
        id.listen()?;
        Ok(Self { id, address, events })
    }

    /// Its address and port.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a request.
    pub fn request(&self) -> Result<Request, Error> {
        loop {
            if let (request, Event::Requested { mut offer, .. }) = self.events.next()? {
                let (events, sink) = Events::new(&self.events.device);
                return Ok(Request { id: self.id.take(request, &mut offer, sink)?, offer, events });
            }
        }
    }
}

/// A peer that asks for a connection. Dropping it rejects.
pub struct Request {
    id: Id,
    offer: Offer,
    events: Events,
}

handle!(Request);

impl Request {
    /// What the peer sent along, padded with zeroes to 56 bytes.
    pub fn private_data(&self) -> &[u8] {
        &self.offer.private_data
    }

    /// Connects `pair`, which is new or in `Init`, and waits for the peer to confirm. The private data
    /// has at most 196 bytes.
    pub fn accept(self, pair: &QueuePair, private_data: &[u8]) -> Result<Connection, Error> {
        make_ready(&self.id, pair)?;
        let mut answer = offer(pair, private_data);
        (answer.responder_resources, answer.initiator_depth) =
            (self.offer.initiator_depth, self.offer.responder_resources);
        self.id.accept(answer)?;
        self.events.next()?;
        Ok(Connection { id: self.id, private_data: self.offer.private_data, events: self.events })
    }

    /// Refuses, with at most 148 bytes of private data.
    pub fn reject(self, private_data: &[u8]) -> Result<(), Error> {
        self.id.reject(Reason::CONSUMER, private_data)
    }
}

/// An established connection. Dropping it tells the peer, and leaves the queue pair to its owner.
pub struct Connection {
    id: Id,
    private_data: Vec<u8>,
    events: Events,
}

handle!(Connection);

impl Connection {
    /// Connects `pair`, which is new or in `Init`, to the listener at `address`. The private data has at
    /// most 56 bytes.
    pub fn connect(
        device: &Device,
        pair: &QueuePair,
        address: SocketAddr,
        private_data: &[u8],
    ) -> Result<Self, Error> {
        let (events, sink) = Events::new(device);
        let mut id = Id::new(device, Space::Tcp, Service::Rc, sink);
        id.resolve(None, address)?;
        id.resolve_route()?;
        id.connect(offer(pair, private_data))?;
        let (_, Event::Replied(reply)) = events.next()? else {
            return Err(Error::invalid("the peer sent no reply"));
        };
        make_ready(&id, pair)?;
        id.establish()?;
        Ok(Self { id, private_data: reply.private_data, events })
    }

    /// What the peer sent with its request or reply, padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Its addresses and route.
    pub fn id(&self) -> &Id {
        &self.id
    }

    /// Waits until the peer has disconnected or died.
    pub fn wait_for_end(self) -> Result<(), Error> {
        self.events.next().map(drop)
    }
}
