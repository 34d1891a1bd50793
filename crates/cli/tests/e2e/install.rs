//! `cargo install --git`, which leaves nothing but the executable.

use std::time::Duration;

use cordage_testkit::{Command, Fabric, have_program, repository, require, target_dir};

#[test]
fn an_installed_executable_runs_perftest_with_its_build_gone() {
    require!(have_program("git"), "git is not installed");
    // A repository of the working tree as it is. With a fixed place and date, cargo keeps one copy
    // of each state.
    let snapshot = target_dir().join("install-test.git");
    let _ = std::fs::remove_dir_all(&snapshot);
    Command::host("git").words("init --quiet --bare").arg(&snapshot).succeed();
    let git = Command::host("git")
        .current_dir(repository())
        .env("GIT_DIR", &snapshot)
        .env("GIT_WORK_TREE", repository())
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_AUTHOR_DATE", "@0 +0000")
        .env("GIT_COMMITTER_DATE", "@0 +0000")
        .words("-c user.name=test -c user.email=test@localhost");
    git.clone().words("add --all").succeed();
    git.words("commit --quiet --message snapshot").succeed();

    let fabric = Fabric::new();
    let (root, build) = (fabric.scratch().join("installed"), fabric.scratch().join("build"));
    Command::host(env!("CARGO"))
        .current_dir(fabric.scratch())
        // Optimising everything a second time would show nothing more, and take minutes.
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_LTO", "off")
        .words("install --locked --debug --git")
        .arg(format!("file://{}", snapshot.display()))
        .args(["--root".as_ref(), &*root, "--target-dir".as_ref(), &build])
        .timeout(Duration::from_secs(1200))
        .succeed();
    std::fs::remove_dir_all(build).unwrap();

    let port = fabric.free_port();
    let cordage = fabric.plain(fabric.stage(root.join("bin/cordage")));
    let server = cordage.words(&format!("run -- ib_send_lat -F -n 100 -p {port}"));
    server.clone().serve(port, server.arg("127.0.0.1"));
    fabric.assert_carried(200, 400);
}
