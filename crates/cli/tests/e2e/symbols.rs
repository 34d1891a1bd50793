//! The stand-in's exports, against the system's libibverbs.

use std::collections::BTreeSet;

use cordage_abi::symbols::VERBS;
use cordage_testkit::{Command, Fabric};

/// Parts of the names of the public functions that take no device and no object.
const HELPERS: [&str; 6] =
    ["_str@", "rate", "_kern@", "sysfs", "fork_range", "ibv_register_driver"];

/// The stand-in's path and the stock library's, as a process has them mapped.
fn libraries(fabric: &Fabric) -> [String; 2] {
    let maps = fabric.run("cat").arg("/proc/self/maps").succeed().stdout;
    ["/verbs-", "/libibverbs.so"].map(|name| {
        maps.split_whitespace().find(|word| word.contains(name)).expect(name).to_owned()
    })
}

/// The defined symbols, with the version nodes among them.
fn symbols(library: &str) -> BTreeSet<String> {
    let listing = Command::host("nm").words("--dynamic --defined-only").arg(library).succeed();
    listing.stdout.lines().filter_map(|line| line.rsplit(' ').next()).map(str::to_owned).collect()
}

#[test]
fn every_verb_of_the_system_is_exported_with_its_version() {
    let fabric = Fabric::new();
    let [ours, stock] = libraries(&fabric).map(|library| symbols(&library));
    let is_verb = |symbol: &&String| {
        symbol.contains("@@IBVERBS_1.") && !HELPERS.iter().any(|part| symbol.contains(part))
    };
    assert!(stock.iter().filter(is_verb).count() > 50);
    let missing: Vec<_> = stock.difference(&ours).filter(is_verb).collect();
    assert!(missing.is_empty(), "these would hand our objects to the stock library: {missing:?}");
}

#[test]
fn the_exports_are_the_listed_verbs_and_hooks_on_libc() {
    let fabric = Fabric::new();
    let [library, _] = libraries(&fabric);
    let mut ours = symbols(&library);
    for (node, verbs) in VERBS {
        for verb in *verbs {
            assert!(ours.remove(&format!("{verb}@@{}", node.to_str().unwrap())), "{verb}");
        }
    }
    assert!(ours.remove("ibv_query_gid_type"));
    // The hooks that `--remap` preloads look these up.
    assert!(ours.remove("__cordage_before_madvise") && ours.remove("__cordage_before_mremap"));
    // libcordage's, which are those that its headers declare.
    ours.retain(|name| !name.ends_with("CORDAGE_1"));

    let libc = Command::host("cc").arg("-print-file-name=libc.so.6").succeed().stdout;
    let libc = symbols(libc.trim());
    let is_hook = |name: &str| libc.iter().any(|symbol| symbol.split('@').next() == Some(name));
    ours.retain(|name| {
        !(name.starts_with("IBVERBS_") || name == "CORDAGE_PRIVATE" || is_hook(name))
    });
    assert!(ours.is_empty(), "these would leak into every program: {ours:?}");
}

#[test]
fn dlopen_by_either_name_finds_the_device_and_the_stock_helpers() {
    let script = "
import ctypes
for name in 'libibverbs.so', 'libibverbs.so.1':
    verbs = ctypes.CDLL(name)
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = verbs.ibv_wc_status_str.restype = ctypes.c_char_p
    first = ctypes.c_void_p(verbs.ibv_get_device_list(None)[0])
    assert verbs.ibv_get_device_name(first) == b'cordage0'
    assert verbs.ibv_wc_status_str(0) == b'success'
";
    Fabric::new().run("python3").args(["-c", script]).succeed();
}
