//! A volume as its clients see it: bytes at any offset, through the cache if there is one.

use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result};

use crate::blocks::{BLOCK, Blocks, LOST, Span, UNIT_BYTES, ZERO, bytes};
use crate::cache::Cache;
use crate::image::Image;
use crate::locks::Locks;
use crate::report::{CacheMode, Status};
use crate::tasks::{give_way, in_parallel};
use crate::volume::open::{self, Plan};
use crate::volume::{Fault, Volume};
use crate::world::{TICK, World};

/// The units of one request that are under way together.
const WIDTH: usize = 16;

/// What a client asks for, within the volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Read {
        offset: u64,
        len: u32,
    },
    Write {
        offset: u64,
        data: Vec<u8>,
        durable: bool,
    },
    /// Both trim and write-zeroes.
    Zero {
        offset: u64,
        len: u32,
        durable: bool,
    },
    Flush,
}

/// What a read gives, in pieces.
pub(crate) type Outcome = Result<Vec<Vec<u8>>, Fault>;

/// A request's part in one unit.
struct Piece {
    span: Span,
    /// Its bytes within the span's blocks.
    within: Range<usize>,
    /// Where they start within the request.
    at: usize,
}

fn pieces(offset: u64, len: usize) -> impl Iterator<Item = Piece> {
    let end = offset + len as u64;
    let units = if len == 0 { 0..0 } else { offset / UNIT_BYTES..end.div_ceil(UNIT_BYTES) };
    units.map(move |unit| {
        let base = unit * UNIT_BYTES;
        let (from, to) =
            ((offset.max(base) - base) as usize, (end - base).min(UNIT_BYTES) as usize);
        let start = from / BLOCK;
        Piece {
            span: Span {
                unit: unit as u32,
                start: start as u8,
                len: (to.div_ceil(BLOCK) - start) as u8,
            },
            within: from - start * BLOCK..to - start * BLOCK,
            at: (base + from as u64 - offset) as usize,
        }
    })
}

pub(crate) struct Export {
    pub volume: Rc<Volume>,
    pub cache: Option<Rc<Cache>>,
    locks: Rc<Locks>,
}

impl Export {
    pub async fn open(
        world: &Rc<World>,
        mut plan: Plan,
        cache: Option<(Image, (CacheMode, u8))>,
    ) -> Result<Rc<Self>> {
        plan.cache = cache.as_ref().map(|(image, _)| image.header().id);
        let (volume, locks) = (open::open(world, &plan).await?, Rc::<Locks>::default());
        // A server that is ready has compared its replicas.
        while volume.pass_gate().await.is_err() {
            let why = volume.stopped().or(plan.maintenance.then(|| "the stores are away".into()));
            why.map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))?;
            world.tasks.sleep(TICK).await;
        }
        let cache = match cache {
            Some((image, terms)) => Some(
                Cache::open(image, volume.clone(), locks.clone(), terms)
                    .await
                    .context("the cache")?,
            ),
            None => None,
        };
        Ok(Rc::new(Self { volume, cache, locks }))
    }

    pub fn status(&self) -> Status {
        Status { cache: self.cache.as_ref().map(|cache| cache.status()), ..self.volume.status() }
    }

    /// Leaves everything durable on the stores, so that any server can go on.
    pub async fn close(&self) -> Result<(), Fault> {
        if let Some(cache) = &self.cache {
            cache.flush()?;
            cache.configure(Some(CacheMode::WriteThrough), None);
            while self.volume.recorded_cache().is_some() {
                self.volume.pass_gate().await?;
                self.volume.world.tasks.sleep(TICK / 10).await;
            }
        }
        self.volume.flush().await
    }

    pub async fn perform(&self, operation: Operation) -> Outcome {
        let durable = match operation {
            Operation::Read { offset, len } => {
                let (mut data, pieces) = (Vec::new(), pieces(offset, len as usize));
                in_parallel(WIDTH, pieces.map(|piece| self.read(piece)), |piece| data.push(piece))
                    .await?;
                return Ok(data);
            }
            Operation::Write { offset, mut data, durable } => {
                let len = data.len();
                let write = |piece: Piece| {
                    let is_all = piece.within.len() == len;
                    let part = if is_all {
                        std::mem::take(&mut data)
                    } else {
                        data[piece.at..][..piece.within.len()].to_vec()
                    };
                    self.write(piece, Some(part))
                };
                in_parallel(WIDTH, pieces(offset, len).map(write), drop).await?;
                durable
            }
            Operation::Zero { offset, len, durable } => {
                let each = pieces(offset, len as usize).map(|piece| self.write(piece, None));
                in_parallel(WIDTH, each, drop).await?;
                durable
            }
            Operation::Flush => true,
        };
        if durable {
            self.volume.flush().await?;
            if let Some(cache) = &self.cache {
                // Writes that arrived together go first, and share the commit.
                give_way().await;
                cache.flush()?;
            }
        }
        Ok(Vec::new())
    }

    /// Reads blocks that the caller has locked, if there is a cache.
    async fn fetch(&self, span: Span) -> Result<Blocks, Fault> {
        match &self.cache {
            Some(cache) => Box::pin(cache.read(span)).await,
            None => self.volume.read(span).await,
        }
    }

    async fn read(&self, Piece { span, within, .. }: Piece) -> Result<Vec<u8>, Fault> {
        let blocks = match &self.cache {
            None => self.fetch(span).await?,
            Some(cache) => match cache.hit(span).await? {
                Some(blocks) => blocks,
                None => {
                    let _lock = self.locks.lock(span).await;
                    self.fetch(span).await?
                }
            },
        };
        let mut data = intact(blocks)?;
        data.truncate(within.end);
        data.drain(..within.start);
        Ok(data)
    }

    /// Writes these bytes, or zeroes. A block that is changed in part is read first.
    async fn write(
        &self,
        Piece { span, within, .. }: Piece,
        data: Option<Vec<u8>>,
    ) -> Result<(), Fault> {
        let _lock = self.locks.lock(span).await;
        let blocks = if within.len() == span.len() * BLOCK {
            data.map_or_else(|| Blocks::without_data(ZERO, span.len()), Blocks::of)
        } else {
            let mut merged = vec![0; span.len() * BLOCK];
            let is_cut =
                |&index: &usize| bytes(index).start < within.start || bytes(index).end > within.end;
            for index in (0..span.len()).filter(is_cut) {
                let old = Box::pin(self.fetch(span.part(index..index + 1))).await?;
                merged[bytes(index)].copy_from_slice(&intact(old)?);
            }
            match data {
                Some(data) => merged[within].copy_from_slice(&data),
                None => merged[within].fill(0),
            }
            Blocks::of(merged)
        };
        match &self.cache {
            Some(cache) => Box::pin(cache.write(span, Rc::new(blocks))).await,
            None => self.volume.write(span, Rc::new(blocks)).await,
        }
    }
}

fn intact(blocks: Blocks) -> Result<Vec<u8>, Fault> {
    if blocks.sums.contains(&LOST) { Err(Fault::Corrupt) } else { Ok(blocks.into_data()) }
}
