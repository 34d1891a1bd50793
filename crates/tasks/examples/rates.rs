//! Prints how many empty tasks a second two threads get through, for the benchmarks.
//!
//!     rates independent COUNT
//!     rates wavefront SIDE

use std::error::Error;
use std::hint::black_box;
use std::time::Instant;

use cordage_tasks::{Pool, Result, Runtime, System};

fn independent(system: &mut System<'_, '_>, count: usize) -> Result<()> {
    (0..count).try_for_each(|_| system.task((), |()| black_box(())).push().map(drop))
}

/// Each cell of a square waits for the one above it and the one to its left.
fn wavefront(system: &mut System<'_, '_>, side: usize) -> Result<()> {
    let mut last = Vec::with_capacity(side);
    for row in 0..side {
        for column in 0..side {
            let neighbours = column.saturating_sub(1)..column + usize::from(row > 0);
            let cell = system.task((), |()| black_box(())).after(&last[neighbours]).push()?;
            if row == 0 { last.push(cell) } else { last[column] = cell }
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, shape, size] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: rates independent COUNT | rates wavefront SIDE".into());
    };
    let (generator, size) =
        (if shape == "wavefront" { wavefront } else { independent }, size.parse()?);
    let runtime = Runtime::builder().pool(Pool::new("cpu", 1)).build()?;
    // The first round warms up, as the peer's does.
    runtime.run(|system| generator(system, size))?;
    let (before, start) = (runtime.statistics().succeeded, Instant::now());
    runtime.run(|system| generator(system, size))?;
    let seconds = start.elapsed().as_secs_f64();
    println!("{}", (runtime.statistics().succeeded - before) as f64 / seconds);
    Ok(())
}
