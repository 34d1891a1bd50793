//! Reading the board, and making the changes of state that its rules call for.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use cordage_fault::{Action, Kind, Rule, Site};
use cordage_link::board::Notice;
use cordage_link::{clock, ports};
use cordage_transport::{Event as PairEvent, Host, State};

use super::armed::{Armed, Event, Hosts, Score};
use super::board::rule_of;
use crate::endpoint::{Endpoint, Task};
use crate::engine::{AsyncEvent, Pair, Turn, shortcut};
use crate::error::Result;
use crate::home::Opened;

impl Endpoint {
    /// Puts in force what stands when the endpoint joins.
    pub(crate) fn start_faults(&self) -> Result<()> {
        self.faults.rules.lock().joined = clock::now();
        self.start_file_capture();
        self.read_board()
    }

    /// For the progress thread: reads the board again, if somebody has asked for that.
    pub(crate) fn heed_board(&self) {
        let roused = &self.inbox.head.faults.roused;
        if roused.load(Ordering::SeqCst) != 0 && roused.swap(0, Ordering::SeqCst) != 0 {
            // On a failure the generation stays unseen, so whoever is waiting asks again.
            let _ = self.read_board();
        }
    }

    fn read_board(&self) -> Result<()> {
        let _reviewing = self.faults.reviewing.lock();
        let Some(Opened { board, pid, .. }) = self.fabric.open_board(None, false)? else {
            self.review();
            return Ok(());
        };
        let (generation, board) = (board.generation.load(Ordering::SeqCst), Arc::new(board));
        let runs = super::runs();
        let read = |slot: usize| {
            let notice = board.slots[slot].read()?;
            let is_ours = notice.run == 0 || runs.iter().any(|(run, _)| *run == notice.run);
            let rule = rule_of(&notice).filter(|_| is_ours)?;
            Some((Score { board: board.clone(), slot, id: notice.id }, notice, rule))
        };
        let mut found: Vec<_> = (0..board.slots.len()).filter_map(read).collect();
        self.learn_hosts(found.iter().flat_map(|(.., rule)| rule.hosts()));
        let name =
            self.inbox.head.name.iter().flat_map(|it| it.load(Ordering::Relaxed).to_le_bytes());
        let site = Site {
            process: String::from_utf8_lossy(&Vec::from_iter(name)).trim_end_matches('\0').into(),
            pid,
            host: self.host_with(self.port.lid),
            device: ports::place_of(self.port.lid).1,
            card: self.inbox.head.card.get(),
        };
        found.retain(|(.., rule)| rule.concerns(&site));
        found.sort_by_key(|(score, ..)| score.id);
        let (captures, rules): (Vec<_>, _) = found.into_iter().partition(|it| it.1.is_capture);
        self.set_captures(&site, captures.into_iter().map(|(score, _, rule)| (score, rule)));
        self.set_rules(site, rules);
        self.review();
        self.inbox.head.faults.seen.store(generation, Ordering::SeqCst);
        Ok(())
    }

    fn set_rules(&self, site: Site, found: Vec<(Score, Notice, Rule)>) {
        let mut rules = self.faults.rules.lock();
        let mut old = std::mem::take(&mut rules.armed);
        let arm = |(score, notice, rule): (Score, Notice, Rule)| {
            let known = old.iter().position(|armed| armed.shared.key == (notice.id, notice.added));
            known.map_or_else(|| Armed::new(rule, &notice, score), |at| old.swap_remove(at))
        };
        (rules.armed, rules.site) = (found.into_iter().map(arm).collect(), site);
        rules.hosts = Hosts::default();
    }

    /// Counts an operation for the rules that it can set off. [`Endpoint::follow_triggers`] comes next,
    /// once no queue pair is locked.
    pub(super) fn trigger(&self, event: Event<'_>) {
        self.matching(event.of_kind(Kind::Work), |armed, occasion, now| {
            let kills = armed.rule.action().kills();
            if (kills || !armed.is_in_force(now)) && armed.picks(occasion).is_some() {
                armed.began = Some(now);
                armed.culprits.extend(occasion.qp);
                self.faults.set_off.store(true, Ordering::SeqCst);
            }
        });
    }

    pub(crate) fn follow_triggers(&self) {
        if self.faults.set_off.swap(false, Ordering::SeqCst) {
            let _reviewing = self.faults.reviewing.lock();
            self.review();
        }
    }

    /// Does what has come due.
    pub(crate) fn tick_faults(&self, now: Duration) {
        self.release_held(now);
        let _reviewing = self.faults.reviewing.lock();
        self.review();
    }

    /// Brings the state in line with the rules, and asks for a tick when they next change it.
    fn review(&self) {
        let (now, mut rules) = (clock::now(), self.faults.rules.lock());
        let (joined, mut kills) = (rules.joined, Vec::new());
        for armed in &mut rules.armed {
            let (action, opens) = (armed.rule.action(), armed.opens());
            let is_timed = action.changes_state() && !armed.rule.has_trigger();
            if is_timed && armed.began.is_none() && now >= opens {
                armed.began = Some(opens);
                match action {
                    // A process that starts afterwards is spared, so that programs can recover.
                    _ if action.kills() && opens <= joined => {}
                    _ if action.kills() => kills.push((armed.score.id, armed.rule.clone(), None)),
                    // Its hits are the frames that it stops.
                    Action::Partition => {}
                    _ => armed.score.add(armed.is_in_force(now)),
                }
            }
            if !armed.culprits.is_empty() {
                // However late this is, the change is not over before it has been made.
                armed.began = Some(now);
            }
            let culprits = armed.culprits.drain(..).filter(|_| action.kills());
            kills.extend(culprits.map(|qp| (armed.score.id, armed.rule.clone(), Some(qp))));
        }
        let down = rules.holding_port_down(now).is_some();
        let is_spent = |armed: &Armed| {
            let killed = armed.rule.action().kills() && armed.began.is_some();
            killed && !armed.rule.has_trigger() || armed.closes().is_some_and(|at| now >= at)
        };
        let has_rules = !rules.armed.iter().all(is_spent);
        let is_lossy = |armed: &Armed| !is_spent(armed) && armed.rule.action().touches_frames();
        let lossy = self.faults.is_dead() || !kills.is_empty() || rules.armed.iter().any(is_lossy);
        self.inbox.head.faults.lossy.store(lossy.into(), Ordering::SeqCst);
        let times = rules.armed.iter().flat_map(|it| [Some(it.opens()), it.closes(), it.ends()]);
        let next = times.flatten().filter(|time| *time > now).min();
        drop(rules);

        if has_rules || self.is_capturing() {
            self.switch(true);
        }
        if self.faults.down.swap(down, Ordering::SeqCst) != down {
            self.announce(if down { AsyncEvent::PortDown } else { AsyncEvent::PortUp });
        }
        kills.into_iter().for_each(|(id, rule, culprit)| self.kill(id, &rule, culprit));
        // Held frames keep it on, so that later ones cannot overtake them.
        let mut traffic = self.faults.traffic.lock();
        if !(has_rules || self.is_capturing() || self.faults.is_dead()) && traffic.is_idle() {
            *traffic = Default::default();
            self.switch(false);
        }
        next.into_iter().chain(traffic.next()).for_each(|time| self.tick_by(Task::Faults, time));
    }

    fn switch(&self, on: bool) {
        self.inbox.head.faults.on.store(on.into(), Ordering::SeqCst);
        if !self.faults.on.swap(on, Ordering::SeqCst) && on {
            shortcut::await_copies(self, |_, _| true);
        }
    }

    pub(crate) fn announce(&self, event: AsyncEvent) {
        let devices = self.devices.lock();
        devices.iter().filter_map(|events| events.upgrade()).for_each(|events| events.push(event));
    }

    /// Without a `culprit` that set it off, and was counted then, it takes all that the rule names.
    fn kill(&self, id: u64, rule: &Rule, culprit: Option<u32>) {
        let count = || {
            let rules = self.faults.rules.lock();
            let own = rules.armed.iter().filter(|armed| armed.score.id == id && culprit.is_none());
            own.for_each(|armed| armed.score.add(true));
        };
        if rule.action() == Action::KillDevice {
            count();
            return self.kill_device();
        }
        if self.inbox.head.card.get().is_some() {
            return (0..self.kill_on_card(rule, culprit)).for_each(|_| count());
        }
        let is_named = |pair: &Arc<Pair>| {
            let peer = self.host_with(pair.machine.query().address.lid);
            rule.covers(Some(pair.number())) && rule.reaches(&peer)
        };
        let victims: Vec<_> = match culprit {
            Some(number) => self.pair(number).into_iter().collect(),
            None => self.numbers.all().filter(is_named).collect(),
        };
        for pair in victims {
            if !matches!(pair.machine.query().state, State::Reset | State::Error) {
                count();
                Turn::new(self, &pair).event(PairEvent::Fatal);
                pair.force(self, State::Error);
            }
        }
    }

    /// Fails as a card does that has been pulled out. Peers are told nothing.
    fn kill_device(&self) {
        if self.faults.dead.swap(true, Ordering::SeqCst) {
            return;
        }
        self.switch(true);
        self.announce(AsyncEvent::DeviceFailed);
        self.numbers.all().for_each(|pair| pair.force(self, State::Error));
        if let Some(manager) = self.manager.get() {
            self.known_peers().for_each(|peer| manager.peer_died(self, peer.id));
        }
    }
}

impl super::armed::Rules {
    /// The rule for which the port is down: of those about the port, the one that began last decides.
    pub(super) fn holding_port_down(&self, now: Duration) -> Option<&Armed> {
        let is_about_port = |armed: &&Armed| {
            matches!(armed.rule.action(), Action::PortDown | Action::PortUp)
                && armed.is_in_force(now)
        };
        let last = self.armed.iter().filter(is_about_port).max_by_key(|armed| armed.began);
        last.filter(|armed| armed.rule.action() == Action::PortDown)
    }
}
