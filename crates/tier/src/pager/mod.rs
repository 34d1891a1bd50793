//! The pager: one thread that serves every fault of a program, and carries out its agent's decisions.

mod decisions;
mod door;
mod ledger;
mod space;
mod strides;
mod survey;
mod takes;
mod watch;

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::OwnedFd;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use cordage_agent::{Host, HostOptions, Queue, QueueKind};
use cordage_fabric::Device;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rustix::event::{PollFd, PollFlags, poll};

use self::decisions::Eviction;
pub use self::door::Door;
use self::ledger::Ledger;
use self::space::{Parcel, Space};
use self::takes::Purpose;
use self::watch::Watch;
use crate::chart::Chart;
use crate::policy::{Clock, Decider};
use crate::protocol::{SETTINGS, Settings, State, Tiering};
use crate::report::{Bulletin, Paging};
use crate::shelf::Shelf;
use crate::{BATCH_PAGES, PAGE, say};

/// How soon a space that is changing is looked at again: at first, and at the latest.
const RETRY: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));

pub struct Pager {
    // The chart is whole before the pager is seen to have gone.
    chart: Option<Chart>,
    // Its queue goes before it does.
    queue: Queue<Tiering>,
    host: Host<Tiering>,
    device: Device,
    settings: Settings,
    shelf: Shelf,
    door: Door,
    /// The program's first process, until it has ended.
    program: Option<OwnedFd>,
    spaces: Vec<Space>,
    evicting: Option<Eviction>,
    /// The pages that are on their way to the shelf, and the number of their process.
    storing: Option<(u64, Vec<Parcel>)>,
    /// When the shelf last refused a page.
    refused: Option<Instant>,
    dismissals: u64,
    report: Paging,
    /// What an agent that the pager has started says on its standard error.
    complaints: Option<PipeReader>,
    random: SmallRng,
}

impl Pager {
    pub fn new(
        (device, options): (Device, &HostOptions),
        settings: Settings,
        shelf: Shelf,
        (door, program): (Door, OwnedFd),
        (report, chart): (Paging, Option<Chart>),
    ) -> Result<Self> {
        let host = Host::new(options, || Ok(Decider::new(Clock)))?;
        let queue = host.create_queue(QueueKind::BatchedAsync);
        queue.lock().publish(SETTINGS, State::Settings(settings))?;
        let random = SmallRng::seed_from_u64(report.pid.into());
        let mut pager = Self {
            queue,
            host,
            device,
            settings,
            shelf,
            door,
            program: Some(program),
            spaces: Vec::new(),
            evicting: None,
            storing: None,
            refused: None,
            dismissals: 0,
            report,
            chart,
            complaints: None,
            random,
        };
        pager.show();
        Ok(pager)
    }

    pub fn host(&self) -> &Host<Tiering> {
        &self.host
    }

    /// Starts an agent. What it says is passed on while the program runs: afterwards, one that is still
    /// starting fails to attach, and that is no news.
    pub fn start_agent(&mut self, mut agent: Command) -> Result<()> {
        let (complaints, theirs) = io::pipe()?;
        rustix::io::ioctl_fionbio(&complaints, true)?;
        self.host.start_agent(agent.stderr(theirs))?;
        self.complaints = Some(complaints);
        Ok(())
    }

    fn pass_on_complaints(&mut self) {
        let mut text = [0; 1024];
        match self.complaints.as_mut().map(|pipe| pipe.read(&mut text)) {
            Some(Ok(0)) => self.complaints = None,
            Some(Ok(len)) => _ = io::stderr().write_all(&text[..len]),
            _ => {}
        }
    }

    /// Serves until the program, and every process that has a page here, has ended.
    pub fn run(self) {
        // A panic must leave the descriptors to the guardian.
        let mut this = std::mem::ManuallyDrop::new(self);
        let period =
            (this.settings.shortest / 4).clamp(Duration::from_millis(1), Duration::from_millis(50));
        let (mut tick, mut retry) = (Instant::now(), RETRY.0);
        while this.program.is_some() || !this.spaces.is_empty() || this.door.is_busy() {
            let now = Instant::now();
            if now >= tick {
                this.tick(now);
                tick = now + period;
            }
            let mut until = if this.decide() { now } else { tick };
            until = (0..this.spaces.len())
                .fold(until, |until, at| until.min(this.work(at, now).unwrap_or(until)));
            if this.spaces.iter().all(Space::is_settled) {
                retry = RETRY.0;
            } else {
                (until, retry) = (until.min(now + retry), RETRY.1.min(2 * retry));
            }
            this.wait(until);
        }
        drop(std::mem::ManuallyDrop::into_inner(this));
    }

    /// Takes a step of a space's survey, and gives its mover work. Returns when there is more to do.
    fn work(&mut self, at: usize, now: Instant) -> Option<Instant> {
        let space = Some(&mut self.spaces[at]).filter(|space| space.is_settled())?;
        let watch = space.watch.as_mut()?;
        if !watch.takes.is_out() && now >= watch.survey.due {
            let process = (&watch.mover, &space.faults);
            let finding = watch.survey.step(process, &mut space.ledger, self.settings.shortest);
            finding.iter().for_each(|finding| watch.note_finding(finding));
        }
        let Some(purpose) = watch.offer(&space.ledger, now) else {
            return (!watch.takes.is_out()).then_some(watch.survey.due);
        };
        self.follow_take(at, purpose);
        Some(now)
    }

    fn wait(&mut self, mut until: Instant) {
        let (now, mut fds, mut sources) = (Instant::now(), Vec::new(), Vec::new());
        for (at, space) in self.spaces.iter().enumerate() {
            if let Some(watch) = &space.watch {
                fds.push(PollFd::new(&watch.mover, PollFlags::IN));
                sources.push(Source::Mover(at));
            }
            match space.watch.as_ref().map_or(Ok(()), |watch| watch.takes.may_listen(now)) {
                Ok(()) => {
                    fds.push(PollFd::new(&space.faults, PollFlags::IN));
                    sources.push(Source::Faults(at));
                }
                Err(later) => until = until.min(later.unwrap_or(until)),
            }
        }
        fds.push(PollFd::new(&self.shelf, PollFlags::IN));
        fds.push(PollFd::new(&self.door, PollFlags::IN));
        fds.extend(self.program.iter().map(|program| PollFd::new(program, PollFlags::IN)));
        sources.extend([Source::Shelf, Source::Door, Source::Program]);
        let _ = poll(&mut fds, until.saturating_duration_since(now).try_into().ok().as_ref());

        let ready = fds.iter().zip(sources).filter(|(fd, _)| !fd.revents().is_empty());
        for source in ready.map(|(_, source)| source).collect::<Vec<_>>() {
            match source {
                Source::Mover(at) => self.hear_mover(at),
                Source::Faults(at) => {
                    let space = &mut self.spaces[at];
                    if space.watch.as_mut().is_none_or(|watch| watch.takes.make_way(&watch.mover)) {
                        space.listen();
                    }
                }
                Source::Shelf => self.finish_store(),
                Source::Door => self.admit(),
                Source::Program => self.program = None,
            }
        }
        let settle = |space: &mut Space| space.settle(&mut self.shelf, &mut self.report);
        let children: Vec<_> = self.spaces.iter_mut().flat_map(settle).collect();
        self.spaces.extend(children);
    }

    fn admit(&mut self) {
        let Some((mover, faults)) = self.door.next() else { return };
        let is_free = |number: &u64| self.watches().all(|watch| watch.number != *number);
        let watch = (1..).find(is_free).map(|number| Watch::new(number, mover));
        self.spaces.push(Space::new(faults, Ledger::default(), watch));
    }

    fn watches(&self) -> impl Iterator<Item = &Watch> {
        self.spaces.iter().filter_map(|space| space.watch.as_ref())
    }

    fn hear_mover(&mut self, at: usize) {
        let Space { watch: Some(watch), ledger, .. } = &mut self.spaces[at] else { return };
        match watch.mover.answer() {
            Ok(taken) => {
                let purpose = taken.and_then(|taken| watch.receive(&taken, ledger));
                purpose.into_iter().for_each(|purpose| self.follow_take(at, purpose));
            }
            Err(_) => {
                // A child of vfork can outlive it in the same memory.
                let pages = watch.takes.answered().into_iter().flat_map(|job| job.pages);
                ledger.away.extend(pages.map(|page| (page, ledger::Away::Lost)));
                let watch = self.spaces[at].watch.take();
                watch.iter().for_each(|watch| self.retract(watch));
            }
        }
    }

    fn follow_take(&mut self, at: usize, purpose: Purpose) {
        let (Purpose::Evict(batch), space) = (purpose, &self.spaces[at]) else { return };
        let (number, held) = (space.watch.as_ref().map_or(0, |it| it.number), space.held_in(batch));
        if !held.is_empty() {
            self.finish_store();
            self.shelf.begin(&held.iter().map(|(_, bytes)| bytes.clone()).collect::<Vec<_>>());
            self.storing = Some((number, held));
        }
    }

    fn finish_store(&mut self) {
        let Some((number, held)) = self.storing.take() else { return };
        let copies = self.shelf.finish();
        let (has_room, went) = (copies.len() == held.len(), copies.len() == BATCH_PAGES);
        if let Some(space) = find(&mut self.spaces, number) {
            self.report.evicted += space.shelve(&held, copies) * PAGE;
        }
        if !has_room && !self.report.is_full && self.shelf.copies() > 0 {
            let size = cordage_units::show_size(self.shelf.bytes());
            say(format_args!("the cold tier is full at {size}, so no more pages leave memory"));
        }
        // It is not over until a whole batch has gone.
        self.report.is_full = !has_room || self.report.is_full && !went;
        self.refused = (!has_room).then(Instant::now);
    }

    fn tick(&mut self, now: Instant) {
        self.spaces.retain(|space| !space.is_over());
        self.tell_agent(now);
        self.pass_on_complaints();
        let status = self.host.status();
        if std::mem::replace(&mut self.dismissals, status.dismissals) < status.dismissals
            && let Some(why) = status.last_dismissal
        {
            say(format_args!("the agent was dismissed: {why}"));
        }
        self.report.has_agent = status.attached;
        self.show();
    }

    fn show(&mut self) {
        self.report.hot = self.watches().map(|watch| watch.hot).sum();
        (self.report.cold, self.report.damaged) = (self.shelf.bytes(), self.shelf.damaged);
        self.report.copies = self.shelf.copies() as u64;
        // The program's pages do not depend on its being seen.
        let _ = Bulletin::Pager(self.report.clone()).post(&self.device);
        let is_running = self.watches().next().is_some();
        self.chart.iter_mut().filter(|_| is_running).for_each(|chart| chart.note(&self.report));
    }
}

fn find(spaces: &mut [Space], number: u64) -> Option<&mut Space> {
    spaces.iter_mut().find(|space| space.watch.as_ref().is_some_and(|it| it.number == number))
}

enum Source {
    Shelf,
    Mover(usize),
    Faults(usize),
    Door,
    Program,
}
