//! A failure cancels what depends on it, and nothing else.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use cordage_tasks::{Error, Failures, Result};

use crate::{Log, with_workers};

fn failures(result: Result<()>) -> Failures {
    let Err(Error::Failed(failures)) = result else { panic!("{result:?}") };
    failures
}

#[test]
fn only_what_needs_a_failed_task_is_cancelled() {
    // Once with the failure still to come when its dependents are added, and once long after it.
    for early in [false, true] {
        let (runtime, log) = (with_workers(0).build().unwrap(), &Log::default());
        let (mut cells, token) = ([0; 3], Arc::new(()));
        let failures = failures(runtime.run(|system| {
            let [source, bad, derived] =
                cells.each_mut().map(|it| system.buffer(std::slice::from_mut(it)));
            let failing = system.task((source.read(), bad.write()), |_| Err("no signal"));
            let failing = failing.name("decode").push()?;
            if early {
                assert!(system.wait_for(failing).is_err() && system.read(bad).is_err());
                (0..5000).try_for_each(|_| system.task((), |()| ()).push().map(drop))?;
            }
            let token = token.clone();
            system.task((bad.read(), derived.write()), move |_| drop(token)).push()?;
            system.task(derived.update(), |_| log.writer('X')(())).push()?;
            system.task((), log.writer('X')).after(&[failing]).push()?;
            system
                .system(bad.read(), |_, _| -> Result<()> { panic!("it was to be cancelled") })
                .push()?;

            system.task(source.write(), |_| log.writer('a')(())).push()?;
            system.barrier();
            system.task(bad.write(), |bad| bad[0] = 7).push()?;
            system.task(bad.read(), |_| log.writer('b')(())).push().map(drop)
        }));
        assert_eq!((&*log.take(), cells, Arc::strong_count(&token)), ("ab", [0, 7, 0], 1));
        let expected = r#"task "decode" failed: no signal; 1 failed and 4 cancelled in all"#;
        assert_eq!(failures.to_string(), expected);
        assert_eq!((runtime.statistics().failed, runtime.statistics().cancelled), (1, 4));
        runtime.run(|system| system.task((), |()| ()).push().map(drop)).unwrap();
    }
}

#[test]
fn a_failure_reaches_through_many_predecessors_and_a_long_chain() {
    let runtime = with_workers(0).capacity(100_000).build().unwrap();
    let failures = failures(runtime.run(|system| {
        let task = |index| if index == 17 { Err("no") } else { Ok(()) };
        let all: Result<Vec<_>> =
            (0..30).map(|at| system.task((), move |()| task(at)).push()).collect();
        let first = system.task((), |()| ()).after(&all?).push()?;
        (0..90_000)
            .try_fold(first, |last, _| system.task((), |()| ()).after(&[last]).push())
            .map(drop)
    }));
    assert_eq!((failures.failed, failures.cancelled), (1, 90_001));
}

#[test]
fn a_panic_fails_its_task_and_its_system_and_spares_the_worker() {
    let (runtime, log) = (with_workers(1).build().unwrap(), &Log::default());
    let failures = failures(runtime.run(|system| {
        let frame = system.system((), |system, ()| {
            system.task((), |()| -> () { panic!("out of {}", "range") }).name("fft").push()?;
            system.task((), log.writer('a')).push()?;
            system.wait()
        });
        let frame = frame.push()?;
        system.task((), log.writer('X')).after(&[frame]).push()?;
        system.barrier();
        let broken = system.system((), |system, ()| {
            system.task((), log.writer('b')).push()?;
            panic!("no more")
        });
        broken.name("generator").push().map(drop)
    }));
    let causes = Vec::from_iter(failures.first.iter().map(|it| (&*it.task, &*it.cause)));
    assert_eq!(
        causes,
        [("fft", "it panicked: out of range"), ("generator", "it panicked: no more")]
    );
    assert_eq!((failures.cancelled, &*log.take()), (1, "ab"));
}

#[test]
fn a_generator_that_panics_still_waits_for_its_tasks() {
    let (runtime, mut cell) = (with_workers(0).build().unwrap(), [0]);
    let unwound = std::panic::catch_unwind(AssertUnwindSafe(|| {
        runtime.run::<()>(|system| {
            let (cell, own, large) = (system.buffer(&mut cell), system.own(vec![2]), [3; 1000]);
            system
                .task((own.read(), cell.write()), move |(own, cell)| cell[0] = own[0] * large[999])
                .hold()?;
            panic!("gone")
        })
    }));
    assert_eq!((unwound.is_err(), cell), (true, [6]));
}
