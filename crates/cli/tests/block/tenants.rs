//! Volumes under daemons.

use cordage_testkit::{Cluster, Fabric, Mode, NbdClient, is_root, require};

use crate::site::{MIB, Site, noise, refused, start};

/// Everybody reaches everybody, so only the service itself keeps them apart.
const POLICY: &str = r#"
[tenant.storage]
users = [65534]
reach = ["*"]
[tenant.one]
users = [61001]
reach = ["*"]
[tenant.two]
users = [61002]
reach = ["*"]
"#;

#[test]
fn only_the_owning_tenant_reaches_a_volume() {
    require!(is_root(), "it needs other users");
    let fabric = Fabric::managed(POLICY);
    let store = fabric.store("a");
    let [one, two] = [61001, 61002];
    let block = |user, words: &str| fabric.as_user(user, fabric.block(words));
    let client = |user| NbdClient::connect(&fabric.scratch().join(format!("home-{user}/v.sock")));
    let serve = "serve --volume v --stores a --nbd-socket v.sock";
    let first = start(block(one, serve).words("--size 1MiB"), "serving");
    client(one).write(0, b"private").unwrap();

    refused(block(two, serve), "no such volume");
    refused(block(two, "status --volume v"), "no store that answers has it");
    refused(block(two, "scrub --volume v"), "no such volume");
    refused(block(two, "cache --volume v --mode write-back"), "it has no server");
    refused(block(two, "delete --volume v"), "no store that answers has it");
    let _second = start(block(two, serve).words("--size 2MiB"), "serving");
    client(two).expect(0, &[0; 7]);
    client(one).expect(0, b"private");
    block(one, "status").succeed().assert_contains("1 MiB");
    block(two, "status").succeed().assert_contains("2 MiB");

    drop((first, store));
    refused(fabric.block("store --name a --file a.img --rename-tenant one=two"), "have a volume v");
    let _store =
        start(fabric.block("store --name a --file a.img --rename-tenant one=storage"), "is ready");
    let _server = fabric.serve("--stores a");
    fabric.client().expect(0, b"private");
}

#[test]
fn a_volume_spans_hosts_and_its_server_moves() {
    let Some(cluster) = Cluster::start_in(2, Mode::Relay) else { return };
    let (a, _b) = (cluster[0].store("a"), cluster[1].store("b"));
    let (first, data) = (cluster[0].serve("--size 2MiB --stores a,b@h2"), noise(1, 2 * MIB));
    cluster[0].client().write(0, &data).unwrap();
    assert_eq!(cluster[1].json("scrub --volume v@h1")["lost_blocks"], 0);
    let _second = cluster[1].serve("--stores a@h1,b");
    first.output().assert_contains("another server has taken the volume over");
    drop(a);
    cluster[1].client().expect(0, &data);
    cluster[1].client().write(0, b"alone").unwrap();
    let _a = cluster[0].store("a");
    assert_eq!(cluster[1].wait_for("healthy")["stores"][0]["copied_bytes"], 4096);
}
