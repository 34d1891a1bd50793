//! The scheduler for threads, under its fallback and under agents on a private fabric.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use cordage_agent::{Agent, Dismissal, Error, Event, Wake};
use cordage_fabric::{Device, Options};
use cordage_fuzz::fuzz;
use cordage_sched::policy::{Fair, Fifo, MultiQueue, Shinjuku};
use cordage_sched::*;
use cordage_testkit::wait_until;

mod tutorial;

struct Site {
    scheduler: Scheduler,
    address: SocketAddr,
    device: Device,
    _directory: tempfile::TempDir,
}

impl Site {
    /// A scheduler whose watchdog never fires, unless `change` says so.
    fn new<P: Policy + Default>(change: impl FnOnce(&mut SchedulerOptions)) -> Self {
        let mut options = SchedulerOptions::default();
        options.host.watchdog = Duration::from_secs(3600);
        change(&mut options);
        let scheduler = Scheduler::new(&options, P::default).unwrap();
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let fabric = Options::in_directory(directory.path());
        let address = scheduler.listen(&fabric, ([127, 0, 0, 1], 0).into()).unwrap();
        Self { scheduler, address, device: Device::open(&fabric).unwrap(), _directory: directory }
    }

    fn connect(&self) -> Result<Agent<Scheduling>, Error> {
        Agent::connect(&self.device, self.address, "")
    }

    fn attach(&self, mut dispatcher: Dispatcher<impl Policy>) {
        let mut agent = self.connect().unwrap();
        std::thread::spawn(move || agent.run(&mut dispatcher));
    }

    fn spawn<T: Send + 'static>(&self, task: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
        self.scheduler.spawn(None, task).unwrap()
    }
}

fn flags<const N: usize>() -> &'static [AtomicBool; N] {
    Box::leak(Box::new(std::array::from_fn(|_| AtomicBool::new(false))))
}

fn spin_until(flag: &AtomicBool) {
    while !flag.load(SeqCst) {
        std::hint::spin_loop();
    }
}

fn two_cores() -> Vec<usize> {
    allowed_cores().into_iter().take(2).collect()
}

#[test]
fn fifo_runs_tasks_in_order_with_or_without_prestaging() {
    for depth in [None, Some(0), Some(2)] {
        let site = Site::new::<Fifo>(|_| {});
        depth.inspect(|&depth| site.attach(Dispatcher::new(Fifo::default()).prestage(depth)));
        let (sender, order) = mpsc::channel();
        for n in 0..100 {
            let sender = sender.clone();
            site.spawn(move || sender.send(n));
        }
        assert!(order.iter().take(100).eq(0..100));
    }
}

#[test]
fn every_slicing_policy_gets_a_task_past_one_that_never_yields() {
    let policies: [Box<dyn Policy>; 3] =
        [Box::new(Shinjuku::default()), Box::new(MultiQueue::default()), Box::new(Fair::default())];
    for policy in policies {
        let site = Site::new::<Fifo>(|options| options.host.delay = cordage_agent::Delay::PCIE);
        site.attach(Dispatcher::new(policy).prestage(2));
        let [first, second] = flags();
        let tasks = [
            site.spawn(|| spin_until(second)),
            site.spawn(|| (spin_until(first), second.store(true, SeqCst)).1),
            site.spawn(|| first.store(true, SeqCst)),
        ];
        tasks.into_iter().for_each(|task| task.join().unwrap());
    }
}

/// Preempts the first task to run, and then runs the newest task to its end. A short slice ends at a
/// tick, and a long one by a wake-up.
#[derive(Default)]
struct Usurper<const MICROS: u64>(Vec<Task>, Option<u64>);

impl<const MICROS: u64> Policy for Usurper<MICROS> {
    fn push(&mut self, task: Task) {
        let first = *self.1.get_or_insert(task.account.id) == task.account.id;
        self.0.insert(if first { 0 } else { self.0.len() }, task);
    }

    fn pop(&mut self, _: std::time::Instant) -> Option<Task> {
        self.0.pop()
    }

    fn slice(&self, running: &Account) -> Option<Duration> {
        (self.1 == Some(running.id)).then_some(Duration::from_micros(MICROS))
    }
}

#[test]
fn a_preempted_holder_of_a_lock_frees_it_though_the_policy_never_resumes_it() {
    for (sleeping, ticking) in [(true, true), (true, false), (false, true), (false, false)] {
        let site = match ticking {
            true => Site::new::<Usurper<100>>(|_| {}),
            false => Site::new::<Usurper<2000>>(|_| {}),
        };
        let ([held, wanted], lock) = (flags(), Arc::new(Mutex::new(0)));
        let own = lock.clone();
        let holder = site.spawn(move || {
            let mut value = own.lock().unwrap();
            held.store(true, SeqCst);
            spin_until(wanted);
            *value = 7;
        });
        wait_until("the lock is held", || held.load(SeqCst));
        let waiter = site.spawn(move || {
            wanted.store(true, SeqCst);
            while !sleeping && lock.try_lock().is_err() {}
            *lock.lock().unwrap()
        });
        assert_eq!(waiter.join().unwrap(), 7);
        holder.join().unwrap();
    }
}

#[test]
fn a_preempted_thread_waits_in_the_kernel_unless_it_is_shielded() {
    let site = Site::new::<Usurper<2000>>(|_| {});
    let [usurped, left, end] = flags();
    let (sender, receiver) = mpsc::channel();
    let first = site.spawn(move || {
        without_preemption(|| {
            sender.send(rustix::thread::gettid()).unwrap();
            spin_until(usurped);
            left.store(true, SeqCst);
        });
        spin_until(end);
    });
    let stat = format!("/proc/self/task/{}/stat", receiver.recv().unwrap());
    let second = site.spawn(|| (usurped.store(true, SeqCst), spin_until(end)));
    // It makes no call of its own that could sleep.
    wait_until("it is stopped", || {
        left.load(SeqCst) && std::fs::read_to_string(&stat).unwrap().contains(") S ")
    });
    end.store(true, SeqCst);
    first.join().unwrap();
    second.join().unwrap();
}

#[test]
fn tasks_that_allocate_and_lock_run_once_each_while_agents_come_and_fail() {
    let site = Site::new::<Shinjuku>(|options| {
        (options.cores, options.host.watchdog) = (two_cores(), Duration::from_millis(20));
    });
    let (runs, shared) = (Arc::new(AtomicU32::new(0)), Arc::new(Mutex::new(BTreeSet::new())));
    let mut tasks = Vec::new();
    for round in 0..6 {
        for n in round * 20..(round + 1) * 20 {
            let (runs, shared) = (runs.clone(), shared.clone());
            tasks.push(site.spawn(move || {
                runs.fetch_add(1, SeqCst);
                (0..200).for_each(|k| _ = shared.lock().unwrap().insert(format!("{n} {k}")));
            }));
        }
        // An agent that works for a while and then hangs, dies, or is replaced.
        let Ok(mut agent) = site.connect() else { continue };
        let mut dispatcher = Dispatcher::new(Shinjuku::default()).prestage(2);
        while runs.load(SeqCst) < round * 20 + 10 && agent.turn(&mut dispatcher).is_ok() {
            let _ = agent.wait(Some(Duration::from_micros(100)));
        }
        match round % 3 {
            0 => wait_until("it is dismissed", || !site.scheduler.host().status().attached),
            1 => drop(agent),
            _ => _ = site.connect(),
        }
    }
    tasks.into_iter().for_each(|task| task.join().unwrap());
    assert_eq!((runs.load(SeqCst), shared.lock().unwrap().len()), (120, 120 * 200));
}

#[test]
fn work_prestaged_behind_a_long_task_moves_to_an_idle_core() {
    if two_cores().len() < 2 {
        return cordage_testkit::skip("the test needs two cores");
    }
    let site = Site::new::<Fifo>(|options| options.cores = two_cores());
    site.attach(Dispatcher::new(Fifo::default()).prestage(2));
    let [released, a, b, c, d] = flags();
    let long = site.spawn(move || [a, b, c, d].map(spin_until));
    site.spawn(|| spin_until(released));
    [a, b, c, d].into_iter().for_each(|flag| _ = site.spawn(|| flag.store(true, SeqCst)));
    released.store(true, SeqCst);
    long.join().unwrap();
}

#[test]
fn a_task_can_yield_block_join_and_panic_under_fifo() {
    let site = Arc::new(Site::new::<Fifo>(|_| {}));
    let ([flag], inner) = (flags(), site.clone());
    let outer = site.spawn(move || {
        inner.spawn(|| flag.store(true, SeqCst));
        while !flag.load(SeqCst) {
            yield_now();
        }
        let failed = inner.spawn(|| blocking(|| blocking(|| panic!("on purpose")))).join().is_err();
        (failed, inner.spawn(|| 5).join().unwrap())
    });
    assert_eq!(outer.join().unwrap(), (true, 5));
}

#[test]
fn an_agent_that_runs_a_core_as_a_task_is_dismissed() {
    let site = Site::new::<Fifo>(|_| {});
    let mut agent = site.connect().unwrap();
    while agent.wait(None).is_ok() {
        if let Ok(Some(Event::Published { stamp, state: State::Core { work, .. }, .. })) =
            agent.poll()
        {
            agent.create(work, &[stamp], &Decision::Run { tick: None }).unwrap();
            agent.commit(work, Wake::Yes).unwrap();
        }
    }
    assert_eq!(site.spawn(|| 1).join().unwrap(), 1);
    let why = site.scheduler.host().status().last_dismissal;
    assert_eq!(why, Some(Dismissal::Nonsense("work that is no ready task".into())));
}

#[test]
fn a_wrong_core_is_named() {
    let first = allowed_cores()[0];
    for (cores, expected) in
        [(vec![], "at least one"), (vec![9999], "9999"), (vec![first; 2], "twice")]
    {
        let mut options = SchedulerOptions::default();
        options.cores = cores;
        let error = Scheduler::new(&options, Fifo::default).err().unwrap();
        assert!(error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn fuzz_no_decision_harms_the_host() {
    let site = Site::new::<Fifo>(|_| {});
    site.scheduler.serve(<[u8]>::to_vec);
    let time = Some(Duration::from_micros(200));
    let serve = Decision::Serve { tick: time, objective: time, request: vec![1] };
    let decisions =
        [Decision::Run { tick: time }, serve.clone(), serve, Decision::Preempt, Decision::Recall];
    fuzz(30, |mutator| {
        let (mut agent, task) = (site.connect().unwrap(), site.spawn(|| 1));
        let mut decide = || -> Result<(), Error> {
            let (mut core, mut ready) = (None, None);
            while core.is_none() || ready.is_none() {
                match agent.wait(None).and_then(|_| agent.poll())? {
                    Some(Event::Published {
                        stamp,
                        state: State::Core { work, interrupts, .. },
                        ..
                    }) => {
                        core = Some((stamp, work, interrupts));
                    }
                    Some(Event::Published { stamp, .. }) => ready = Some(stamp),
                    _ => {}
                }
            }
            let ((core, work, interrupts), ready) = core.zip(ready).unwrap();
            for _ in 0..4 {
                let sound = mutator.pick(&decisions);
                let (queue, guards) = match sound {
                    Decision::Run { .. } => (work, vec![ready]),
                    Decision::Serve { .. } => (work, Vec::new()),
                    _ => (interrupts, vec![core]),
                };
                let guards = if mutator.one_in(4) { mutator.value(&guards) } else { guards };
                agent.create(queue, &guards, &mutator.value(sound))?;
                agent.commit(queue, Wake::Yes)?;
            }
            // This costs the agent its place if nothing else has.
            loop {
                agent.create(work, &[], &Decision::Run { tick: None })?;
                agent.commit(work, Wake::Yes)?;
                agent.wait(None).and_then(|_| agent.poll())?;
            }
        };
        assert!(matches!(decide(), Err(Error::Dismissed(_) | Error::Closed)));
        assert_eq!(task.join().unwrap(), 1);
    });
}
