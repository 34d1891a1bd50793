//! Ways to damage bytes, values and shared memory.

use std::fs::File;
use std::os::unix::fs::FileExt;

use rand::rngs::SmallRng;
use rand::{Rng, RngCore, SeedableRng};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::case::Case;

/// What matters to some parser of text.
const TOKENS: [&str; 16] =
    ["\n", "\r\n", "\0", " ", "\"", "\\", ",", ":", "=", ".", "-", "[", "{", "%", "µ", "\u{1b}[2J"];

/// Damages input. It is also a source of random numbers, and a test should have no other.
pub struct Mutator(Case);

impl RngCore for Mutator {
    fn next_u32(&mut self) -> u32 {
        self.0.draw() as u32
    }

    fn next_u64(&mut self) -> u64 {
        self.0.draw()
    }

    fn fill_bytes(&mut self, bytes: &mut [u8]) {
        SmallRng::seed_from_u64(self.0.draw()).fill_bytes(bytes);
    }
}

impl Mutator {
    pub(crate) fn new(case: Case) -> Self {
        Self(case)
    }

    pub(crate) fn into_case(self) -> Case {
        self.0
    }

    /// One of the items.
    pub fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.below(items.len())]
    }

    /// True once in so many times.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn below(&mut self, end: usize) -> usize {
        self.0.draw() as usize % end
    }

    /// A number that is small, or near the end of some width.
    pub fn number(&mut self) -> u64 {
        let bits = match self.below(4) {
            0 => return self.below(8) as u64,
            1 => self.below(64) + 1,
            _ => *self.pick(&[7, 8, 15, 16, 24, 31, 32, 32, 63, 64, 64]),
        };
        (u64::MAX >> (64 - bits)).wrapping_add_signed(*self.pick(&[0, 0, 0, 1, -1, -7]))
    }

    /// Anywhere, but often in a header.
    fn place(&mut self, len: usize) -> usize {
        let end = *self.pick(&[16, 64, 256, len, len]);
        self.below(end.min(len))
    }

    /// Does one step or more.
    fn repeat(&mut self, mut step: impl FnMut(&mut Self)) {
        step(self);
        while self.below(5) < 2 {
            step(self);
        }
    }

    /// Damages bytes, and keeps their length.
    pub fn overwrite(&mut self, bytes: &mut [u8]) {
        if !bytes.is_empty() {
            self.repeat(|this| this.overwrite_once(bytes));
        }
    }

    fn overwrite_once(&mut self, bytes: &mut [u8]) {
        let (at, width) = (self.place(bytes.len()), 1 << self.below(4));
        let field = if self.one_in(4) { at } else { at / width * width };
        let field = field..bytes.len().min(field + width);
        let len = field.len();
        match self.below(8) {
            0 => bytes[at] ^= 1 << self.below(8),
            1 => bytes[at] = self.random(),
            2 => bytes[at] = bytes[at].wrapping_add_signed(*self.pick(&[1, -1, 2, -4, 8])),
            3 | 4 => bytes[field].copy_from_slice(&self.number().to_le_bytes()[..len]),
            5 => bytes[field].copy_from_slice(&self.number().to_be_bytes()[8 - len..]),
            6 => self.fill_bytes(&mut bytes[field]),
            _ => {
                let from = self.place(bytes.len() - len + 1);
                bytes.copy_within(from..from + len, field.start);
            }
        }
    }

    /// A damaged copy, which may have another length.
    pub fn mutated(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        self.repeat(|this| this.mutate_once(&mut bytes));
        bytes
    }

    fn mutate_once(&mut self, bytes: &mut Vec<u8>) {
        if bytes.is_empty() {
            return bytes.push(self.random());
        }
        let at = self.place(bytes.len());
        let run = at..bytes.len().min(at + (1 << self.below(5)));
        let (range, new) = match self.below(16) {
            0 => (at..bytes.len(), Vec::new()),
            1 => (run, Vec::new()),
            2 => (at..at, bytes[run].repeat(1 << self.below(6))),
            3 => (at..at, self.pick(&TOKENS).as_bytes().into()),
            4 => (bytes.len()..bytes.len(), vec![self.random(); 1 << self.below(13)]),
            // Another number in the place of the next decimal one.
            5 | 6 => {
                let start = at + bytes[at..].iter().position(u8::is_ascii_digit).unwrap_or(0);
                let len = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
                (start..start + len, self.number().to_string().into())
            }
            // Likewise for postcard's, whose last byte is the one without its top bit.
            7..=10 => {
                let start =
                    bytes[..at].iter().rposition(|byte| *byte < 0x80).map_or(0, |it| it + 1);
                let end =
                    bytes[at..].iter().position(|byte| *byte < 0x80).map_or(at, |it| at + it + 1);
                (start..end, postcard::to_stdvec(&self.number()).expect("a vector grows"))
            }
            _ => return self.overwrite_once(bytes),
        };
        bytes.splice(range, new);
    }

    /// A damaged copy of text.
    pub fn text(&mut self, text: &str) -> String {
        String::from_utf8_lossy(&self.mutated(text.as_bytes())).into()
    }

    /// A value's encoding by postcard, damaged.
    pub fn encoding(&mut self, value: &impl Serialize) -> Vec<u8> {
        self.mutated(&postcard::to_stdvec(value).expect("the value can be encoded"))
    }

    /// Damages a value's encoding until that can be decoded, to reach the code behind the decoder.
    pub fn value<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> T {
        loop {
            if let Ok(value) = postcard::from_bytes(&self.encoding(value)) {
                return value;
            }
        }
    }

    /// Damages a part of a mapped file, as another process would. `whole` is the mapping.
    pub fn scribble<W, P: ?Sized>(&mut self, file: &File, whole: &W, part: &P) {
        self.scribble_at(file, offset(whole, part), size_of_val(part));
    }

    /// The same for a large part that is mostly zeroes: it picks a word that is not, in the first `len` bytes.
    pub fn scribble_used<W, P>(&mut self, file: &File, whole: &W, part: &P, len: usize) {
        self.scribble_used_at(file, offset(whole, part), len);
    }

    fn scribble_used_at(&mut self, file: &File, start: u64, len: usize) {
        let bytes = read(file, start, len);
        let words = (0u64..).zip(bytes.as_chunks::<8>().0);
        let used: Vec<_> =
            words.filter(|(_, word)| **word != [0; 8]).map(|(at, _)| 8 * at).collect();
        let at = if used.is_empty() { 0 } else { *self.pick(&used) };
        self.scribble_at(file, start + at, 8);
    }

    fn scribble_at(&mut self, file: &File, start: u64, len: usize) {
        let mut bytes = read(file, start, len);
        match self.below(16) {
            0 => self.fill_bytes(&mut bytes),
            1 => bytes.fill(0xff),
            _ => self.overwrite(&mut bytes),
        }
        file.write_all_at(&bytes, start).expect("write the part");
    }
}

fn offset<W, P: ?Sized>(whole: &W, part: &P) -> u64 {
    (std::ptr::from_ref(part).addr() - std::ptr::from_ref(whole).addr()) as u64
}

fn read(file: &File, start: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, start).expect("read the part");
    bytes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_the_ends_of_numbers_in_each_notation() {
        let finds = |probe: &dyn Fn(&mut Mutator) -> bool| {
            (0..20_000).any(|seed| probe(&mut Mutator::new(Case::new(seed))))
        };
        assert!(finds(&|it| it.value(&(1u8, 300u64, 2u8)) == (1, u64::MAX, 2)));
        assert!(finds(&|it| it.text("a=12,b") == "a=4294967296,b"));
        assert!(finds(&|it| it.mutated(&[1; 8]) == [1, 1, 1, 1, 0x80, 0, 0, 0]));
        assert!(finds(&|it| it.mutated(&[1; 8]).is_empty()));
    }
}
