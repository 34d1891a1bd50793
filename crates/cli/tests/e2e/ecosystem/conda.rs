//! A current stack from conda-forge, which brings its own libibverbs and librdmacm.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cordage_testkit::{Command, Fabric, have_program, repository, require};

use super::{mpi, on_a_fabric, ucx, xrc};

const PACKAGES: [&str; 3] = ["rdma-core=65", "ucx", "openmpi=5"];

/// Installs the packages unless an earlier run did, and returns their prefix.
///
/// It is not in the home or the checkout, which an unprivileged user may be unable to enter.
fn environment() -> PathBuf {
    let user = rustix::process::geteuid().as_raw();
    let cache = PathBuf::from(format!("/var/tmp/cordage-test-conda-{user}"));
    let shell = |script| Command::host("sh").args(["-c", &format!("umask 022; {script}"), "sh"]);
    shell("mkdir -p \"$1\"").arg(&cache).succeed();
    let owner = cache.symlink_metadata().unwrap().uid();
    assert_eq!(owner, user, "{} belongs to another user", cache.display());

    let lock = File::create(cache.join("lock")).unwrap();
    lock.lock().unwrap();
    let (prefix, installed) = (cache.join("environment"), cache.join("installed"));
    if fs::read_to_string(&installed).ok() != Some(PACKAGES.join(" ")) {
        // A home of its own keeps the environment out of the user's list of environments.
        shell("rm -rf installed environment; exec micromamba \"$@\"")
            .current_dir(&cache)
            .env("HOME", &cache)
            .words("create --yes --quiet --override-channels --channel conda-forge --root-prefix")
            .arg(cache.join("root"))
            .arg("--prefix")
            .arg(&prefix)
            .args(PACKAGES)
            .timeout(Duration::from_secs(900))
            .succeed();
        fs::write(installed, PACKAGES.join(" ")).unwrap();
    }
    prefix
}

/// Runs `test` with a fabric and the environment's directory of programs.
fn with_conda(test: impl FnOnce(&Fabric, &Path)) {
    require!(have_program("micromamba"), "conda-forge's packages are installed by micromamba");
    let programs = environment().join("bin");
    on_a_fabric(|fabric| test(fabric, &programs));
}

#[test]
fn the_stock_library_is_the_environments_own() {
    with_conda(|fabric, bin| {
        let output = fabric.run(bin.join("ibv_devinfo")).arg("-v").env("LD_DEBUG", "files");
        let output = output.succeed();
        output.assert_contains("cordage0").assert_contains("PORT_ACTIVE");
        let own = bin.with_file_name("lib").join("libibverbs.so.1");
        output.assert_contains(&format!("calling init: {}", own.display()));
    });
}

#[test]
fn pingpong_with_the_systems_build() {
    with_conda(|fabric, bin| {
        let port = fabric.free_port();
        // New-style posting and extended completions, whose layouts have grown between the two.
        let options = format!("-c -N -t -n 100 -s 4096 -p {port}");
        let client = fabric.run("ibv_rc_pingpong").words(&options).arg("127.0.0.1");
        let server = fabric.run(bin.join("ibv_rc_pingpong")).words(&options);
        let (server, _) = server.serve(port, client);
        assert!(!server.assert_contains("100 iters").stdout.contains("invalid data"), "{server}");
        fabric.assert_carried(200, 200 * 4096);
    });
}

#[test]
fn xsrq_pingpong() {
    with_conda(|fabric, bin| xrc::pingpong(fabric, fabric.run(bin.join("ibv_xsrq_pingpong")), 2));
}

#[test]
fn ucx_finds_the_device() {
    with_conda(|fabric, bin| ucx::assert_finds_the_device(fabric.run(bin.join("ucx_info"))));
}

#[test]
fn ucx_rc_verbs() {
    with_conda(|fabric, bin| {
        // UCX 1.22's strong fence reads through a key that only its mlx5 driver makes. On plain verbs
        // it sends its mark for "no key", 0xff, which a device has to refuse.
        let perftest = fabric.run(bin.join("ucx_perftest")).env("UCX_FENCE_MODE", "weak");
        ucx::protocols(fabric, perftest, ucx::RC);
    });
}

#[test]
fn ucx_ud_verbs() {
    with_conda(|fabric, bin| ucx::protocols(fabric, fabric.run(bin.join("ucx_perftest")), ucx::UD));
}

#[test]
fn ucx_through_rdmacm() {
    with_conda(|fabric, bin| {
        ucx::client_and_server(fabric, fabric.run(bin.join("io_demo")), ucx::RC);
    });
}

/// Builds a program with the environment's `mpicc`, and runs it on four ranks.
fn open_mpi(way: &str) {
    const RANKS: u64 = 4;
    with_conda(|fabric, bin| {
        let program = fabric.scratch().join("mpi-exchange");
        Command::host(bin.join("mpicc"))
            .env("OMPI_CC", "cc")
            .words("-O1 -Wall -Wextra -Werror -o")
            .args([&program, &repository().join("crates/cli/tests/c/mpi-exchange.c")])
            .succeed();
        let mpirun = mpi::launch(fabric.run(bin.join("mpirun")), way, RANKS as u32);
        let output = mpirun.arg(fabric.stage(program)).succeed();
        output.assert_contains("Open MPI v5").assert_contains(&format!("{RANKS} ranks agree"));
        let pairs = RANKS * (RANKS - 1);
        fabric.assert_carried(pairs, pairs << 20);
    });
}

#[test]
fn open_mpi_through_ucx() {
    open_mpi(mpi::UCX);
}

#[test]
fn open_mpi_through_ofi() {
    open_mpi(mpi::OFI);
}
