//! Open MPI by each of its three ways to a verbs device.

use std::time::Duration;

use cordage_testkit::{Command, Fabric, hpcc};

use super::on_a_fabric;

pub const UCX: &str = "--mca pml ucx -x UCX_TLS=rc_verbs,ud_verbs,self";
pub const OFI: &str = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs;ofi_rxm";
const OPENIB: &str = "--mca pml ob1 --mca btl openib,self --mca btl_openib_allow_ib 1";

/// Completes an `mpirun` command up to the program.
pub fn launch(mpirun: Command, way: &str, ranks: u32) -> Command {
    let options = format!("{way} --oversubscribe --bind-to none -np {ranks}");
    mpirun.words(&options).timeout(Duration::from_secs(240))
}

/// NetPIPE's integrity check, from a few bytes to beyond a mebibyte.
fn netpipe(fabric: &Fabric, way: &str) {
    const REPEATS: u64 = 5;
    let options = format!("NPopenmpi -i -n {REPEATS} -u {}", 2 << 20);
    let output = launch(fabric.run("mpirun"), way, 2).words(&options).succeed();
    // A line a size: "12: 257 bytes 5 times --> Integrity check passed".
    let lines = output.stderr.lines().filter(|line| line.contains(" times --> "));
    let size = |line: &str| {
        assert!(line.ends_with("Integrity check passed"), "{output}");
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    };
    let sizes: Vec<u64> = lines.map(size).collect();
    assert!(sizes.last() > Some(&(1 << 20)), "{output}");
    let round_trips = 2 * REPEATS;
    fabric
        .assert_carried(round_trips * sizes.len() as u64, round_trips * sizes.iter().sum::<u64>());
}

fn challenge(fabric: &Fabric, options: &[&str], way: &str, grid: [u32; 2]) {
    const ORDER: u32 = 320;
    let ranks = grid[0] * grid[1];
    hpcc::prepare(fabric, ORDER, grid);
    launch(fabric.run_with(options, "mpirun"), way, ranks).arg("hpcc").succeed();
    let report = hpcc::assert_passed(fabric);
    assert!(report.contains(&format!("\nCommWorldProcs={ranks}\n")), "{report}");
    // The ring test alone has every rank send messages of 2,000,000 bytes.
    fabric.assert_carried(1000, u64::from(ranks) * 2_000_000);
}

/// UCX has threads, keeps freed memory registered, and patches the calls that `--remap` hooks.
#[test]
fn hpcc_passes_with_its_memory_remapped() {
    on_a_fabric(|fabric| challenge(fabric, &["--remap"], UCX, [1, 2]));
}

macro_rules! ways {
    ($($name:ident: $way:expr),*) => {
        $(mod $name {
            use super::*;

            #[test]
            fn netpipe_integrity() {
                on_a_fabric(|fabric| netpipe(fabric, $way));
            }

            #[test]
            fn hpcc_on_two_ranks() {
                on_a_fabric(|fabric| challenge(fabric, &[], $way, [1, 2]));
            }

            #[test]
            fn hpcc_on_eight_ranks() {
                on_a_fabric(|fabric| challenge(fabric, &[], $way, [2, 4]));
            }
        })*
    };
}

ways!(ucx: UCX, ofi: OFI, openib: OPENIB);
