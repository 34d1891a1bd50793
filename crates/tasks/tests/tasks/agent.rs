//! Scheduling by an agent in another process.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use cordage_agent::{Agent, Event, HostOptions, Policy as _, Wake};
use cordage_fuzz::fuzz;
use cordage_tasks::agent::{Ranked, Resource, Scheduling};
use cordage_tasks::{Policy, Runtime};
use cordage_testkit::wait_until;

use crate::remote::Site;
use crate::{Log, example, with_workers};

/// The order in which three tasks run that are ready together, behind one that takes the vacancy.
fn order(runtime: &Runtime) -> String {
    let log = Log::default();
    let ran = runtime.run(|system| {
        let decided = runtime.statistics().agent_decisions;
        system.task((), |()| ()).push()?;
        wait_until("it is staged", || runtime.statistics().agent_decisions > decided);
        [('a', 3, 0), ('b', 1, 1), ('c', 2, 2)].into_iter().try_for_each(
            |(letter, hours, priority)| {
                let task = system.task((), log.writer(letter)).priority(priority);
                task.worst_case(Duration::from_secs(3600 * hours)).push().map(drop)
            },
        )
    });
    ran.map(|()| log.take()).unwrap()
}

#[test]
fn an_agent_chooses_the_order_and_its_death_loses_no_task() {
    let (site, mut options) = (Site::new(), HostOptions::default());
    options.watchdog = Duration::from_secs(3600);
    let runtime = with_workers(0).policy(Policy::Priority).agent(options).build().unwrap();
    assert_eq!(order(&runtime), "cba");

    let host = runtime.host().unwrap();
    host.listen(&site.device, "127.0.0.1:0".parse().unwrap()).unwrap();
    let mut agent = Command::new(example("shortest_first"));
    host.start_agent(agent.env("CORDAGE_FABRIC", site.directory.path())).unwrap();
    wait_until("the agent has attached", || host.status().attached);
    assert_eq!(order(&runtime), "bca");

    let mut counts = [0; 600];
    let ran = runtime.run(|system| {
        counts.iter_mut().enumerate().try_for_each(|(index, count)| {
            let task = system.task((), move |()| {
                *count += 1;
                (index == 200).then(|| host.kill_agent());
            });
            task.push().map(drop)
        })
    });
    assert_eq!((ran.is_ok(), counts, host.status().attached), (true, [1; 600], false));
    assert_eq!(order(&runtime), "cba");
}

#[test]
fn fuzz_no_decision_loses_or_repeats_a_task() {
    let (site, mut options) = (Site::new(), HostOptions::default());
    options.watchdog = Duration::from_secs(3600);
    let runtime = with_workers(1).agent(options).build().unwrap();
    let address = runtime.host().unwrap().listen(&site.device, ([127, 0, 0, 1], 0).into()).unwrap();
    fuzz(20, |mutator| {
        let mut agent = Agent::<Scheduling>::connect(&site.device, address, "").unwrap();
        let (counts, mut ranked) = ([0; 4].map(AtomicU32::new), Ranked::by(|task| task.deadline));
        let decide = move || -> cordage_agent::Result<()> {
            let (mut task, mut vacancy) = (None, None);
            let (queue, guards) = loop {
                agent.wait(None)?;
                let Some(event) = agent.poll()? else { continue };
                // The agent's side of the protocol, too.
                ranked.observe(mutator.value(&event));
                match event {
                    Event::Published { stamp, state: Resource::Ready(_), .. } => task = Some(stamp),
                    Event::Published { stamp, queue, .. } => vacancy = Some((queue, stamp)),
                    _ => {}
                }
                if let Some((task, (queue, vacancy))) = task.zip(vacancy) {
                    break (queue, vec![task, vacancy]);
                }
            };
            // The last has no guards, which costs the agent its place if nothing else has.
            for guards in [mutator.value(&guards), mutator.value(&guards), guards, Vec::new()] {
                agent.create(queue, &guards, &())?;
                agent.commit(queue, Wake::Yes)?;
            }
            loop {
                agent.wait(None).and_then(|_| agent.poll())?;
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(decide);
            let ran = runtime.run(|system| {
                counts.iter().try_for_each(|count| {
                    system.task((), move |()| _ = count.fetch_add(1, SeqCst)).push().map(drop)
                })
            });
            ran.unwrap();
        });
        assert_eq!(counts.map(AtomicU32::into_inner), [1; 4]);
    });
}
