//! Linux's own NBD and AoE drivers, in an emulated machine.

use cordage_testkit::{SoftRoce, have_program, repository, require};

#[test]
fn the_kernels_drivers_keep_a_file_system() {
    require!(
        have_program("nbd-client") || std::path::Path::new("/usr/sbin/nbd-client").exists(),
        "it needs nbd-client"
    );
    let Some(guest) = SoftRoce::new() else { return };
    guest.stage(repository().join("crates/cli/tests/block/drivers"));
    let output = guest.run("drivers").succeed();
    for line in ["NBD has kept the files", "AoE has kept the files", "NBD has what AoE wrote"] {
        output.assert_contains(line);
    }
}
