//! Stock servers and clients: each must give right results, by the path that is expected of it.

use std::path::Path;
use std::time::Duration;

use cordage_testkit::{
    Command, Fabric, NOBODY, Process, Signal, have_program, is_root, require, target_dir,
    wait_until,
};
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};

use crate::paths::assert_path;
use crate::{PYTHON, assert_accelerated, eager, run, script, totals};

macro_rules! require_programs {
    ($($name:literal),*) => {$(
        let installed = have_program($name) || Path::new("/usr/sbin").join($name).exists();
        require!(installed, "{} is not installed", $name);
    )*};
}

fn serve(command: Command, port: u16) -> Process {
    let mut server = command.spawn();
    server.wait_for_port(port);
    server
}

fn random_file(fabric: &Fabric, name: &str, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    SmallRng::seed_from_u64(len as u64).fill_bytes(&mut bytes);
    std::fs::write(fabric.scratch().join(name), &bytes).unwrap();
    bytes
}

#[test]
fn redis_replicates_and_saves_in_the_background() {
    require_programs!("redis-server", "redis-cli", "redis-benchmark");
    let fabric = Fabric::embedded();
    let (first, second) = (fabric.free_port(), fabric.free_port());
    let start = |port: u16, more: &str| {
        let options = format!("--port {port} --bind 127.0.0.1 --dbfilename {port}.rdb {more}");
        let options = options + " --enable-debug-command local --repl-diskless-sync-delay 0";
        let mut server = run(&fabric, "redis-server").words(&options).spawn();
        server.wait_for_output("Ready to accept");
        server
    };
    let ask =
        |port, words| run(&fabric, "redis-cli").words(&format!("-p {port} {words}")).succeed();
    let load = |more| run(&fabric, "redis-benchmark").words(&format!("-p {first} -q -c 8 {more}"));
    let _primary = start(first, "");
    load("-r 1000 -n 2000 -t set,get").succeed();
    let _replica = start(second, &format!("--replicaof 127.0.0.1 {first}"));
    wait_until("the replica follows", || ask(second, "info").stdout.contains("link_status:up"));
    let counting = load("-n 4000 incr counter").spawn();
    ask(first, "bgsave schedule");
    load("-r 1000 -n 300 -d 50000 -t set,get").succeed();
    counting.succeed();
    let digest = |port| ask(port, "debug digest").stdout;
    wait_until("the replica has it all", || digest(first) == digest(second));
    assert_eq!(ask(second, "get counter").stdout.trim(), "4000");
    wait_until("the save has ended", || ask(first, "info").stdout.contains("bgsave_in_progress:0"));
    ask(first, "info").assert_contains("rdb_last_bgsave_status:ok");
    assert_accelerated(&fabric, 8, 1);
}

#[test]
fn nginx_serves_curl_from_several_workers_through_a_reload() {
    require_programs!("nginx", "curl");
    let fabric = Fabric::embedded();
    let (port, root) = (fabric.free_port(), fabric.scratch().display().to_string());
    let configure = |version: u32| {
        let paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"];
        let paths = paths.map(|name| format!("{name}_temp_path {root}/{name};")).concat();
        let config = format!(
            "daemon off; worker_processes 3; pid {root}/pid; error_log stderr; events {{}}
             http {{ access_log off; sendfile on; {paths} server {{ listen 127.0.0.1:{port};
             root {root}; location /version {{ return 200 v{version}; }} }} }}"
        );
        std::fs::write(fabric.scratch().join("nginx.conf"), config).unwrap();
    };
    configure(1);
    let files =
        [random_file(&fabric, "small", 500), random_file(&fabric, "large", 400_000)].concat();
    let nginx =
        serve(run(&fabric, "nginx").words(&format!("-e stderr -c {root}/nginx.conf")), port);
    let fetch = |name: &str| {
        let urls = format!("http://127.0.0.1:{port}/small http://127.0.0.1:{port}/large ");
        // A reload may close a connection just as a request is sent on it.
        let line = format!("curl -sSf --retry 3 --retry-all-errors {} > {name}", urls.repeat(40));
        run(&fabric, "sh").args(["-c", &line]).spawn()
    };
    let check = |name: &str, client: Process| {
        client.succeed();
        assert!(std::fs::read(fabric.scratch().join(name)).unwrap() == files.repeat(40));
    };
    let version = || run(&fabric, "curl").arg(format!("http://127.0.0.1:{port}/version")).output();
    assert_eq!(version().stdout, "v1");
    let during = ["a", "b", "c"].map(|name| (name, fetch(name)));
    configure(2);
    nginx.signal(Signal::HUP);
    wait_until("the reload has happened", || version().stdout == "v2");
    during.into_iter().for_each(|(name, client)| check(name, client));
    check("d", fetch("d"));
    assert_accelerated(&fabric, 1, 1);
}

#[test]
fn memcached_serves_from_several_threads() {
    require_programs!("memcached");
    let fabric = Fabric::embedded();
    let port = fabric.free_port();
    let server = run(&fabric, "memcached").words(&format!("-l 127.0.0.1 -p {port} -t 3"));
    let _server = serve(server, port);
    let client = format!(
        "import os, socket
peers = [socket.create_connection(('127.0.0.1', {port})) for _ in range(4)]
files = [peer.makefile('rb') for peer in peers]
for turn in range(400):
    value, here, there = os.urandom(100000 if turn % 7 == 0 else 50), turn % 4, (turn + 1) % 4
    peers[here].sendall(b'set k 0 0 %d\\r\\n%s\\r\\n' % (len(value), value))
    assert files[here].readline() == b'STORED\\r\\n'
    peers[there].sendall(b'get k\\r\\n')
    reply = b'VALUE k 0 %d\\r\\n%s\\r\\nEND\\r\\n' % (len(value), value)
    assert files[there].read(len(reply)) == reply"
    );
    run(&fabric, PYTHON).args(["-c", &client]).succeed();
    assert_accelerated(&fabric, 4, 1);
}

#[test]
fn postgresql_keeps_pgbench_balanced() {
    let versions = Path::new("/usr/lib/postgresql").read_dir().into_iter().flatten().flatten();
    let bin = versions.map(|it| it.path().join("bin")).find(|it| it.join("initdb").exists());
    require!(bin.is_some(), "PostgreSQL is not installed");
    let (fabric, bin) = (Fabric::embedded(), bin.unwrap());
    let port = fabric.free_port();
    fabric.plain(bin.join("initdb")).words("-D data -U tester -A trust --no-sync").succeed();
    let options = format!("-D data -p {port} -h 127.0.0.1 -F -c unix_socket_directories=");
    let mut server = run(&fabric, bin.join("postgres")).words(&options).spawn();
    server.wait_until("it is ready", |server| server.stderr().contains("ready to accept"));
    let address = format!("-h 127.0.0.1 -p {port} -U tester");
    let client = |name| run(&fabric, bin.join(name)).words(&address);
    client("pgbench").words("-i postgres").succeed();
    client("pgbench").words("-c 4 -j 2 -t 100 postgres").succeed().assert_contains("400/400");
    let balanced = "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) \
        from pgbench_history";
    assert_eq!(
        client("psql").args(["-Atc", balanced, "postgres"]).succeed().stdout.trim(),
        "400|t"
    );
    assert_accelerated(&fabric, 4, 0);
    server.signal(Signal::INT);
    server.succeed();
}

#[test]
fn ssh_copies_both_ways_past_its_sandbox() {
    require_programs!("sshd", "ssh", "ssh-keygen");
    let wrapper = format!("/usr/lib/{}-linux-gnu/libnss_wrapper.so", std::env::consts::ARCH);
    require!(Path::new(&wrapper).exists(), "libnss-wrapper is not installed");
    let fabric = Fabric::embedded();
    let (port, root) = (fabric.free_port(), fabric.scratch().display().to_string());
    // sshd lets only its own user in, who needs a shell, which `nobody` lacks.
    let user = if is_root() { NOBODY } else { rustix::process::geteuid().as_raw() };
    let (users, groups) = (format!("{root}/passwd"), format!("{root}/group"));
    std::fs::write(&users, format!("tester:x:{user}:{user}::{root}:/bin/sh\n")).unwrap();
    std::fs::write(&groups, format!("tester:x:{user}:\n")).unwrap();
    let as_tester = |command: Command| {
        let command = command.env("NSS_WRAPPER_PASSWD", &users).env("NSS_WRAPPER_GROUP", &groups);
        command.env("LD_PRELOAD", &wrapper)
    };
    for key in ["host", "key"] {
        as_tester(fabric.plain("ssh-keygen"))
            .args(["-qt", "ed25519", "-N", "", "-f", key])
            .succeed();
    }
    let options = format!(
        "-De -f /dev/null -h {root}/host -oListenAddress=127.0.0.1:{port} -oPidFile=none \
         -oAuthorizedKeysFile={root}/key.pub -oStrictModes=no"
    );
    let _server = serve(as_tester(run(&fabric, "/usr/sbin/sshd")).words(&options), port);
    let sent = random_file(&fabric, "sent", 8 << 20);
    let ssh = format!(
        "ssh -F /dev/null -p {port} -i key -oStrictHostKeyChecking=no -oBatchMode=yes \
         -oUserKnownHostsFile=/dev/null tester@127.0.0.1 cat < sent > back"
    );
    as_tester(run(&fabric, "sh")).args(["-c", &ssh]).succeed();
    assert!(std::fs::read(fabric.scratch().join("back")).unwrap() == sent);
    assert_accelerated(&fabric, 1, 0);
}

#[test]
fn iperf3_streams_in_each_direction() {
    require_programs!("iperf3");
    let fabric = Fabric::embedded();
    for more in ["", "-R", "--bidir", "-Z -P 3"] {
        let port = fabric.free_port();
        let iperf = || run(&fabric, "iperf3").words(&format!("-p {port}"));
        let client = iperf().words(&format!("-c 127.0.0.1 -n 64M {more}"));
        iperf().words("-s -1 -B 127.0.0.1").serve(port, client).1.assert_contains("iperf Done");
    }
    assert_accelerated(&fabric, 4, 1);
}

#[test]
fn node_echoes() {
    require!(Path::new("/usr/bin/node").exists(), "node is not installed");
    let fabric = Fabric::embedded();
    let (port, echo) = (fabric.free_port(), script(&fabric, "echo.js"));
    let node = |role| run(&fabric, "/usr/bin/node").arg(&echo).words(&format!("{role} {port}"));
    let _server = serve(node("serve"), port);
    node("check").succeed().assert_contains("echoed");
    // Some versions of libuv wait through io_uring.
    let returns = fabric.status()["socket_returns"].to_string();
    assert_accelerated(&fabric, 1, u64::from(!returns.contains("io_uring")));
}

#[test]
fn a_go_server_stays_on_tcp() {
    require_programs!("go");
    let fabric = Fabric::embedded();
    let (port, built) = (fabric.free_port(), fabric.scratch().join("go-echo"));
    let go = Command::host("go").env("GOCACHE", target_dir().join("go-cache"));
    let go = go.env("CGO_ENABLED", "0").timeout(Duration::from_secs(600));
    go.args(["build", "-o"]).arg(&built).arg(script(&fabric, "echo.go")).succeed();
    let _server = serve(run(&fabric, fabric.stage(&built)).arg(port.to_string()), port);
    let client = eager(run(&fabric, PYTHON)).arg(script(&fabric, "echo.py"));
    let mut client = client.words(&format!("hold 127.0.0.1 {port} 100")).spawn();
    client.wait_for_output("echoed");
    assert_path(&fabric, port, 1, "tcp", "makes its own system calls");
    assert_eq!(totals(&fabric), (0, 0));
}
