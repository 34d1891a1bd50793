//! A target of ATA over Ethernet, revision 11. It does no I/O.
//!
//! An initiator sends again what is not answered. Reads can simply be done twice. A write must not be,
//! since a newer one may have come between, so recent writes are remembered and only answered again.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::str::FromStr;

use xxhash_rust::xxh3::xxh3_64;

use crate::export::{Operation, Outcome};
use crate::volume::Fault;

pub(crate) const ETHER_TYPE: u16 = 0x88a2;
/// The requests that an initiator is told it may have outstanding.
const BUFFERS: u16 = 64;
/// The requests that all initiators together may have under way. Further ones are dropped.
const MAX_RUNNING: usize = 1024;
/// The writes that are remembered.
const MEMORY: usize = 1 << 16;

const SECTOR: usize = 512;
/// With Ethernet's header.
const HEADER: usize = 24;
const ATA_HEADER: usize = 12;
const MIN_FRAME: usize = 60;
const VERSION: u8 = 0x10;
const RESPONSE: u8 = 0x08;
const ERROR: u8 = 0x04;

const ISSUE_ATA: u8 = 0;
const QUERY_CONFIG: u8 = 1;
const MAC_MASK: u8 = 2;
const RESERVE: u8 = 3;

const BAD_COMMAND: u8 = 1;
const BAD_ARGUMENT: u8 = 2;
const CONFIG_PRESENT: u8 = 4;
const BAD_VERSION: u8 = 5;
const RESERVED: u8 = 6;

const EXTENDED: u8 = 0x40;
const ASYNCHRONOUS: u8 = 0x02;

/// ATA's status register, and its error register.
const READY: u8 = 0x40;
const FAILED: u8 = 0x01;
const UNCORRECTABLE: u8 = 0x40;
const NOT_FOUND: u8 = 0x10;
const ABORTED: u8 = 0x04;

pub(crate) type Mac = [u8; 6];
const BROADCAST: Mac = [0xff; 6];

/// A target's address, written `SHELF.SLOT`. Linux calls its disk `/dev/etherd/eSHELF.SLOT`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot {
    shelf: u16,
    slot: u8,
}

impl FromStr for Slot {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(shelf, slot): (&str, &str)| {
            Some(Self { shelf: shelf.parse().ok()?, slot: slot.parse().ok()? })
        };
        (text.trim().trim_start_matches(['e', 'E']).split_once('.').and_then(parse))
            .filter(|address| address.shelf != u16::MAX && address.slot != u8::MAX)
            .ok_or("write SHELF.SLOT, from 0.0 to 65534.254")
    }
}

impl fmt::Display for Slot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.shelf, self.slot)
    }
}

/// What a frame leads to.
pub(crate) enum Step {
    Send(Vec<u8>),
    /// Give the outcome to [`Target::finish`].
    Perform(Operation, Job),
}

pub(crate) struct Job {
    /// The response, up to the end of its ATA header.
    response: Vec<u8>,
    write: Option<(Key, u64)>,
}

/// An initiator, and its tag.
type Key = (Mac, [u8; 4]);

struct Remembered {
    serial: u64,
    /// Of the command and its data.
    hash: u64,
    done: bool,
}

pub(crate) struct Target {
    mac: Mac,
    address: Slot,
    mtu: usize,
    sectors: u64,
    identity: Vec<u8>,
    config: Vec<u8>,
    /// Who may speak to it, and who may issue ATA commands. Empty is everybody.
    mask: Vec<Mac>,
    reserved: Vec<Mac>,
    running: usize,
    writes: HashMap<Key, Remembered>,
    ages: VecDeque<(Key, u64)>,
    serial: u64,
}

impl Target {
    pub fn new(mac: Mac, address: Slot, mtu: usize, (name, id, size): (&str, u64, u64)) -> Self {
        let sectors = size / SECTOR as u64;
        Self {
            mac,
            address,
            mtu,
            sectors,
            identity: identity(name, id, sectors),
            config: Vec::new(),
            mask: Vec::new(),
            reserved: Vec::new(),
            running: 0,
            writes: HashMap::new(),
            ages: VecDeque::new(),
            serial: 0,
        }
    }

    /// The broadcast with which a target says that it is ready.
    pub fn announcement(&self) -> Vec<u8> {
        padded([self.header(BROADCAST, QUERY_CONFIG, [0; 4]), self.configuration(0)].concat())
    }

    fn header(&self, to: Mac, command: u8, tag: [u8; 4]) -> Vec<u8> {
        let [high, low] = self.address.shelf.to_be_bytes();
        let fields = [VERSION | RESPONSE, 0, high, low, self.address.slot, command];
        [&to[..], &self.mac, &ETHER_TYPE.to_be_bytes(), &fields, &tag].concat()
    }

    fn max_sectors(&self) -> u8 {
        (self.mtu.saturating_sub(HEADER - 14 + ATA_HEADER) / SECTOR).min(255) as u8
    }

    pub fn receive(&mut self, frame: &[u8]) -> Option<Step> {
        let (header, argument) = frame.split_first_chunk::<HEADER>()?;
        let (to, from): (Mac, Mac) = (header[..6].try_into().ok()?, header[6..12].try_into().ok()?);
        let (flags, command, tag) = (header[14], header[19], header[20..].try_into().ok()?);
        let is_mine = [self.mac, BROADCAST].contains(&to)
            && header[12..14] == ETHER_TYPE.to_be_bytes()
            && [self.address.shelf, u16::MAX]
                .contains(&u16::from_be_bytes([header[16], header[17]]))
            && [self.address.slot, u8::MAX].contains(&header[18]);
        let is_heard = from[0] & 1 == 0 && (self.mask.is_empty() || self.mask.contains(&from));
        if !is_mine || !is_heard || flags & RESPONSE != 0 {
            return None;
        }
        let mut response = self.header(from, command, tag);
        let body = match command {
            _ if flags & 0xf0 != VERSION => Err(BAD_VERSION),
            ISSUE_ATA if argument.len() < ATA_HEADER => Err(BAD_ARGUMENT),
            ISSUE_ATA => return self.ata((from, tag), response, argument),
            QUERY_CONFIG => self.query(argument).transpose()?,
            MAC_MASK => self.edit_mask(argument).ok_or(BAD_ARGUMENT),
            RESERVE => self.reserve(from, argument),
            _ => Err(BAD_COMMAND),
        };
        // These two errors come with the state that has caused them.
        let body = body.unwrap_or_else(|error| {
            (response[14], response[15]) = (response[14] | ERROR, error);
            match error {
                CONFIG_PRESENT => self.configuration(argument[5]),
                RESERVED => self.reservations(argument[0]),
                _ => Vec::new(),
            }
        });
        response.extend(body);
        Some(Step::Send(padded(response)))
    }

    fn configuration(&self, command: u8) -> Vec<u8> {
        let (firmware, len) = (1u16.to_be_bytes(), (self.config.len() as u16).to_be_bytes());
        let terms = [self.max_sectors(), VERSION | command & 0xf];
        [&BUFFERS.to_be_bytes()[..], &firmware, &terms, &len, &self.config].concat()
    }

    /// `None` if a test does not match, which is answered by silence.
    fn query(&mut self, argument: &[u8]) -> Result<Option<Vec<u8>>, u8> {
        let (head, rest) = argument.split_first_chunk::<8>().ok_or(BAD_ARGUMENT)?;
        let len = usize::from(u16::from_be_bytes([head[6], head[7]]));
        let given = || rest.get(..len).filter(|_| len <= 1024).ok_or(BAD_ARGUMENT);
        match head[5] & 0xf {
            0 => {}
            1 if self.config != given()? => return Ok(None),
            2 if !self.config.starts_with(given()?) => return Ok(None),
            1 | 2 => {}
            // The same string again is a repeat whose answer was lost.
            3 if !self.config.is_empty() && self.config != given()? => return Err(CONFIG_PRESENT),
            3 | 4 => self.config = given()?.to_vec(),
            _ => return Err(BAD_ARGUMENT),
        }
        Ok(Some(self.configuration(head[5])))
    }

    fn edit_mask(&mut self, argument: &[u8]) -> Option<Vec<u8>> {
        let (&[_, command, _, count], rest) = argument.split_first_chunk()?;
        let directives = match command {
            0 => &[],
            1 => rest.as_chunks::<8>().0.get(..count.into())?,
            _ => return None,
        };
        let room = (self.mtu.saturating_sub(HEADER - 14 + 4) / 8).min(255);
        for (index, &[_, action, ref mac @ ..]) in directives.iter().enumerate() {
            let error = match action {
                1 if self.mask.contains(mac) => continue,
                1 if self.mask.len() >= room => 3,
                0..=2 => {
                    self.mask.retain(|other| action != 2 || other != mac);
                    self.mask.extend((action == 1).then_some(mac));
                    continue;
                }
                _ => 2,
            };
            return Some([&[0, command, error, index as u8], directives.as_flattened()].concat());
        }
        let list = self.mask.iter().flat_map(|mac| [0, 0].iter().chain(mac));
        Some([0, command, 0, self.mask.len() as u8].iter().chain(list).copied().collect())
    }

    fn reservations(&self, command: u8) -> Vec<u8> {
        [&[command, self.reserved.len() as u8], self.reserved.as_flattened()].concat()
    }

    fn admits(&self, from: &Mac) -> bool {
        self.reserved.is_empty() || self.reserved.contains(from)
    }

    fn reserve(&mut self, from: Mac, argument: &[u8]) -> Result<Vec<u8>, u8> {
        let (&[command, count], rest) = argument.split_first_chunk().ok_or(BAD_ARGUMENT)?;
        match command {
            0 => {}
            1 if !self.admits(&from) => return Err(RESERVED),
            1 | 2 => {
                self.reserved = rest.as_chunks().0.get(..count.into()).ok_or(BAD_ARGUMENT)?.to_vec()
            }
            _ => return Err(BAD_ARGUMENT),
        }
        Ok(self.reservations(command))
    }

    fn ata(&mut self, key: Key, mut response: Vec<u8>, argument: &[u8]) -> Option<Step> {
        let (head, data) = argument.split_first_chunk::<ATA_HEADER>()?;
        let (flags, count, command) = (head[0], head[2], head[3]);
        response.extend(head);
        let refuse = |mut response: Vec<u8>, error| {
            (response[14], response[15]) = (response[14] | ERROR, error);
            Some(Step::Send(padded(response)))
        };
        let address =
            u64::from_le_bytes([head[4], head[5], head[6], head[7], head[8], head[9], 0, 0]);
        let sector = if flags & EXTENDED == 0 { address & 0xfff_ffff } else { address };
        let (offset, len) = (sector * SECTOR as u64, usize::from(count) * SECTOR);
        let (is_read, is_write) = (matches!(command, 0x20 | 0x24), matches!(command, 0x30 | 0x34));
        let operation = match command {
            // Identify device. Everybody may ask what has been reserved.
            0xec => return Some(Step::Send(complete(response, Ok(&self.identity)))),
            _ if !self.admits(&key.0) => return refuse(response, RESERVED),
            // Check power mode: active.
            0xe5 => {
                response[HEADER + 2] = 0xff;
                return Some(Step::Send(complete(response, Ok(&[]))));
            }
            0xe7 | 0xea => Operation::Flush,
            _ if !is_read && !is_write => {
                return Some(Step::Send(complete(response, Err(ABORTED))));
            }
            _ if count > self.max_sectors() || is_write && data.len() < len => {
                return refuse(response, BAD_ARGUMENT);
            }
            _ if sector + u64::from(count) > self.sectors => {
                return Some(Step::Send(complete(response, Err(NOT_FOUND))));
            }
            _ if is_read => Operation::Read { offset, len: len as u32 },
            // Linux never flushes an AoE disk, so a write is durable unless it asks not to be.
            _ => Operation::Write {
                offset,
                data: data[..len].to_vec(),
                durable: flags & ASYNCHRONOUS == 0,
            },
        };
        let hash = is_write.then(|| xxh3_64(&argument[..ATA_HEADER + len]));
        if let Some(known) = self.writes.get(&key).filter(|known| Some(known.hash) == hash) {
            return known.done.then(|| Step::Send(complete(response, Ok(&[]))));
        }
        if self.running == MAX_RUNNING {
            return None;
        }
        self.running += 1;
        // The tag has been used again, so what it stood for is over.
        self.writes.remove(&key);
        let write = hash.map(|hash| self.remember(key, hash));
        Some(Step::Perform(operation, Job { response, write }))
    }

    fn remember(&mut self, key: Key, hash: u64) -> (Key, u64) {
        if self.ages.len() == MEMORY {
            self.ages.pop_front().inspect(|&oldest| self.forget(oldest));
        }
        self.serial += 1;
        self.writes.insert(key, Remembered { serial: self.serial, hash, done: false });
        self.ages.push_back((key, self.serial));
        (key, self.serial)
    }

    fn forget(&mut self, (key, serial): (Key, u64)) {
        if self.writes.get(&key).is_some_and(|known| known.serial == serial) {
            self.writes.remove(&key);
        }
    }

    /// The response to a request that has been performed.
    pub fn finish(&mut self, job: Job, outcome: Outcome) -> Vec<u8> {
        self.running -= 1;
        if let Some((key, serial)) = job.write {
            match self.writes.get_mut(&key) {
                Some(known) if known.serial == serial && outcome.is_ok() => known.done = true,
                _ => self.forget((key, serial)),
            }
        }
        match outcome {
            Ok(pieces) => complete(job.response, Ok(&pieces.concat())),
            Err(Fault::Corrupt) => complete(job.response, Err(UNCORRECTABLE)),
            Err(Fault::Unavailable) => complete(job.response, Err(ABORTED)),
        }
    }
}

/// Fills in ATA's registers, and adds the data.
fn complete(mut response: Vec<u8>, outcome: Result<&[u8], u8>) -> Vec<u8> {
    response[HEADER + 1] = outcome.err().unwrap_or(0);
    response[HEADER + 3] = if outcome.is_ok() { READY } else { READY | FAILED };
    response.extend_from_slice(outcome.unwrap_or_default());
    padded(response)
}

fn padded(mut frame: Vec<u8>) -> Vec<u8> {
    frame.resize(frame.len().max(MIN_FRAME), 0);
    frame
}

/// The answer to ATA's IDENTIFY DEVICE.
fn identity(name: &str, id: u64, sectors: u64) -> Vec<u8> {
    let mut words = [0u16; 256];
    let texts =
        [(10..20, format!("{id:016x}")), (23..27, "1".into()), (27..47, format!("cordage {name}"))];
    for (place, text) in texts {
        let text = format!("{text:40}");
        for (word, pair) in words[place].iter_mut().zip(text.as_bytes().as_chunks().0) {
            *word = u16::from_be_bytes(*pair);
        }
    }
    let split = |count: u64| [0, 16, 32, 48].map(|shift| (count >> shift) as u16);
    words[60..62].copy_from_slice(&split(sectors.min(0xfff_ffff))[..2]);
    words[100..104].copy_from_slice(&split(sectors));
    // Logical addresses; 48 bits of them and both flushes, supported and enabled; 8 sectors a block.
    (words[47], words[49], words[50]) = (0x8000, 0x0200, 0x4000);
    (words[83], words[84], words[86], words[87], words[106]) =
        (0x7400, 0x4000, 0x3400, 0x4000, 0x6003);
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}
