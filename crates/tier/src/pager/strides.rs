//! Guesses which cold pages are needed next, from faults that are evenly spaced.

use crate::{BATCH_PAGES, PAGE};

/// Faults further apart than this are not of one stream.
const REACH: u64 = 1024 * PAGE;
const STREAMS: usize = 8;

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The last page that it needed or was given.
    last: u64,
    stride: i64,
    /// How many it was given ahead.
    window: usize,
}

/// The latest first.
#[derive(Default)]
pub struct Strides([Stream; STREAMS]);

impl Strides {
    /// Notes a fault, and returns the pages to read ahead: none until the third in a row, and then
    /// twice as many each time.
    pub fn follow(&mut self, page: u64) -> impl Iterator<Item = u64> + use<> {
        let goes_on =
            |it: &Stream| it.stride != 0 && it.last.wrapping_add_signed(it.stride) == page;
        let is_near = |it: &Stream| it.window == 0 && it.last.abs_diff(page) <= REACH;
        let (index, stride, window) =
            match (self.0.iter().position(goes_on), self.0.iter().position(is_near)) {
                (Some(at), _) => {
                    (at, self.0[at].stride, (2 * self.0[at].window).clamp(4, BATCH_PAGES))
                }
                (None, Some(at)) => (at, page.wrapping_sub(self.0[at].last) as i64, 0),
                (None, None) => (STREAMS - 1, 0, 0),
            };
        let ahead = move |steps: usize| page.wrapping_add_signed(stride * steps as i64);
        self.0[..=index].rotate_right(1);
        self.0[0] = Stream { last: ahead(window), stride, window };
        (1..=window).map(ahead)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interleaved_streams_are_followed_and_scattered_faults_are_not() {
        let (mut strides, mut given, mut faults) = (Strides::default(), Vec::new(), 0);
        for page in (0..1000).flat_map(|step| [(1 << 20) + 3 * step, (1 << 30) - step]) {
            if !given.contains(&(page * PAGE)) {
                given.extend(strides.follow(page * PAGE));
                faults += 1;
            }
        }
        assert!(faults < 50 && given.len() < 2100, "{faults} {}", given.len());
        assert!((1..100).all(|step| strides.follow(step * step * PAGE).next().is_none()));
    }
}
