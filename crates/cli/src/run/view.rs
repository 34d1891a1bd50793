//! Builds the tree that programs see in place of the kernel's RDMA directories.

use std::fs;
use std::path::Path;

use cordage_abi::view::{CM_FILE, COUNTERS, DeviceNames, PORT_CAPABILITIES, ROOT};
use cordage_fabric::{Ethernet, Port};

use super::cache::Tree;

/// The numbers of `/dev/null`, which stands in for the device files.
const DEVICE_NUMBERS: &str = "1:3";
/// The directory of what would be the card, on a bus.
const PARENT: &str = "sys/devices/virtual/cordage";

/// One of cordage's devices, with its interface if it is on Ethernet.
pub type Shown = (DeviceNames, Port, Option<Ethernet>);

/// Adds the view: the machine's own devices as they are now, and cordage's.
pub fn add(tree: &mut Tree, ours: &[Shown]) {
    let root = Path::new(ROOT);
    for directory in ["sys/class/infiniband", "sys/class/infiniband_verbs", "dev/infiniband"] {
        for entry in fs::read_dir(Path::new("/").join(directory)).into_iter().flatten().flatten() {
            tree.link(root.join(directory).join(entry.file_name()), entry.path());
        }
    }
    for name in ours.iter().map(|(names, ..)| names.file).chain([CM_FILE]) {
        tree.link(root.join("dev/infiniband").join(name), "/dev/null");
    }

    let class = root.join("sys/class");
    tree.line(class.join("misc/rdma_cm/abi_version"), 4);
    tree.line(class.join("misc/rdma_cm/dev"), DEVICE_NUMBERS);
    tree.line(class.join("infiniband_verbs/abi_version"), 6);

    let parent = root.join(PARENT);
    tree.line(parent.join("numa_node"), -1);
    // The connection manager serves all the host's addresses; this interface is on every host.
    tree.link(parent.join("net/lo"), "/sys/class/net/lo");
    ours.iter()
        .for_each(|(names, port, interface)| add_device(tree, *names, *port, interface.as_ref()));
}

fn add_device(tree: &mut Tree, names: DeviceNames, port: Port, interface: Option<&Ethernet>) {
    let (class, parent) = (Path::new(ROOT).join("sys/class"), Path::new(ROOT).join(PARENT));
    for (kind, name) in [("infiniband", names.name), ("infiniband_verbs", names.file)] {
        let target = format!("../../devices/virtual/cordage/{kind}/{name}");
        tree.link(class.join(kind).join(name), target);
        tree.link(parent.join(kind).join(name).join("device"), "../../../cordage");
    }

    let verbs = parent.join("infiniband_verbs").join(names.file);
    tree.line(verbs.join("abi_version"), 1);
    tree.line(verbs.join("dev"), DEVICE_NUMBERS);
    tree.line(verbs.join("ibdev"), names.name);

    let device = parent.join("infiniband").join(names.name);
    let Port { lid, guid, gid, .. } = port;
    let (lid, guid) = (format!("{lid:#x}"), in_groups(&guid.to_be_bytes()));
    for counter in COUNTERS {
        tree.line(device.join("ports/1/counters").join(counter), 0);
    }
    let (mut gids, mut gid_type, mut link_layer) = (vec![gid], "IB/RoCE v1", "InfiniBand");
    if let Some(interface) = interface {
        gids = interface.addresses.iter().copied().map(Ethernet::gid_of).collect();
        (gid_type, link_layer) = ("RoCE v2", "Ethernet");
    }
    for (index, gid) in gids.iter().enumerate() {
        let file = |directory| device.join(format!("ports/1/{directory}/{index}"));
        tree.line(file("gids"), in_groups(&gid.0));
        tree.line(file("gid_attrs/types"), gid_type);
        interface.iter().for_each(|interface| tree.line(file("gid_attrs/ndevs"), &interface.name));
    }
    for (file, text) in [
        ("node_guid", &*guid),
        ("sys_image_guid", &guid),
        ("ports/1/cap_mask", &format!("{PORT_CAPABILITIES:#010x}")),
        ("ports/1/lid", &lid),
        ("ports/1/sm_lid", &lid),
        ("fw_ver", env!("CARGO_PKG_VERSION")),
        ("hca_type", "cordage"),
        ("node_desc", "cordage software RDMA device"),
        ("node_type", "1: CA"),
        ("ports/1/lid_mask_count", "0"),
        ("ports/1/link_layer", link_layer),
        ("ports/1/phys_state", "5: LinkUp"),
        ("ports/1/pkeys/0", "0xffff"),
        ("ports/1/rate", "100 Gb/sec (4X EDR)"),
        ("ports/1/sm_sl", "0"),
        ("ports/1/state", "4: ACTIVE"),
    ] {
        tree.line(device.join(file), text);
    }
}

/// An identifier as the kernel prints it.
fn in_groups(bytes: &[u8]) -> String {
    let groups: Vec<_> =
        bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect();
    groups.join(":")
}
