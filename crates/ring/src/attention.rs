//! Whether an endpoint needs its doorbell rung.
//!
//! The owner announces each nap, fences and looks at its rings again. A sender publishes, fences and
//! reads the announcement. One of the two sees the other. Senders never write the shared word, so one
//! that dies half-way cannot leave the owner deaf to the others.

use crate::sync::{AtomicU32, Ordering, fence};

/// The low bit is set during a nap; the others number the naps.
const NAPPING: u32 = 1;

/// The shared word in which an endpoint says whether anybody is watching its rings.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Attention(AtomicU32);

impl Attention {
    /// Asks for doorbells from now on. The caller must then look at its rings once more.
    pub fn nap(&self) {
        let next = |word: u32| Some(word.wrapping_add(2) | NAPPING);
        // The update never declines, so there is no error to handle.
        let _ = self.0.fetch_update(Ordering::SeqCst, Ordering::Relaxed, next);
        fence(Ordering::SeqCst);
    }

    /// Suppresses doorbells. Only the progress thread does this, so it knows not to sleep for ever.
    pub fn attend(&self) {
        self.0.fetch_and(!NAPPING, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// For a sender that has just published something: the number of the owner's nap, if it is in one.
    pub fn present_nap(&self) -> Option<u32> {
        fence(Ordering::SeqCst);
        Some(self.0.load(Ordering::Relaxed)).filter(|nap| nap & NAPPING != 0)
    }

    /// Whether the owner is watching its rings, or was a moment ago.
    #[inline]
    pub fn is_attended(&self) -> bool {
        self.0.load(Ordering::Relaxed) & NAPPING == 0
    }
}

/// A sender's memory of the nap that it last interrupted.
#[derive(Debug, Default)]
pub struct Ringer(AtomicU32);

impl Ringer {
    /// Whether to ring after publishing something: true once for each of the owner's naps.
    #[inline]
    pub fn must_ring(&self, attention: &Attention) -> bool {
        fence(Ordering::SeqCst);
        self.sees_nap(attention)
    }

    /// The same without the fence, so it can miss a nap that is just beginning.
    #[inline]
    pub fn sees_nap(&self, attention: &Attention) -> bool {
        let nap = attention.0.load(Ordering::Relaxed);
        nap & NAPPING != 0 && self.0.swap(nap, Ordering::Relaxed) != nap
    }
}

/// What the application did since the progress thread last asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Renewal {
    /// Nothing.
    None,
    /// It polled, and can be left to make progress by itself for a while.
    Polled,
    /// It is about to block.
    Ended,
}

/// How a polling application tells its progress thread to stand back.
#[derive(Debug, Default)]
pub struct Lease(AtomicU32);

impl Lease {
    /// Notes that the application is polling.
    #[inline]
    pub fn renew(&self) {
        if self.0.load(Ordering::Relaxed) != Renewal::Polled as u32 {
            self.0.store(Renewal::Polled as u32, Ordering::Relaxed);
        }
    }

    /// Whether the application has polled since the last [review](Lease::review).
    #[inline]
    pub fn is_renewed(&self) -> bool {
        self.0.load(Ordering::Relaxed) == Renewal::Polled as u32
    }

    /// Ends the lease. The caller then [naps](Attention::nap), and looks at its rings once more.
    pub fn end(&self) {
        self.0.swap(Renewal::Ended as u32, Ordering::SeqCst);
        fence(Ordering::SeqCst);
    }

    /// For the progress thread, once it [attends](Attention::attend): what happened while it slept.
    /// If this misses a concurrent [`Lease::end`], the nap after that takes effect afterwards.
    pub fn review(&self) -> Renewal {
        match self.0.swap(Renewal::None as u32, Ordering::SeqCst) {
            word if word == Renewal::Polled as u32 => Renewal::Polled,
            word if word == Renewal::Ended as u32 => Renewal::Ended,
            _ => Renewal::None,
        }
    }
}
