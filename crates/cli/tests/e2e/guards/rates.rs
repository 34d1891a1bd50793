//! Rates, shares and accounts.

use cordage_fabric::Mode;
use cordage_testkit::{is_root, require, wait_until};

use super::flow::{Flow, Verb};
use super::site::{Site, is_within};

in_both_modes!(
    a_byte_rate_holds_for_all_of_a_users_processes,
    a_message_rate_holds_for_all_of_a_tenants_endpoints,
    no_link_starves_at_its_tenants_rate,
    the_requester_pays_for_a_read,
    throttling_outlasts_the_retries_and_fails_nothing,
    weights_divide_the_device_and_leave_none_of_it_idle,
    the_latency_class_is_served_first,
    accounts_are_exact,
);

const MEGABYTE: f64 = 1e6;

/// A flow between two new endpoints of a tenant.
fn within(site: &Site, tenant: &str, verb: Verb, len: usize) -> Flow {
    Flow::start(&site.join(tenant), &site.join(tenant), verb, len)
}

fn await_byte_rate(site: &Site, tenant: &str, rate: f64, burst: f64) {
    site.await_window([tenant], |window| {
        let [measured] = window.byte_rates();
        assert!(measured <= 1.05 * rate + burst / window.seconds, "{measured} bytes a second");
        is_within(0.05, measured, rate)
    });
}

fn a_byte_rate_holds_for_all_of_a_users_processes(mode: Mode) {
    require!(is_root(), "only root can run programs as another user");
    let config = "[tenant.batch]\nusers = ['nobody']\nrate = '32 Mbit/s'\nburst = '400 kB'";
    let Some(site) = Site::start(mode, config) else { return };
    let pair = || {
        let port = site.fabric.free_port();
        let program = site.fabric.run_with(&["--mode", mode.name()], "ib_send_bw");
        let program = program.words(&format!("-F --events -s 16384 -n 1000000 -p {port}"));
        let mut server = program.clone().spawn();
        server.wait_for_port(port);
        [program.arg("127.0.0.1").spawn(), server]
    };
    let _programs = [pair(), pair()];
    wait_until("both clients send", || {
        site.snapshot().endpoints.iter().filter(|it| it.traffic.messages_sent > 0).count() == 2
    });
    site.await_gates("batch", 2);
    await_byte_rate(&site, "batch", 4.0 * MEGABYTE, 400e3);
}

fn a_message_rate_holds_for_all_of_a_tenants_endpoints(mode: Mode) {
    let config = "[tenant.a]\nmessage_rate = 2000\nmessage_burst = 400";
    let Some(site) = Site::start(mode, config) else { return };
    let flows = [Verb::Send, Verb::Write].map(|verb| within(&site, "a", verb, 1024));
    site.await_gates("a", 2);
    site.await_window(["a"], |window| {
        let [measured] = window.message_rates();
        assert!(measured <= 2100.0 + 400.0 / window.seconds, "{measured} messages a second");
        is_within(0.05, measured, 2000.0)
    });
    assert_eq!(flows.map(Flow::finish).iter().sum::<u64>(), site.account("a").messages);
}

fn no_link_starves_at_its_tenants_rate(mode: Mode) {
    let Some(site) = Site::start(mode, "[tenant.a]\nrate = '2 MB/s'") else { return };
    let [one, two, three] = [(); 3].map(|()| site.join("a"));
    let flows = [(&one, &two), (&one, &three), (&two, &three), (&three, &one)]
        .map(|(from, to)| Flow::start(from, to, Verb::Write, 4096));
    site.await_gates("a", 3);
    flows.iter().for_each(|flow| flow.advance(30));
}

fn the_requester_pays_for_a_read(mode: Mode) {
    let config = "[tenant.reader]\nrate = '4 MB/s'\nburst = '400 kB'\nreach = 'store'
                  [tenant.store]\nrate = '1 kbit/s'";
    let Some(site) = Site::start(mode, config) else { return };
    let flow = Flow::start(&site.join("reader"), &site.join("store"), Verb::Read, 16384);
    site.await_gates("reader", 1);
    await_byte_rate(&site, "reader", 4.0 * MEGABYTE, 400e3);
    assert_eq!(flow.finish() * 16384, site.account("reader").bytes);
    assert_eq!(site.account("store").bytes, 0);
}

fn throttling_outlasts_the_retries_and_fails_nothing(mode: Mode) {
    const LEN: usize = 32 << 10;
    let tenants = [("send", Verb::Send), ("write", Verb::Write), ("read", Verb::Read)];
    let config =
        |rate| tenants.map(|(name, _)| format!("[tenant.{name}]\nrate = '{rate}'\n")).concat();
    let Some(site) = Site::start(mode, &config("8 MB/s")) else { return };
    let flows =
        tenants.map(|(name, verb)| Flow::hasty(&site.join(name), &site.join(name), verb, LEN));
    tenants.iter().for_each(|(name, _)| site.await_gates(name, 1));
    // A message now takes a second. Eight tries of 67 ms would give up after half of that.
    site.reload(&config("32 KiB/s"));
    let goals = tenants.map(|(name, _)| site.account(name).bytes + 2 * LEN as u64 + 1);
    for ((name, _), goal) in tenants.iter().zip(goals) {
        wait_until("two messages have crept through", || site.account(name).bytes >= goal);
    }
    site.reload(&config("8 MB/s"));
    for ((name, _), flow) in tenants.iter().zip(flows) {
        flow.finish();
        assert!(site.account(name).throttled > 0);
    }
}

fn weights_divide_the_device_and_leave_none_of_it_idle(mode: Mode) {
    let config = "[device]\nrate = '4 MB/s'\n[tenant.big]\nweight = 3\n[tenant.small]";
    let Some(site) = Site::start(mode, config) else { return };
    let [big, small] = ["big", "small"].map(|name| {
        let flow = within(&site, name, Verb::Write, 16384);
        site.await_gates(name, 1);
        flow
    });
    site.await_window(["big", "small"], |window| {
        let [big, small] = window.byte_rates();
        is_within(0.1, big, 3.0 * MEGABYTE) && is_within(0.1, small, MEGABYTE)
    });
    big.finish();
    site.await_window(["small"], |window| is_within(0.1, window.byte_rates()[0], 4.0 * MEGABYTE));
    small.finish();
}

fn the_latency_class_is_served_first(mode: Mode) {
    let config = "[device]\nrate = '4 MB/s'\n[tenant.bulk]\nweight = 100
                  [tenant.urgent]\npriority = 'latency'\nrate = '2 MB/s'\nburst = '200 kB'";
    let Some(site) = Site::start(mode, config) else { return };
    let flows = ["urgent", "bulk"].map(|name| {
        let flow = within(&site, name, Verb::Write, 16384);
        site.await_gates(name, 1);
        flow
    });
    site.await_window(["urgent", "bulk"], |window| {
        window.byte_rates().iter().all(|rate| is_within(0.1, *rate, 2.0 * MEGABYTE))
    });
    flows.into_iter().for_each(|flow| _ = flow.finish());
}

fn accounts_are_exact(mode: Mode) {
    let Some(site) = Site::start(mode, "[tenant.a]\nreach = 'b'\n[tenant.b]") else { return };
    let (a, b) = (site.join("a"), site.join("b"));
    let kinds = [(Verb::Send, 1), (Verb::Write, 100_003), (Verb::Read, 5001)];
    let flows = kinds.map(|(verb, len)| Flow::start(&a, &b, verb, len));
    site.await_gates("b", 1);
    flows.iter().for_each(|flow| flow.advance(50));
    let counts = flows.map(Flow::finish);
    drop((a, b));
    wait_until("the endpoints have gone", || site.snapshot().endpoints.is_empty());

    let bytes = counts.iter().zip(kinds).map(|(count, (_, len))| count * len as u64).sum();
    let account = site.account("a");
    assert_eq!((account.messages, account.bytes), (counts.iter().sum(), bytes));
    assert_eq!((account.throttled, account.denied, account.forged), (0, 0, 0));
    assert_eq!(site.account("b"), Default::default());
}
