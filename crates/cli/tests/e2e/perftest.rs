//! Stock perftest, with each option where the program offers it.
//!
//! Runs are short: they check that a program works, never how fast.

use std::time::Duration;

use cordage_testkit::Setup;

const ITERATIONS: u64 = 20;

/// `-a` tries every power of two from 2 bytes to 8 MiB.
const ALL_SIZES: usize = 23;

/// perftest spins for a fifth of a second a size to calibrate its clock, longer on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(300);

fn perftest(setup: Setup, program: &str, options: &str) {
    let Some(fabric) = setup.start() else { return };
    let port = fabric.free_port();
    // Without -F, a busy machine upsets the measurement of the CPU's clock, which is fatal.
    let common = format!("-d cordage0 -F -n {ITERATIONS} -p {port}");
    let server = fabric.run(program).words(&common).words(options).timeout(TIMEOUT);
    let (_, client) = server.clone().serve(port, server.arg("127.0.0.1"));

    // Each line of results starts with the size and the number of iterations.
    let size = |line: &str| line.split_whitespace().next()?.parse::<u64>().ok();
    let sizes: Vec<_> = client.stdout.lines().filter_map(size).collect();
    assert_eq!(sizes.len(), if options.contains("-a") { ALL_SIZES } else { 1 }, "{client}");
    let messages = ITERATIONS * sizes.len() as u64;
    fabric.assert_carried(messages, ITERATIONS * sizes.iter().sum::<u64>());
}

/// Makes a module of each program, with a test for each set of options.
macro_rules! matrix {
    ($($program:ident { $($test:ident: $options:literal),* $(,)? })*) => {
        $(mod $program {
            use super::*;

            #[test]
            fn plain() {
                perftest(Setup::default(), stringify!($program), "");
            }

            #[test]
            fn in_a_container() {
                perftest(Setup::default().container(), stringify!($program), "");
            }

            $(#[test]
            fn $test() {
                perftest(Setup::default(), stringify!($program), $options);
            })*
        })*
    };
}

matrix! {
    ib_send_lat { all_sizes: "-a", events: "-e", uc: "-c UC", ud: "-c UD" }
    ib_write_lat { all_sizes: "-a", uc: "-c UC" }
    ib_read_lat { all_sizes: "-a", events: "-e" }
    ib_atomic_lat { events: "-e", compare_and_swap: "-A CMP_AND_SWAP" }
    ib_send_bw {
        all_sizes: "-a", events: "-e", both_ways: "-b", eight_qps: "-q 8", srq: "--use-srq",
        post_list: "-l 4", uc: "-c UC", ud: "-c UD -s 4096",
    }
    ib_write_bw { all_sizes: "-a", both_ways: "-b", eight_qps: "-q 8", uc: "-c UC" }
    ib_read_bw { all_sizes: "-a", events: "-e", both_ways: "-b", eight_qps: "-q 8" }
    ib_atomic_bw { events: "-e", both_ways: "-b", eight_qps: "-q 8" }
}
