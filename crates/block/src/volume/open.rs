//! Finding a volume on its stores, making it if it is new, and taking it over.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Peer, Standing, Volume};
use crate::blocks::UNIT_BYTES;
use crate::protocol::{Holding, Request, Survey};
use crate::record::{Epoch, Record, Shape, Term};
use crate::show_size;
use crate::world::{End, Link, TICK, World, all};

/// Which volume a server is to take, and on what terms.
#[derive(Clone, Debug, Default)]
pub(crate) struct Plan {
    pub volume: String,
    pub stores: Vec<String>,
    /// What a new volume is made with, and an old one must have.
    pub size: Option<u64>,
    pub stripes: Option<u8>,
    pub replicas: Option<u8>,
    /// Stores that the operator has given up.
    pub without: Vec<String>,
    /// This server's cache, and whether to give up what another holds.
    pub cache: Option<u64>,
    pub abandon_cache: bool,
    /// It serves no clients, fences no other server, and fails where a server would wait.
    pub maintenance: bool,
    /// How long requests wait while a stripe has no store.
    pub patience: Duration,
}

/// What each store has said, or why it has not.
pub(crate) struct Findings(pub BTreeMap<String, Result<(Rc<Link>, Survey), End>>);

impl Findings {
    /// Asks these stores, and every other that the volume's newest record names.
    pub async fn gather(world: &Rc<World>, stores: &[String], volume: Option<&str>) -> Self {
        let (mut findings, mut unasked) = (Self(BTreeMap::new()), stores.to_vec());
        while !unasked.is_empty() {
            let ask = |store: String| {
                let link = world.dial(&store);
                (store, link.survey(), link)
            };
            for (store, survey, link) in unasked.drain(..).map(ask).collect::<Vec<_>>() {
                findings.0.insert(store, survey.await.map(|survey| (link, survey)));
            }
            let members =
                volume.and_then(|name| findings.newest(name)).map(|record| &record.members);
            let members = members.into_iter().flatten().map(|member| member.store.clone());
            unasked.extend(members.filter(|store| !findings.0.contains_key(store)));
        }
        findings
    }

    pub fn holdings(&self, volume: &str) -> impl Iterator<Item = (&Rc<Link>, &Survey, &Holding)> {
        let answers = self.0.values().flatten();
        answers.filter_map(|(link, survey)| Some((link, survey, survey.volume(volume)?)))
    }

    pub fn newest(&self, volume: &str) -> Option<&Record> {
        self.holdings(volume).map(|(_, _, held)| &held.record).max_by_key(|record| record.epoch)
    }

    /// The link to a store that has this volume, or why there is none.
    pub fn holder(&self, store: &str, record: &Record) -> Result<&Rc<Link>, String> {
        let (link, survey) =
            self.0.get(store).ok_or("it has not been asked")?.as_ref().map_err(End::to_string)?;
        let has_it = survey.volume(&record.name).is_some_and(|held| held.record.id == record.id);
        if has_it { Ok(link) } else { Err("it does not have the volume".into()) }
    }
}

pub(super) fn check_room(survey: &Survey, units: u32) -> Result<()> {
    let bytes = |units| show_size(u64::from(units) * UNIT_BYTES);
    let Survey { store, free, .. } = survey;
    ensure!(
        units <= *free,
        "store {store} is too full: {} are needed, and {} free",
        bytes(units),
        bytes(*free)
    );
    Ok(())
}

enum Attempt {
    Opened(Rc<Volume>),
    /// Something has changed, so look again.
    Again,
    Later,
    Wait(String),
}

/// Waits until the volume can be served safely, and takes it over.
pub(crate) async fn open(world: &Rc<World>, plan: &Plan) -> Result<Rc<Volume>> {
    let mut said = String::new();
    loop {
        let attempt = attempt(world, plan).await.or_else(|error| match error.downcast()? {
            // A store has gone, or another server has come between.
            End::Broken(_) | End::Fenced => Ok::<_, anyhow::Error>(Attempt::Later),
            End::Refused(why) => Ok(Attempt::Wait(format!("a store that refuses: {why}"))),
        })?;
        match attempt {
            Attempt::Opened(volume) => return Ok(volume),
            Attempt::Again => continue,
            Attempt::Wait(why) if plan.maintenance => bail!("it needs {why}"),
            Attempt::Wait(why) if why != said => {
                world.log(format!("waiting for {why}"));
                said = why;
            }
            Attempt::Wait(_) | Attempt::Later => {}
        }
        world.tasks.sleep(TICK).await;
    }
}

async fn attempt(world: &Rc<World>, plan: &Plan) -> Result<Attempt> {
    let findings = Findings::gather(world, &plan.stores, Some(&plan.volume)).await;
    let Some(mut record) = findings.newest(&plan.volume).cloned() else {
        // A store that is away may have it.
        if let Some((store, Err(end))) = findings.0.iter().find(|(_, answer)| answer.is_err()) {
            return Ok(Attempt::Wait(format!("store {store}: {end}")));
        }
        return create(&findings, &plan.new_record(world.random())?).await;
    };
    let mut others =
        findings.holdings(&plan.volume).filter(|(_, _, held)| held.record.id != record.id);
    if let Some((_, survey, _)) = others.next() {
        bail!("store {} has another volume of this name than the others; delete one", survey.store);
    }
    plan.check(&record)?;
    if record.epoch == Epoch::default()
        && record.members.iter().any(|one| findings.holder(&one.store, &record).is_err())
    {
        return create(&findings, &record).await;
    }
    let is_served = findings.holdings(&plan.volume).any(|(_, _, held)| held.served);
    ensure!(
        !plan.maintenance || !is_served,
        "its server is on another host; name that, as in VOLUME@HOST"
    );

    let mut term =
        findings.holdings(&plan.volume).map(|(_, _, held)| held.promised).max().unwrap_or_default();
    term = Term {
        era: record.epoch.term.era.max(term.era),
        number: term.number.checked_add(1).context("a store says that its terms have run out")?,
        server: world.random(),
    };
    let (known, mut links) = (record.clone(), Vec::new());
    for member in record.members.iter_mut().filter(|member| member.current) {
        match findings.holder(&member.store, &known) {
            Ok(link) => links.push((member.store.clone(), link.clone())),
            Err(_) if plan.without.contains(&member.store) => member.current = false,
            Err(why) => {
                let store = &member.store;
                return Ok(Attempt::Wait(format!(
                    "store {store}, which may have newer data than the others: {why}. \
                     If it is lost for good, add --without {store}"
                )));
            }
        }
    }
    if record != known {
        let held =
            record.members.iter().filter(|one| one.current).fold(0, |held, one| held | one.stripes);
        ensure!(
            held == record.shape.all_stripes(),
            "without {} no current replica is left",
            plan.without.join(" and ")
        );
        term.era = term.era.checked_add(1).context("a store says that its terms have run out")?;
    }

    let claim = Request::Claim { id: record.id, term };
    let claimed = all(links.iter().map(|(_, link)| link.claim(claim.clone()))).await?;
    if claimed.iter().any(|held| held.record.epoch > known.epoch) {
        return Ok(Attempt::Again);
    }
    // Every current member stores this before any is left out, which outdates whatever an earlier
    // server had begun to record.
    record.epoch = Epoch { term, count: 1 };
    record.cache.take_if(|cache| plan.abandon_cache && plan.cache != Some(*cache));
    all(links.iter().map(|(_, link)| link.order(Request::Record(record.clone())))).await?;

    let peers: Vec<_> = record.members.iter().map(Peer::new).collect();
    for ((store, link), held) in links.into_iter().zip(claimed) {
        let peer = peers.iter().find(|peer| peer.store == store).expect("it is a member");
        peer.link.replace(Some(link));
        peer.standing.set(Standing::Returned);
        peer.stamp.set(held.stamp);
    }
    let owner = findings.holdings(&plan.volume).next().map(|(_, survey, _)| survey.tenant.clone());
    let volume = Rc::new(Volume {
        world: world.clone(),
        shape: record.shape,
        owner: owner.unwrap_or_default(),
        cache: record.cache.into(),
        epoch: record.epoch.into(),
        record: record.into(),
        proposed: false.into(),
        peers: peers.into(),
        leaving: RefCell::default(),
        flushed: Cell::default(),
        unflushed: RefCell::default(),
        gate: false.into(),
        shuttings: 0.into(),
        stranded_since: None.into(),
        patience: plan.patience,
        stopped: None.into(),
        changes: Default::default(),
        flushes: Default::default(),
        locks: Default::default(),
        repaired: 0.into(),
        scrub: None.into(),
    });
    volume.start();
    Ok(Attempt::Opened(volume))
}

/// Makes the replicas that a new volume lacks, in the order of their stores' names: of two servers that
/// do this at once, one is refused by the first store.
async fn create(findings: &Findings, record: &Record) -> Result<Attempt> {
    let mut lacking = Vec::new();
    for (store, answer) in &findings.0 {
        let Some(member) = record.member(store) else { continue };
        match answer {
            Err(end) => return Ok(Attempt::Wait(format!("store {store}: {end}"))),
            Ok((_, survey)) if survey.volume(&record.name).is_some() => {}
            Ok((link, survey)) => {
                check_room(survey, record.shape.replica_units(member.stripes))?;
                lacking.push((store, link));
            }
        }
    }
    for (done, (store, link)) in lacking.iter().enumerate() {
        match link.order(Request::Create(record.clone())).await {
            Err(End::Refused(why)) if why == crate::store::EXISTS => return Ok(Attempt::Again),
            Err(End::Refused(why)) => {
                let undo = lacking[..done]
                    .iter()
                    .map(|(_, link)| link.order(Request::Delete { id: record.id }));
                let _ = all(undo).await;
                return Err(anyhow!("store {store}: {why}"));
            }
            other => other?,
        }
    }
    Ok(Attempt::Again)
}

impl Plan {
    fn new_record(&self, id: u64) -> Result<Record> {
        let hint = if self.maintenance { "" } else { "; give --size to make it" };
        let size = self.size.with_context(|| format!("the stores have no such volume{hint}"))?;
        let stores = self.stores.len().min(crate::record::MAX_STORES) as u8;
        let replicas = self.replicas.unwrap_or(stores.min(2));
        let stripes = self.stripes.unwrap_or((stores / replicas.max(1)).max(1));
        let shape = Shape { size, stripes, replicas };
        let members = shape.place(&self.stores[..stores.into()])?;
        Ok(Record {
            id,
            name: self.volume.clone(),
            shape,
            epoch: Epoch::default(),
            members,
            cache: None,
        })
    }

    fn check(&self, record: &Record) -> Result<()> {
        let Shape { size, stripes, replicas } = record.shape;
        ensure!(
            self.size.is_none_or(|wanted| wanted == size)
                && self.stripes.is_none_or(|wanted| wanted == stripes)
                && self.replicas.is_none_or(|wanted| wanted == replicas),
            "it exists with --size {size} --stripes {stripes} --replicas {replicas}, which cannot be changed"
        );
        ensure!(
            record.cache.is_none()
                || record.cache == self.cache
                || self.abandon_cache
                || self.maintenance,
            "a write-back cache may hold writes that its stores lack; serve it with that --cache, \
             or give those writes up with --abandon-cache"
        );
        Ok(())
    }
}
