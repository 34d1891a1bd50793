//! The program behind `make bench`. It is an example so that `cordage` stays the only binary.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use cordage_bench::{SUITES, Suite, chart, report, tail};

/// Measures cordage against its peers, in interleaved runs.
#[derive(Parser)]
struct Options {
    /// The suite to run
    #[arg(value_parser = suite)]
    suite: &'static Suite,
    /// Run only these rows
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    row: Vec<String>,
    /// How many times to run each side, in place of the suite's own number
    #[arg(long, value_name = "N")]
    rounds: Option<NonZeroUsize>,
    /// Print one JSON object a row in place of the table
    #[arg(long)]
    json: bool,
    /// Also draw the results, as DIR/SUITE.svg
    #[arg(long, value_name = "DIR")]
    charts: Option<PathBuf>,
}

fn suite(name: &str) -> Result<&'static Suite, String> {
    SUITES.iter().find(|suite| suite.name == name).ok_or_else(|| {
        let names: Vec<_> = SUITES.iter().map(|suite| suite.name).collect();
        format!("the suites are {}", names.join(", "))
    })
}

fn run(options: &Options) -> Result<(), String> {
    let suite = options.suite;
    let rounds = options.rounds.map_or(suite.rounds, NonZeroUsize::get);
    let rows = suite.select(&options.row)?;
    if !options.json {
        println!("{}", report::heading(rounds));
    }
    let mut outcomes = Vec::new();
    for row in rows {
        let outcome = row.measure(rounds);
        println!("{}", if options.json { report::json(&outcome) } else { report::line(&outcome) });
        outcomes.push(outcome);
    }
    let Some(directory) = &options.charts else { return Ok(()) };
    let save = |name: &str, svg: String| {
        let path = directory.join(name).with_extension("svg");
        std::fs::create_dir_all(directory)
            .and_then(|()| std::fs::write(&path, svg))
            .map_err(|error| format!("cannot write {}: {error}", path.display()))
    };
    save(suite.name, chart::svg(&outcomes))?;
    if suite.name == "sched" && options.row.is_empty() {
        save("sched-tail", tail::svg())?;
    }
    Ok(())
}

fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(message) => {
            eprintln!("error: {message}");
            ExitCode::FAILURE
        }
    }
}
