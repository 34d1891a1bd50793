//! The thread that admits agents, watches them, and puts the fallback in their place.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use super::Shared;
use super::state::State;
use crate::pipe::{Listener, Pipe};
use crate::wait::{earlier, sleep};
use crate::wire::{self, Hello, ToAgent};
use crate::{Agent, Dismissal, Policy, Protocol, Result, Wake};

/// The ticks in a period. Ticks are counted, and not time, so that a host which was itself held up
/// does not blame its agent.
const TICKS: u32 = 4;
/// How many connections may be waiting to say who they are. A further one displaces the oldest.
const MAX_CANDIDATES: usize = 8;
/// The least time between two starts of the fallback with no agent in between.
const RESTART: Duration = Duration::from_millis(10);
/// How long a host that stops waits for an agent that reads nothing.
const LINGER: Duration = Duration::from_secs(2);

type Fallback<P> = Box<dyn FnMut() -> Result<Box<dyn Policy<P>>> + Send>;

pub(super) struct Watchdog<P: Protocol> {
    shared: Arc<Shared<P>>,
    fallback: Fallback<P>,
    local: Option<JoinHandle<()>>,
    restart: Instant,
    candidates: Vec<Pipe>,
}

impl<P: Protocol> Watchdog<P> {
    pub(super) fn new(shared: Arc<Shared<P>>, fallback: Fallback<P>) -> Self {
        Self { shared, fallback, local: None, restart: Instant::now(), candidates: Vec::new() }
    }

    pub(super) fn fall_back(&mut self) -> Result<()> {
        self.restart = Instant::now() + RESTART;
        // The last instance may hold what the next needs, such as a port.
        let _ = self.local.take().map(JoinHandle::join);
        let (mut policy, (near, far)) = ((self.fallback)()?, Pipe::pair()?);
        let run = move || _ = Agent::over(far, Duration::ZERO).run(&mut *policy);
        self.local = Some(Builder::new().name("fallback".into()).spawn(run)?);
        self.shared.lock().attach(near, None);
        Ok(())
    }

    pub(super) fn run(mut self) {
        let shared = self.shared.clone();
        let (bell, tick) = {
            let state = shared.lock();
            (state.bell.clone(), state.options.watchdog / TICKS)
        };
        let mut next_tick = Instant::now() + tick;
        loop {
            bell.silence();
            let listener = shared.lock().listener.clone();
            let mut until = listener.as_deref().and_then(|listener| self.admit(listener));
            let mut state = shared.lock();
            if state.stopping {
                break;
            }
            let now = Instant::now();
            if now >= next_tick {
                next_tick = now + tick;
                watch(&mut state);
            }
            // What found no room must leave even if nobody else calls.
            let mut reading = None;
            if let Some(session) = state.session.as_mut().filter(|one| one.pipe.backlog() > 0) {
                until = earlier(until, session.pipe.arm(false));
                reading = Some(session.pipe.descriptor());
                until = earlier(until, state.pump().then_some(now));
            }
            state.resting = reading.is_none();
            until = earlier(until, (state.status.attached || !state.resting).then_some(next_tick));
            let (vacant, condemned) =
                (state.session.is_none(), std::mem::take(&mut state.condemned));
            state.children.retain_mut(|(_, child)| matches!(child.try_wait(), Ok(None)));
            let doomed = state.children.extract_if(.., |(launch, _)| condemned.contains(launch));
            let doomed: Vec<_> = doomed.collect();
            drop(state);
            doomed.into_iter().for_each(kill);
            if vacant && now >= self.restart {
                // A failure is tried again after the pause.
                let _ = self.fall_back();
                continue;
            }
            let pipes: Vec<_> =
                self.candidates.iter().map(Pipe::descriptor).chain(reading).collect();
            let others = listener.iter().map(|listener| listener.as_fd()).chain([bell.as_fd()]);
            let until = earlier(until, vacant.then_some(self.restart));
            sleep(pipes.iter().map(|pipe| pipe.as_fd()).chain(others), until);
        }
        let mut state = shared.lock();
        let is_agent = state.status.attached;
        let session =
            state.end_session(Dismissal::Stopped).filter(|it| is_agent && it.launch.is_none());
        let children = std::mem::take(&mut state.children);
        drop(state);
        session.into_iter().for_each(|session| linger(session.pipe));
        children.into_iter().for_each(kill);
        let _ = self.local.take().map(JoinHandle::join);
    }

    /// Takes new connections, and attaches those that have said who they are. Returns when to look again.
    fn admit(&mut self, listener: &Listener) -> Option<Instant> {
        while let Some(pipe) = listener.accept() {
            if self.candidates.len() == MAX_CANDIDATES {
                self.candidates.remove(0);
            }
            self.candidates.push(pipe);
        }
        let mut again = None;
        for mut pipe in std::mem::take(&mut self.candidates) {
            pipe.arm(false);
            let Ok(came) = pipe.fill() else { continue };
            let verdict = match pipe.pop::<Hello>() {
                Ok(None) => {
                    again = earlier(again, came.then(Instant::now));
                    self.candidates.push(pipe);
                    continue;
                }
                Ok(Some(hello)) => self.judge(&hello).map(|()| hello.launch),
                Err(_) => Err("its greeting is malformed, or from another release".into()),
            };
            match verdict {
                Ok(launch) => {
                    self.shared.lock().attach(pipe, Some(launch));
                    self.restart = Instant::now();
                }
                Err(why) => {
                    let _ = pipe.push(&ToAgent::<P>::Dismissed(Dismissal::Refused(why)));
                    pipe.flush(Wake::No);
                }
            }
        }
        again
    }

    fn judge(&self, hello: &Hello) -> Result<(), String> {
        let secret = self.shared.lock().options.secret.clone();
        // No early exit, whose timing would tell how much of a guess was right.
        let difference =
            secret.bytes().zip(hello.secret.bytes()).fold(0, |sum, (a, b)| sum | a ^ b);
        if hello.version != wire::VERSION {
            Err("it is from another release of cordage".into())
        } else if hello.protocol != P::NAME {
            Err(format!("the host speaks the protocol {}", P::NAME))
        } else if difference != 0 || secret.len() != hello.secret.len() {
            Err("the secret is wrong".into())
        } else {
            Ok(())
        }
    }
}

/// One tick.
fn watch<P: Protocol>(state: &mut State<P>) {
    // Bounded, since the agent may never stop talking.
    for _ in 0..64 {
        if !state.pump() {
            break;
        }
    }
    if let Some(session) = state.session.as_mut().filter(|_| state.status.attached) {
        if session.pings == 0 {
            session.pings = 1;
            let _ = session.pipe.push(&ToAgent::<P>::Ping);
        } else {
            session.silence += 1;
        }
        // A decision that waits for the host is not the agent's delay.
        if session.greeting == 0 && state.queues.values().all(|entries| entries.staged.is_empty()) {
            state.expecting = state.expecting.map(|ticks| ticks + 1);
        }
        if session.silence >= TICKS {
            state.dismiss(Dismissal::Hung);
        } else if state.expecting > Some(TICKS) && session.silence == 0 {
            state.dismiss(Dismissal::Stalled);
        }
    }
    state.flush();
}

/// Waits until an agent has been told that its host has stopped, or it would take that for a failure.
fn linger(mut pipe: Pipe) {
    let (mut backlog, mut since) = (pipe.backlog(), Instant::now());
    while since.elapsed() < LINGER {
        let retry = pipe.arm(false);
        if pipe.fill().is_err() || pipe.is_delivered() {
            return;
        }
        if std::mem::replace(&mut backlog, pipe.backlog()) != backlog {
            since = Instant::now();
        } else {
            sleep([pipe.descriptor().as_fd()], earlier(retry, Some(since + LINGER)));
        }
    }
}

fn kill((_, mut child): (u64, std::process::Child)) {
    let _ = child.kill();
    let _ = child.wait();
}
