use cordage_testkit::{
    Command, Fabric, NOBODY, have_program, is_root, repository, require, skip, wait_until,
};
use serde_json::Value;

use crate::{BLUE, RED, assert_lines, case, two_tenants};

const TOKEN: &str = "0123456789abcdef0123";

fn have_tools() -> bool {
    ["prometheus", "promtool", "curl"].into_iter().all(have_program)
}

/// It prints the body, and then the status.
fn curl(fabric: &Fabric, port: u16, path: &str) -> Command {
    let url = format!("http://127.0.0.1:{port}{path}");
    fabric.plain("curl").args(["-s", "-w", "#%{http_code}", &url])
}

#[track_caller]
fn check_with_promtool(fabric: &Fabric, text: &str) {
    let checked = fabric.plain("promtool").words("check metrics").input(text).succeed();
    assert_eq!(checked.stdout + &checked.stderr, "");
}

/// A port, and a fabric whose daemon has it in `[metrics]`, followed by `more`. The first holds the port.
fn served(more: &str) -> (Fabric, u16, Fabric) {
    let holder = Fabric::embedded();
    let port = holder.free_port();
    (holder, port, Fabric::managed(&format!("[metrics]\nlisten = {port}\n{more}")))
}

#[test]
fn an_embedded_fabric_keeps_the_counts_of_ended_processes() {
    require!(have_tools(), "the test needs Prometheus and curl");
    let fabric = Fabric::embedded();
    for _ in 0..2 {
        case(&fabric, &[], "faultless").succeed();
    }
    let text = fabric.cordage().arg("metrics").succeed().stdout;
    check_with_promtool(&fabric, &text);
    let line =
        text.lines().find_map(|line| line.strip_prefix("cordage_sent_bytes_total{cgroup=\""));
    let (cgroup, bytes) = line.and_then(|line| line.split_once("\"} ")).expect(&text);
    let own = std::fs::read_to_string("/proc/self/cgroup").unwrap();
    assert!(own.contains(&format!(":{cgroup}\n")) && bytes == "64", "{text}\n{own}");
    assert_lines(
        &text,
        &["cordage_request_duration_seconds_bucket{*le=\"+Inf\"} ", "cordage_endpoints{*} 0"],
    );
    assert!(!text.contains("le=\"+Inf\"} 0"), "{text}");

    let port = fabric.free_port();
    let mut server = fabric.cordage().args(["metrics", "--listen", &port.to_string()]).spawn();
    server.wait_for_output(&format!("the metrics are at http://127.0.0.1:{port}/metrics"));
    assert_eq!(curl(&fabric, port, "/metrics").succeed().stdout, text + "#200");
    assert!(curl(&fabric, port, "/").succeed().stdout.ends_with("#404"));
    if is_root() {
        let other = fabric.as_user(RED, curl(&fabric, port, "/metrics")).succeed();
        assert_eq!(other.stdout, "this user may see no figures\n#403");
    }
}

#[test]
fn a_tenant_sees_only_its_own_figures() {
    require!(have_tools(), "the test needs Prometheus and curl");
    require!(is_root(), "two tenants need root");
    let rest = format!("readers = {NOBODY}\n[daemon]\nother_users = 'refuse'\n{}", two_tenants(""));
    let (_holder, port, fabric) = served(&rest);
    for user in [RED, BLUE] {
        fabric.as_user(user, case(&fabric, &[], "faultless")).succeed();
    }
    let scrape = |user| fabric.as_user(user, curl(&fabric, port, "/metrics")).succeed().stdout;
    for reader in [0, NOBODY] {
        let text = scrape(reader);
        check_with_promtool(&fabric, &(text.clone() + "\n"));
        let sent =
            |tenant| format!("cordage_sent_bytes_total{{tenant=\"{tenant}\",cgroup=\"/*\"}} 32");
        assert_lines(
            &text,
            &[&sent("red"), &sent("blue"), "cordage_policy_denied_total{tenant=\"red\"} 0"],
        );
    }
    let printed = fabric.as_user(RED, fabric.cordage()).arg("metrics").succeed().stdout;
    for text in [scrape(RED), printed] {
        assert!(text.contains("tenant=\"red\"") && !text.contains("blue"), "{text}");
    }
    assert!(scrape(BLUE + 1).ends_with("#403"));
}

#[test]
fn with_a_token_nobody_else_is_served() {
    require!(have_tools(), "the test needs Prometheus and curl");
    let holder = Fabric::embedded();
    let file = holder.scratch().join("token");
    std::fs::write(&file, format!("{TOKEN}\r\n")).unwrap();
    let (_holder, port, fabric) = served(&format!("token_file = {file:?}"));
    let scrape = curl(&fabric, port, "/metrics").privileged();
    assert!(scrape.clone().succeed().stdout.ends_with("#401"));
    let bearing = scrape.args(["-H", &format!("Authorization: Bearer {TOKEN}")]).succeed();
    assert!(bearing.stdout.contains("cordage_build_info") && bearing.stdout.ends_with("#200"));

    fabric.write_config(&format!("[metrics]\nlisten = {port}"));
    fabric.policy("reload").output().assert_contains("cannot change without a restart");
    std::fs::write(&file, "short").unwrap();
    let serve = holder.cordage().words("metrics --listen 0 --token-file").arg(&file);
    serve.output().assert_contains("must be one word of 16 to 1,024");
}

#[test]
fn a_daemon_has_no_network_socket_unless_it_is_told_to() {
    let fabric = Fabric::managed("");
    let pid = fabric.with_daemon(|daemon| daemon.id());
    let tables = ["tcp", "tcp6"].map(|it| std::fs::read_to_string(format!("/proc/{pid}/net/{it}")));
    let inodes: Vec<_> = (tables.iter().flatten().flat_map(|table| table.lines()))
        .filter_map(|line| Some(format!("socket:[{}]", line.split_whitespace().nth(9)?)))
        .collect();
    let Ok(descriptors) = std::fs::read_dir(format!("/proc/{pid}/fd")) else {
        return skip("looking at the daemon's descriptors needs root");
    };
    for target in descriptors.flatten().filter_map(|entry| entry.path().read_link().ok()) {
        assert!(!inodes.iter().any(|inode| target.as_os_str() == &**inode), "{target:?}");
    }
}

#[test]
fn prometheus_answers_every_query_of_the_dashboard() {
    require!(have_tools(), "the test needs Prometheus and curl");
    let (holder, port, fabric) = served("");
    let _chatter = case(&fabric, &[], "chatter").spawn();
    let config = format!(
        "scrape_configs:\n- job_name: cordage\n  scrape_interval: 500ms\n  static_configs:\n  \
         - targets: ['127.0.0.1:{port}']\n"
    );
    std::fs::write(fabric.scratch().join("prometheus.yml"), config).unwrap();
    let web = holder.free_port();
    let options = format!(
        "--config.file=prometheus.yml --storage.tsdb.path=tsdb --web.listen-address=127.0.0.1:{web}"
    );
    let mut prometheus = fabric.plain("prometheus").words(&options).spawn();
    prometheus.wait_for_output("ready to receive web requests");
    let ask_at = |time: &str, query: &str| -> Vec<f64> {
        let request =
            curl(&fabric, web, &format!("/api/v1/query?time={time}")).arg("--data-urlencode");
        let text = request.arg(format!("query={query}")).succeed().stdout;
        let answer: Value = serde_json::from_str(text.trim_end_matches("#200")).expect(&text);
        let series = answer["data"]["result"].as_array().expect(&text).iter();
        series.map(|it| it["value"][1].as_str().unwrap().parse().unwrap()).collect()
    };
    // A scrape that times out hides every series until the next, so ask about one that succeeded.
    let mut time = String::new();
    wait_until("Prometheus had seen traffic", || {
        let Some(scraped) = ask_at("", "timestamp(cordage_build_info)").pop() else { return false };
        time = format!("{:.3}", scraped + 0.001);
        !ask_at(&time, "rate(cordage_request_duration_seconds_count[5m]) > 0").is_empty()
    });
    let ask = |query: &str| ask_at(&time, query);

    let dashboard = std::fs::read(repository().join("packaging/grafana-dashboard.json")).unwrap();
    let dashboard: Value = serde_json::from_slice(&dashboard).unwrap();
    let list = |value: &Value| value.as_array().unwrap().clone();
    let variables = list(&dashboard["templating"]["list"]);
    let variables: Vec<_> = variables.iter().filter(|it| it["type"] == "query").collect();
    for variable in &variables {
        let query = variable["query"].as_str().unwrap().strip_prefix("label_values(").unwrap();
        let (metric, label) = query.trim_end_matches(')').split_once(", ").unwrap();
        assert!(!ask(&format!("{metric}{{{label}!=''}}")).is_empty(), "{query}");
    }
    let targets: Vec<_> =
        list(&dashboard["panels"]).iter().flat_map(|it| list(&it["targets"])).collect();
    assert!(targets.len() > 10);
    for target in targets {
        let query = target["expr"].as_str().unwrap().replace("$__rate_interval", "5m");
        let query = variables.iter().fold(query, |query, it| {
            query.replace(
                &format!("${}", it["name"].as_str().unwrap()),
                it["allValue"].as_str().unwrap(),
            )
        });
        let values = ask(&query);
        assert!(
            !values.is_empty() && values.iter().all(|value| value.is_finite()),
            "{query}: {values:?}"
        );
    }
}
