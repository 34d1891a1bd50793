//! When and where tasks run.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use cordage_tasks::limits::MAX_DEPTH;
use cordage_tasks::{Error, Policy, Pool, Result, System};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::{Log, with_workers};

#[test]
fn each_policy_has_its_order() {
    for (policy, expected) in
        [(Policy::Fifo, "abcde"), (Policy::Priority, "bedac"), (Policy::EarliestDeadline, "dcabe")]
    {
        let (runtime, log) = (with_workers(0).policy(policy).build().unwrap(), Log::default());
        let hours = |hours: u64| Instant::now() + Duration::from_secs(3600 * hours);
        let soon = hours(1);
        let ran = runtime.run(|system| {
            system.task((), log.writer('a')).deadline(hours(2)).push()?;
            system.task((), log.writer('b')).priority(5).push()?;
            system.task((), log.writer('c')).priority(-1).deadline(soon).push()?;
            system.task((), log.writer('d')).priority(1).deadline(soon).push()?;
            system.task((), log.writer('e')).priority(5).push().map(drop)
        });
        assert_eq!((ran.is_ok(), &*log.take()), (true, expected), "{policy:?}");
    }
}

#[test]
fn predecessors_barriers_and_systems_outrank_priority() {
    let (runtime, log) =
        (with_workers(0).policy(Policy::Priority).build().unwrap(), &Log::default());
    let ran = runtime.run(|system| {
        let first = system.task((), log.writer('b')).priority(1).push()?;
        system.task((), log.writer('c')).priority(9).after(&[first]).push()?;
        let inner = system.system((), |system, ()| {
            system.task((), log.writer('d')).priority(0).push()?;
            // It has the system's priority.
            system.task((), log.writer('a')).push().map(drop)
        });
        let inner = inner.priority(2).push()?;
        system.task((), log.writer('e')).priority(9).after(&[inner]).push()?;
        system.task((), log.writer('f')).priority(-9).push()?;
        system.barrier();
        system.task((), log.writer('g')).priority(99).push()?;
        Ok(log.take())
    });
    assert_eq!((&*ran.unwrap(), &*log.take()), ("", "abcdefg"));
}

#[test]
fn a_task_waits_for_any_number_of_predecessors() {
    for capacity in [12, 4096] {
        let (runtime, done) =
            (with_workers(0).capacity(capacity).build().unwrap(), AtomicUsize::new(0));
        let ran = runtime.run(|system| {
            let count = |()| _ = done.fetch_add(1, Ordering::Relaxed);
            let all: Result<Vec<_>> = (0..300).map(|_| system.task((), count).push()).collect();
            let last = system.task((), |()| assert_eq!(done.load(Ordering::Relaxed), 300));
            last.after(&all?).push().map(drop)
        });
        ran.unwrap();
    }
}

#[test]
fn a_held_task_can_follow_a_later_one_and_a_cycle_is_named() {
    let (runtime, log) = (with_workers(1).build().unwrap(), Log::default());
    let mut cell = [0];
    let ran = runtime.run(|system| {
        let cell = system.buffer(&mut cell);
        let load = system.task(cell.write(), |_| log.writer('b')(())).name("load").hold()?;
        let filter = system.task(cell.read(), |_| log.writer('c')(())).name("filter").push()?;
        let store = system.task((), log.writer('d')).name("store").after(&[filter]).push()?;
        let cycle = system.order(store, load).unwrap_err();
        let expected =
            r#"these tasks would wait for each other: "load" -> "filter" -> "store" -> "load""#;
        assert_eq!(cycle.to_string(), expected);
        assert!(matches!(system.order(load, load), Err(Error::Cycle(tasks)) if tasks == ["load"]));

        let open = system.task((), log.writer('a')).hold()?;
        system.order(open, load)?;
        assert!(system.order(open, store).unwrap_err().to_string().contains("not held"));
        system.barrier();
        let late = system.task((), log.writer('e')).name("late").push()?;
        let Err(Error::Cycle(tasks)) = system.order(late, load) else { panic!("no cycle") };
        assert_eq!(tasks, ["load", "a barrier", "late"]);
        system.release(load)
    });
    assert_eq!((ran.is_ok(), &*log.take()), (true, "abcde"));
}

#[test]
fn a_full_pool_pushes_back() {
    let (runtime, done) = (with_workers(0).capacity(8).build().unwrap(), AtomicUsize::new(0));
    let count = |()| _ = done.fetch_add(1, Ordering::Relaxed);
    let ran = runtime.run(|system| {
        let accepted = (0..100).take_while(|_| system.task((), count).try_push().is_ok()).count();
        assert_eq!((accepted, done.load(Ordering::Relaxed)), (8, 0));
        for pushed in accepted + 1..=100 {
            system.task((), count).push()?;
            assert!(pushed - done.load(Ordering::Relaxed) <= 8);
        }
        system.wait()?;
        let refusal = (0..100).find_map(|_| system.task((), count).hold().err());
        assert!(matches!(refusal, Some(Error::Exhausted)));
        Ok(())
    });
    assert_eq!((ran.is_ok(), done.into_inner()), (true, 108));
}

#[test]
fn pools_keep_to_their_kind_and_core_and_share_their_work() {
    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).rfind(|core| allowed.is_set(*core)).unwrap();
    let runtime = with_workers(0).pool(Pool::new("dsp", 3).cores([core])).build().unwrap();
    let (dsp, together, names) =
        (runtime.kind("dsp").unwrap(), Barrier::new(3), Mutex::new(Vec::new()));
    let meet = |()| {
        let own = sched_getaffinity(None).unwrap();
        assert!(own.count() == 1 && own.is_set(core));
        names.lock().unwrap().push(std::thread::current().name().unwrap().to_owned());
        together.wait();
    };
    let ran = runtime.run(|system| {
        // All three become ready on one thread, and can only meet if the others steal.
        let first = system.task((), |()| ()).kind(dsp).hold()?;
        (0..3).try_for_each(|_| system.task((), meet).kind(dsp).after(&[first]).push().map(drop))
    });
    ran.unwrap();
    names.lock().unwrap().sort();
    assert_eq!(*names.lock().unwrap(), ["dsp 1", "dsp 2", "dsp 3"]);
}

#[test]
fn missed_deadlines_and_overruns_are_counted_and_reported() {
    let reported = Arc::new(Mutex::new(Vec::new()));
    let report = reported.clone();
    let builder =
        with_workers(1).on_missed_deadline(move |it| report.lock().unwrap().push(it.clone()));
    let (runtime, start, hour) =
        (builder.build().unwrap(), Instant::now(), Duration::from_secs(3600));
    let millisecond = Duration::from_millis(1);
    let ran = runtime.run(|system| {
        system.task((), |()| ()).name("punctual").deadline(start + hour).worst_case(hour).push()?;
        let frame = system.system((), move |system, ()| {
            let slow = system.task((), move |()| std::thread::sleep(2 * millisecond));
            slow.name("slow").worst_case(millisecond).push().map(drop)
        });
        frame.name("frame").deadline(start + millisecond).push().map(drop)
    });
    ran.unwrap();
    let statistics = runtime.statistics();
    assert_eq!((statistics.succeeded, statistics.missed_deadlines, statistics.overruns), (3, 2, 1));
    assert_eq!(Vec::from_iter(statistics.misses.iter().map(|it| it.task())), ["slow", "frame"]);
    assert!(statistics.misses.iter().all(|miss| miss.late >= millisecond));
    assert_eq!(statistics.misses, *reported.lock().unwrap());
}

#[test]
fn bad_settings_and_arguments_are_named() {
    let refusal = |builder: cordage_tasks::Builder| builder.build().err().unwrap().to_string();
    assert!(refusal(with_workers(0).capacity(0)).contains("capacity is 1 to"));
    assert!(refusal(with_workers(0).pool(Pool::new("dsp", 0))).contains("1 to 1024 threads"));
    assert!(
        refusal(with_workers(0).pool(Pool::new("dsp", 1).cores([99_999]))).contains("core 99999")
    );

    let (runtime, mut cell) = (with_workers(0).build().unwrap(), [1]);
    assert!(runtime.kind("gpu").unwrap_err().to_string().contains(r#"only ["cpu"]"#));
    let ran = runtime.run(|system| {
        let cell = system.buffer(&mut cell);
        let aliased = system.task((cell.read(), cell.write()), |(_, cell)| cell[0] = 9).push();
        assert!(aliased.err().unwrap().to_string().contains("only once"));
        system.task(cell.update(), |cell| cell[0] += 1).push().map(drop)
    });
    assert_eq!((ran.is_ok(), cell), (true, [2]));

    fn nest<'s>(system: &mut System<'s, '_>, depth: &'s AtomicUsize) -> Result<()> {
        let inner = system.system((), |system, ()| {
            depth.fetch_add(1, Ordering::Relaxed);
            nest(system, depth)
        });
        inner.push().map(drop)
    }
    let depth = AtomicUsize::new(0);
    let error = runtime.run(|system| nest(system, &depth)).unwrap_err();
    assert!(error.to_string().contains("nest at most 32 deep"), "{error}");
    assert_eq!(depth.into_inner(), MAX_DEPTH);
}
