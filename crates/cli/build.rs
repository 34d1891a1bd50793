//! Builds the libraries that the executable embeds.
//!
//! Each is compiled as a static library by a nested cargo, and is then linked into a shared one by
//! the C compiler. A `cdylib` would not do: rustc passes a version script of its own, which GNU ld
//! refuses to combine with one that names version nodes.

use std::env;
use std::fmt::Write as _;
use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use cordage_abi::symbols::{PRIVATE_NODES, PUBLIC_NODES, STOCK_LIBRARY, VERBS};

/// Room in the bridge for the stock library's path, which the launcher fills in.
const PATH_ROOM: usize = 4096;
/// What Rust exports from a static library, and a shim must not.
const PRIVATE_SYMBOLS: &str = "_ZN*; _R*; __rust*; rust_*; anon.*; cordage_*;";

fn main() {
    let out = PathBuf::from(variable("OUT_DIR"));
    let placeholder = "@".repeat(PATH_ROOM);
    let library = |file: &str, soname: &str| {
        let mut command = Command::new(c_compiler());
        command.current_dir(&out).args(["-shared", "-o", file, &format!("-Wl,-soname,{soname}")]);
        command.args(["-Wl,--no-as-needed", "-Wl,-z,noexecstack,-z,relro,-z,now"]);
        command
    };

    let empty = ["-nostdlib", "-x", "c", "/dev/null", "-x", "none"];
    run(library("placeholder.so", &placeholder).args(empty));
    run(library("bridge.so", STOCK_LIBRARY).args(empty).arg("placeholder.so"));
    run(library("stub.so", STOCK_LIBRARY).args(empty));

    let calls = read_headers(&out);
    fs::write(out.join("libcordage.c"), stub_source(&calls)).unwrap();
    run(library("libcordage.so", "libcordage.so.1").args(["-fPIC", "libcordage.c"]));

    let archive = compile("cordage-verbs", &out);
    fs::write(out.join("verbs.map"), version_script(&calls)).unwrap();
    run(library("verbs.so", "libibverbs.so.1")
        .arg("-Wl,--whole-archive")
        .arg(archive)
        .args(["-Wl,--no-whole-archive", "stub.so", "-Wl,--as-needed"])
        .args(["-lgcc_s", "-lutil", "-lrt", "-lpthread", "-lm", "-ldl"])
        .args(["-Wl,--version-script=verbs.map", "-Wl,--gc-sections,--strip-debug"])
        // Calls within the library stay there, and its threads and handlers outlive a dlclose.
        .args(["-Wl,-Bsymbolic-functions", "-Wl,-z,nodelete"])
        // The bridge is found even in a child whose LD_LIBRARY_PATH was overwritten.
        .arg("-Wl,--enable-new-dtags,-rpath,$ORIGIN"));

    for (name, soname, exported) in [
        ("sockets", "libcordage-sockets.so", format!("local: {PRIVATE_SYMBOLS}")),
        ("tasks-c", "libcordage-tasks.so.1", "global: cordage_*; local: *;".into()),
    ] {
        let archive = compile(&format!("cordage-{name}"), &out);
        fs::write(out.join("exports.map"), format!("{{ {exported} }};")).unwrap();
        run(library(&format!("{name}.so"), soname)
            .arg("-Wl,--whole-archive")
            .arg(archive)
            .args(["-Wl,--no-whole-archive", "-Wl,--as-needed"])
            .args(["-lgcc_s", "-lutil", "-lrt", "-lpthread", "-lm", "-ldl"])
            .args(["-Wl,--version-script=exports.map", "-Wl,--gc-sections,--strip-debug"])
            .args(["-Wl,-Bsymbolic-functions", "-Wl,-z,nodelete"]));
    }

    let hooks = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("src/run/remap.c");
    watch(&hooks);
    run(library("remap.so", "libcordage-remap.so").args(["-O2", "-fPIC"]).arg(hooks).arg("-ldl"));

    for (name, file) in [("VERBS", "verbs.so"), ("SOCKETS", "sockets.so"), ("REMAP", "remap.so")] {
        let mut hasher = DefaultHasher::new();
        hasher.write(&fs::read(out.join(file)).unwrap());
        println!("cargo::rustc-env=CORDAGE_{name}_HASH={:016x}", hasher.finish());
    }
    println!("cargo::rustc-env=CORDAGE_BRIDGE_PLACEHOLDER={placeholder}");
}

/// Compiles a package of this workspace to an optimised static library, and returns its path.
fn compile(package: &str, out: &Path) -> PathBuf {
    let root = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("../..");
    let target = variable("TARGET");
    // OUT_DIR is TARGET_DIR/PROFILE/build/PACKAGE/out. Every profile shares one nested build.
    let target_dir = out.ancestors().nth(4).unwrap_or(out).join("shims");
    // The data path crosses crates, so each library is optimised as a whole, unless the caller has a wish.
    let whole =
        [("CARGO_PROFILE_RELEASE_LTO", "fat"), ("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1")];
    run(Command::new(variable("CARGO"))
        .envs(whole.into_iter().filter(|(name, _)| env::var_os(name).is_none()))
        .current_dir(&root)
        .args(["rustc", "--release", "--lib", "--crate-type=staticlib", "--package", package])
        .args(["--target", &target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_PROFILE_RELEASE_PANIC", "unwind")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .env_remove("CLIPPY_ARGS"));

    let archive = target_dir.join(target).join("release");
    let archive = archive.join(format!("lib{}.a", package.replace('-', "_")));
    watch(&root.join("Cargo.toml"));
    watch(&root.join("Cargo.lock"));
    let rule = fs::read_to_string(archive.with_extension("d")).unwrap();
    let (_, sources) = rule.split_once(": ").expect("cargo writes a make rule");
    for source in sources.trim_end().replace("\\ ", "\0").split(' ') {
        let source = root.join(source.replace('\0', " "));
        watch(&source);
        if source.ends_with("src/lib.rs") {
            watch(&source.parent().unwrap().with_file_name("Cargo.toml"));
        }
    }
    archive
}

/// Lists the headers of libcordage for embedding, and returns the calls that they declare.
fn read_headers(out: &Path) -> Vec<String> {
    let directory = PathBuf::from(variable("CARGO_MANIFEST_DIR")).join("../../include/cordage");
    watch(&directory);
    let mut paths: Vec<_> = directory.read_dir().unwrap().map(|it| it.unwrap().path()).collect();
    paths.sort();
    let (mut list, mut calls) = (String::new(), Vec::new());
    for path in paths {
        writeln!(list, "({:?}, include_bytes!({path:?})),", path.file_name().unwrap()).unwrap();
        let name = |line: &str| Some(line.strip_prefix("int ")?.split_once('(')?.0.to_owned());
        // The task runtime has a library of its own.
        if !path.ends_with("tasks.h") {
            calls.extend(fs::read_to_string(path).unwrap().lines().filter_map(name));
        }
    }
    fs::write(out.join("headers.rs"), format!("&[{list}]")).unwrap();
    calls
}

/// libcordage as a program finds it outside `cordage run`.
fn stub_source(calls: &[String]) -> String {
    let start = "#include <errno.h>\nconst char *cordage_error(void) \
                 { return \"the program must be started by `cordage run`\"; }\n";
    let stub = |name| format!("int {name}(void) {{ return errno = ENODEV; }}\n");
    calls.iter().map(stub).fold(start.to_owned(), |source, stub| source + &stub)
}

/// Gives each verb its version. The libc hooks get none, so that they match every version.
fn version_script(calls: &[String]) -> String {
    let mut script = String::new();
    for minor in PUBLIC_NODES {
        let node = format!("IBVERBS_1.{minor}");
        writeln!(script, "{node} {{").unwrap();
        if let Some((_, verbs)) = VERBS.iter().find(|(name, _)| name.to_str() == Ok(&node)) {
            writeln!(script, "global: {};", verbs.join("; ")).unwrap();
        }
        script.push_str("};\n");
    }
    for number in PRIVATE_NODES {
        writeln!(script, "IBVERBS_PRIVATE_{number} {{}};").unwrap();
    }
    writeln!(script, "CORDAGE_1 {{ global: cordage_error; {}; }};", calls.join("; ")).unwrap();
    script + &format!("CORDAGE_PRIVATE {{ local: {PRIVATE_SYMBOLS} }};\n")
}

fn c_compiler() -> String {
    println!("cargo::rerun-if-env-changed=CC");
    env::var("RUSTC_LINKER").or_else(|_| env::var("CC")).unwrap_or_else(|_| "cc".to_owned())
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|error| panic!("{name}: {error}"))
}

fn watch(path: &Path) {
    println!("cargo::rerun-if-changed={}", path.display());
}

fn run(command: &mut Command) {
    let program = command.get_program().display().to_string();
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {program}: {error}"));
    assert!(status.success(), "{program} failed: {status}");
}
