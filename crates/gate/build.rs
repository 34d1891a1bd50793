//! Compiles the gate's C for the BPF machine.

use std::env;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-changed=include");
    println!("cargo::rerun-if-env-changed=CLANG");
    if env::var_os("CARGO_FEATURE_GATE").is_some() {
        compile("gate");
        compile("steps");
    }
}

fn compile(name: &str) {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let mut command = Command::new(&clang);
    command
        .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-ffreestanding"])
        .args(["-Wall", "-Wextra", "-Werror", "-fdebug-compilation-dir=.", "-Iinclude"])
        .args(["-isystem", &variable("DEP_BPF_INCLUDE")])
        .arg(format!("-DHOST_{}", variable("CARGO_CFG_TARGET_ARCH")))
        .args(["-c", &format!("bpf/{name}.c"), "-o", &format!("{}/{name}.o", variable("OUT_DIR"))]);
    match command.status() {
        Ok(status) if status.success() => {}
        Ok(_) => println!("cargo::error={clang} could not compile bpf/{name}.c"),
        Err(error) => println!("cargo::error=the feature `gate` needs {clang}: {error}"),
    }
}
