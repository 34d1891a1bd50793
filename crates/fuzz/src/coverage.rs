//! What a case has reached, by the counters that LLVM's SanitizerCoverage puts on each edge.

use std::sync::atomic::{AtomicU8, AtomicU64, Ordering};

/// The linker gathers the counters in this section. With this one there, a test that has none links too.
#[used]
#[unsafe(link_section = "__sancov_cntrs")]
static ANCHOR: AtomicU8 = AtomicU8::new(0);

unsafe extern "C" {
    static __start___sancov_cntrs: AtomicU8;
    static __stop___sancov_cntrs: AtomicU8;
}

pub(crate) struct Coverage {
    counters: &'static [AtomicU64],
    /// For each edge, a bit for each order of magnitude that its count has had.
    seen: Vec<[u8; 8]>,
}

impl Coverage {
    pub fn new() -> Self {
        std::hint::black_box(&ANCHOR);
        let (start, stop) = (&raw const __start___sancov_cntrs, &raw const __stop___sancov_cntrs);
        // SAFETY: the symbols bound a writable section of bytes, any eight of which make a word.
        let (_, counters, _) =
            unsafe { std::slice::from_raw_parts(start, stop.addr() - start.addr()).align_to() };
        Self { counters, seen: vec![[0; 8]; counters.len()] }
    }

    /// Whether anything new has been reached since the last call.
    pub fn has_grown(&mut self) -> bool {
        let mut has_grown = false;
        for (word, seen) in self.counters.iter().zip(&mut self.seen) {
            if word.load(Ordering::Relaxed) != 0 {
                for (count, seen) in
                    word.swap(0, Ordering::Relaxed).to_ne_bytes().into_iter().zip(seen)
                {
                    let bit = count.checked_ilog2().map_or(0, |order| 1 << order);
                    has_grown |= *seen & bit != bit;
                    *seen |= bit;
                }
            }
        }
        has_grown
    }

    pub fn edges(&self) -> usize {
        self.seen.as_flattened().iter().filter(|seen| **seen != 0).count()
    }
}
