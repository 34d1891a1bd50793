//! libfabric's verbs provider, with each type of endpoint.

use cordage_testkit::PRIVATE_ADDRESS;

use super::on_a_fabric;

const ITERATIONS: u64 = 20;

/// Runs a ping-pong that checks its data, at each size.
fn pingpong(options: &str, sizes: &[u64]) {
    for bytes in sizes {
        on_a_fabric(|fabric| {
            let port = fabric.free_port();
            let pingpong = fabric.run("fi_pingpong").words(options);
            let pingpong = pingpong.words(&format!("-c -I {ITERATIONS} -S {bytes}"));
            let client = pingpong.clone().words(&format!("-P {port} {PRIVATE_ADDRESS}"));
            let (_, client) = pingpong.words(&format!("-B {port}")).serve(port, client);
            // The column of acknowledged messages.
            client.assert_contains(&format!("={ITERATIONS} "));
            fabric.assert_carried(2 * ITERATIONS, 2 * ITERATIONS * bytes);
        });
    }
}

#[test]
fn offers_every_type_of_endpoint() {
    on_a_fabric(|fabric| {
        for kind in ["FI_EP_MSG", "FI_EP_RDM", "FI_EP_DGRAM"] {
            let output = fabric.run("fi_info").args(["-p", "verbs", "-t", kind]).succeed();
            output.assert_contains("domain: cordage0");
        }
    });
}

#[test]
fn msg() {
    pingpong("-p verbs -e msg", &[8, 1 << 20]);
}

#[test]
fn rdm() {
    pingpong("-p verbs;ofi_rxm -e rdm -m tagged", &[8, 100_000, 1 << 20]);
}

#[test]
fn rdm_over_datagrams() {
    pingpong("-p verbs;ofi_rxd -e rdm", &[8, 100_000]);
}

#[test]
fn dgram() {
    pingpong("-p verbs -e dgram", &[8, 4000]);
}
