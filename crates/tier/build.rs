//! Builds the library that is preloaded into a tiered program.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src/mover.c");
    println!("cargo::rerun-if-env-changed=CC");
    let compiler = env::var("RUSTC_LINKER").or_else(|_| env::var("CC")).unwrap_or("cc".into());
    let status = Command::new(&compiler)
        .args("-std=gnu11 -O2 -Wall -Wextra -fPIC -shared -fno-builtin -pthread".split(' '))
        .args(["-Wl,-z,now,-z,relro,-z,nodelete", "src/mover.c", "-ldl", "-o"])
        .arg(env::var("OUT_DIR").expect("cargo sets it") + "/mover.so")
        .status();
    assert!(status.as_ref().is_ok_and(|it| it.success()), "{compiler} failed: {status:?}");
}
