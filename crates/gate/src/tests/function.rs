//! The operator's function.

use cordage_policy::{Frame, Reason, Verdict};
use cordage_ring::gate::Outcome;
use cordage_testkit::{Command, repository};

use super::*;

fn compile(source: &str, flags: &str) -> Vec<u8> {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(
        directory.path().join("cordage_policy.h"),
        include_str!("../../include/cordage_policy.h"),
    )
    .unwrap();
    std::fs::write(directory.path().join("policy.c"), source).unwrap();
    Command::host(option_env!("CLANG").unwrap_or("clang"))
        .words("-target bpf -mcpu=v3 -O2 -ffreestanding -I . -c policy.c")
        .words(flags)
        .current_dir(directory.path())
        .succeed();
    std::fs::read(directory.path().join("policy.o")).unwrap()
}

pub(super) fn example() -> Vec<u8> {
    let source = repository().join("examples/policy-function/small_writes.c");
    compile(&std::fs::read_to_string(source).unwrap(), "-g -Wall -Wextra -Werror")
}

fn with_body(body: &str) -> Vec<u8> {
    let start = "#include <cordage_policy.h>\nint cordage_policy(const struct cordage_frame *f)";
    compile(&format!("{start} {{\n{body}\n}}\n"), "-g")
}

fn passes_gate(rig: &mut Rig, header: Header) -> bool {
    rig.stage(&frame(FRAME, header, b"8 bytes."));
    assert_eq!(rig.sender.call(), Outcome::Sent);
    rig.pop().is_some()
}

fn passes_relay(loader: &Loader, header: Header) -> bool {
    let verdict = loader.judge(5, &CROSSING, &Frame::Transport { header: &header, payload: 8 });
    assert!(matches!(verdict, Verdict::Pass | Verdict::Drop(Reason::Denied)));
    verdict == Verdict::Pass
}

#[test]
fn the_example_keeps_one_count_for_all_links_and_the_relay() {
    let loader = loader!();
    loader.set_function(Some(&example())).unwrap();
    let (mut one, mut other) = (Rig::new(&loader), Rig::new(&loader));
    let (small, large) = (header(Op::Write, 0), Header { total: 4097, ..header(Op::Write, 0) });
    for _ in 0..33 {
        assert!(!passes_gate(&mut one, large) && !passes_gate(&mut other, large));
        assert!(!passes_relay(&loader, large));
    }
    assert!(passes_gate(&mut one, small) && passes_relay(&loader, small));
    assert!(!passes_gate(&mut one, large));
    assert!(!passes_gate(&mut other, small) && !passes_relay(&loader, small));
    assert_eq!(loader.tables().counters[0].denied.load(Relaxed), 102);
}

#[test]
fn the_function_sees_the_same_frame_from_the_gate_and_the_relay() {
    let loader = loader!();
    let body = "return !(f && f->now == 5 && f->source_tenant == 0 && f->destination_tenant == 1 &&
        f->source_endpoint == 100 && f->destination_endpoint == 101 &&
        (f->op == CORDAGE_MANAGEMENT ? f->payload == 256 && !f->service && !f->address :
         f->op == CORDAGE_WRITE && f->payload == 8 && f->service == 2 && f->source_qp == 2 &&
         f->flags == (CORDAGE_FIRST | CORDAGE_LAST) && f->destination_qp == 1024 &&
         f->key == 11 && f->length == 12 && f->address == 13));";
    loader.set_function(Some(&with_body(body))).unwrap();
    let mut rig = Rig::new(&loader);
    rig.set_clock(5);
    let header = Header { key: 11, total: 12, addr: 13, ..header(Op::Write, 0) };
    assert!(passes_gate(&mut rig, header) && passes_relay(&loader, header));
    let other = Header { addr: 14, ..header };
    assert!(!passes_gate(&mut rig, other) && !passes_relay(&loader, other));
    rig.stage(&(MANAGEMENT, vec![0xff; 256]));
    assert!(rig.sender.call() == Outcome::Sent && rig.pop().is_some());
    assert_eq!(loader.judge(5, &CROSSING, &Frame::Management), Verdict::Pass);
}

#[test]
fn a_change_of_function_revokes_the_links_made_before() {
    let loader = loader!();
    let send = header(Op::Send, 0);
    let mut rig = Rig::new(&loader);
    for function in [Some(with_body("return 77;")), None] {
        loader.set_function(function.as_deref()).unwrap();
        assert!(rig.link.is_closed() && rig.sender.call() == Outcome::Closed);
        rig = Rig::new(&loader);
        let passed = [passes_gate(&mut rig, send), passes_relay(&loader, send)];
        assert_eq!(passed, [function.is_none(); 2]);
    }
}

#[test]
fn a_bad_object_is_explained_and_changes_nothing() {
    let loader = loader!();
    loader.set_function(Some(&with_body("return !f || f->key;"))).unwrap();
    let mut rig = Rig::new(&loader);
    let example = example();
    for (object, explanation) in [
        (Vec::new(), "not an object"),
        (b"int main;".to_vec(), "not an object"),
        (example[..example.len() / 2].to_vec(), "not an object"),
        (vec![0; crate::MAX_OBJECT_BYTES + 1], "over 4 MiB"),
        (compile("int cordage_policy(void *f) { return 0; }", ""), "with -g"),
        (compile("int cordage_polcy(void *f) { return 0; }", "-g"), "no global function"),
        (with_body("return f->key;"), "; return f->key;"),
        (with_body("return f->key;"), "invalid mem access"),
        (compile("int cordage_policy(long *f) { return f ? f[99] : 0; }", "-g"), "does not link"),
    ] {
        let error = loader.set_function(Some(&object)).unwrap_err().to_string();
        println!("{error}");
        assert!(error.contains(explanation) && error.lines().count() < 10, "{error}");
    }
    assert!(passes_gate(&mut rig, header(Op::Send, 0)));
    assert!(!passes_relay(&loader, Header { key: 1, ..header(Op::Send, 0) }));
}
