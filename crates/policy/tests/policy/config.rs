//! The config file.

use cordage_fuzz::fuzz;
use serde_json::{Value, json};

use crate::world::parse;

fn examples() -> Vec<&'static str> {
    let blocks = include_str!("../../../../docs/policy.md").split("```toml\n").skip(1);
    blocks.map(|block| block.split("```").next().unwrap()).collect()
}

#[test]
fn the_manuals_examples_mean_what_they_say() {
    let small = parse(examples()[0]).unwrap();
    assert_eq!(
        small.to_string(),
        "daemon
  other users   each is a tenant that reaches only itself
  device rate   unlimited

tenant batch
  users         nobody (65534)
  rate          2 Gbit/s, burst 1 MB
  reach         batch
  modes         gate, relay (not direct: it has a rate to enforce)
"
    );
    let large: Value = serde_json::from_str(&parse(examples()[1]).unwrap().to_json()).unwrap();
    assert_eq!(large["warnings"], json!([]));
    assert_eq!(large["device"]["bits_per_second"], 40_000_000_000_u64);
    assert_eq!(
        large["tenants"][1]["reach"][1],
        json!({"tenant": "storage", "operations": ["send", "read"]})
    );
    assert_eq!(large["tenants"][2]["message_rate"], json!({"per_second": 500_000, "burst": 2000}));
}

#[test]
fn line_ends_a_byte_order_mark_and_letter_case_change_nothing() {
    let plain = examples()[1];
    let typed = format!("\u{feff}{}", plain.replace('\n', "\r\n"))
        .replace("\"latency\"", "\" Latency\"")
        .replace("Gbit/s", "GBIT/S")
        .replace("reach = [\"storage\"]", "reach = \"Storage\"");
    assert_eq!(parse(&typed).unwrap(), parse(plain).unwrap());
}

#[test]
fn units_are_read_as_people_type_them() {
    let tenant = |key: &str, value: &str| {
        parse(&format!("[tenant.a]\n{key} = {value}")).map(|it| it.tenants[0].clone())
    };
    for (text, bits) in [
        ("10gbit", 10_000_000_000),
        ("2.5 Gbps", 2_500_000_000),
        ("1 Gb/s", 1_000_000_000),
        ("250 MB/s", 2_000_000_000),
        ("1\u{a0}MBps", 8_000_000),
        ("1 GiB/s", 8 << 30),
        ("1_000 bytes / sec", 8000),
    ] {
        assert_eq!(tenant("rate", &format!("'{text}'")).unwrap().rate.unwrap().per_second, bits);
    }
    for text in ["1000", "'10G'", "'10 GB'", "'10 gb/s'", "'100mbps'", "'1 GBPS'"] {
        assert!(tenant("rate", text).unwrap_err().message.contains("ambiguous"), "{text}");
    }
    for (text, bytes) in
        [("'1GiB'", 1 << 30), ("'1.5 kb'", 1500), ("0x1000", 4096), ("'2Mi'", 2 << 20)]
    {
        assert_eq!(tenant("max_memory", text).unwrap().max_memory, Some(bytes));
    }
    for (text, count) in
        [("7", 7), ("'100k/s'", 100_000), ("'1.5M msg/s'", 1_500_000), ("'5 msg/s'", 5)]
    {
        assert_eq!(tenant("message_rate", text).unwrap().message_rate.unwrap().per_second, count);
    }
}

#[test]
fn a_mistake_names_its_line_and_the_way_out() {
    for (rest, line, words) in [
        (
            "rat = 1",
            3,
            "unknown key \"rat\" in [tenant.a]; the keys are users, groups, socket, rate",
        ),
        ("[tenants.b]", 3, "the keys are daemon, device, "),
        ("users = [2]", 3, "duplicate key"),
        ("[tenant.a]", 3, "duplicate key"),
        ("[tenant.A]", 3, "from the one on line 1"),
        ("[tenant.'a b']", 3, "cannot name a tenant"),
        ("rate = 2 Gbit/s", 3, "in \"rate = 2 Gbit/s\""),
        ("rate = '10G'", 3, "write \"10 Gbit/s\" for bits or \"10 GB/s\" for bytes"),
        ("rate = '2,5 Gbit/s'", 3, "decimal point"),
        ("rate = '-1 Gbit/s'", 3, "positive number"),
        ("rate = '0 bit/s'", 3, "from 1 kbit/s to 1 Tbit/s"),
        ("max_memory = '1G'", 3, "\"1 GiB\""),
        ("burst = 5", 3, "without a rate"),
        ("rate = '1kbit'\nburst = '1 GB'", 4, "an hour"),
        ("weight = 0", 3, "from 1 to 10000, not 0"),
        ("priority = 'high'", 3, "one of normal, latency"),
        ("socket = 'a.sock'", 3, "absolute"),
        ("socket = '/run/a.sock'", 3, "ends in /daemon.sock"),
        ("modes = []", 3, "direct, gate, relay"),
        ("modes = 'direct'\nrate = '1gbit'", 3, "add gate or relay"),
        ("reach = [\n'self',\n'b']", 5, "the choices are self, *, a"),
        ("reach = ['a', 'self']", 3, "twice"),
        ("reach = { host = 'far' }", 3, "one of local"),
        ("reach = { tenant = 'a', operations = ['recv'] }", 3, "send, write, read, atomic"),
        ("groups = ['nobody']", 3, "no group \"nobody\""),
        ("[tenant.b]\nusers = [65534]", 4, "user 65534 already belongs to tenant a, on line 2"),
        ("\"\\u001b[2J\" = 1", 3, "\\u{1b}[2J"),
        ("socket = \"/a\\u202e\"", 3, "control characters"),
    ] {
        let error = parse(&format!("[tenant.a]\nusers = ['nobody']\n{rest}")).unwrap_err();
        assert!(error.line == line && error.message.contains(words), "{rest}: {error}");
    }
}

#[test]
fn sizes_and_nesting_have_limits() {
    let tenants = |count| (0..count).map(|n| format!("[tenant.t{n}]\n")).collect::<String>();
    assert_eq!(parse(&tenants(256)).unwrap().warnings().len(), 256);
    assert_eq!(parse(&tenants(257)).unwrap_err().line, 257);
    assert!(parse(&"#".repeat((1 << 20) + 1)).unwrap_err().message.contains("1 MiB"));
    assert!(parse(&format!("a = {}", "[".repeat(100_000))).unwrap_err().message.len() < 300);
}

#[test]
fn fuzz_a_config_gives_a_policy_or_a_printable_error() {
    fuzz(1000, |mutator| {
        let parsed = parse(&mutator.text(examples()[1]));
        let shown = match &parsed {
            Ok(config) => config.to_string().replace('\n', ""),
            Err(error) => error.to_string(),
        };
        assert!(!shown.contains(char::is_control), "{shown:?}");
        parsed.is_ok()
    });
}
