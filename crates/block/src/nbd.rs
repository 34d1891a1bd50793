//! One NBD connection: the fixed newstyle handshake, and transmission with simple replies. It follows
//! `doc/proto.md` of the NBD project, and does no I/O.

use std::collections::VecDeque;

use crate::blocks::BLOCK;
use crate::export::{Operation, Outcome};
use crate::field;

/// The longest read or write: what the specification lets clients assume.
pub(crate) const MAX_PAYLOAD: u32 = 32 << 20;
/// The longest option. A name has at most 4,096 bytes.
const MAX_OPTION: u32 = 64 << 10;

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x3_e889_0455_65a9;
const REQUEST_MAGIC: u32 = 0x2560_9513;
const REPLY_MAGIC: u32 = 0x6744_6698;

const FIXED_NEWSTYLE: u32 = 1;
const NO_ZEROES: u32 = 2;
/// `HAS_FLAGS`, `SEND_FLUSH`, `SEND_FUA`, `SEND_TRIM`, `SEND_WRITE_ZEROES`, `CAN_MULTI_CONN` and
/// `SEND_FAST_ZERO`.
const TRANSMISSION_FLAGS: u16 = 1 | 1 << 2 | 1 << 3 | 1 << 5 | 1 << 6 | 1 << 8 | 1 << 11;

const OPT_EXPORT_NAME: u32 = 1;
const OPT_ABORT: u32 = 2;
const OPT_LIST: u32 = 3;
const OPT_INFO: u32 = 6;
const OPT_GO: u32 = 7;

const REP_ACK: u32 = 1;
const REP_SERVER: u32 = 2;
const REP_INFO: u32 = 3;
const REP_ERR_UNSUP: u32 = 1 << 31 | 1;
const REP_ERR_INVALID: u32 = 1 << 31 | 3;
const REP_ERR_UNKNOWN: u32 = 1 << 31 | 6;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;

const CMD_READ: u16 = 0;
const CMD_WRITE: u16 = 1;
const CMD_DISC: u16 = 2;
const CMD_FLUSH: u16 = 3;
const CMD_TRIM: u16 = 4;
const CMD_WRITE_ZEROES: u16 = 6;

const FLAG_FUA: u16 = 1;
const FLAG_NO_HOLE: u16 = 1 << 1;
const FLAG_FAST_ZERO: u16 = 1 << 4;

const EIO: u32 = 5;
const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;

#[derive(Clone, Copy)]
struct Header {
    flags: u16,
    command: u16,
    cookie: u64,
    offset: u64,
    len: u32,
}

/// What is to arrive next.
#[derive(Clone, Copy)]
enum Expect {
    ClientFlags,
    Option,
    OptionData { option: u32, len: u32 },
    Request,
    Payload(Header),
    Nothing,
}

pub(crate) struct Request {
    pub cookie: u64,
    pub operation: Operation,
}

pub(crate) struct Session {
    name: String,
    size: u64,
    no_zeroes: bool,
    expect: Expect,
    /// As much of it as has arrived.
    partial: Vec<u8>,
    /// What is to be sent.
    pub output: VecDeque<Vec<u8>>,
}

impl Session {
    pub fn new(name: &str, size: u64) -> Self {
        let flags = (FIXED_NEWSTYLE | NO_ZEROES) as u16;
        let output = [[b"NBDMAGIC", OPTION_MAGIC, &flags.to_be_bytes()[..]].concat()].into();
        let (name, expect) = (name.into(), Expect::ClientFlags);
        Self { name, size, no_zeroes: false, expect, partial: Vec::new(), output }
    }

    /// Whether the client has said goodbye, or something that cannot be answered. The connection is to be
    /// closed once the requests under way have been replied to.
    pub fn has_ended(&self) -> bool {
        matches!(self.expect, Expect::Nothing)
    }

    pub fn end(&mut self) {
        self.expect = Expect::Nothing;
    }

    pub fn is_negotiating(&self) -> bool {
        matches!(self.expect, Expect::ClientFlags | Expect::Option | Expect::OptionData { .. })
    }

    fn wanted(&self) -> usize {
        match self.expect {
            Expect::ClientFlags => 4,
            Expect::Option => 16,
            Expect::Request => 28,
            Expect::OptionData { len, .. } | Expect::Payload(Header { len, .. }) => len as usize,
            Expect::Nothing => 0,
        }
    }

    /// Takes bytes from the front of `input`, up to the end of one message.
    pub fn receive(&mut self, input: &mut &[u8]) -> Option<Request> {
        loop {
            if self.has_ended() {
                *input = &[];
                return None;
            }
            let (now, later) =
                input.split_at((self.wanted() - self.partial.len()).min(input.len()));
            self.partial.extend_from_slice(now);
            *input = later;
            if self.partial.len() < self.wanted() {
                return None;
            }
            match self.expect {
                Expect::Payload(header) => {
                    let data = std::mem::take(&mut self.partial);
                    return self.request(header, data);
                }
                Expect::OptionData { option, .. } => {
                    let data = std::mem::take(&mut self.partial);
                    self.expect = self.option(option, &data);
                    return None;
                }
                _ => self.expect = self.heading(),
            }
            self.partial.clear();
            if let Expect::Payload(header) = self.expect
                && header.command != CMD_WRITE
            {
                return self.request(header, Vec::new());
            }
        }
    }

    /// Reads one of the parts that have a fixed length.
    fn heading(&mut self) -> Expect {
        let bytes = &self.partial;
        let word = |at| u32::from_be_bytes(field(bytes, at));
        match self.expect {
            Expect::ClientFlags if word(0) & !(FIXED_NEWSTYLE | NO_ZEROES) == 0 => {
                self.no_zeroes = word(0) & NO_ZEROES != 0;
                Expect::Option
            }
            Expect::Option if bytes.starts_with(OPTION_MAGIC) && word(12) <= MAX_OPTION => {
                Expect::OptionData { option: word(8), len: word(12) }
            }
            Expect::Request if word(0) == REQUEST_MAGIC => {
                let header = Header {
                    flags: u16::from_be_bytes(field(bytes, 4)),
                    command: u16::from_be_bytes(field(bytes, 6)),
                    cookie: u64::from_be_bytes(field(bytes, 8)),
                    offset: u64::from_be_bytes(field(bytes, 16)),
                    len: word(24),
                };
                let is_too_long = header.command == CMD_WRITE && header.len > MAX_PAYLOAD;
                if is_too_long || header.command == CMD_DISC {
                    Expect::Nothing
                } else {
                    Expect::Payload(header)
                }
            }
            _ => Expect::Nothing,
        }
    }

    fn is_named(&self, name: &[u8]) -> bool {
        name.is_empty() || name == self.name.as_bytes()
    }

    fn option(&mut self, option: u32, data: &[u8]) -> Expect {
        let export = [&self.size.to_be_bytes()[..], &TRANSMISSION_FLAGS.to_be_bytes()].concat();
        let (mut replies, mut next) = (Vec::<(u32, Vec<u8>)>::new(), Expect::Option);
        let name = self.name.as_bytes();
        match option {
            // It has no way to refuse but to hang up.
            OPT_EXPORT_NAME if !self.is_named(data) => next = Expect::Nothing,
            OPT_EXPORT_NAME => {
                self.output.push_back(
                    [&export, &[0; 124][..if self.no_zeroes { 0 } else { 124 }]].concat(),
                );
                next = Expect::Request;
            }
            OPT_ABORT => (replies, next) = (vec![(REP_ACK, vec![])], Expect::Nothing),
            OPT_LIST if data.is_empty() => {
                replies.push((REP_SERVER, [&(name.len() as u32).to_be_bytes(), name].concat()));
                replies.push((REP_ACK, vec![]));
            }
            OPT_LIST => replies.push((REP_ERR_INVALID, "this option takes no data".into())),
            OPT_INFO | OPT_GO => match split_query(data) {
                None => {
                    replies.push((REP_ERR_INVALID, "the option's lengths do not add up".into()))
                }
                Some((asked, _)) if !self.is_named(asked) => {
                    replies.push((
                        REP_ERR_UNKNOWN,
                        format!("the only export is {}", self.name).into(),
                    ));
                }
                Some((_, wishes)) => {
                    let sizes = [1, BLOCK as u32, MAX_PAYLOAD].map(u32::to_be_bytes);
                    let all = [
                        (INFO_EXPORT, &export[..]),
                        (INFO_NAME, name),
                        (INFO_BLOCK_SIZE, sizes.as_flattened()),
                    ];
                    for (kind, info) in all {
                        if kind == INFO_EXPORT || wishes.contains(&kind.to_be_bytes()) {
                            replies.push((REP_INFO, [&kind.to_be_bytes(), info].concat()));
                        }
                    }
                    replies.push((REP_ACK, vec![]));
                    next = if option == OPT_GO { Expect::Request } else { next };
                }
            },
            _ => replies.push((REP_ERR_UNSUP, vec![])),
        }
        for (kind, data) in replies {
            let words = [option, kind, data.len() as u32].map(u32::to_be_bytes);
            self.output.push_back(
                [&OPTION_REPLY_MAGIC.to_be_bytes(), words.as_flattened(), &data].concat(),
            );
        }
        next
    }

    fn request(&mut self, header: Header, data: Vec<u8>) -> Option<Request> {
        self.expect = Expect::Request;
        let Header { flags, command, cookie, offset, len } = header;
        // Zeroes always keep their room, and never take longer than a write.
        let allowed =
            FLAG_FUA | if command == CMD_WRITE_ZEROES { FLAG_NO_HOLE | FLAG_FAST_ZERO } else { 0 };
        let is_outside = offset.checked_add(len.into()).is_none_or(|end| end > self.size);
        let durable = flags & FLAG_FUA != 0;
        let operation = match command {
            _ if flags & !allowed != 0 => Err(EINVAL),
            CMD_FLUSH => Ok(Operation::Flush),
            CMD_WRITE | CMD_WRITE_ZEROES if is_outside => Err(ENOSPC),
            _ if is_outside => Err(EINVAL),
            CMD_READ if len <= MAX_PAYLOAD => Ok(Operation::Read { offset, len }),
            CMD_WRITE => Ok(Operation::Write { offset, data, durable }),
            CMD_TRIM | CMD_WRITE_ZEROES => Ok(Operation::Zero { offset, len, durable }),
            _ => Err(EINVAL),
        };
        let operation = operation.map_err(|error| self.reply_header(cookie, error)).ok()?;
        Some(Request { cookie, operation })
    }

    fn reply_header(&mut self, cookie: u64, error: u32) {
        self.output.push_back(
            [&REPLY_MAGIC.to_be_bytes()[..], &error.to_be_bytes(), &cookie.to_be_bytes()].concat(),
        );
    }

    pub fn reply(&mut self, cookie: u64, outcome: Outcome) {
        self.reply_header(cookie, if outcome.is_ok() { 0 } else { EIO });
        self.output.extend(outcome.unwrap_or_default());
    }
}

/// The name in `NBD_OPT_INFO` or `NBD_OPT_GO`, and the kinds of information that are asked for.
fn split_query(data: &[u8]) -> Option<(&[u8], &[[u8; 2]])> {
    let (len, rest) = data.split_first_chunk()?;
    let (name, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
    let (count, rest) = rest.split_first_chunk()?;
    (rest.len() == 2 * usize::from(u16::from_be_bytes(*count)))
        .then_some((name, rest.as_chunks().0))
}
