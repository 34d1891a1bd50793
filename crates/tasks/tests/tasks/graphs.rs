//! Random graphs give the result of running their tasks one after another.

use cordage_tasks::{Buffer, Kind, Policy, Pool, Result, System};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::with_workers;

/// A step on a row of cells, by their indices.
enum Step {
    Copy {
        from: usize,
        to: usize,
    },
    Mix {
        from: [usize; 2],
        to: usize,
        priority: i32,
    },
    /// Mixes only if a cell is odd by then.
    Branch {
        on: usize,
        to: usize,
    },
    Barrier,
    Wait,
    /// A system that is given three cells.
    Nested([usize; 3], Vec<Step>),
}

fn program(random: &mut SmallRng, cells: usize, steps: usize, depth: usize) -> Vec<Step> {
    let step = |_| {
        let mut picks: Vec<usize> = (0..cells).collect();
        (0..3).for_each(|at| picks.swap(at, random.random_range(at..cells)));
        // Cell 0 gathers long runs of readers.
        let [from, other, to] =
            [if picks[2] != 0 && random.random() { 0 } else { picks[0] }, picks[1], picks[2]];
        match random.random_range(0..100) {
            0 => Step::Wait,
            1..3 => Step::Branch { on: from, to },
            3..6 => Step::Barrier,
            6..16 if depth < 4 => {
                let steps = random.random_range(0..20);
                Step::Nested([picks[0], other, to], program(random, 3, steps, depth + 1))
            }
            6..40 => Step::Copy { from, to },
            _ => Step::Mix { from: [from, other], to, priority: random.random_range(-2..3) },
        }
    };
    (0..steps).map(step).collect()
}

fn mix(cell: &mut u64, first: u64, second: u64) {
    *cell =
        (*cell ^ first).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(23).wrapping_add(second);
}

fn serial(steps: &[Step], cells: &mut [u64]) {
    for step in steps {
        match step {
            Step::Copy { from, to } => cells[*to] = !cells[*from],
            Step::Mix { from, to, .. } => {
                let [first, second] = from.map(|at| cells[at]);
                mix(&mut cells[*to], first, second);
            }
            Step::Branch { on, to } if cells[*on] % 2 == 1 => mix(&mut cells[*to], 1, 2),
            Step::Nested(given, steps) => {
                let mut inner = given.map(|at| cells[at]);
                serial(steps, &mut inner);
                given.iter().zip(inner).for_each(|(at, value)| cells[*at] = value);
            }
            _ => {}
        }
    }
}

fn generate<'s>(
    system: &mut System<'s, '_>,
    steps: &'s [Step],
    cells: &[Buffer<'s, u64>],
    kinds: [Kind; 2],
) -> Result<()> {
    for (index, step) in steps.iter().enumerate() {
        let kind = kinds[usize::from(index % 3 == 0)];
        match step {
            Step::Copy { from, to } => {
                let buffers = (cells[*from].read(), cells[*to].write());
                system.task(buffers, |(from, to)| to[0] = !from[0]).kind(kind).push()?;
            }
            Step::Mix { from, to, priority } => {
                let buffers = (from.map(|at| cells[at].read()), cells[*to].update());
                let task = system.task(buffers, |([a, b], to)| mix(&mut to[0], a[0], b[0]));
                task.priority(*priority).push()?;
            }
            Step::Branch { on, to } => {
                if system.read(cells[*on])?[0] % 2 == 1 {
                    system.task(cells[*to].update(), |to| mix(&mut to[0], 1, 2)).push()?;
                }
            }
            Step::Barrier => system.barrier(),
            Step::Wait => system.wait()?,
            Step::Nested(given, steps) => {
                let inner =
                    system.system(given.map(|at| cells[at].update()), move |system, cells| {
                        let cells = cells.map(|cell| system.buffer(cell));
                        generate(system, steps, &cells, kinds)
                    });
                inner.kind(kind).push()?;
            }
        }
    }
    Ok(())
}

#[test]
fn random_graphs_give_the_serial_result() {
    for seed in 0..144u64 {
        let mut random = SmallRng::seed_from_u64(seed);
        let policy = [Policy::Fifo, Policy::Priority, Policy::EarliestDeadline][seed as usize % 3];
        let capacity = [1, 3, 40, 4096][seed as usize / 3 % 4];
        let builder = with_workers([0, 1, 3][seed as usize / 12 % 3]).pool(Pool::new("other", 1));
        let runtime = builder.policy(policy).capacity(capacity).build().unwrap();
        let kinds =
            [Kind::default(), runtime.kind(if seed < 108 { "cpu" } else { "other" }).unwrap()];

        let mut cells: Vec<u64> =
            (0..random.random_range(3..40)).map(|_| random.random()).collect();
        let (steps, mut expected) = (program(&mut random, cells.len(), 300, 0), cells.clone());
        serial(&steps, &mut expected);
        let ran = runtime.run(|system| {
            let cells: Vec<_> = cells.chunks_mut(1).map(|cell| system.buffer(cell)).collect();
            generate(system, &steps, &cells, kinds)
        });
        ran.unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(cells, expected, "seed {seed}");
    }
}

#[test]
fn several_threads_run_graphs_at_once() {
    let runtime = with_workers(2).capacity(16).build().unwrap();
    let run = |seed| {
        let steps = program(&mut SmallRng::seed_from_u64(seed), 8, 2000, 0);
        let (mut cells, mut expected) = ([seed; 8], [seed; 8]);
        serial(&steps, &mut expected);
        let ran = runtime.run(|system| {
            let cells: Vec<_> = cells.chunks_mut(1).map(|cell| system.buffer(cell)).collect();
            generate(system, &steps, &cells, [Kind::default(); 2])
        });
        assert_eq!((ran.is_ok(), cells), (true, expected), "seed {seed}");
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || run(seed))));
}
