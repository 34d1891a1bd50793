use std::os::unix::fs::PermissionsExt;

use cordage_testkit::{Fabric, Mode, Output, Setup, is_root, require};

use crate::{BLUE, RED, assert_lines, case, two_tenants};

fn explained(fabric: &Fabric, name: &str) -> Output {
    case(fabric, &["--explain"], name).succeed()
}

/// The word that a case has printed after "NAME is".
fn printed<'a>(output: &'a str, name: &str) -> &'a str {
    let found = output.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" is "));
    found.unwrap_or_else(|| panic!("no {name} in:\n{output}"))
}

/// What the initiator's library has said.
fn initiators(Output { stdout, stderr, .. }: &Output) -> String {
    let prefix = format!("cordage[{}]: ", printed(stdout, "initiator"));
    stderr.lines().filter_map(|line| line.strip_prefix(&prefix)).collect::<Vec<_>>().join("\n")
}

/// An embedded fabric, and one on which processes can see nothing of each other without the daemon.
fn both_kinds() -> impl Iterator<Item = Fabric> {
    [Fabric::embedded()].into_iter().chain(Setup::default().start_in(Mode::Relay))
}

#[test]
fn nothing_is_said_of_a_faultless_program() {
    for case in ["faultless", "successive_shared_queues"] {
        assert_eq!(explained(&Fabric::new(), case).stderr, "");
    }
}

#[test]
fn refused_calls_are_explained() {
    assert_lines(
        &explained(&Fabric::new(), "refusals").stderr,
        &[
            "ibv_modify_qp(*) failed with EINVAL: on RC, the transition from INIT to RTR also needs \
             IBV_QP_MIN_RNR_TIMER and IBV_QP_DEST_QPN.",
            "from INIT to RTR does not take IBV_QP_SQ_PSN.",
            "port_num=2}}) failed with EINVAL: the only port is 1.",
            "ibv_post_send(*wr_id=7 *) failed with EINVAL: *state INIT, and must first reach RTS.",
            "[100 B at *INLINE}) failed with EINVAL: the inline payload is larger *max_inline_data=64",
            "ENOMEM: no room in the send queue: max_send_wr is 2, and it has 2 posted, 0 of them",
            "ibv_destroy_cq(CQ *) failed with EBUSY: it is still used by 1 queue pair (QP 0x",
            "access=REMOTE_WRITE) failed with EINVAL: remote writes and atomics need local write",
            "ibv_create_qp(PD 1, request=NULL) failed with EINVAL: its argument `request` is null.",
        ],
    );
}

#[test]
fn failed_completions_are_explained() {
    for fabric in both_kinds() {
        assert_lines(
            &explained(&fabric, "completions").stderr,
            &[
                "a READ of 8 bytes (wr_id 9) *IBV_WC_REM_ACCESS_ERR: *key 0x* has been deregistered.",
                "IBV_WC_REM_ACCESS_ERR: *was registered without IBV_ACCESS_REMOTE_READ.",
                "IBV_WC_REM_INV_REQ_ERR: QP *lacks IBV_ACCESS_REMOTE_WRITE in its qp_access_flags.",
                "an atomic *IBV_WC_REM_INV_REQ_ERR: its address 0x*004 is not a multiple of 8.",
                "IBV_WC_RNR_RETRY_EXC_ERR: *has posted no receive, and an rnr_retry of 0 allows",
                "IBV_WC_RETRY_EXC_ERR: *did not answer 2 attempts, 4.0ms apart, *in the state INIT",
                "IBV_WC_RETRY_EXC_ERR: *expects the sequence number 0xffff00 and this is 0xfffffd",
                "a SEND of 8 bytes *IBV_WC_REM_INV_REQ_ERR: the receive with wr_id 5 *only 4 bytes.",
                "refused a SEND of 8 bytes from QP *in this process has room for only 4 bytes.",
                "IBV_WC_LOC_PROT_ERR: its buffer ran 3 bytes past the region with key *starts at 0x*fff,",
                "IBV_WC_LOC_PROT_ERR: *still registered, but its memory at 0x* has been unmapped",
            ],
        );
    }
}

#[test]
fn a_write_past_a_region_names_the_key_and_the_process() {
    for fabric in both_kinds() {
        let output = explained(&fabric, "past_the_end");
        let [key, target] = ["key", "target"].map(|name| printed(&output.stdout, name));
        let past = format!("ran 8 bytes past the region with key {key} in");
        assert_lines(
            &initiators(&output),
            &[
                &format!(
                    "a WRITE of 64 bytes (wr_id 7) *{past} process {target} (observed-cases)*has 4096 bytes"
                ),
                "wr_id 8 *IBV_WC_WR_FLUSH_ERR*because wr_id 7 failed with IBV_WC_REM_ACCESS_ERR.",
            ],
        );
        assert_lines(
            &output.stderr,
            &[&format!("cordage[{target}]: *refused a WRITE *{past} this process")],
        );
    }
}

#[test]
fn a_peer_that_has_ended_is_named() {
    for fabric in both_kinds() {
        let output = explained(&fabric, "dead_peer");
        let target = printed(&output.stdout, "target");
        assert_lines(
            &output.stderr,
            &[&format!("IBV_WC_RETRY_EXC_ERR: process {target} *has ended")],
        );
    }
}

#[test]
fn a_long_wait_for_a_receive_is_reported_while_it_lasts() {
    let fabric = Fabric::new();
    let mut program = case(&fabric, &["--explain"], "no_receive").spawn();
    program.wait_for_output("has posted no receive for ");
    std::fs::write(fabric.scratch().join("go"), "").unwrap();
    let output = program.succeed();
    let target = printed(&output.stdout, "target");
    let sentence = format!(
        "(wr_id 1) *still waiting: the peer, QP * in process {target} *no receive for * s."
    );
    assert_lines(&initiators(&output), &[&sentence]);
}

#[test]
fn across_tenants_nothing_of_the_peer_is_revealed() {
    require!(is_root(), "two tenants need root");
    let fabric = Fabric::managed(&two_tenants(""));
    std::fs::set_permissions(fabric.directory(), PermissionsExt::from_mode(0o755)).unwrap();
    for (name, status) in [("past_the_end", "REM_ACCESS_ERR"), ("dead_peer", "RETRY_EXC_ERR")] {
        let program = fabric.as_user(0, case(&fabric, &["--explain"], name));
        let output = program.env("TENANTS", format!("{RED} {BLUE}")).succeed();
        let said = initiators(&output);
        assert_lines(&said, &[&format!("failed with IBV_WC_{status}: *no more can be said")]);
        let target = format!("process {}", printed(&output.stdout, "target"));
        for secret in [&target, "observed-cases", "bytes past", "4096 bytes", "has ended", "blue"] {
            assert!(!said.contains(secret), "`{secret}` is in:\n{said}");
        }
    }
}

#[test]
fn mistakes_that_hardware_may_let_pass_are_reported() {
    let fabric = Fabric::new();
    assert_lines(
        &explained(&fabric, "races").stderr,
        &[
            "the send buffer of wr_id 1 on QP 0x*, 64 bytes at 0x*, was changed before its completion",
            "MR 0x* was deregistered while in use by 1 receive request on QP 0x* (wr_id 2)",
            "MR 0x* was deregistered while in use by 1 send request on QP 0x* (wr_id 3)",
            "MR 0x*, 4096 bytes at 0x*, was unmapped while it was still registered",
            "is smaller than its queues: it was asked to hold 10 completions, but they can leave 16",
            "exiting without having destroyed 2 completion queues *, 1 protection domain (PD 1), \
             2 queue pairs * and 1 region (MR 0x",
        ],
    );
    let extended = explained(&fabric, "extended").stderr;
    assert_lines(
        &extended,
        &[
            "wr_id 20 *was changed before the next completion, that of wr_id 21, was polled",
            "ibv_wr_complete(*) failed with EINVAL: *max_inline_data",
            "cordage0 was closed while it still had 1 completion queue",
        ],
    );
    assert_eq!(extended.lines().count(), 3, "{extended}");
}
