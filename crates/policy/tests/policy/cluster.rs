//! The config of a cluster, and reach between hosts.

use cordage_policy::Config;

const HOSTS: &str = "[host.alpha]\nlid = 1\naddress = '192.0.2.1'\n\
                     [host.beta]\nlid = 2\naddress = '[2001:db8::2]:99'\n\
                     [cluster]\nname = 'alpha'\nsecurity = 'plain'\n";

fn parse(text: &str) -> Result<Config, String> {
    Config::parse(text, |_| None).map_err(|error| error.to_string())
}

#[test]
fn a_config_as_people_type_it_means_the_same() {
    let typed =
        HOSTS.replace('\n', "\r\n").replace("'alpha'", "' Alpha '").replace("plain", "PLAIN");
    let typed = typed.replace("192.0.2.1", "192.0.2.1:7470") + "timeout = '2000ms'\r\n";
    assert_eq!(parse(&typed).unwrap(), parse(HOSTS).unwrap());
}

#[test]
fn a_mistake_is_named() {
    for (from, to, why) in [
        ("lid = 2", "lid = 1", "line 4: LID 1 already belongs to host alpha, on line 1"),
        ("lid = 2", "lid = 32768", "from 1 to 32767"),
        ("lid = 2\n", "", "host beta needs a lid"),
        ("lid = 2", "lid = 2\naliases = '192.0.2.1'", "the address 192.0.2.1 already belongs"),
        ("192.0.2.1", "alpha.example", "must be an IP address"),
        ("192.0.2.1", "0.0.0.0", "at which the other hosts reach this one"),
        ("host.beta", "host.17", "cannot name a host"),
        ("'alpha'", "'gamma'", "needs a section [host.gamma]"),
        ("security = 'plain'", "", "`cordage cluster init`"),
        ("security = 'plain'", "key = 'host.key'", "give all three"),
        ("'plain'", "'plain'\ntimeout = '1 ms'", "from 100 ms to 60 s"),
        (
            "'plain'",
            "'plain'\netcd.servers = 'https://192.0.2.9:2379'",
            "or https with an authority",
        ),
        ("'plain'", "'plain'\n[tenant.a]\nreach = { host = 'gamma' }", "one of local, alpha, beta"),
    ] {
        let error = parse(&HOSTS.replace(from, to)).unwrap_err();
        assert!(error.contains(why), "{to}: {error}");
    }
}

#[test]
fn the_closest_entry_of_reach_decides() {
    let reach = "[{ tenant = 'self', host = 'local' }, { tenant = 'b', operations = 'read' }, \
                 { tenant = 'b', host = 'beta', operations = 'send' }, { tenant = 'c', host = 'alpha' }]";
    let config =
        parse(&format!("{HOSTS}[tenant.a]\nreach = {reach}\n[tenant.b]\n[tenant.c]\n")).unwrap();
    let tenant = &config.tenants[0];
    let here = ["a", "b", "c"].map(|name| tenant.operations_on(name).names().count());
    let there =
        ["a", "b", "c"].map(|name| tenant.operations_at(name, "beta").names().collect::<String>());
    assert_eq!((here, there), ([4, 1, 4], ["", "send", ""].map(String::from)));
}
