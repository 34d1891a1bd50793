//! Scheduling by an agent in another process.

use std::process::Command;
use std::time::Duration;

use cordage_agent::HostOptions;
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
