//! From the wire to frames. Every byte here is a stranger's.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering;

use cordage_link::EndpointId;
use cordage_link::ethernet::{self, Path};
use cordage_link::inbox::Connection;
use cordage_roce::{Assembler, Ends, Kind, Malformed, NOTIFICATION_GAP, Packet, Transport};
use cordage_transport::frame::Header;
use rustix::event::{Timespec, epoll};

use super::Port;
use super::paths::Key;
use super::socket::{CONGESTED, Received};
use crate::fabric::Fabric;
use crate::gateway::Arrived;

/// What one turn reads from a socket at most: this many small datagrams, or four of the largest.
const BUDGET: usize = 64;
const BYTES_AS_DATAGRAM: usize = 4096;
/// The longest datagram that may end a turn by itself.
const LONE: usize = 512;
/// The bytes that are kept for one endpoint that is slow to read. Each frame counts a little more.
const MAX_WAITING: u64 = 4 << 20;
const PER_FRAME: usize = 128;

/// The buffers of reception, and the path and peer of the frame that is being joined.
pub(super) struct Intake {
    buffer: Box<[u8]>,
    assembler: Assembler,
    from: Option<(Key, Path, u32)>,
}

impl Intake {
    pub(super) fn new() -> Box<Self> {
        let assembler = Assembler::new(cordage_link::record::DEDICATED_PAYLOAD);
        Box::new(Self { buffer: vec![0; 1 << 16].into(), assembler, from: None })
    }
}

/// A queue pair of the device that takes packets: its endpoint, its path's LID, and the rest.
fn queue_pair(fabric: &Fabric, number: u32) -> Option<(EndpointId, u16, Connection)> {
    let member = fabric.members.get(&fabric.directory.owner(number)?)?;
    let record = member.records().get(member.door.inbox.record_index(number)?)?;
    let connection = record.connection().filter(|connection| connection.state.receives())?;
    let exists = member.lid == ethernet::LID && record.number.load(Ordering::Acquire) == number;
    exists.then(|| (member.id, record.peer_lid.load(Ordering::Relaxed) as u16, connection))
}

impl Port {
    /// Reads what has arrived. Returns whether there was anything.
    pub(super) fn receive(&mut self, now: u64, fabric: &mut Fabric) -> bool {
        let mut events = [MaybeUninit::uninit(); ethernet::MAX_ADDRESSES];
        let ready = epoll::wait(&self.poller, &mut events, Some(&Timespec::default()));
        let Some((ready, _)) = ready.ok().filter(|(ready, _)| !ready.is_empty()) else {
            self.was_quiet = true;
            return false;
        };
        let was_quiet = std::mem::take(&mut self.was_quiet);
        let mut intake = self.intake.take().unwrap_or_else(Intake::new);
        for index in ready.iter().map(|event| event.data.u64() as usize) {
            let mut budget = BUDGET;
            while budget > 0
                && let Some(received) = self.sockets[index].receive(&mut intake.buffer)
            {
                budget = budget.saturating_sub(1 + received.len / BYTES_AS_DATAGRAM);
                self.take_datagram(now, fabric, &mut intake, &received);
                // A small datagram after a pause is likely to be alone, and to be waited for.
                if was_quiet && received.len <= LONE {
                    break;
                }
            }
        }
        self.finish_frame(now, fabric, &mut intake.assembler, intake.from);
        self.intake = Some(intake);
        true
    }

    fn take_datagram(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        intake: &mut Intake,
        got: &Received,
    ) {
        let Intake { buffer, assembler, from } = intake;
        let packets = got.len.div_ceil(got.segment.max(1)).max(1);
        self.figures.received_packets += packets as u64;
        self.figures.received_bytes += got.len as u64;
        self.figures.overruns += u64::from(got.overrun);
        self.figures.malformed += u64::from(got.len == 0);
        let plain = Path::plain(got.envelope.destination, got.envelope.source.ip());
        let mut id = 0u16;
        for bytes in buffer[..got.len].chunks(got.segment.max(1)) {
            let opened = got.envelope.open(&mut id, bytes);
            // The kernel joins only datagrams whose identifications count up, or stay the same.
            id = id.wrapping_add(1);
            let (packet, payload) = match opened {
                Ok((packet, _)) if !packet.is_in_default_partition() => {
                    self.figures.stray += 1;
                    continue;
                }
                Ok(opened) => opened,
                Err(Malformed::Checksum) => {
                    self.figures.bad_crc += 1;
                    continue;
                }
                Err(_) => {
                    self.figures.malformed += 1;
                    continue;
                }
            };
            let same_sender = from.is_some_and(|(_, path, _)| path == plain);
            if !(same_sender && assembler.extend(&packet, payload)) {
                self.finish_frame(now, fabric, assembler, from.take());
                if packet.is_management() {
                    self.take_management(now, fabric, plain, payload);
                    continue;
                }
                let Some((key, mut ends)) = self.find_ends(now, fabric, plain, &packet) else {
                    self.figures.stray += 1;
                    continue;
                };
                if packet.kind == Kind::Notification {
                    self.figures.notifications_received += 1;
                    self.paths.all.entry(key).and_modify(|peer| peer.pacer.slow_down(now));
                    continue;
                }
                if packet.transport == Transport::Ud {
                    ends.route = Some(got.envelope.global_route(bytes.len(), got.class, got.hops));
                }
                match assembler.begin(&packet, payload, &ends) {
                    Ok(()) => *from = Some((key, plain, ends.peer_qp)),
                    Err(_) => self.figures.malformed += 1,
                }
            }
            if let Some(from) = from.filter(|_| got.class & CONGESTED == CONGESTED) {
                self.report_congestion(now, from);
            }
        }
    }

    /// The path of a packet, if its queue pair is there and takes such packets from that sender.
    fn find_ends(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        plain: Path,
        packet: &Packet,
    ) -> Option<(Key, Ends)> {
        let (id, lid, Connection { service, mtu, peer_qp, .. }) = queue_pair(fabric, packet.qp)?;
        let (key, peer_qp) = match (Transport::from(service), packet.transport) {
            (Transport::Ud, Transport::Ud | Transport::Congestion) => {
                (self.paths.hear(now, fabric, id, plain)?, packet.queue)
            }
            (ours, theirs) if ours == theirs || theirs == Transport::Congestion => {
                let Path { local, remote, .. } = self.paths.all.get(&Key(id, lid))?.path;
                (Path::plain(local, remote) == plain).then_some((Key(id, lid), peer_qp))?
            }
            _ => return None,
        };
        Some((key, Ends { source_lid: key.1, lid: ethernet::LID, peer_qp, mtu, route: None }))
    }

    #[cold]
    fn report_congestion(&mut self, now: u64, (key, path, peer_qp): (Key, Path, u32)) {
        self.figures.congestion_marks += 1;
        let peer = self.paths.all.get_mut(&key);
        if let Some(peer) = peer.filter(|peer| now >= peer.notified + NOTIFICATION_GAP) {
            peer.notified = now;
            self.figures.notifications_sent += 1;
            self.say(path, &Packet::notification(peer_qp), &[]);
        }
    }

    fn finish_frame(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        assembler: &mut Assembler,
        from: Option<(Key, Path, u32)>,
    ) {
        if let Some(((header, payload), (key, ..))) = assembler.take().zip(from) {
            self.deliver(now, fabric, key, Some(&header), payload);
        }
    }

    /// Gives a frame to its endpoint, or keeps it for a while: a wire cannot be told to wait.
    pub(super) fn deliver(
        &mut self,
        now: u64,
        fabric: &mut Fabric,
        key: Key,
        header: Option<&Header>,
        bytes: &[u8],
    ) {
        let Some(peer) = self.paths.all.get(&key) else { return };
        if peer.waiting.is_empty()
            && fabric.arrive(now, peer.proxy, key.0, header, bytes.into()) == Arrived::Done
        {
            return;
        }
        let held = self.held.range(Key(key.0, 0)..=Key(key.0, u16::MAX));
        let peers = held.filter_map(|key| self.paths.all.get(key));
        if peers.map(|peer| peer.queued - peer.taken).sum::<u64>() >= MAX_WAITING {
            self.figures.overruns += 1;
        } else if let Some(peer) = self.paths.all.get_mut(&key) {
            peer.waiting.push_back((header.copied(), bytes.into()));
            peer.queued += (bytes.len() + PER_FRAME) as u64;
            self.held.insert(key);
        }
    }

    /// Offers the frames that are waiting again. Returns whether any was taken.
    pub(super) fn deliver_waiting(&mut self, now: u64, fabric: &mut Fabric) -> bool {
        let (mut moved, mut wake) = (false, None);
        self.held.retain(|key| {
            let Some(peer) = self.paths.all.get_mut(key) else { return false };
            while let Some((header, bytes)) = peer.waiting.front() {
                let arrived =
                    fabric.arrive(now, peer.proxy, key.0, header.as_ref(), bytes[..].into());
                if let Arrived::Later(time) = arrived {
                    wake = wake.into_iter().chain(time).min();
                    return true;
                }
                (peer.taken, moved) = (peer.taken + (bytes.len() + PER_FRAME) as u64, true);
                peer.waiting.pop_front();
            }
            false
        });
        wake.into_iter().for_each(|time| self.wake_by(time));
        moved
    }
}
