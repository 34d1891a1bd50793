//! The same seeded calls on cordage and on Soft-RoCE. The program is in `tests/c/differential`.
//!
//! The transcripts have to agree line by line, but for the [`DIFFERENCES`], which
//! `docs/compatibility.md` lists too. `SEED` compares one seed alone.

use cordage_testkit::{CProgram, Fabric, SoftRoce};

use self::Then::{Agree, Part};

static PROGRAM: CProgram = CProgram::new(
    "verbs-differential",
    &[
        "crates/cli/tests/c/differential",
        "crates/cli/tests/c/verbs/harness/check.c",
        "crates/cli/tests/c/verbs/harness/device.c",
        "crates/cli/tests/c/verbs/harness/qp.c",
        "crates/cli/tests/c/verbs/harness/usage.c",
        "crates/cli/tests/c/verbs/harness/work.c",
    ],
);

const SEEDS: u32 = 600;

/// What the rest of a seed's transcripts do after a difference.
#[derive(Clone, Copy, PartialEq)]
enum Then {
    Agree,
    /// The devices are in different states, so the rest says nothing.
    Part,
}

/// A deliberate difference. In its patterns, `*` stands for any text.
struct Difference {
    why: &'static str,
    /// The line that it needs earlier in the seed's transcript.
    after: &'static str,
    call: &'static str,
    cordage: &'static str,
    soft_roce: &'static str,
    then: Then,
}

const fn differs(
    why: &'static str,
    [call, cordage, soft_roce]: [&'static str; 3],
    then: Then,
) -> Difference {
    Difference { why, after: "*", call, cordage, soft_roce, then }
}

impl Difference {
    const fn after(self, after: &'static str) -> Self {
        Self { after, ..self }
    }
}

const FLUSHED: &str = "Work Request Flushed Error";

const DIFFERENCES: &[Difference] = &[
    // Cordage follows Mellanox hardware.
    differs(
        "a request keeps its place in the send queue until a completion is polled",
        ["ibv_post_send before the finished sends are polled", "ENOMEM", "ok"],
        Agree,
    ),
    differs(
        "resetting or destroying a queue pair removes its unpolled completions",
        ["ibv_poll_cq after * with unpolled completions", "0", "1"],
        Agree,
    ),
    differs(
        "it is the responder that refuses an unaligned atomic, not the post",
        ["* !unaligned", "ok", "EINVAL"],
        Part,
    ),
    differs(
        "a send error leaves an unreliable queue pair able to receive",
        ["the U* requester", "SQE", "ERR"],
        Agree,
    ),
    // The devices are made differently.
    differs(
        "the index is past the end of cordage's table of GIDs, and an empty entry in Soft-RoCE's",
        ["* !gid-index", "EINVAL", "ENODATA"],
        Agree,
    ),
    // Soft-RoCE leaves out a check.
    differs(
        "Soft-RoCE checks the mask only if it has IBV_QP_STATE",
        ["ibv_modify_qp * to no state *", "EINVAL", "ok*"],
        Agree,
    ),
    differs(
        "Soft-RoCE takes any partition index",
        ["ibv_modify_qp * !pkey-index", "EINVAL", "ok*"],
        Part,
    ),
    differs(
        "Soft-RoCE takes any number of incoming READs",
        ["ibv_modify_qp * !peer-reads", "EINVAL", "ok*"],
        Part,
    ),
    // Soft-RoCE refuses what is allowed.
    differs(
        "Soft-RoCE takes an idle send queue to be still draining, and then allows only ERR",
        ["ibv_modify_qp * SQD to *", "ok*", "EINVAL"],
        Part,
    ),
    differs(
        "Soft-RoCE cannot invalidate through UC",
        ["send completion *", "opcode 6", FLUSHED],
        Part,
    )
    .after("* LOCAL_INV * on UC -> ok"),
    // Soft-RoCE reports an error wrongly.
    differs(
        "Soft-RoCE flushes a request that has a bad local key",
        ["send completion *", "local protection error", FLUSHED],
        Agree,
    )
    .after("* !local-*"),
    differs(
        "Soft-RoCE flushes a binding or an invalidation that fails",
        ["send completion *", "memory management operation error", FLUSHED],
        Agree,
    ),
    differs(
        "Soft-RoCE calls a receive's bad key an operation error",
        ["receive completion *", "local protection error", "local QP operation error"],
        Agree,
    )
    .after("* receive * !local-*"),
    differs(
        "Soft-RoCE calls a short receive an operation error at the sender",
        ["send completion *", "remote invalid request error", "remote operation error"],
        Agree,
    )
    .after("* receive * !short *"),
    differs(
        "Soft-RoCE gives a short receive another error, or drops the datagram and keeps the receive",
        ["receive completion *", "local length error", "*"],
        Part,
    )
    .after("* receive * !short *"),
    differs(
        "Soft-RoCE gives the receive of a refused WRITE the sender's status",
        ["receive completion *", "local access error", "remote access error"],
        Agree,
    )
    .after("* WRITE_WITH_IMM *"),
    differs(
        "Soft-RoCE acknowledges a SEND whose invalidation fails",
        ["send completion *", "remote access error", "opcode 0"],
        Part,
    )
    .after("* SEND_WITH_INV * !stale-key *"),
    differs(
        "Soft-RoCE leaves out IBV_WC_WITH_INV",
        ["receive completion *", "opcode 128, 0 bytes, flags 0x8,*", "opcode 128, 0 bytes, flags 0,*"],
        Agree,
    )
    .after("* SEND_WITH_INV *"),
];

fn fits(pattern: &str, text: &str) -> bool {
    let Some((front, pattern)) = pattern.split_once('*') else { return pattern == text };
    let Some(text) = text.strip_prefix(front) else { return false };
    pattern.is_empty() || (0..text.len()).any(|skipped| fits(pattern, &text[skipped..]))
}

/// The index of the difference that explains two lines.
fn explain(earlier: &[&str], ours: &str, theirs: &str) -> Option<usize> {
    let ((call, ours), (their_call, theirs)) =
        (ours.split_once(" -> ")?, theirs.split_once(" -> ")?);
    DIFFERENCES.iter().position(|difference| {
        call == their_call
            && fits(difference.call, call)
            && fits(difference.cordage, ours)
            && fits(difference.soft_roce, theirs)
            && earlier.iter().any(|line| fits(difference.after, line))
    })
}

#[derive(Default)]
struct Comparison {
    lines_alike: usize,
    explained: Vec<usize>,
    unexplained: Vec<String>,
}

impl Comparison {
    fn add_seed(&mut self, ours: &[&str], theirs: &[&str]) {
        for index in 0..ours.len().max(theirs.len()) {
            let [our_line, their_line] =
                [ours, theirs].map(|lines| lines.get(index).copied().unwrap_or("(the end)"));
            if our_line == their_line {
                self.lines_alike += 1;
                continue;
            }
            let Some(difference) = explain(&ours[..index], our_line, their_line) else {
                let before = ours[index.saturating_sub(12).max(1)..index].join("\n");
                return self.unexplained.push(format!(
                    "{}\n{before}\n  cordage: {our_line}\nSoft-RoCE: {their_line}\n",
                    ours[0]
                ));
            };
            self.explained.push(difference);
            if DIFFERENCES[difference].then == Part {
                return;
            }
        }
    }
}

fn by_seed(transcript: &str) -> Vec<Vec<&str>> {
    let lines: Vec<_> = transcript.lines().collect();
    lines.chunk_by(|_, next| !next.starts_with("seed ")).map(<[_]>::to_vec).collect()
}

#[test]
fn cordage_and_soft_roce_differ_only_on_purpose() {
    let Some(guest) = SoftRoce::new() else { return };
    let seed = std::env::var("SEED").ok();
    let range = seed.as_ref().map_or(format!("0 {SEEDS}"), |seed| format!("{seed} 1"));
    let fabric = Fabric::new();
    let ours = fabric.run(fabric.stage(PROGRAM.path())).words(&range).succeed().stdout;
    guest.stage(PROGRAM.path());
    // Writing each line to the emulated console would take longer than the calls do.
    let script = r#"verbs-differential "$@" >/tmp/out; status=$?; cat /tmp/out; exit $status"#;
    // With two emulated CPUs on a busy machine, one spends its time waiting for the other.
    let shell = guest.run("sh").env("RXE_GUEST_CPUS", "1");
    let theirs = shell.args(["-c", script, "sh"]).words(&range).succeed().stdout;

    let (our_seeds, their_seeds) = (by_seed(&ours), by_seed(&theirs));
    assert_eq!(our_seeds.len(), their_seeds.len());
    let mut comparison = Comparison::default();
    our_seeds.iter().zip(&their_seeds).for_each(|(ours, theirs)| comparison.add_seed(ours, theirs));
    let Comparison { lines_alike, explained, unexplained } = comparison;
    assert!(
        unexplained.is_empty(),
        "{} seeds differ:\n{}",
        unexplained.len(),
        unexplained.join("\n")
    );
    if seed.is_none() {
        let lines = ours.lines().count();
        assert!(lines_alike > lines * 4 / 5, "only {lines_alike} of {lines} lines were alike");
        for (index, difference) in DIFFERENCES.iter().enumerate() {
            assert!(explained.contains(&index), "no longer a difference: {}", difference.why);
        }
        fabric.assert_carried(SEEDS.into(), 1 << 20);
    }
}
