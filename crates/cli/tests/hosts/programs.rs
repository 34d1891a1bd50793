//! Stock programs, with the server on one host and the client on another.

use cordage_testkit::{Cluster, Mode, Output};

/// The client's output. Every network has the default port to itself.
fn between(cluster: &Cluster, program: &str, options: &str, port: u16) -> Output {
    let [server, client] = [0, 1].map(|index| cluster[index].run(program).words(options));
    server.serve(port, client.arg(cluster.address(0))).1
}

#[test]
fn pingpongs_cross_in_every_mode() {
    for mode in [Mode::Direct, Mode::Relay, Mode::Gate] {
        let Some(cluster) = Cluster::start_in(2, mode) else { return };
        for kind in ["rc", "uc", "ud", "srq"] {
            let program = format!("ibv_{kind}_pingpong");
            between(&cluster, &program, "-n 100 -s 2000 -c", 18515).assert_contains("100 iters");
        }
        let trunk = cluster[0].trunk("h2");
        assert!(trunk["sent_bytes"].as_u64() >= Some(4 * 100 * 2000), "{trunk:#}");
    }
}
