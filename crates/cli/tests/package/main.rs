//! The Debian package of the executable under test, installed where only this test sees it.

use std::time::Duration;

use cordage_testkit::{Command, Fabric, NOBODY, have_program, is_root, repository, require};

#[test]
fn the_package_installs_works_outside_the_checkout_and_leaves_nothing_when_purged() {
    require!(is_root(), "installing a package takes root");
    for program in ["dpkg-shlibdeps", "man", "systemd-analyze", "pkg-config"] {
        require!(have_program(program), "the test needs {program}");
    }
    let (fabric, patience) = (Fabric::embedded(), Duration::from_secs(600));
    let built = Command::host(repository().join("packaging/build-deb"))
        .env("CARGO", env!("CARGO"))
        .env("DPKG_DEB_COMPRESSOR_TYPE", "none")
        .arg(env!("CARGO_BIN_EXE_cordage"))
        .arg(fabric.scratch())
        .timeout(patience)
        .succeed();

    let script = fabric.stage(repository().join("crates/cli/tests/package/try"));
    let port = fabric.free_port().to_string();
    let tried = fabric.plain("unshare").privileged().words("--mount --propagation private");
    let tried = tried.arg(script).args([built.stdout.trim(), &NOBODY.to_string(), &port]);
    tried.timeout(patience).succeed().assert_contains("purged");
    fabric.assert_carried(200, 400);
}

#[test]
fn the_fabric_may_be_named_on_either_side_of_a_subcommand() {
    let fabric = Fabric::embedded();
    for (family, rest) in [
        ("block", "list"),
        ("fault", "list"),
        ("policy", "show"),
        ("sched", "agent 7000"),
        ("tier", "agent 7000"),
    ] {
        let flag = "--fabric /etc/passwd";
        for line in [format!("{family} {flag} {rest}"), format!("{family} {rest} {flag}")] {
            let output = fabric.cordage().words(&line).output();
            assert_eq!(output.assert_contains("/etc/passwd").status.code(), Some(1), "{line}");
        }
    }
}

#[test]
fn the_doctors_json_has_its_verdicts() {
    let fabric = Fabric::embedded();
    for (option, healthy, verdict) in [("", true, "ok"), ("--fabric /etc/passwd", false, "fail")] {
        let output = fabric.cordage().words("doctor --json").words(option).output();
        let report: serde_json::Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!((output.status.success(), &report["healthy"]), (healthy, &healthy.into()));
        let mut checks = report["checks"].as_array().unwrap().iter();
        let subject = if healthy { "self-test" } else { "fabric" };
        assert!(checks.any(|it| it["subject"] == subject && it["verdict"] == verdict), "{output}");
    }
}
