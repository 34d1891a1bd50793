//! Rules about the traffic between real hosts.

use cordage_testkit::Cluster;

use crate::{fault, listening, rules};

#[test]
fn one_host_parts_itself_from_another_by_name_and_loses_frames_to_it() {
    let Some(cluster) = Cluster::start(2, "") else { return };
    let _server = listening(&cluster[0], cluster[0].run("rping").words("-s -P"));
    let ping = |options: &[&str]| {
        cluster[1].run_with(options, "rping").words("-c -V -C 5 -a").arg(cluster.address(0))
    };
    fault(&cluster[0], "add partition:host=h1,peer=h2").succeed();
    let mut client = ping(&[]).spawn();
    client.wait_until("its request is stopped", |_| {
        rules(fault(&cluster[0], "list"))[0]["hits"] != 0
    });
    assert_eq!(cluster[0].total("messages_received"), 0);
    fault(&cluster[0], "clear").succeed();
    client.succeed();

    let options = ["--fault", "drop:peer=h1,op=send,nth=3", "--fault", "delay:peer=1,time=1ms"];
    let output = ping(&options).succeed();
    assert!(!output.assert_contains("nth=3) fired once").stderr.contains("never"), "{output}");
}
