//! The task runtime's timing programs, and their peers in `crates/bench/c`.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cordage_testkit::{Command, Fabric, repository, target_dir};

static RATES: LazyLock<PathBuf> = LazyLock::new(|| super::example("rates"));
static TBB: LazyLock<PathBuf> =
    LazyLock::new(|| compile(Command::host("c++"), "tbb-rates.cpp", "-ltbb"));
static CHOLESKY: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = target_dir().join("sdk");
    Fabric::embedded().cordage().arg("sdk").arg(&prefix).privileged().succeed();
    let compiler =
        Command::host("cc").arg("-I").arg(prefix.join("include")).arg("-L").arg(prefix.join("lib"));
    compile(compiler, "cholesky.c", "-fopenmp -Wl,-rpath,$ORIGIN/sdk/lib -lcordage-tasks -lm")
});

fn compile(compiler: Command, source: &str, flags: &str) -> PathBuf {
    let program = target_dir().join(source).with_extension("");
    let source = repository().join("crates/bench/c").join(source);
    compiler.words("-O2 -Wall -Wextra -Werror -o").args([&program, &source]).words(flags).succeed();
    program
}

fn figure(program: &Path, arguments: &str) -> f64 {
    super::numbers::<1>(&Command::host(program).words(arguments).succeed().stdout)[0]
}

/// Millions of tasks a second.
pub(crate) fn our_rate(shape: &str) -> f64 {
    figure(&RATES, shape) / 1e6
}

pub(crate) fn tbb_rate(shape: &str) -> f64 {
    figure(&TBB, shape) / 1e6
}

pub(crate) fn cholesky_milliseconds(runtime: &str) -> f64 {
    figure(&CHOLESKY, runtime)
}
