//! A byte stream over a reliable queue pair, which never overflows either of its queues.
//!
//! Each message with bytes takes a credit, which comes back when the other end has read it. Credits ride on
//! a message's immediate value. An empty message carries nothing else, takes no credit, and is sent only for
//! half a window. So at most two can be waiting, and there are two more receives for them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};

pub(super) const BUFFER: usize = 16 << 10;
pub(super) const WINDOW: usize = 32;
const EMPTIES: usize = 2;
pub(super) const SENDS: usize = WINDOW + EMPTIES;
pub(super) const RECEIVES: usize = WINDOW + EMPTIES;

pub(super) enum Done {
    Sent { was_empty: bool },
    Received { buffer: usize, len: usize, credits: u32 },
}

/// A connected queue pair, with [`WINDOW`] buffers to send from and [`RECEIVES`] to receive into.
pub(super) trait Queues {
    fn send(&mut self, buffer: usize, bytes: &[u8], credits: u32) -> io::Result<()>;

    fn post_receive(&mut self, buffer: usize) -> io::Result<()>;

    fn copy_out(&self, buffer: usize, offset: usize, into: &mut [u8]);

    fn poll(&mut self) -> io::Result<Option<Done>>;
}

pub(super) struct Window<Q> {
    pub(super) queues: Q,
    credits: usize,
    /// The credits that the other end has yet to be given.
    owed: usize,
    next_buffer: usize,
    /// Sends that have not completed: with bytes, and without.
    sending: usize,
    empties: usize,
    /// Buffers, each with the part that has not been read.
    arrived: VecDeque<(usize, std::ops::Range<usize>)>,
}

impl<Q: Queues> Window<Q> {
    /// The end that connects last starts. The other has no credit until it has heard from it.
    pub(super) fn new(mut queues: Q, starts: bool) -> io::Result<Self> {
        (0..RECEIVES).try_for_each(|buffer| queues.post_receive(buffer))?;
        let (credits, arrived) =
            (if starts { WINDOW } else { 0 }, VecDeque::with_capacity(RECEIVES));
        Ok(Self { queues, credits, owed: credits, next_buffer: 0, sending: 0, empties: 0, arrived })
    }

    /// Takes the completions that there are.
    pub(super) fn advance(&mut self) -> io::Result<()> {
        while let Some(done) = self.queues.poll()? {
            match done {
                Done::Sent { was_empty: true } => self.empties -= 1,
                Done::Sent { was_empty: false } => self.sending -= 1,
                Done::Received { buffer, len, credits } => {
                    self.credits = self.credits.saturating_add(credits as usize);
                    if self.credits > WINDOW || len > BUFFER || len == 0 && credits == 0 {
                        return Err(io::Error::new(
                            ErrorKind::InvalidData,
                            "it does not keep to its credits",
                        ));
                    }
                    match len {
                        0 => self.queues.post_receive(buffer)?,
                        _ => self.arrived.push_back((buffer, 0..len)),
                    }
                }
            }
        }
        self.repay()
    }

    fn repay(&mut self) -> io::Result<()> {
        if self.owed >= WINDOW / 2 && self.empties < EMPTIES {
            self.queues.send(0, &[], std::mem::take(&mut self.owed) as u32)?;
            self.empties += 1;
        }
        Ok(())
    }

    pub(super) fn can_write(&self) -> bool {
        self.credits > 0 && self.sending < WINDOW
    }

    pub(super) fn can_read(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// Whether the other end's device has everything that was written.
    pub(super) fn is_delivered(&self) -> bool {
        self.sending == 0
    }

    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut written = 0;
        for part in bytes.chunks(BUFFER) {
            if !self.can_write() {
                break;
            }
            // Sends complete in order, so the buffers are used in turn.
            self.queues.send(self.next_buffer, part, std::mem::take(&mut self.owed) as u32)?;
            self.next_buffer = (self.next_buffer + 1) % WINDOW;
            (self.credits, self.sending, written) =
                (self.credits - 1, self.sending + 1, written + part.len());
        }
        Ok(written)
    }

    /// Returns how many bytes it has read, even if the queue pair has failed meanwhile.
    pub(super) fn read(&mut self, into: &mut [u8]) -> (usize, io::Result<()>) {
        let (mut read, mut result) = (0, Ok(()));
        while let Some((buffer, unread)) = self.arrived.front_mut().filter(|_| read < into.len()) {
            let len = unread.len().min(into.len() - read);
            self.queues.copy_out(*buffer, unread.start, &mut into[read..][..len]);
            (unread.start, read) = (unread.start + len, read + len);
            if unread.start == unread.end {
                result = result.and(self.queues.post_receive(*buffer));
                self.owed += 1;
                self.arrived.pop_front();
            }
        }
        (read, result.and_then(|()| self.repay()))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::SmallRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// A queue pair that checks its limits, and moves a message only when it is told to.
    #[derive(Default)]
    struct Model {
        send_buffers: [Vec<u8>; WINDOW],
        /// A buffer, or none for an empty message, and the credits.
        posted: VecDeque<(Option<usize>, u32)>,
        unpolled_sends: usize,
        receives: VecDeque<usize>,
        received: std::collections::HashMap<usize, Vec<u8>>,
        /// Acknowledgements that are on their way back.
        acknowledged: VecDeque<bool>,
        done: VecDeque<Done>,
    }

    impl Queues for Model {
        fn send(&mut self, buffer: usize, bytes: &[u8], credits: u32) -> io::Result<()> {
            self.unpolled_sends += 1;
            assert!(self.unpolled_sends <= SENDS, "the send queue has overflowed");
            let buffer = (!bytes.is_empty()).then_some(buffer);
            buffer.inspect(|buffer| self.send_buffers[*buffer] = bytes.into());
            self.posted.push_back((buffer, credits));
            Ok(())
        }

        fn post_receive(&mut self, buffer: usize) -> io::Result<()> {
            assert!(!self.receives.contains(&buffer));
            self.receives.push_back(buffer);
            Ok(())
        }

        fn copy_out(&self, buffer: usize, offset: usize, into: &mut [u8]) {
            into.copy_from_slice(&self.received[&buffer][offset..][..into.len()]);
        }

        fn poll(&mut self) -> io::Result<Option<Done>> {
            let done = self.done.pop_front();
            self.unpolled_sends -= usize::from(matches!(done, Some(Done::Sent { .. })));
            Ok(done)
        }
    }

    fn deliver(from: &mut Model, to: &mut Model) {
        let Some((source, credits)) = from.posted.pop_front() else { return };
        let bytes = source.map(|source| from.send_buffers[source].clone()).unwrap_or_default();
        let buffer = to.receives.pop_front().expect("a receive is ready");
        to.done.push_back(Done::Received { buffer, len: bytes.len(), credits });
        to.received.insert(buffer, bytes);
        from.acknowledged.push_back(source.is_none());
    }

    #[test]
    fn no_schedule_overflows_a_queue_or_stalls_or_changes_a_byte() {
        let text: Vec<u8> =
            (0..150_000u32).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect();
        for seed in 0..40 {
            let mut random = SmallRng::seed_from_u64(seed);
            let mut ends = [true, false].map(|starts| {
                (Window::new(Model::default(), starts).unwrap(), 0, Vec::<u8>::new())
            });
            // Each step has its own likelihood, so that in some runs one of them starves.
            let odds: [f64; 10] =
                std::array::from_fn(|_| [0.02, 0.3, 1.0][random.random_range(0..3)]);
            let mut steps = 0..2_000_000;
            while ends.iter().any(|(_, _, read)| read.len() < text.len()) {
                assert!(steps.next().is_some(), "seed {seed} has stalled");
                let step = random.random_range(0..10);
                if !random.random_bool(odds[step]) {
                    continue;
                }
                let [(end, written, read), (other, ..)] =
                    ends.get_disjoint_mut([step % 2, 1 - step % 2]).unwrap();
                let len =
                    if random.random_ratio(1, 100) { 40_000 } else { random.random_range(1..300) };
                match step / 2 {
                    0 => {
                        *written +=
                            end.write(&text[*written..text.len().min(*written + len)]).unwrap()
                    }
                    1 => {
                        let mut into = vec![0; len];
                        let (len, result) = end.read(&mut into);
                        read.extend(result.map(|()| &into[..len]).unwrap());
                    }
                    2 => end.advance().unwrap(),
                    3 => deliver(&mut end.queues, &mut other.queues),
                    _ => end.queues.done.extend(
                        end.queues
                            .acknowledged
                            .pop_front()
                            .map(|was_empty| Done::Sent { was_empty }),
                    ),
                }
            }
            assert!(ends.iter().all(|(_, _, read)| *read == text), "seed {seed}");
        }
    }

    #[test]
    fn fuzz_no_credits_overflow_a_queue() {
        cordage_fuzz::fuzz(500, |mutator| {
            let mut end = Window::new(Model::default(), true).unwrap();
            (0..8).all(|_| {
                end.write(&[1; 3 * BUFFER]).unwrap();
                let sound = (100u16, 3u32);
                let (len, credits) = if mutator.one_in(4) { mutator.value(&sound) } else { sound };
                let (buffer, len) = (end.queues.receives.pop_front().unwrap(), usize::from(len));
                end.queues.received.insert(buffer, vec![0; len.min(BUFFER)]);
                end.queues.done.push_back(Done::Received { buffer, len, credits });
                end.advance().is_ok() && end.read(&mut [0; BUFFER]).0 == len
            })
        });
    }
}
