//! Trunks over a verbs device.

use cordage_testkit::{Cluster, Command, Fabric, Process, SoftRoce};
use serde_json::Value;

use crate::traffic::Stream;
use crate::{between, figure, wait_for_figure, wait_for_log};

/// The fabric whose daemon stands in for a host's card.
const CARD: &str = "/dev/shm/card";
const OVER_ROCE: &str = "[cluster.rdma]\ndevice = 'cordage_roce0'\n";

fn on_card(host: &Fabric) -> Command {
    host.cordage()
        .privileged()
        .env("CORDAGE_FABRIC", CARD)
        .timeout(std::time::Duration::from_secs(1200))
}

fn plug_in(host: &Fabric) -> Process {
    std::fs::write(host.scratch().join("card.toml"), "[roce]\ninterface = 'eth0'").unwrap();
    let mut card = on_card(host).words("daemon --config card.toml").spawn();
    card.wait_for_output("serving");
    card
}

fn card_status(host: &Fabric) -> Value {
    serde_json::from_str(&on_card(host).words("status --json").succeed().stdout).unwrap()
}

/// The trunks' queue pairs, by number.
fn queue_pairs(host: &Fabric) -> Vec<Value> {
    let status = card_status(host);
    let pairs = status["processes"]
        .as_array()
        .into_iter()
        .flatten()
        .flat_map(|it| it["queue_pairs"].as_array());
    pairs
        .flatten()
        .filter(|pair| pair["state"] == "RTS")
        .map(|pair| pair["number"].clone())
        .collect()
}

fn start(cluster: &Cluster, index: usize, rest: &str) {
    let host = &cluster[index];
    host.write_config(&cluster.config(index, rest));
    // Root's cache must not be in the home of the programs' user.
    let cordage = on_card(host).env("HOME", "/dev/shm").words("run -- cordage");
    host.start_daemon_as(cordage);
}

#[test]
fn a_pool_on_the_roce_device_carries_every_queue_pair_and_is_rebuilt() {
    let Some(cluster) = Cluster::network(2) else { return };
    let mut cards = Vec::from_iter(cluster.iter().map(plug_in));
    (0..2).for_each(|index| start(&cluster, index, OVER_ROCE));
    cluster.wait_for_trunks();
    assert_eq!(cluster[0].trunk("h2")["carrier"], "rdma");

    // Far more queue pairs, and far more outstanding, than the pool's could hold.
    between(&cluster, 1, "ib_write_bw", "-F -q 64 -n 50 -s 8192");
    between(&cluster, 1, "ibv_ud_pingpong", "-n 20 -e -c").assert_contains("20 iters");
    let carried = &card_status(&cluster[0])["totals"];
    assert!(carried["bytes_received"].as_u64().unwrap() >= 64 * 50 * 8192, "{carried}");
    assert_eq!(carried["rnr_waits"], 0);
    assert!((1..=4).contains(&queue_pairs(&cluster[0]).len()));

    let mut traffic = Stream::start(&cluster, 20);
    for host in [&cluster[0], &cluster[1]] {
        let before = queue_pairs(host);
        on_card(host).words("fault add kill-qp:device=cordage_roce0").succeed();
        wait_for_log(host, "its queue pair has failed");
        traffic.wait_for_progress();
        on_card(host).words("fault clear").succeed();
        assert!(queue_pairs(host).iter().all(|number| !before.contains(number)));
    }
    // The whole device goes, and comes back.
    let connections = figure(&cluster[0], "h2", "connects");
    cards.pop().map(Process::kill);
    cards.push(plug_in(&cluster[1]));
    wait_for_figure(&cluster[0], "h2", "connects", |now| now > connections);
    traffic.finish();
}

#[test]
fn a_missing_device_and_a_host_without_one_are_named() {
    let Some(cluster) = Cluster::network(2) else { return };
    let _card = plug_in(&cluster[1]);
    for (keys, cause) in [
        (
            "device = 'mlx5_9'",
            r#"cannot run trunks over "mlx5_9": there is no such device among ["cordage0""#,
        ),
        ("device = 'cordage_roce0'\nport = 2", "cannot query port 2"),
        ("device = 'cordage_roce0'\ngid_index = 200", "has no GID 200"),
        ("port = 1", "needs a device"),
    ] {
        cluster[1].write_config(&cluster.config(1, &format!("[cluster.rdma]\n{keys}")));
        let daemon = on_card(&cluster[1])
            .env("HOME", "/dev/shm")
            .words("run -- cordage daemon --fabric /dev/shm/other --config");
        assert!(
            !daemon.arg(cluster[1].config_file()).output().assert_contains(cause).status.success()
        );
    }
    start(&cluster, 0, "");
    start(&cluster, 1, OVER_ROCE);
    wait_for_log(&cluster[1], "every host needs [cluster.rdma], or none");
}

/// Each guest runs this with its number. The second is the client.
const GUEST: &str = r#"
export CORDAGE_FABRIC=/dev/shm/fabric HOME=/tmp
await() { until [ -e "$1" ]; do sleep 0.1; done; }
cordage daemon --fabric $CORDAGE_FABRIC --config cluster/h$0/cordage.toml 2>log$0 &
until grep -q ' is up' log$0; do kill -0 $!; sleep 0.1; done
job=0
for program in 'ibv_rc_pingpong -e -c -n 10 -s 100000' 'ib_read_bw -F -e -u 20 -q 8 -n 5' 'ib_atomic_lat -F -e -u 20 -n 5'; do
    job=$((job + 1))
    if [ $0 = 1 ]; then
        cordage run -- $program -d cordage0 & server=$!
        until grep -q ':4853 0*:0000 0A' /proc/net/tcp /proc/net/tcp6; do kill -0 $server; sleep 0.1; done
        touch listens$job
        wait $server
    else
        await listens$job
        cordage run -- $program -d cordage0 198.51.100.1
    fi
done
cordage status --json >status$0
cat /sys/class/infiniband/rxe0/ports/1/hw_counters/rdma_recvs >receives$0
touch done$0; await done1; await done2
"#;

#[test]
fn trunks_run_on_soft_roce_between_two_guests() {
    let (Some(machine), Some(networks)) = (SoftRoce::new(), Cluster::network(1)) else { return };
    let tap = |name| format!("tuntap add {name} mode tap\nlink set {name} master wire up\n");
    let wiring = format!("link add wire up type bridge\n{}{}", tap("tap1"), tap("tap2"));
    networks[0].plain("ip").privileged().words("-batch -").input(wiring).succeed();
    let cordage = Command::host(machine.shared().join("cordage")).current_dir(machine.shared());
    cordage.clone().words("cluster init --dir cluster h1 198.51.100.1").succeed();
    cordage.words("cluster add --dir cluster h2 198.51.100.2").succeed();
    let guests = [1, 2].map(|number| {
        let config = machine.shared().join(format!("cluster/h{number}/cordage.toml"));
        let text = std::fs::read_to_string(&config)
            .unwrap()
            .replace("[cluster]\n", "[cluster]\ntimeout = '60 s'\n");
        std::fs::write(config, text + "\n[cluster.rdma]\ndevice = 'rxe0'\n").unwrap();
        let place = (&*format!("tap{number}"), &*format!("198.51.100.{number}/24"));
        let guest = machine.run_beside(&networks[0], place, "sh").env("RXE_GUEST_CPUS", "1");
        guest.args(["-ec", GUEST, &number.to_string()]).spawn()
    });
    for (guest, number) in guests.into_iter().zip(1..) {
        let output = guest.succeed();
        assert!(
            output.stdout.contains("10 iters") && !output.stdout.contains("invalid data"),
            "{output}"
        );
        let read = |name| {
            std::fs::read_to_string(machine.shared().join(format!("{name}{number}"))).unwrap()
        };
        let status: Value = serde_json::from_str(&read("status")).unwrap();
        assert_eq!(status["trunks"][0]["carrier"], "rdma", "{status:#}");
        // A million bytes went each way, in messages of at most 16 KiB.
        assert!(read("receives").trim().parse::<u64>().unwrap() >= 60);
        assert!(read("log").contains("does not encrypt trunks over RDMA"));
    }
}
