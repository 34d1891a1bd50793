//! Builds the library that is preloaded into a tiered program.

use std::env;
use std::hash::{DefaultHasher, Hasher};
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/mover.c");
    println!("cargo::rerun-if-env-changed=CC");
    let compiler = env::var("RUSTC_LINKER").or_else(|_| env::var("CC")).unwrap_or("cc".into());
    let library = env::var("OUT_DIR").expect("cargo sets it") + "/mover.so";
    // valgrind has no userfaultfd, and a sanitizer's runtime would have pages of its own to tier.
    let checks =
        ["-fsanitize=undefined", "-fsanitize-undefined-trap-on-error", "-fstack-protector-all"];
    let is_debug = env::var_os("CARGO_CFG_DEBUG_ASSERTIONS").is_some();
    let status = Command::new(&compiler)
        .args(checks.iter().filter(|_| is_debug))
        .args("-std=gnu11 -O2 -Wall -Wextra -fPIC -shared -fno-builtin -pthread".split(' '))
        .args(["-Wl,-z,now,-z,relro,-z,nodelete", "src/mover.c", "-ldl", "-o"])
        .arg(&library)
        .status();
    assert!(status.as_ref().is_ok_and(|it| it.success()), "{compiler} failed: {status:?}");
    let mut hasher = DefaultHasher::new();
    hasher.write(&std::fs::read(library).expect("it has just been made"));
    println!("cargo::rustc-env=CORDAGE_TIER_HASH={:016x}", hasher.finish());
}
