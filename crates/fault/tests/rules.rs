//! The rules' language, and what they pick.

use std::time::Duration;

use cordage_fault::{Action, Host, Kind, Occasion, Op, Rule, Site, Tally, parse_file};
use cordage_fuzz::fuzz;
use cordage_transport::Status;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const EXAMPLES: &[&str] = &[
    "fail:call=reg_mr+rdma_connect,errno=ENOMEM,nth=2..4",
    "complete:op=send,nth=5,status=retry-exceeded",
    "drop:rate=1%,seed=7,dir=both,qp=0x400",
    "delay:time=5ms,jitter=1.5 ms,peer=b",
    "cap:bandwidth=10 Gbit/s,process=ib_write_bw",
    "rnr:every=3,count=2",
    "port-down:device=cordage1,after=1s,for=200ms",
    "port-up",
    "kill-qp:pid=7",
    "kill-device:host=a",
    "reject:reason=8",
    "timeout:time=50ms",
    "partition:host=a+b,peer=0x8010",
];

fn rule(text: &str) -> Rule {
    text.parse().unwrap_or_else(|mistake| panic!("{mistake}"))
}

fn host(name: &str, lid: u16) -> Host {
    Host { names: vec![name.into()], lid }
}

fn on(host: Host) -> Site {
    Site { process: "a_rather_long_n".into(), pid: 7, host, device: 1, card: None }
}

#[test]
fn a_real_device_goes_by_its_name_and_takes_three_actions() {
    let ours = on(host("local", 1));
    let card = Site { card: Some("mlx5_0".into()), ..ours.clone() };
    for text in ["kill-qp", "fail:call=reg_mr,device=MLX5_0", "kill-qp:device=cordage0+mlx5_0"] {
        assert!(rule(text).concerns(&card), "{text}");
    }
    for text in ["drop", "kill-device", "kill-qp:device=cordage1", "kill-qp:device=mlx5_1"] {
        assert!(!rule(text).concerns(&card), "{text}");
    }
    assert!(!rule("kill-qp:device=mlx5_0").concerns(&ours));
}

fn frame<'a>(op: Op, repeat: bool) -> Occasion<'a> {
    Occasion { repeat, ..Occasion::new(Kind::Frame, Some(op)) }
}

/// Which of `count` SENDs are picked, when `noise` says how many other frames come before each.
fn picked(text: &str, count: u64, mut noise: impl FnMut() -> u32) -> Vec<u64> {
    let (rule, mut tally) = (rule(text), Tally::default());
    let mut picks = |_: &u64| {
        for _ in 0..noise() {
            rule.picks(&mut tally, &frame(Op::Ack, false));
            rule.picks(&mut tally, &frame(Op::Send, true));
        }
        rule.picks(&mut tally, &frame(Op::Send, false))
    };
    (1..=count).filter(&mut picks).collect()
}

#[test]
fn spelling_does_not_matter() {
    for text in ["Retry_Exceeded", "IBV_WC_RETRY_EXC_ERR", "12"] {
        let action = rule(&format!(" Complete : STATUS = {text} ,\r")).action();
        assert_eq!(action, Action::Complete(Status::RetryExceeded));
    }
    for text in ["10 Gbit/s", "10gbit", "1.25GB/s"] {
        assert_eq!(rule(&format!("cap:bandwidth={text}")).action(), Action::Cap(10_000_000_000));
    }
    assert_eq!(rule("fail:call=Reg-MR,errno=ebusy").action(), Action::Fail(libc::EBUSY));
    let file = parse_file("\u{feff}# Two rules\r\n\r\nrnr # always\r\n\tdrop:nth=1\r\n").unwrap();
    assert_eq!(file, [rule("rnr"), rule("drop:nth=1")]);
}

#[test]
fn a_mistake_is_named_with_the_choices() {
    let cases = [
        ("dorp:rate=1%", "\"dorp\" is no action (did you mean drop?); the choices are fail, "),
        ("rate=1%", "the action and its colon must come first"),
        ("drop:rat=1%", "drop has no key \"rat\" (did you mean rate?); the choices are dir, op"),
        ("drop:status=fatal", "drop has no key \"status\"; the choices"),
        ("drop:op=send,write", "\"write\" is not KEY=VALUE; join several values with +"),
        ("drop:op=recv", "the op \"recv\" is no operation for drop"),
        ("drop:rate=1", "is ambiguous; write 1% or 100%"),
        ("drop:rate=101%", "must be a share from 0% to 100%"),
        ("drop:rate=NaN", "must be a share"),
        ("drop:nth=0", "must count from 1"),
        ("drop:nth=9..5", "must count from 1"),
        ("drop:nth=1,nth=2", "nth is given twice"),
        ("drop:host=", "host lacks a value"),
        ("drop:device=mlx5_0", "the choices are cordage0 to cordage7"),
        ("drop:process=\u{1b}[2J", "\\u{1b}[2J\", there is a control character"),
        ("complete", "complete needs a status; the choices are retry-exceeded, "),
        ("complete:status=retry-exceded", "(did you mean retry-exceeded?)"),
        ("fail", "fail needs a call; the choices are ibv_open_device"),
        ("fail:call=regmr", "(did you mean ibv_reg_mr?)"),
        ("fail:call=reg_mr,errno=ENOMEN", "(did you mean ENOMEM?)"),
        ("fail:call=reg_mr,op=send", "op goes only with call=ibv_post_send"),
        ("delay:time=5", "the time \"5\" needs a unit"),
        ("cap:bandwidth=10G", "is ambiguous"),
        ("partition", "needs a host or a peer"),
        ("port-down:peer=b", "add nth, every, rate or op"),
        (&format!("drop:process={}", "x".repeat(300)), "at most 256 bytes"),
    ];
    for (text, expected) in cases {
        let mistake = text.parse::<Rule>().expect_err(text).to_string();
        assert!(mistake.contains(expected), "{mistake}");
    }
    assert!(parse_file("rnr\n\nrnrr").unwrap_err().to_string().starts_with("line 3: "));
}

#[test]
fn occurrences_are_picked_by_number() {
    assert_eq!(picked("drop:nth=5", 20, || 2), [5]);
    assert_eq!(picked("drop:nth=3..5", 20, || 2), [3, 4, 5]);
    assert_eq!(picked("drop:nth=18..", 20, || 0), [18, 19, 20]);
    assert_eq!(picked("drop:every=4,nth=5..,count=2", 20, || 2), [8, 12]);
    assert_eq!(picked("drop:rate=0%", 20, || 0), [0; 0]);
    assert_eq!(picked("drop:rate=100%", 20, || 0).len(), 20);
}

#[test]
fn only_an_open_range_takes_retransmissions() {
    for (text, expected) in [("drop:nth=1", false), ("drop:nth=1..", true), ("drop", true)] {
        let (rule, mut tally) = (rule(text), Tally::default());
        assert!(rule.picks(&mut tally, &frame(Op::Send, false)));
        assert_eq!(rule.picks(&mut tally, &frame(Op::Send, true)), expected, "{text}");
    }
}

#[test]
fn a_seed_picks_the_same_whatever_the_timing() {
    let mut random = SmallRng::seed_from_u64(1);
    let quiet = picked("drop:rate=1%,seed=7", 100_000, || 0);
    assert_eq!(quiet, picked("drop:rate=0.01,seed=7", 100_000, || random.random_range(0..3)));
    assert!((900..1100).contains(&quiet.len()), "{}", quiet.len());
    let other = picked("drop:rate=1%,seed=8", 100_000, || 0);
    assert!(other.iter().filter(|number| quiet.contains(number)).count() < 30);
}

#[test]
fn jitter_stays_within_its_bounds() {
    let (rule, mut tally) = (rule("delay:time=5ms,jitter=2ms"), Tally::default());
    let mut next = || rule.picks(&mut tally, &frame(Op::Send, false)).then(|| rule.delay(&tally));
    let mut delays: Vec<_> = (0..200).map(|_| next().unwrap().as_micros()).collect();
    delays.sort_unstable();
    assert!((5000..5100).contains(&delays[0]) && (6900..7000).contains(&delays[199]));
}

#[test]
fn rules_concern_the_sites_that_they_name() {
    let site = on(host("a", 0x8009));
    for keys in ["process=a_rather_long_name", "process=7", "pid=6+7", "host=A", "host=0x8009"] {
        assert!(rule(&format!("drop:{keys},device=cordage1")).concerns(&site), "{keys}");
    }
    for keys in ["process=a_rather", "pid=8", "host=b", "host=1", "device=0"] {
        assert!(!rule(&format!("drop:{keys}")).concerns(&site), "{keys}");
    }
}

#[test]
fn a_peer_on_ethernet_is_an_address() {
    let site = Site { device: 8, ..on(host("local", 0)) };
    let rule = rule("partition:device=cordage_roce0,peer=2001:DB8:0::1+::ffff:192.0.2.1");
    assert!(rule.concerns(&site));
    let cut =
        ["2001:db8::1", "192.0.2.1", "192.0.2.2"].map(|ip| rule.separates(&site, &host(ip, 0)));
    assert_eq!(cut, [true, true, false]);
}

#[test]
fn every_key_narrows_the_match() {
    let (site, b, c) = (on(host("a", 1)), host("b", 2), host("c", 3));
    let rule = rule("drop:op=send+write,qp=1024,peer=b");
    let hit = Occasion { qp: Some(1024), peer: Some(&b), ..frame(Op::Write, false) };
    assert!(rule.matches(&site, &hit));
    let misses = [
        Occasion { op: Some(Op::Read), ..hit },
        Occasion { qp: Some(1025), ..hit },
        Occasion { peer: Some(&c), ..hit },
        Occasion { inbound: true, ..hit },
        Occasion { kind: Kind::Work, ..hit },
    ];
    assert!(misses.iter().all(|miss| !rule.matches(&site, miss)));
}

#[test]
fn a_partition_cuts_both_ways_and_nothing_else() {
    let hosts = [host("a", 1), host("b", 2), host("c", 3)];
    let cuts = |text: &str| {
        let rule = rule(text);
        let pairs = hosts.iter().flat_map(|from| hosts.iter().map(move |to| (from, to)));
        let is_cut = |(from, to): &(&Host, &Host)| {
            rule.concerns(&on((*from).clone())) && rule.separates(&on((*from).clone()), to)
        };
        pairs
            .filter(is_cut)
            .map(|(from, to)| from.names[0].clone() + &to.names[0])
            .collect::<Vec<_>>()
    };
    assert_eq!(cuts("partition:host=a,peer=b"), ["ab", "ba"]);
    assert_eq!(cuts("partition:host=a"), ["ab", "ac", "ba", "ca"]);
    assert_eq!(cuts("partition:peer=a+b"), ["ac", "bc", "ca", "cb"]);
}

#[test]
fn a_kill_at_launch_waits_for_something_to_kill() {
    assert!(!rule("kill-qp").has_trigger() && rule("kill-qp").for_launch().has_trigger());
    let timed = rule("kill-qp:after=1s").for_launch();
    assert_eq!((timed.has_trigger(), timed.after()), (false, Duration::from_secs(1)));
}

#[test]
fn fuzz_rules_are_refused_or_survive_their_own_text() {
    fuzz(5000, |mutator| {
        let original = rule(mutator.pick::<&str>(EXAMPLES)).to_string();
        match mutator.text(&original).parse::<Rule>() {
            Ok(parsed) => {
                assert_eq!(rule(&parsed.to_string()), parsed);
                let mut tally = Tally::default();
                parsed.picks(&mut tally, &frame(Op::Send, false));
                assert!(parsed.delay(&tally) < Duration::from_secs(1 << 30));
                true
            }
            Err(mistake) => {
                assert!(!mistake.to_string().contains(char::is_control));
                false
            }
        }
    });
}
