//! One connection's state (clause 12.9.5), and the messages that follow from it.

use std::time::Duration;

use crate::wire::{self, Datagram, Message};
use crate::{
    Config, ConnectionId, Error, ListenerId, Negotiated, Offer, Reason, ServiceStatus, Transport,
};

/// The `subject` of a receipt or rejection.
pub(super) const ABOUT_REQUEST: u8 = 0;
pub(super) const ABOUT_REPLY: u8 = 1;
pub(super) const ABOUT_NEITHER: u8 = 2;

/// Datagram services use only the two request states, `Timewait` and `Closed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    RequestSent,
    RequestReceived,
    ReplySent,
    ReplyReceived,
    Established,
    DisconnectSent,
    DisconnectReceived,
    Timewait,
    Closed,
}

/// What becomes of a connection's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    /// It waits in this listener's backlog.
    Backlog(ListenerId),
    Application,
    /// It was released, as the nth, and stays only to finish the protocol.
    Lingering(u64),
}

pub(super) struct Connection<P> {
    pub id: ConnectionId,
    pub peer: P,
    pub state: State,
    pub owner: Owner,
    /// 0 until the peer has given it.
    pub remote_id: u32,
    pub transaction: u64,
    pub service_id: u64,
    pub local_qpn: u32,
    pub terms: Negotiated,
    /// What is repeated until answered or, in timewait, whenever the peer shows that it missed it.
    pub last: Option<Box<Datagram>>,
    pub deadline: Option<Duration>,
    /// The current wait between repeats, which grows to `patience`.
    pub interval: Duration,
    pub patience: Duration,
    pub retries_left: u8,
}

/// The time that a five-bit timeout stands for.
pub(super) fn timeout(exponent: u8) -> Duration {
    Duration::from_nanos(4096 << exponent.min(31))
}

pub(super) fn padded<const N: usize>(private_data: &[u8]) -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    bytes.get_mut(..private_data.len()).ok_or(Error::PrivateData(N))?.copy_from_slice(private_data);
    Ok(bytes)
}

impl<P> Connection<P> {
    pub fn is_datagram(&self) -> bool {
        self.terms.transport == Transport::Ud
    }

    pub fn datagram(&self, message: Message) -> Datagram {
        Datagram { transaction: self.transaction, modifier: 0, message }
    }

    pub fn request(&self, config: &Config, offer: &Offer) -> Result<Datagram, Error> {
        let terms = &self.terms;
        let (transport, extended_transport) = match terms.transport {
            Transport::Rc => (0, 0),
            Transport::Uc => (1, 0),
            Transport::Xrc => (3, 1),
            Transport::Ud => {
                return Ok(self.datagram(Message::ServiceRequest(wire::ServiceRequest {
                    request_id: self.id.0,
                    pkey: terms.route.pkey,
                    service_id: self.service_id,
                    private_data: padded(&offer.private_data)?,
                })));
            }
        };
        let request = wire::Request {
            local_id: self.id.0,
            vendor: offer.vendor,
            service_id: self.service_id,
            guid: config.guid,
            qkey: 0,
            qpn: offer.qpn,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            remote_response_timeout: config.response_timeout,
            transport,
            flow_control: offer.flow_control,
            starting_psn: terms.receive_psn,
            local_response_timeout: config.response_timeout,
            retry_count: terms.retry_count,
            pkey: terms.route.pkey,
            mtu: terms.route.mtu,
            rnr_retry_count: offer.rnr_retry_count.min(7),
            max_retries: config.max_retries,
            srq: offer.srq,
            extended_transport,
            primary: terms.route.path,
            alternate: wire::Path::default(),
            private_data: padded(&offer.private_data)?,
        };
        Ok(Datagram { modifier: offer.vendor_options, ..self.datagram(Message::Request(request)) })
    }

    pub fn reply(&self, config: &Config, offer: &Offer) -> Result<Datagram, Error> {
        let [_, vendor_high, vendor_middle, vendor_low] = offer.vendor.to_be_bytes();
        let reply = wire::Reply {
            local_id: self.id.0,
            remote_id: self.remote_id,
            qpn: offer.qpn,
            vendor_high,
            vendor_middle,
            vendor_low,
            starting_psn: self.terms.receive_psn,
            responder_resources: offer.responder_resources,
            initiator_depth: offer.initiator_depth,
            ack_delay: 15,
            flow_control: offer.flow_control,
            rnr_retry_count: offer.rnr_retry_count.min(7),
            srq: offer.srq,
            guid: config.guid,
            private_data: padded(&offer.private_data)?,
            ..Default::default()
        };
        Ok(Datagram { modifier: offer.vendor_options, ..self.datagram(Message::Reply(reply)) })
    }

    pub fn service_reply(&self, status: ServiceStatus, offer: &Offer) -> Result<Datagram, Error> {
        let reply = wire::ServiceReply {
            request_id: self.remote_id,
            status: status.0,
            vendor_high: (offer.vendor >> 8) as u16,
            vendor_low: offer.vendor as u8,
            qpn: offer.qpn,
            service_id: self.service_id,
            qkey: offer.qkey,
            private_data: padded(&offer.private_data)?,
            ..Default::default()
        };
        Ok(Datagram {
            modifier: offer.vendor_options,
            ..self.datagram(Message::ServiceReply(reply))
        })
    }

    pub fn rejection(&self, config: &Config, reason: Reason, private_data: [u8; 148]) -> Datagram {
        let subject = match self.state {
            State::RequestReceived => ABOUT_REQUEST,
            State::ReplyReceived => ABOUT_REPLY,
            _ => ABOUT_NEITHER,
        };
        let (local_id, remote_id) = (self.id.0, self.remote_id);
        let mut reject = wire::Reject {
            local_id,
            remote_id,
            subject,
            reason: reason.0,
            private_data,
            ..Default::default()
        };
        if reason == Reason::TIMEOUT {
            // The peer's ID may be unknown, so the peer finds the connection by our ID and GUID.
            reject.info_len = 8;
            reject.info[..8].copy_from_slice(&config.guid.to_be_bytes());
        }
        self.datagram(Message::Reject(reject))
    }

    pub fn receipt(&self, config: &Config, subject: u8) -> Datagram {
        self.datagram(Message::Receipt(wire::Receipt {
            local_id: self.id.0,
            remote_id: self.remote_id,
            subject,
            service_timeout: config.service_timeout,
            ..Default::default()
        }))
    }

    pub fn confirmation(&self, kind: fn(wire::Confirm) -> Message) -> Datagram {
        self.datagram(kind(wire::Confirm {
            local_id: self.id.0,
            remote_id: self.remote_id,
            ..Default::default()
        }))
    }

    pub fn disconnect_request(&self) -> Datagram {
        self.datagram(Message::Disconnect(wire::Disconnect {
            local_id: self.id.0,
            remote_id: self.remote_id,
            remote_qpn: self.terms.remote_qpn.unwrap_or(0),
            ..Default::default()
        }))
    }
}
