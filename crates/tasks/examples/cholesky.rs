//! A tiled Cholesky factorisation. The loops are those of the serial algorithm, and the runtime finds the
//! parallelism from the tiles that each step declares.
//!
//!     cargo run --release -p cordage-tasks --example cholesky -- [TILES_A_SIDE]

use std::error::Error;

use cordage_tasks::Runtime;

const SIDE: usize = 16;
type Row = [f64; SIDE];

fn dot(first: &[f64], second: &[f64]) -> f64 {
    first.iter().zip(second).map(|(a, b)| a * b).sum()
}

/// Replaces a diagonal tile by its own factor.
fn factorise(tile: &mut [Row]) -> Result<(), &'static str> {
    for row in 0..SIDE {
        for column in 0..=row {
            let rest = tile[row][column] - dot(&tile[row][..column], &tile[column][..column]);
            tile[row][column] = match row == column {
                true if rest <= 0.0 => return Err("the matrix is not positive definite"),
                true => rest.sqrt(),
                false => rest / tile[column][column],
            };
        }
        tile[row][row + 1..].fill(0.0);
    }
    Ok(())
}

/// Divides a tile by the transpose of a diagonal tile's factor.
fn solve(diagonal: &[Row], tile: &mut [Row]) {
    for row in tile {
        for (column, factors) in diagonal.iter().enumerate() {
            row[column] = (row[column] - dot(&row[..column], &factors[..column])) / factors[column];
        }
    }
}

/// Subtracts the product of one tile and another's transpose.
fn subtract(left: &[Row], right: &[Row], tile: &mut [Row]) {
    for (row, left) in tile.iter_mut().zip(left) {
        row.iter_mut().zip(right).for_each(|(cell, right)| *cell -= dot(left, right));
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let tiles: usize = std::env::args().nth(1).map_or(Ok(24), |tiles| tiles.parse())?;
    let order = tiles * SIDE;
    let entry = |row: usize, column: usize| match row == column {
        true => order as f64,
        false => ((row * column + row + column) as f64).sin(),
    };
    // The tiles of the lower triangle, row by row.
    let index = |row: usize, column: usize| row * (row + 1) / 2 + column;
    let places =
        (0..tiles).flat_map(|row| (0..=row).map(move |column| (row * SIDE, column * SIDE)));
    let tile = |(top, left)| {
        (top..top + SIDE).map(move |row| std::array::from_fn(|at| entry(row, left + at)))
    };
    let mut matrix: Vec<Row> = places.flat_map(tile).collect();

    let runtime = Runtime::builder().build()?;
    runtime.run(|system| {
        let buffers: Vec<_> = matrix.chunks_mut(SIDE).map(|tile| system.buffer(tile)).collect();
        let at = |row, column| buffers[index(row, column)];
        for step in 0..tiles {
            system.task(at(step, step).update(), factorise).name("factorise").push()?;
            for row in step + 1..tiles {
                let buffers = (at(step, step).read(), at(row, step).update());
                system.task(buffers, |(diagonal, tile)| solve(diagonal, tile)).push()?;
                for column in step + 1..=row {
                    let buffers =
                        (at(row, step).read(), at(column, step).read(), at(row, column).update());
                    system
                        .task(buffers, |(left, right, tile)| subtract(left, right, tile))
                        .push()?;
                }
            }
        }
        Ok(())
    })?;

    let part = |row: usize, tile| &matrix[index(row / SIDE, tile) * SIDE + row % SIDE];
    let product = |row, column| {
        (0..=column / SIDE).map(|it| dot(part(row, it), part(column, it))).sum::<f64>()
    };
    let cells = (0..order).flat_map(|row| (0..=row).map(move |column| (row, column)));
    let errors = cells.map(|(row, column)| (product(row, column) - entry(row, column)).abs());
    let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
    println!("order {order}, {} tasks, largest error {error:.1e}", runtime.statistics().succeeded);
    if error < 1e-9 { Ok(()) } else { Err("the factors do not give the matrix back".into()) }
}
