//! The task runtime where it needs the executable: its C library, and a pool on another host.

use cordage_testkit::{Cluster, Command, Fabric, example, repository};

/// The C test program, built as a user would build one.
fn c_program(fabric: &Fabric) -> Command {
    let source = fabric.stage(repository().join("crates/cli/tests/tasks/api.c"));
    fabric.cordage().words("sdk prefix").succeed();
    let flags = fabric.plain("pkg-config").env("PKG_CONFIG_PATH", "prefix/lib/pkgconfig");
    let flags = flags.words("--cflags --libs cordage-tasks").succeed().stdout;
    fabric.plain("cc").words("-Wall -Wextra -Werror -o api").arg(source).words(&flags).succeed();
    fabric.plain(fabric.scratch().join("api"))
}

#[test]
fn a_c_program_uses_every_call_with_local_and_remote_pools() {
    let fabric = Fabric::embedded();
    let program = c_program(&fabric);
    program.clone().succeed().assert_contains("passed");
    let graph = std::fs::read_to_string(fabric.scratch().join("graph.dot")).unwrap();
    assert!(graph.contains(r#"label="scale""#), "{graph}");

    program.clone().arg("call").output().assert_contains("7401");
    let mut server = program.clone().arg("serve").spawn();
    server.wait_for_output("serving");
    program.arg("call").succeed().assert_contains("passed");
}

#[test]
fn a_pool_on_another_host_runs_calls() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let offload = |host: &Fabric| host.plain(host.stage(example("offload")));
    let mut server = offload(&cluster[1]).words("serve 7400").spawn();
    server.wait_for_output("serving");
    offload(&cluster[0])
        .words("sort h2:7400")
        .succeed()
        .assert_contains("64 blocks sorted remotely");
}
