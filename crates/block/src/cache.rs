//! A server's local cache. Each block of its image is a line, whose tag names a block of the volume.
//!
//! A clean line is believed after a restart only if the stores have the same checksum, so nothing has to
//! be ordered to keep clean lines right. A dirty line is believed only while the volume's record names
//! this cache, and the record does so before the first line becomes dirty.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};

use crate::blocks::{BLOCK, Blocks, LOST, Span, UNIT, ZERO, has_data, runs};
use crate::image::{Image, Place};
use crate::locks::Locks;
use crate::report::{CacheMode, CacheStatus};
use crate::tasks::{Signal, in_parallel};
use crate::volume::{Fault, Volume};
use crate::world::TICK;

/// In a tag. The rest is the block's number plus one, and zero is an empty line.
const DIRTY: u32 = 1 << 31;
/// The blocks that are written back for each flush of the stores.
const BATCH: usize = 4096;

/// Which lines hold what. All of it follows from the image's tags.
struct Lines {
    image: Image,
    of_block: HashMap<u32, u32>,
    empty: Vec<u32>,
    /// The dirty blocks, and those of them that have not changed since they were written back.
    dirty: BTreeSet<u32>,
    written_back: BTreeSet<u32>,
    /// For the clock that picks a line to evict.
    used: Vec<bool>,
    hand: usize,
    /// Whether a dirty line has been written since the last commit.
    uncommitted: bool,
}

impl Lines {
    fn place(&self, line: u32) -> Place {
        self.image.places(0, Span::of_block(line))[0]
    }

    /// A block, if the cache has it. A corrupt one is [`LOST`] if it is dirty, and is otherwise not had.
    fn get(&mut self, block: u32) -> Option<Blocks> {
        let line = *self.of_block.get(&block)?;
        self.used[line as usize] = true;
        let found = self.image.read(0, Span::of_block(line));
        let lost = || self.dirty.contains(&block).then(|| Blocks::without_data(LOST, 1));
        if found.is_sound(0) { Some(found) } else { lost() }
    }

    /// Keeps one block, and says whether there was a line for it.
    fn put(&mut self, block: u32, contents: &Blocks, dirty: bool) -> io::Result<bool> {
        let Some(line) = self.of_block.get(&block).copied().or_else(|| self.vacate()) else {
            return Ok(false);
        };
        let tag = (block + 1) | if dirty { DIRTY } else { 0 };
        self.image.write(0, Span::of_block(line), contents, tag)?;
        self.of_block.insert(block, line);
        if dirty {
            self.dirty.insert(block);
            self.written_back.remove(&block);
            self.uncommitted = true;
        }
        Ok(true)
    }

    fn vacate(&mut self) -> Option<u32> {
        if !self.empty.is_empty() || self.dirty.len() == self.used.len() {
            return self.empty.pop();
        }
        loop {
            self.hand = (self.hand + 1) % self.used.len();
            let tag = self.place(self.hand as u32).tag;
            if tag & DIRTY == 0 && !std::mem::take(&mut self.used[self.hand]) {
                return self.of_block.remove(&(tag - 1));
            }
        }
    }

    fn clear(&mut self, line: u32) -> io::Result<()> {
        self.empty.push(line);
        self.image.write(0, Span::of_block(line), &Blocks::without_data(ZERO, 1), 0)
    }

    fn forget(&mut self, block: u32) -> io::Result<()> {
        self.of_block.remove(&block).map_or(Ok(()), |line| self.clear(line))
    }

    fn commit(&mut self) -> io::Result<()> {
        self.uncommitted = false;
        self.image.commit(None)
    }

    /// Marks as clean what the stores now have. That is durable before any write can bypass the lines.
    fn mark_clean(&mut self) -> io::Result<()> {
        for block in std::mem::take(&mut self.written_back) {
            self.image.retag(0, Span::of_block(self.of_block[&block]), block + 1)?;
            self.dirty.remove(&block);
        }
        self.commit()
    }
}

pub(crate) struct Cache {
    volume: Rc<Volume>,
    /// The export's. Whoever changes a line, or fills it from the stores, has its block locked.
    locks: Rc<Locks>,
    lines: RefCell<Lines>,
    mode: Cell<CacheMode>,
    threshold: Cell<u8>,
    /// Whether new writes may stay here: the mode is write-back, and the record says so.
    absorbing: Cell<bool>,
    work: Signal,
    /// The block at which writing back goes on.
    swept: Cell<u32>,
    hits: Cell<u64>,
    misses: Cell<u64>,
}

impl Cache {
    pub async fn open(
        mut image: Image,
        volume: Rc<Volume>,
        locks: Rc<Locks>,
        (mode, threshold): (CacheMode, u8),
    ) -> Result<Rc<Self>> {
        let is_needed = volume.recorded_cache() == Some(image.header().id);
        if image.replicas().is_empty() {
            ensure!(!is_needed, "it has lost its contents");
            image.add("", volume.record(), image.capacity())?;
        }
        ensure!(
            image.replicas()[0].record.id == volume.id(),
            "it belongs to another volume of this name"
        );
        let count = image.capacity() * UNIT as u32;
        let mut lines = Lines {
            image,
            of_block: HashMap::new(),
            empty: Vec::new(),
            dirty: BTreeSet::new(),
            written_back: BTreeSet::new(),
            used: vec![false; count as usize],
            hand: 0,
            uncommitted: false,
        };
        let (mut clean, mut abandoned) = (BTreeMap::<u32, Vec<(u32, u32)>>::new(), 0);
        for line in (0..count).rev() {
            let Place { sum, tag, .. } = lines.place(line);
            ensure!(
                !is_needed || tag != 0 || sum != LOST,
                "its table is damaged, so it is not known which writes the stores lack; \
                 remove it, and give those writes up with --abandon-cache"
            );
            match (tag & !DIRTY).checked_sub(1) {
                None => lines.empty.push(line),
                Some(block) if tag & DIRTY == 0 => {
                    clean.entry(Span::of_block(block).unit).or_default().push((block, line));
                }
                Some(block) if is_needed => {
                    lines.of_block.insert(block, line);
                    lines.dirty.insert(block);
                }
                Some(_) => {
                    lines.clear(line)?;
                    abandoned += 1;
                }
            }
        }
        if abandoned > 0 {
            volume
                .world
                .log(format!("the cache drops {abandoned} dirty blocks, which were abandoned"));
        }
        let mut stale = Vec::new();
        let ask =
            async |(unit, held)| volume.sums(Span::whole(unit)).await.map(|sums| (held, sums));
        let compare = |(held, sums): (Vec<(u32, u32)>, Vec<_>)| {
            for (block, line) in held {
                let is_right = lines.place(line).sum == sums[block as usize % UNIT];
                if !is_right || *lines.of_block.entry(block).or_insert(line) != line {
                    stale.push(line);
                }
            }
        };
        in_parallel(64, clean.into_iter().map(ask), compare)
            .await
            .ok()
            .context("the stores are away")?;
        stale.into_iter().try_for_each(|line| lines.clear(line))?;
        lines.commit()?;
        let cache = Rc::new(Self {
            volume,
            locks,
            lines: lines.into(),
            mode: mode.into(),
            threshold: threshold.into(),
            absorbing: false.into(),
            work: Signal::default(),
            swept: 0.into(),
            hits: 0.into(),
            misses: 0.into(),
        });
        if mode == CacheMode::WriteBack {
            cache.step().await.ok().context("the stores are away")?;
        }
        cache.volume.world.tasks.spawn(cache.clone().tend());
        Ok(cache)
    }

    /// A cache that cannot be written can no longer be kept right, so the server stops.
    fn change<T>(&self, change: impl FnOnce(&mut Lines) -> io::Result<T>) -> Result<T, Fault> {
        if self.volume.stopped().is_some() {
            return Err(Fault::Unavailable);
        }
        change(&mut self.lines.borrow_mut()).map_err(|error| {
            self.volume.stop(format!("cannot write the cache: {error}"));
            Fault::Unavailable
        })
    }

    /// The blocks, and which of them are missing.
    fn look_up(&self, span: Span) -> (Blocks, Vec<bool>) {
        let (mut lines, bypassed) =
            (self.lines.borrow_mut(), self.mode.get() == CacheMode::PassThrough);
        let (mut blocks, mut missing) =
            (Blocks::without_data(LOST, span.len()), vec![false; span.len()]);
        for (index, block) in span.blocks().enumerate() {
            match (!bypassed || lines.dirty.contains(&block)).then(|| lines.get(block)).flatten() {
                Some(found) if span.len() == 1 => blocks = found,
                Some(found) => blocks.set(index, found.sums[0], found.block(0)),
                None => missing[index] = true,
            }
        }
        (blocks, missing)
    }

    /// The blocks, if it has them all. This needs no lock.
    pub async fn hit(&self, span: Span) -> Result<Option<Blocks>, Fault> {
        // A server that has lost its stores may have been fenced.
        self.volume.pass_gate().await?;
        if !span.blocks().all(|block| self.lines.borrow().of_block.contains_key(&block)) {
            return Ok(None);
        }
        let (blocks, missing) = self.look_up(span);
        let whole = !missing.contains(&true);
        Ok(whole.then_some(blocks).inspect(|_| self.hits.update(|hits| hits + u64::from(span.len))))
    }

    /// Reads locked blocks.
    pub async fn read(&self, span: Span) -> Result<Blocks, Fault> {
        self.volume.pass_gate().await?;
        let (mut blocks, missing) = self.look_up(span);
        let misses = missing.iter().filter(|&&missing| missing).count() as u64;
        self.hits.update(|hits| hits + u64::from(span.len) - misses);
        self.misses.update(|before| before + misses);
        if misses > 0 {
            let fetched = self.volume.read(span).await?;
            for (index, block) in span.blocks().enumerate().filter(|(index, _)| missing[*index]) {
                blocks.set(index, fetched.sums[index], fetched.block(index));
                if self.mode.get() != CacheMode::PassThrough && fetched.sums[index] != LOST {
                    self.change(|lines| lines.put(block, &fetched.part(index..index + 1), false))?;
                }
            }
        }
        Ok(blocks)
    }

    /// Writes locked blocks.
    pub async fn write(&self, span: Span, blocks: Rc<Blocks>) -> Result<(), Fault> {
        self.volume.pass_gate().await?;
        // A trim would only fill the cache with zeroes.
        let is_worth_keeping = blocks.sums.iter().any(|&sum| has_data(sum));
        let each = || {
            span.blocks().enumerate().map(|(index, block)| (block, blocks.part(index..index + 1)))
        };
        if self.absorbing.get() && is_worth_keeping {
            let put = |lines: &mut Lines| {
                each()
                    .try_fold(true, |fits, (block, one)| Ok(fits && lines.put(block, &one, true)?))
            };
            let fits = self.change(put)?;
            self.work.raise();
            if fits {
                return Ok(());
            }
        }
        let written = self.volume.write(span, blocks.clone()).await;
        let keep = written.is_ok() && is_worth_keeping && self.mode.get() != CacheMode::PassThrough;
        self.change(|lines| {
            each().try_for_each(|(block, one)| match lines.dirty.contains(&block) {
                false if !keep => lines.forget(block),
                dirty => lines.put(block, &one, dirty).map(drop),
            })
        })?;
        written
    }

    pub fn flush(&self) -> Result<(), Fault> {
        self.change(|lines| if lines.uncommitted { lines.commit() } else { Ok(()) })
    }

    pub fn configure(&self, mode: Option<CacheMode>, threshold: Option<u8>) {
        self.mode.set(mode.unwrap_or(self.mode.get()));
        self.threshold.set(threshold.unwrap_or(self.threshold.get()).min(100));
        self.absorbing.set(self.absorbing.get() && self.mode.get() == CacheMode::WriteBack);
        self.work.raise();
    }

    /// How many dirty blocks are too many.
    fn excess(&self) -> usize {
        let lines = self.lines.borrow();
        let allowed = lines.used.len() * usize::from(self.threshold.get()) / 100;
        let allowed = if self.absorbing.get() { allowed.min(lines.used.len() - 1) } else { 0 };
        // Going a little below the threshold lets one flush serve many blocks.
        if lines.dirty.len() > allowed { lines.dirty.len() - allowed + allowed / 8 } else { 0 }
    }

    fn has_work(&self) -> bool {
        match self.mode.get() {
            CacheMode::WriteBack => !self.absorbing.get() || self.excess() > 0,
            _ => self.volume.wanted_cache().is_some(),
        }
    }

    async fn tend(self: Rc<Self>) {
        while self.volume.stopped().is_none() {
            self.work.until(|| self.has_work()).await;
            if self.step().await.is_err() {
                self.volume.world.tasks.sleep(TICK).await;
            }
        }
    }

    async fn step(&self) -> Result<(), Fault> {
        let is_write_back = || self.mode.get() == CacheMode::WriteBack;
        if is_write_back() && !self.absorbing.get() {
            let id = self.lines.borrow().image.header().id;
            self.volume.set_cache(Some(id)).await?;
            self.absorbing.set(is_write_back());
            Ok(())
        } else if self.excess() > 0 {
            self.write_back().await
        } else {
            self.volume.set_cache(None).await
        }
    }

    async fn write_back(&self) -> Result<(), Fault> {
        let count = self.excess().min(BATCH);
        let batch: Vec<u32> = {
            // It sweeps round the volume, so that no block waits for ever.
            let (dirty, from) = (&self.lines.borrow().dirty, self.swept.get());
            dirty.range(from..).chain(dirty.range(..from)).take(count).copied().collect()
        };
        self.swept.set(batch[batch.len() - 1] + 1);
        let follows = |index: usize| {
            batch[index] == batch[index - 1] + 1 && !batch[index].is_multiple_of(UNIT as u32)
        };
        let send = async |span: Span| {
            let _lock = self.locks.lock(span).await;
            let mut blocks = Blocks::without_data(LOST, span.len());
            for (index, block) in span.blocks().enumerate() {
                let found =
                    self.lines.borrow_mut().get(block).expect("only this task cleans lines");
                blocks.set(index, found.sums[0], found.block(0));
            }
            self.volume.write(span, Rc::new(blocks)).await?;
            self.lines.borrow_mut().written_back.extend(span.blocks());
            Ok(())
        };
        let spans = runs(batch.len(), |_| true, follows);
        let spans =
            spans.map(|run| Span { len: run.len() as u8, ..Span::of_block(batch[run.start]) });
        in_parallel(32, spans.map(send), drop).await?;
        self.volume.flush().await?;
        self.change(Lines::mark_clean)
    }

    pub fn status(&self) -> CacheStatus {
        let (lines, bytes) = (self.lines.borrow(), |blocks: usize| (blocks * BLOCK) as u64);
        CacheStatus {
            mode: self.mode.get(),
            dirty_threshold: self.threshold.get(),
            size_bytes: bytes(lines.used.len()),
            used_bytes: bytes(lines.of_block.len()),
            dirty_bytes: bytes(lines.dirty.len()),
            hits: self.hits.get(),
            misses: self.misses.get(),
        }
    }
}
