//! Remote pools, and what happens when they are lost.

use std::time::Duration;

use cordage_fabric::{Device, Options};
use cordage_tasks::{Builder, Kernel, Pool, RemotePool, Result, Runtime, Server};
use cordage_testkit::{Command, Process, Signal, wait_until};
use tempfile::TempDir;

use crate::{example, with_workers};

/// A fabric that this process is on too.
pub struct Site {
    pub directory: TempDir,
    pub device: Device,
}

impl Site {
    pub fn new() -> Self {
        let directory = TempDir::with_prefix_in("cordage-test-", "/dev/shm").unwrap();
        let device = Device::open(&Options::in_directory(directory.path())).unwrap();
        Self { directory, device }
    }

    fn serve(&self, port: u16) -> Process {
        let command =
            Command::host(example("offload")).env("CORDAGE_FABRIC", self.directory.path());
        let mut server = command.words(&format!("serve {port}")).spawn();
        server.wait_for_output("serving");
        server
    }

    fn pool(&self, port: u16) -> RemotePool {
        RemotePool::new("sorter", &self.device, "", port)
    }
}

/// Stops a server. Until all its threads have stopped, one of them could still answer.
fn freeze(server: &mut Process) {
    server.signal(Signal::STOP);
    server.wait_until("it has stopped", |server| {
        let threads = std::fs::read_dir(format!("/proc/{}/task", server.id())).unwrap().flatten();
        threads
            .map(|thread| std::fs::read_to_string(thread.path().join("stat")))
            .all(|it| it.unwrap().contains(") T "))
    });
}

/// Sorts 40 blocks, calling `meanwhile` when all have been pushed.
fn sort(runtime: &Runtime, meanwhile: impl FnOnce()) -> Result<()> {
    let local = |_, _: &[&[u8]], outputs: &mut [&mut [u8]]| {
        outputs[0].as_chunks_mut::<4>().0.sort_by_key(|it| u32::from_ne_bytes(*it))
    };
    let (kernel, sorter) = (Kernel::new("sort", local)?, runtime.kind("sorter")?);
    let mut numbers: Vec<u32> = (0..40_000).rev().collect();
    runtime.run(|system| {
        for block in numbers.chunks_mut(1000) {
            let operands = [system.buffer(block).update().into()];
            system.call(&kernel, 0, &operands)?.kind(sorter).push()?;
        }
        meanwhile();
        Ok(())
    })?;
    let expected = (0..40).rev().flat_map(|block| block * 1000..(block + 1) * 1000);
    assert!(numbers.into_iter().eq(expected));
    Ok(())
}

#[test]
fn a_dead_pools_calls_run_in_another() {
    let others: [fn(&Site, Builder) -> Builder; 2] = [
        |site, builder| builder.remote_pool(site.pool(2)),
        |_, builder| builder.pool(Pool::new("sorter", 1)),
    ];
    for other in others {
        let site = Site::new();
        let (mut doomed, _survivor) = (site.serve(1), site.serve(2));
        let runtime = other(&site, with_workers(0).remote_pool(site.pool(1))).build().unwrap();
        sort(&runtime, || ()).unwrap();
        freeze(&mut doomed);
        sort(&runtime, || drop(doomed.kill())).unwrap();
        assert_eq!((runtime.statistics().succeeded, runtime.statistics().failed), (80, 0));
    }
}

#[test]
fn calls_fail_with_their_last_pool_and_work_again_when_it_is_back() {
    let site = Site::new();
    let mut server = site.serve(1);
    let runtime = with_workers(0).remote_pool(site.pool(1)).build().unwrap();
    freeze(&mut server);
    let error = sort(&runtime, || drop(server.kill())).unwrap_err().to_string();
    assert!(
        error.contains(r#"task "sort" failed: the pool sorter at :1 is lost: it has ended"#),
        "{error}"
    );
    assert!(error.contains("40 failed"), "{error}");

    let _server = site.serve(1);
    wait_until("the pool is back", || sort(&runtime, || ()).is_ok());
}

#[test]
fn a_pool_that_hangs_is_given_up() {
    let site = Site::new();
    let mut server = site.serve(1);
    let pool = site.pool(1).calls(1).timeout(Duration::from_millis(1));
    let runtime = with_workers(0).remote_pool(pool).build().unwrap();
    freeze(&mut server);
    let error = sort(&runtime, || ()).unwrap_err().to_string();
    assert!(error.contains("no answer within 1ms"), "{error}");
}

#[test]
fn buffers_of_every_mode_and_size_travel_and_errors_come_back() {
    let shuffle = || {
        Kernel::new("shuffle", |parameter, inputs, outputs| {
            let ([first, empty], [written, updated]) = (inputs, outputs) else {
                panic!("the wrong shape")
            };
            assert!(empty.is_empty());
            written.iter_mut().zip(first.iter().cycle()).for_each(|(to, from)| *to = *from);
            updated.iter_mut().for_each(|byte| *byte += parameter as u8);
            if parameter == 0 { Err("é".repeat(1000)) } else { Ok(()) }
        })
        .unwrap()
    };
    let (site, kernel, unknown) =
        (Site::new(), shuffle(), Kernel::new("other", |_, _, _| ()).unwrap());
    let server = Server::bind(&site.device, 0, vec![shuffle()]).unwrap();
    let runtime = with_workers(1).remote_pool(site.pool(server.port())).build().unwrap();
    let kind = runtime.kind("sorter").unwrap();
    let call = |kernel: &Kernel, parameter, len| {
        let (mut written, mut updated) = (vec![9u8; len], [1u8; 65]);
        let ran = runtime.run(|system| {
            let operands = [
                system.buffer(&mut written).write().into(),
                system.constant(&[1u8, 2, 3]).into(),
                system.buffer(&mut updated).update().into(),
                system.constant::<u64>(&[]).into(),
            ];
            system.call(kernel, parameter, &operands)?.kind(kind).push().map(drop)
        });
        (ran.map_err(|error| error.to_string()), written, updated)
    };
    let results = std::thread::scope(|scope| {
        (0..2).for_each(|_| _ = scope.spawn(|| server.serve().unwrap()));
        let good = [0, 1, 4097, 3 << 20].map(|len| call(&kernel, 5, len));
        let bad = [call(&kernel, 0, 3), call(&unknown, 1, 3), call(&kernel, 1, 65 << 20)];
        let panicked =
            runtime.run(|system| system.call(&kernel, 1, &[])?.kind(kind).push().map(drop));
        server.stop();
        (good, bad, panicked)
    });
    for (result, written, updated) in results.0 {
        assert_eq!((result, updated), (Ok(()), [6; 65]));
        assert!(written.iter().zip([1, 2, 3].iter().cycle()).all(|(a, b)| a == b));
    }
    for ((result, written, updated), cause) in
        results.1.into_iter().zip(["éé", "has no kernel", "at most 67108864"])
    {
        assert!(result.as_ref().is_err_and(|error| error.contains(cause)), "{result:?}");
        assert!(written.iter().all(|byte| *byte == 9) && updated == [1; 65]);
    }
    assert!(results.2.unwrap_err().to_string().contains("it panicked: the wrong shape"));
    let closure = runtime.run(|system| system.task((), |()| ()).kind(kind).push().map(drop));
    assert!(closure.unwrap_err().to_string().contains("run only kernels"));
}
