//! From frames to the wire.

use std::net::IpAddr;

use cordage_link::ethernet::Path;
use cordage_ring::Bytes;
use cordage_roce::{Packet, Segments, Train, Transport};
use cordage_transport::frame::{Flags, Header, Op};
use nix::errno::Errno;

use super::Port;
use super::paths::Key;
use crate::gateway::{Room, Way};
use crate::log;

/// How soon a socket that had no room is tried again, in nanoseconds.
const RETRY: u64 = 100_000;
/// What a packet takes on the wire beyond its UDP payload: Ethernet's framing, IPv4 and UDP.
const FRAMING: usize = 38 + 20 + 8;

impl Port {
    pub(super) fn room_for(&mut self, now: u64, way: &Way) -> Room {
        let Some((_, peer)) = self.paths.of(way) else { return Room::Lost };
        let wait = peer.pacer.wait(now).max(self.pacer.wait(now));
        let is_full = wait.is_some() || !peer.unsent.is_empty();
        self.figures.paced += u64::from(wait.is_some());
        wait.into_iter().for_each(|time| self.wake_by(time));
        if is_full { Room::Full } else { Room::Free }
    }

    pub(super) fn send_frame(&mut self, now: u64, key: Key, header: &Header, payload: Bytes<'_>) {
        // Requests and acknowledgements belong to different directions, so their order means nothing.
        let is_whole = header.flags.contains(Flags::FIRST | Flags::LAST);
        let may_pass = is_whole && header.op().is_some_and(Op::is_request);
        if !(may_pass && self.trailing.is_some_and(|it| it.0 == key)) {
            self.board_trailing(now);
        }
        match header.op() {
            Some(Op::Ack) => self.trailing = Some((key, *header)),
            _ => self.board(now, key, header, payload),
        }
    }

    pub(super) fn board_trailing(&mut self, now: u64) {
        if let Some((key, header)) = self.trailing.take() {
            self.board(now, key, &header, (&[][..]).into());
        }
    }

    fn board(&mut self, now: u64, key: Key, header: &Header, payload: Bytes<'_>) {
        let mut packets = Segments::new(header, payload).peekable();
        // Only the daemon speaks to connection managers, so that nobody speaks in another's name.
        let allowed =
            |(packet, _): &(Packet, _)| packet.qp > 1 && packet.transport != Transport::Xrc;
        if packets.peek().is_some_and(allowed) {
            self.send_packets(now, key, packets);
        } else {
            self.figures.unsent += 1;
        }
        self.expects_more = !payload.is_empty() && !header.flags.contains(Flags::LAST);
    }

    #[inline]
    pub(super) fn send_packets<'a>(
        &mut self,
        now: u64,
        key: Key,
        packets: impl IntoIterator<Item = (Packet, Bytes<'a>)>,
    ) {
        if self.boarding != Some(key) {
            self.depart(now);
            self.boarding = Some(key);
        }
        let Some(peer) = self.paths.all.get(&key) else { return };
        let envelope = peer.socket.envelope(peer.path.remote);
        for (packet, payload) in packets {
            while !self.train.push(&envelope, &packet, payload) {
                self.depart(now);
            }
        }
    }

    /// Sends the train, or keeps it until its socket has room.
    pub(super) fn depart(&mut self, now: u64) {
        let (bytes, segment) = (self.train.bytes(), self.train.segment());
        let Some(key) = self.boarding.filter(|_| !bytes.is_empty()) else { return };
        if let Some(peer) = self.paths.all.get_mut(&key) {
            let on_wire = bytes.len() + self.train.packets() * FRAMING;
            peer.pacer.charge(now, on_wire);
            self.pacer.charge(now, on_wire);
            let sent = match peer.unsent.is_empty() {
                true => peer.socket.send(peer.path.remote, bytes, segment),
                false => Err(Errno::EAGAIN),
            };
            if sent == Err(Errno::EAGAIN) {
                peer.unsent.push_back((bytes.into(), segment));
                self.stuck.insert(key);
            } else {
                self.note_sent(sent, bytes.len(), segment);
            }
        }
        self.train.clear();
    }

    fn note_sent(&mut self, sent: nix::Result<()>, len: usize, segment: usize) {
        let packets = len.div_ceil(segment) as u64;
        match sent {
            Ok(()) => {
                self.figures.sent_packets += packets;
                self.figures.sent_bytes += len as u64;
            }
            Err(error) => {
                self.figures.unsent += packets;
                if error == Errno::EIO && packets > 1 {
                    log!("the interface cannot segment UDP, so RoCE packets leave one by one");
                    self.train.keep_single();
                }
            }
        }
    }

    /// Tries the sockets that had no room. Returns whether any has some now.
    pub(super) fn send_unsent(&mut self, now: u64) -> bool {
        let mut moved = false;
        for key in std::mem::take(&mut self.stuck) {
            while let Some(peer) = self.paths.all.get_mut(&key)
                && let Some((bytes, segment)) = peer.unsent.pop_front()
            {
                let sent = peer.socket.send(peer.path.remote, &bytes, segment);
                if sent == Err(Errno::EAGAIN) {
                    peer.unsent.push_front((bytes, segment));
                    self.stuck.insert(key);
                    self.wake_by(now + RETRY);
                    break;
                }
                self.note_sent(sent, bytes.len(), segment);
                moved = true;
            }
        }
        moved
    }

    /// Sends one packet of the daemon's own, which waits for nothing.
    pub(super) fn say(
        &mut self,
        Path { local, remote, .. }: Path,
        packet: &Packet,
        payload: &[u8],
    ) {
        let at = |address: IpAddr| self.sockets.iter().find(|it| it.address.ip() == address);
        let Some(socket) = at(local) else { return };
        let bytes = Train::single(&socket.envelope(remote), packet, payload);
        let sent = socket.send(remote, &bytes, bytes.len());
        self.note_sent(sent, bytes.len(), bytes.len());
    }
}
