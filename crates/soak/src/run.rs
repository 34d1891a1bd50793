//! The course of a run, and its verdict.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};
use std::time::Duration;

use serde_json::Value;

use crate::cast::HOSTS;
use crate::clock::Clock;
use crate::gauges::Gauges;
use crate::schedule::{Cause, Schedule};
use crate::site::Site;
use crate::{Flaw, Soak};

/// How long recovery may take. After a long partition, TCP alone can wait for a minute.
const PATIENCE: Duration = Duration::from_secs(180);
const TICK: Duration = Duration::from_millis(50);
/// How often the hosts are asked how they are, which starts processes.
const POLL: Duration = Duration::from_millis(300);
/// As many samples as [`Gauges::judge`] needs.
const LEAST_EPISODES: usize = 4;

pub struct Run {
    soak: Soak,
    site: Site,
    clock: Clock,
    gauges: Gauges,
    patience: Duration,
    /// What has happened since every workload last worked.
    causes: Vec<Cause>,
    stalls: u32,
    events: String,
}

impl Run {
    pub fn new(soak: Soak, site: Site) -> Self {
        Self {
            soak,
            site,
            clock: Clock::start(),
            gauges: Gauges::default(),
            patience: PATIENCE,
            causes: Vec::new(),
            stalls: 0,
            events: String::new(),
        }
    }

    pub fn play(&mut self) -> Result<String, String> {
        let (mut schedule, mut counts) = (Schedule::new(self.soak.seed), BTreeMap::new());
        let (mut episodes, mut slowest) = (0, Duration::ZERO);
        self.expect_timeout_of(Flaw::Bypass);
        self.recover()?;
        self.expect_timeout_of(Flaw::Hang);
        let end = self.clock.now() + self.soak.time;
        while self.clock.now() < end || episodes < LEAST_EPISODES {
            episodes += 1;
            let start = self.clock.now();
            self.soak.flaw.into_iter().for_each(|flaw| self.site.sabotage(flaw, episodes));
            for step in if self.soak.flaw.is_some() { Vec::new() } else { schedule.episode() } {
                self.tend_until(start + step.time, false)?;
                if step.begins {
                    self.record(step.fault);
                    *counts.entry(step.fault.kind()).or_insert(0) += 1;
                    self.causes.extend(step.fault.cause());
                    self.site.begin(step.fault)?;
                } else {
                    self.record(format_args!("undo: {}", step.fault));
                    self.site.heal(step.fault)?;
                }
            }
            let healed = self.clock.now();
            self.recover()?;
            slowest = slowest.max(self.clock.now() - healed);
            self.record(format_args!("all is well after episode {episodes}"));
            self.site.measure(&mut self.gauges);
            self.tell(|run| run.gauges.latest() + "\n");
        }
        self.gauges.judge()?;
        self.site.cast.programs.iter_mut().try_for_each(|program| program.end())?;

        let list = |items: Vec<String>| items.join(", ");
        let (cast, seconds) = (&self.site.cast, self.clock.now().as_secs());
        Ok(format!(
            "The soak with seed {} passed: {episodes} episodes in {seconds} s.\n\
             Faults: {}.\nVerified rounds: {}.\n\
             {} restarts and {} broken connections, all explained. The slowest recovery took {slowest:.1?}.\n\n{}",
            self.soak.seed,
            list(counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect()),
            list(cast.witnesses.iter().map(|it| format!("{} {}", it.name, it.rounds)).collect()),
            cast.programs.iter().map(|program| program.starts - 1).sum::<u64>(),
            cast.witnesses.iter().map(|witness| witness.breaks).sum::<u64>(),
            self.gauges.table(),
        ))
    }

    fn expect_timeout_of(&mut self, flaw: Flaw) {
        if self.soak.flaw == Some(flaw) {
            self.patience = Duration::from_secs(2);
        }
    }

    pub fn evidence(&self) -> String {
        format!(
            "--- schedule\n{}{}--- gauges\n{}",
            self.events,
            self.site.logs(),
            self.gauges.table()
        )
    }

    fn record(&mut self, event: impl Display) {
        let start = self.events.len();
        let _ = writeln!(self.events, "{:9.3} {event}", self.clock.now().as_secs_f64());
        self.tell(|run| run.events[start..].into());
    }

    fn tell(&self, text: impl FnOnce(&Self) -> String) {
        if self.soak.verbose {
            eprint!("{}", text(self));
        }
    }

    /// Waits until the trunks are up, and then until every workload has used them.
    fn recover(&mut self) -> Result<(), String> {
        loop {
            let stalls = self.stalls;
            self.wait_for(|site| {
                let hosts = site.cluster.iter().enumerate();
                let cut_off = hosts.filter(|(_, host)| {
                    host.hosts().iter().filter(|other| other["state"] == "up").count() < HOSTS - 1
                });
                cut_off.map(|(index, _)| format!("a trunk of h{} is down", index + 1)).collect()
            })?;
            let status = self.site.cluster[0].status();
            self.tend(true)?;
            self.site.cast.witnesses.iter_mut().for_each(|witness| witness.mark(&status));
            self.wait_for(|site| {
                let status = site.cluster[0].status();
                site.cast.witnesses.iter_mut().flat_map(|witness| witness.lacks(&status)).collect()
            })?;
            self.wait_for(|site| {
                let is_healthy = |text: &str| {
                    serde_json::from_str::<Value>(text).is_ok_and(|it| it["state"] == "healthy")
                };
                (site.cast.volumes.iter().map(|(name, status)| (name, status.clone().output())))
                    .filter(|(_, output)| !is_healthy(&output.stdout))
                    .map(|(name, output)| format!("volume {name} is not healthy: {output}"))
                    .collect()
            })?;
            self.tend(true)?;
            if self.stalls == stalls {
                self.causes.clear();
                return Ok(());
            }
        }
    }

    fn wait_for(&mut self, lacks: impl Fn(&mut Site) -> Vec<String>) -> Result<(), String> {
        let deadline = self.clock.now() + self.patience;
        loop {
            let (now, lacks) = (self.clock.now(), lacks(&mut self.site));
            if lacks.is_empty() {
                return Ok(());
            }
            if now >= deadline {
                for host in 0..HOSTS {
                    let status =
                        self.site.cluster[host].cordage().privileged().arg("status").output();
                    self.record(format_args!("the status of h{}:\n{}", host + 1, status.stdout));
                }
                return Err(format!(
                    "after {:?} without a fault, {}",
                    self.patience,
                    lacks.join(", ")
                ));
            }
            self.tend_until(now + POLL, true)?;
        }
    }

    fn tend_until(&mut self, time: Duration, is_calm: bool) -> Result<(), String> {
        loop {
            self.tend(is_calm)?;
            match time.checked_sub(self.clock.now()) {
                Some(left) => std::thread::sleep(left.min(TICK)),
                None => return Ok(()),
            }
        }
    }

    /// Judges what the workloads have done, and starts those that are missing.
    fn tend(&mut self, is_calm: bool) -> Result<(), String> {
        // In this order, a stall is known before its effects are judged, and wrong data before the exit
        // that follows it.
        let cast = &mut self.site.cast;
        let ended: Vec<_> =
            cast.programs.iter_mut().filter_map(|it| it.has_ended().then_some(it.name)).collect();
        let news: Vec<_> = cast.witnesses.iter_mut().map(|witness| witness.news()).collect();
        let reading = self.clock.read();
        if std::mem::replace(&mut self.stalls, reading.stalls) != reading.stalls {
            self.record("the machine has stalled");
            self.causes.extend((0..HOSTS).map(Cause::Network));
        }
        for (witness, news) in self.site.cast.witnesses.iter_mut().zip(news) {
            witness.judge(&news, &self.causes)?;
        }
        self.site.check_daemons()?;
        for name in ended {
            let program = self.site.cast.program(name);
            program.end()?;
            if !program.is_excused(&self.causes) {
                return Err(format!("{name} ended, and no fault explains it"));
            }
            let last_words = program.last_words();
            self.record(format_args!("{name} has ended"));
            self.tell(|_| last_words);
        }
        for index in 0..self.site.cast.programs.len() {
            let program = &self.site.cast.programs[index];
            // How Open MPI's launcher fares without a network says nothing about the fabric.
            if program.host.map_or(is_calm, |host| !self.site.holds_down(program.name, host)) {
                self.site.cast.programs[index].start(reading.time);
            }
        }
        Ok(())
    }
}
