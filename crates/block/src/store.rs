//! A store: it answers servers' requests from an image. It knows nothing of other stores.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use xxhash_rust::xxh3::xxh3_64;

use crate::blocks::{Blocks, LOST, Span, UNIT};
use crate::image::Image;
use crate::protocol::{Holding, MAX_DIGESTS, Reply, Request, Survey};
use crate::record::{Record, Term};

/// The refusal to make a volume twice.
pub(crate) const EXISTS: &str = "it has such a volume already";

/// The store's side of one link.
pub(crate) struct Session {
    number: u64,
    tenant: String,
    claim: Option<(u64, Term)>,
    /// Once a request has failed, those behind it must not be carried out.
    ended: bool,
}

/// Neighbouring writes, which are done together, and the request that ended them.
pub(crate) struct Group {
    writes: Vec<(Span, Rc<Blocks>)>,
    last: Option<Request>,
}

impl Group {
    /// Takes requests for as long as they are writes that make up at most a unit. `None` if there is none.
    pub fn gather(mut next: impl FnMut() -> Option<Request>) -> Option<Self> {
        let (mut writes, mut len, mut last) = (Vec::new(), 0, None);
        while let Some(request) = (len < UNIT && last.is_none()).then(&mut next).flatten() {
            match request {
                Request::Write(span, blocks) if len + span.len() <= UNIT => {
                    len += span.len().max(1);
                    writes.push((span, blocks));
                }
                other => last = Some(other),
            }
        }
        (!writes.is_empty() || last.is_some()).then_some(Self { writes, last })
    }
}

pub(crate) struct Store {
    image: Image,
    sessions: u64,
    /// For each volume that is being served, the session that has it.
    holders: HashMap<u64, u64>,
}

impl Store {
    pub fn new(image: Image) -> Self {
        Self { image, sessions: 0, holders: HashMap::new() }
    }

    pub fn image(&mut self) -> &mut Image {
        &mut self.image
    }

    pub fn open(&mut self, tenant: &str) -> Session {
        self.sessions += 1;
        Session { number: self.sessions, tenant: tenant.into(), claim: None, ended: false }
    }

    pub fn close(&mut self, session: &Session) {
        self.holders.retain(|_, holder| *holder != session.number);
    }

    /// What an idle session should be told at once, so that its server stops reading from its cache.
    pub fn notice(&self, session: &mut Session) -> Option<Reply> {
        let fenced = !session.ended && self.is_fenced(session);
        session.ended |= fenced;
        fenced.then_some(Reply::Fenced)
    }

    fn is_fenced(&self, session: &Session) -> bool {
        let Some((id, term)) = session.claim else { return false };
        self.find(session, id).is_ok_and(|replica| self.image.replicas()[replica].promised > term)
    }

    /// Answers a group's requests in order, up to the first that fails.
    pub fn answer_group(
        &mut self,
        session: &mut Session,
        Group { writes, last }: Group,
    ) -> Vec<Reply> {
        let mut replies = Vec::new();
        if !writes.is_empty() {
            let reply = self.attempt(session, |store, session| store.write(session, &writes));
            replies.resize(if session.ended { 1 } else { writes.len() }, reply);
        }
        let last = last.filter(|_| replies.is_empty() || !session.ended);
        replies.extend(last.map(|request| self.answer(session, request)));
        replies
    }

    pub fn answer(&mut self, session: &mut Session, request: Request) -> Reply {
        self.attempt(session, |store, session| store.carry_out(session, request))
    }

    fn attempt(
        &mut self,
        session: &mut Session,
        work: impl FnOnce(&mut Self, &mut Session) -> Result<Reply>,
    ) -> Reply {
        let reply = match () {
            () if self.is_fenced(session) => Reply::Fenced,
            () if session.ended => Reply::Refused("an earlier request failed".into()),
            () => work(self, session).unwrap_or_else(|error| Reply::Refused(format!("{error:#}"))),
        };
        session.ended |= matches!(reply, Reply::Fenced | Reply::Refused(_));
        reply
    }

    /// Another tenant's volume is as good as none.
    fn find(&self, session: &Session, id: u64) -> Result<usize> {
        let mut replicas = self.image.replicas().iter();
        let found = replicas.position(|one| one.record.id == id && one.owner == session.tenant);
        found.context("it has no such volume")
    }

    fn claimed(&self, session: &Session) -> Result<usize> {
        let (id, _) = session.claim.context("no volume has been claimed")?;
        let replica = self.find(session, id)?;
        ensure!(self.holders.get(&id) == Some(&session.number), "a newer link has the volume");
        Ok(replica)
    }

    fn reach(&self, session: &Session, span: Span) -> Result<usize> {
        let replica = self.claimed(session)?;
        let units = self.image.replicas()[replica].units();
        ensure!(span.is_valid() && span.unit < units, "the blocks are outside the volume");
        Ok(replica)
    }

    fn holding(&self, replica: usize) -> Holding {
        let held = &self.image.replicas()[replica];
        Holding {
            record: held.record.clone(),
            promised: held.promised,
            stamp: self.image.stamp(replica),
            served: self.holders.contains_key(&held.record.id),
        }
    }

    fn carry_out(&mut self, session: &mut Session, request: Request) -> Result<Reply> {
        match request {
            Request::Ping => {}
            Request::Survey => return Ok(Reply::Survey(self.survey(session))),
            Request::Create(record) => self.create(session, record)?,
            Request::Delete { id } => {
                let replica = self.find(session, id)?;
                let in_use = self.holders.get(&id).is_some_and(|holder| *holder != session.number);
                ensure!(!in_use, "the volume is being served");
                self.image.remove(replica)?;
                self.holders.remove(&id);
            }
            Request::Claim { id, term } => {
                let replica = self.find(session, id)?;
                let Holding { record, promised, .. } = self.holding(replica);
                if term < promised {
                    return Ok(Reply::Fenced);
                }
                self.image.amend(replica, term, record)?;
                self.close(session);
                self.holders.insert(id, session.number);
                session.claim = Some((id, term));
                return Ok(Reply::Claimed(self.holding(replica)));
            }
            Request::Record(record) => {
                let replica = self.claimed(session)?;
                let held = self.holding(replica);
                record.check()?;
                let fixed = |record: &Record| (record.id, record.name.clone(), record.shape);
                ensure!(fixed(&record) == fixed(&held.record), "the record is another volume's");
                self.image.commit(None)?;
                self.image.amend(replica, held.promised, record)?;
            }
            Request::Flush(stamp) => self.image.commit(Some((self.claimed(session)?, stamp)))?,
            Request::Read(span) => {
                return Ok(Reply::Blocks(self.image.read(self.reach(session, span)?, span)));
            }
            Request::Write(span, blocks) => return self.write(session, &[(span, blocks)]),
            Request::Sums(span) => {
                let places = self.image.places(self.reach(session, span)?, span);
                return Ok(Reply::Sums(places.iter().map(|place| place.sum).collect()));
            }
            Request::Digests { first, count } => {
                ensure!((1..=MAX_DIGESTS).contains(&count), "too many digests are asked for");
                let replica = self.reach(session, Span::whole(first.saturating_add(count - 1)))?;
                let digests = (first..first + count).map(|unit| self.digest(replica, unit));
                return Ok(Reply::Sums(digests.collect()));
            }
        }
        Ok(Reply::Done)
    }

    fn write(&mut self, session: &Session, writes: &[(Span, Rc<Blocks>)]) -> Result<Reply> {
        let writes: Vec<_> = writes.iter().map(|(span, blocks)| (*span, &**blocks)).collect();
        for &(span, blocks) in &writes {
            self.reach(session, span)?;
            let intact = |index| blocks.sums[index] == LOST || blocks.is_sound(index);
            ensure!(
                blocks.len() == span.len() && (0..span.len()).all(intact),
                "a write was damaged on its way"
            );
        }
        self.image.write_all(self.claimed(session)?, &writes, 0).context("cannot write")?;
        Ok(Reply::Done)
    }

    fn survey(&self, session: &Session) -> Survey {
        let replicas = self.image.replicas().iter().enumerate();
        let own = replicas.filter(|(_, replica)| replica.owner == session.tenant);
        Survey {
            store: self.image.header().name.clone(),
            tenant: session.tenant.clone(),
            capacity: self.image.capacity(),
            free: self.image.free(),
            volumes: own.map(|(replica, _)| self.holding(replica)).collect(),
        }
    }

    fn create(&mut self, session: &Session, record: Record) -> Result<()> {
        record.check()?;
        let stripes = record.member(&self.image.header().name).map_or(0, |member| member.stripes);
        ensure!(stripes != 0, "the volume has no part for this store");
        let replicas = self.image.replicas();
        ensure!(
            !replicas
                .iter()
                .any(|one| one.owner == session.tenant && one.record.name == record.name),
            EXISTS
        );
        ensure!(replicas.iter().all(|one| one.record.id != record.id), "the volume's id is taken");
        let units = record.shape.replica_units(stripes);
        self.image.add(&session.tenant, record, units)
    }

    fn digest(&self, replica: usize, unit: u32) -> u64 {
        let mut bytes = [[0; 8]; UNIT];
        for (into, place) in bytes.iter_mut().zip(self.image.places(replica, Span::whole(unit))) {
            *into = place.sum.to_le_bytes();
        }
        xxh3_64(bytes.as_flattened())
    }
}
