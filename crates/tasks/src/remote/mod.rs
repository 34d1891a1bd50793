//! Pools in other processes.
//!
//! A caller copies a call's buffers into a region, and sends a [`Request`] that describes them. The server
//! READs the inputs, runs the kernel, WRITEs the outputs and sends its verdict. The caller's own buffers
//! change only after that, so a call whose server is lost can be repeated.

mod courier;
mod server;

use std::ops::Range;

use serde::{Deserialize, Serialize};

pub(crate) use self::courier::Courier;
pub use self::courier::RemotePool;
pub use self::server::Server;
use crate::buffer::Mode;
use crate::limits::{MAX_CALL_BYTES, MAX_NAME, MAX_OPERANDS};

const VERSION: u8 = 1;
/// The most bytes in a request or a verdict.
const MESSAGE: usize = 512;
const ALIGN: usize = 64;

#[derive(Debug, Serialize, Deserialize)]
struct Request<'a> {
    version: u8,
    kernel: &'a str,
    parameter: u64,
    address: u64,
    key: u32,
    count: u8,
    operands: [(u32, Mode); MAX_OPERANDS],
}

type Verdict<'a> = Result<(), &'a str>;

/// Where a call's buffers lie in its region: the inputs, the updated ones, and then the other outputs. So
/// one READ and one WRITE move them all.
struct Layout {
    places: arrayvec::ArrayVec<(Range<usize>, Mode), MAX_OPERANDS>,
    inbound: Range<usize>,
    outbound: Range<usize>,
}

impl Layout {
    fn of(operands: impl Iterator<Item = (usize, Mode)>) -> Result<Self, String> {
        let mut places: arrayvec::ArrayVec<_, MAX_OPERANDS> =
            operands.map(|(len, mode)| (0..len, mode)).collect();
        let bytes = places.iter().fold(0usize, |sum, (place, _)| sum.saturating_add(place.len()));
        if bytes > MAX_CALL_BYTES {
            return Err(format!(
                "its buffers hold {bytes} bytes, and a remote call at most {MAX_CALL_BYTES}"
            ));
        }
        let mut end = 0;
        let [updated, written, all] = [Mode::Read, Mode::Update, Mode::Write].map(|section| {
            for (place, _) in places.iter_mut().filter(|(_, mode)| *mode == section) {
                *place = end..end + place.len();
                end = place.end.next_multiple_of(ALIGN);
            }
            end
        });
        Ok(Self { places, inbound: 0..written, outbound: updated..all })
    }

    fn len(&self) -> usize {
        self.outbound.end
    }
}

impl<'a> Request<'a> {
    fn parse(bytes: &'a [u8]) -> Result<(Self, Layout), String> {
        if bytes.first() != Some(&VERSION) {
            return Err(format!(
                "the server speaks version {VERSION} of the protocol, and its caller another"
            ));
        }
        let malformed = || "the request is malformed".to_owned();
        let request: Self = postcard::from_bytes(bytes).map_err(|_| malformed())?;
        let operands = request.operands.get(..request.count.into());
        let operands =
            operands.filter(|_| request.kernel.len() <= MAX_NAME).ok_or_else(malformed)?;
        let layout = Layout::of(operands.iter().map(|(len, mode)| (*len as usize, *mode)))?;
        Ok((request, layout))
    }
}

#[cfg(test)]
mod tests {
    use cordage_fuzz::fuzz;

    use super::*;

    #[test]
    fn fuzz_a_request_is_refused_or_has_a_sound_layout() {
        let mut operands = [(0, Mode::Read); MAX_OPERANDS];
        operands[..3].copy_from_slice(&[
            (70, Mode::Write),
            (1 << 20, Mode::Read),
            (3, Mode::Update),
        ]);
        let request = Request {
            version: VERSION,
            kernel: "fft",
            parameter: 9,
            address: 1,
            key: 2,
            count: 3,
            operands,
        };
        fuzz(10_000, |mutator| {
            let bytes = mutator.encoding(&request);
            let Ok((_, layout)) = Request::parse(&bytes) else { return false };
            let mut places = layout.places.clone();
            places.sort_by_key(|(place, _)| (place.start, place.end));
            assert!(places.windows(2).all(|two| two[0].0.end <= two[1].0.start));
            assert!(
                places
                    .iter()
                    .all(|(place, _)| place.start % ALIGN == 0 && place.end <= layout.len())
            );
            assert!(layout.len() <= MAX_CALL_BYTES + MAX_OPERANDS * ALIGN);
            true
        });
    }

    #[test]
    fn fuzz_a_verdict_is_refused_or_read() {
        fuzz(2000, |mutator| {
            let bytes = mutator.encoding(&Verdict::Err("no such kernel"));
            postcard::from_bytes::<Verdict<'_>>(&bytes).is_ok()
        });
    }
}
