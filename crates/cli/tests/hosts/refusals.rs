//! Those who may not have a trunk, and what the log says of them.

use cordage_testkit::{Cluster, Fabric};

use crate::membership::{make_cluster, start_unprivileged};
use crate::{ping_pong, wait_for_log};

/// Sends the first host's port some bytes from `host`, in the notation of `printf`.
fn send(cluster: &Cluster, host: &Fabric, bytes: &str) {
    let script =
        format!("exec 3<>/dev/tcp/{}/7470; printf \"$0\" >&3; cat <&3", cluster.address(0));
    host.plain("bash").args(["-c", &script, bytes]).output();
}

#[test]
fn strangers_on_a_plain_port_are_refused_by_name() {
    let Some(cluster) = Cluster::network(3) else { return };
    let config = |own: &str, hosts: &[(&str, u16, usize)]| {
        let host = |&(name, lid, at): &(&str, u16, usize)| {
            format!("[host.{name}]\nlid = {lid}\naddress = '{}'\n", cluster.address(at))
        };
        let hosts: String = hosts.iter().map(host).collect();
        format!("{hosts}[cluster]\nname = '{own}'\nsecurity = 'plain'\ntimeout = '60 s'\n")
    };
    for (index, name) in ["h1", "h2"].into_iter().enumerate() {
        cluster[index].write_config(&config(name, &[("h1", 1, 0), ("h2", 2, 1)]));
        cluster[index].start_daemon();
    }
    cluster[0].wait_for_trunks(1);
    let refused =
        |why: &str| wait_for_log(&cluster[0], &format!("refused a trunk from 192.0.2.3: {why}"));

    for (bytes, why) in [
        ("GET / HTTP/1.1\\r\\n\\r\\n", "what it sent is not cordage's trunk protocol"),
        ("cordage\\x09", "it speaks version 9 of the trunk protocol, and this host speaks 2"),
        ("cordage\\x02\\xff\\xff\\xff\\xff12345678", "it sent a malformed record"),
        ("\\x16\\x03\\x01", "it speaks TLS, and this host's trunks are plain"),
    ] {
        send(&cluster, &cluster[2], bytes);
        refused(why);
    }
    for (name, lid, why) in [
        ("other", 2, "duplicate LID: host other claims LID 2, which belongs to host h2"),
        ("h2", 2, "it claims to be host h2, whose address is 192.0.2.2"),
        ("h3", 3, "host h3 with LID 3 is not a member"),
    ] {
        cluster[2].write_config(&config(name, &[("h1", 1, 0), (name, lid, 2)]));
        cluster[2].start_daemon();
        refused(why);
        wait_for_log(&cluster[2], "no trunk to host h1 at 192.0.2.1:7470: it refused: ");
        cluster[2].kill_daemon();
    }
    ping_pong(&cluster, 1);
    assert_eq!(cluster[0].trunk("h2")["connects"], 1);
}

#[test]
fn a_wrong_certificate_is_refused_and_a_right_one_names_one_host() {
    let Some(cluster) = Cluster::network(3) else { return };
    let ours = make_cluster(&cluster, "ours", "", &[("h1", 0), ("h2", 1), ("h3", 2)]);
    let theirs = make_cluster(&cluster, "theirs", "", &[("h1", 0), ("h2", 1)]);
    let copied = make_cluster(&cluster, "copied", "", &[("h1", 0), ("h2", 2)]);
    let mut first = start_unprivileged(&cluster[0], &ours.join("h1"));

    // It trusts this cluster, which does not return the favour.
    std::fs::copy(ours.join("authority.pem"), theirs.join("h2/authority.pem")).unwrap();
    let mut stranger = start_unprivileged(&cluster[1], &theirs.join("h2"));
    first.wait_for_output(
        "refused a trunk from 192.0.2.2: its certificate is not signed by this cluster's authority",
    );
    stranger.wait_for_output("it refused this host's certificate");
    stranger.kill();
    send(&cluster, &cluster[1], "cordage\\x02");
    first.wait_for_output("refused a trunk from 192.0.2.2: it does not speak TLS");

    // A member that gives itself another member's LID.
    let config = ours.join("h3/cordage.toml");
    let text = std::fs::read_to_string(&config).unwrap();
    std::fs::write(&config, text.replace("lid = 2", "lid = 9").replace("lid = 3", "lid = 2"))
        .unwrap();
    let member = start_unprivileged(&cluster[2], &ours.join("h3"));
    first.wait_for_output("duplicate LID: host h3 claims LID 2, which belongs to host h2");
    member.kill();

    // A daemon does not start under another's name, and a second copy of a host does not displace the first.
    let lend = |from: &str| {
        for file in ["authority.pem", "host.pem", "host.key"] {
            std::fs::copy(ours.join(from).join(file), copied.join("h2").join(file)).unwrap();
        }
    };
    lend("h3");
    let daemon = cluster[2].cordage().words("daemon --config").arg(copied.join("h2/cordage.toml"));
    daemon.output().assert_contains("is not for the host h2");
    let _second = start_unprivileged(&cluster[1], &ours.join("h2"));
    first.wait_for_output("the trunk to host h2 at 192.0.2.2:7470 is up");
    lend("h2");
    let _copy = start_unprivileged(&cluster[2], &copied.join("h2"));
    first.wait_for_output(
        "duplicate LID: host h2 with LID 2 is connected already, from another address",
    );
}
