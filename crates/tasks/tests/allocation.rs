//! Ten million tasks allocate nothing. It is a program of its own, because it counts for the whole process.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use cordage_tasks::{Policy, Pool, Runtime};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it passes everything on. Growing goes through `alloc`, by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn the_steady_state_allocates_nothing() {
    for (policy, tasks) in [(Policy::Fifo, 10_000_000), (Policy::EarliestDeadline, 500_000)] {
        let runtime = Runtime::builder().pool(Pool::new("cpu", 1)).policy(policy).build().unwrap();
        let (mut step, mut cells, deadline) = ([1u64], [0u64; 50], Instant::now());
        let before = ALLOCATIONS.load(Ordering::Relaxed);
        let ran = runtime.run(|system| {
            let step = system.buffer(&mut step);
            let cells: Vec<_> = cells.chunks_mut(1).map(|cell| system.buffer(cell)).collect();
            for (index, cell) in (0..tasks).zip(cells.iter().cycle()) {
                if index % 1000 != 0 {
                    system
                        .task((step.read(), cell.update()), |(step, cell)| cell[0] += step[0])
                        .push()?;
                    continue;
                }
                let inner = system.system(cell.update(), |system, cell| {
                    let cell = system.buffer(cell);
                    system.task(cell.update(), |cell| cell[0] += 1).name("late").push().map(drop)
                });
                inner.deadline(deadline).push()?;
            }
            Ok(())
        });
        // The few that there are make tables grow to their working size, which doubling bounds.
        let allocations = ALLOCATIONS.load(Ordering::Relaxed) - before;
        assert!(allocations < 100, "{allocations} allocations for {tasks} tasks");
        assert_eq!((ran.is_ok(), cells.iter().sum::<u64>()), (true, tasks));
    }
}
