//! Reads, writes and flushes. Each is tried again, whenever the gate opens, until it succeeds.

use std::rc::Rc;

use super::{Contact, Fault, Standing, Volume};
use crate::blocks::{BLOCK, Blocks, LOST, Span, Sum};
use crate::protocol::Request;
use crate::world::End;

/// The most blocks that may be unflushed: 4 GiB.
const MAX_UNFLUSHED: usize = 1 << 20;
/// Reads stay with one replica, whose store can then answer many at a time, until it is this far behind.
const READ_QUEUE: usize = 32;

impl Volume {
    /// Stripes prefer different stores.
    fn reader(&self, unit: u32) -> Contact {
        let mut readers = self.readers(unit);
        let turn = self.shape.stripe_of(unit) as usize % readers.len();
        readers.rotate_left(turn);
        let least_busy = readers.into_iter().min_by_key(|one| one.link.outstanding() / READ_QUEUE);
        least_busy.expect("the gate is open")
    }

    /// Sends a request about some blocks to one of their replicas.
    async fn ask<T, F: Future<Output = Result<T, End>>>(
        &self,
        span: Span,
        call: impl Fn(&Contact, Span) -> F,
    ) -> Result<T, Fault> {
        loop {
            self.pass_gate().await?;
            let reader = self.reader(span.unit);
            match call(&reader, self.locate(&reader, span)).await {
                Ok(answer) => return Ok(answer),
                Err(_) => self.note_losses(),
            }
        }
    }

    /// Blocks as one replica has them, unchecked.
    pub(super) async fn fetch(&self, span: Span) -> Result<Blocks, Fault> {
        self.ask(span, |reader, span| reader.link.read(span)).await
    }

    pub async fn sums(&self, span: Span) -> Result<Vec<Sum>, Fault> {
        self.ask(span, |reader, span| reader.link.sums(Request::Sums(span), span.len())).await
    }

    /// Checked blocks. Those that no replica has intact are [`LOST`].
    pub async fn read(&self, span: Span) -> Result<Blocks, Fault> {
        let blocks = self.fetch(span).await?;
        if blocks.are_sound() {
            return Ok(blocks);
        }
        Box::pin(async {
            let _lock = self.locks.lock(span).await;
            let blocks = self.repair(span).await?;
            if let Some(lost) = blocks.sums.iter().position(|&sum| sum == LOST) {
                let offset = u64::from(span.blocks().start + lost as u32) * BLOCK as u64;
                self.world.log(format!("no replica has the block at byte {offset} intact"));
            }
            Ok(blocks)
        })
        .await
    }

    /// Sends a request to the members that take writes, and says whether each current one has done it.
    /// One that is still being copied to is dropped if it fails, and holds nothing up.
    async fn tell(&self, stripes: u16, request: impl Fn(&Contact) -> Request) -> bool {
        let writers = self.contacts(|peer| {
            peer.stripes & stripes != 0 && peer.standing.get() >= Standing::Copying
        });
        let call = |one: &Contact| (one.peer.standing.get(), one.link.order(request(one)));
        let mut done = true;
        for (standing, call) in writers.iter().map(call).collect::<Vec<_>>() {
            if call.await.is_err() {
                self.note_losses();
                done &= standing != Standing::Current;
            }
        }
        done
    }

    pub async fn write(&self, span: Span, blocks: Rc<Blocks>) -> Result<(), Fault> {
        if self.unflushed.borrow().fresh.len() >= MAX_UNFLUSHED {
            Box::pin(self.flush()).await?;
        }
        let _lock = self.locks.lock(span).await;
        let sums = || span.blocks().zip(blocks.sums.iter().copied());
        loop {
            self.pass_gate().await?;
            let request =
                |writer: &Contact| Request::Write(self.locate(writer, span), blocks.clone());
            if self.tell(1 << self.shape.stripe_of(span.unit), request).await {
                break;
            }
            self.unflushed.borrow_mut().doubtful.extend(sums());
        }
        let mut unflushed = self.unflushed.borrow_mut();
        if unflushed.fresh.is_empty() {
            unflushed.since = self.world.tasks.now();
        }
        unflushed.fresh.extend(sums());
        unflushed.written += 1;
        Ok(())
    }

    /// Makes every acknowledged write durable on every current member. Callers share rounds.
    pub async fn flush(&self) -> Result<(), Fault> {
        let wanted = self.unflushed.borrow().written;
        let is_done = || self.unflushed.borrow().durable >= wanted;
        loop {
            self.flushes.until(|| is_done() || !self.unflushed.borrow().in_flush).await;
            if is_done() {
                return Ok(());
            }
            self.unflushed.borrow_mut().in_flush = true;
            let outcome = self.flush_round().await;
            self.unflushed.borrow_mut().in_flush = false;
            self.flushes.raise();
            outcome?;
        }
    }

    async fn flush_round(&self) -> Result<(), Fault> {
        self.pass_gate().await?;
        let covered = {
            let unflushed = &mut *self.unflushed.borrow_mut();
            unflushed.flushing.extend(std::mem::take(&mut unflushed.fresh));
            unflushed.written
        };
        let stamp = self.next_epoch();
        if self.tell(u16::MAX, |_| Request::Flush(stamp)).await {
            let mut unflushed = self.unflushed.borrow_mut();
            (unflushed.flushing, unflushed.durable) = (Default::default(), covered);
            self.flushed.set(stamp);
        }
        Ok(())
    }
}
