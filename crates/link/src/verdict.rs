//! What a queue pair shows a peer of its own tenant that wants to know why a request failed.

use std::sync::atomic::{AtomicU8, Ordering};

use cordage_transport::{Service, State};
use serde::{Deserialize, Serialize};

use crate::inbox::Inbox;

/// What is wrong with an access through a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KeyFault {
    Unknown,
    Deregistered,
    /// It is another protection domain's.
    Domain,
    /// It lacks these bits of [`Access`](cordage_transport::Access).
    Right(u32),
    /// It covers only these bytes.
    Outside {
        start: u64,
        len: u64,
    },
    /// It is a window's, which is not bound, or not for this use.
    Window,
    /// The key is in order, and the memory is not there.
    Unmapped,
}

/// An access that was not allowed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Denial {
    pub key: u32,
    pub addr: u64,
    pub len: u32,
    pub fault: KeyFault,
}

/// Why a responder did not carry out a request. [`Objection`](cordage_transport::Objection) has the meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    State(State),
    Stranger {
        lid: u16,
        qp: u32,
    },
    QueueKey {
        own: u32,
        given: u32,
    },
    NoReceive,
    TooLong {
        receive: u64,
        room: u32,
    },
    Buffer {
        receive: u64,
        denial: Denial,
    },
    Memory(Denial),
    Right(u32),
    Mtu {
        own: u32,
        given: u32,
    },
    Misaligned(u64),
    TooManyReads(u8),
    NoSharedQueue(u32),
    Invalidate(u32),
    Overrun,
    Malformed,
    /// A fault rule picked its receive.
    Rule,
}

/// The [`Cause`] of a queue pair's failure. It is written once, before the peer is sent its NAK.
#[repr(transparent)]
pub struct Verdict([AtomicU8; Verdict::LEN]);

impl Verdict {
    const LEN: usize = 56;

    pub fn set(&self, cause: Option<Cause>) {
        // `None` is a zero, whatever follows it.
        if cause.is_none() {
            return self.0[0].store(0, Ordering::Release);
        }
        let mut bytes = [0; Self::LEN];
        // A test shows that every cause fits.
        let _ = postcard::to_slice(&cause, &mut bytes);
        self.0.iter().zip(bytes).rev().for_each(|(to, byte)| to.store(byte, Ordering::Release));
    }

    pub fn get(&self) -> Option<Cause> {
        postcard::from_bytes(&self.0.each_ref().map(|byte| byte.load(Ordering::Acquire))).ok()?
    }
}

/// A peer's process, and its queue pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PeerView {
    pub pid: u32,
    pub name: String,
    pub lid: u16,
    /// `None` if it does not exist.
    pub pair: Option<PairView>,
    /// Why it failed, which outlasts it.
    pub cause: Option<Cause>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PairView {
    pub service: Service,
    pub state: State,
    /// The LID and number that it is connected to.
    pub peer: (u16, u32),
    /// The sequence number that it expects.
    pub expected: Option<u32>,
}

impl PeerView {
    /// What an inbox says of the queue pair `number`, of which at most `records` can exist.
    pub fn of(inbox: &Inbox, records: usize, number: u32) -> Self {
        let index = inbox.record_index(number).filter(|index| *index < records);
        let record = index.and_then(|index| inbox.records().get(index));
        let present = record.filter(|record| record.number.load(Ordering::Acquire) == number);
        let pair = present.and_then(|record| {
            let (connection, lid) = (record.connection()?, record.peer_lid.load(Ordering::Relaxed));
            let (service, state) = (connection.service, connection.state);
            let (peer, expected) = ((lid as u16, connection.peer_qp), record.standing_ack());
            Some(PairView { service, state, peer, expected })
        });
        Self {
            pid: inbox.head.pid.load(Ordering::Relaxed),
            name: inbox.name(),
            lid: inbox.head.lid.load(Ordering::Relaxed) as u16,
            pair,
            cause: record.and_then(|record| record.verdict.get()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_cause_fits() {
        let verdict = Verdict([const { AtomicU8::new(0) }; Verdict::LEN]);
        assert_eq!(verdict.get(), None);
        let fault = KeyFault::Outside { start: u64::MAX, len: u64::MAX };
        let denial = Denial { key: u32::MAX, addr: u64::MAX, len: u32::MAX, fault };
        let cause = Some(Cause::Buffer { receive: u64::MAX, denial });
        verdict.set(cause);
        assert_eq!(verdict.get(), cause);
    }
}
