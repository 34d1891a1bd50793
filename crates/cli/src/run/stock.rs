//! Leads the stand-in to the libibverbs that each process would have loaded without cordage.
//!
//! The stand-in needs a private name. That is a *bridge*: an empty library that needs the stock
//! one by its full path, which unlike a symbolic link keeps the stock library's `$ORIGIN` right.
//!
//! One tree of processes can hold programs of the system and of conda environments, each with a
//! libibverbs of its own. The loader expands `$ORIGIN` in `LD_LIBRARY_PATH` to the directory of
//! the program that it is starting, so a bridge filed under that directory's name wins there.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{env, fs};

use cordage_abi::symbols::STOCK_LIBRARY;

use super::SONAME;
use super::cache::Tree;
use super::elf::{Elf, origin};
use super::program::{Program, search_path};

const BRIDGE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bridge.so"));
const STUB: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/stub.so"));
const PLACEHOLDER: &[u8] = env!("CORDAGE_BRIDGE_PLACEHOLDER").as_bytes();

const BY_ORIGIN: &str = "by-origin";
/// The entry for `LD_LIBRARY_PATH`, relative to the tree.
pub const BY_ORIGIN_ENTRY: &str = "by-origin/$ORIGIN";

/// Adds the default bridge, and one for each directory whose programs would load something else.
pub fn add_bridges(tree: &mut Tree, program: &Program, arguments: &[OsString], search: &[PathBuf]) {
    let default = find_in(search).or_else(system_library);
    tree.file(STOCK_LIBRARY, default.as_deref().map_or_else(|| STUB.to_vec(), bridge));

    let mut add = |origin: &Path, library: PathBuf| {
        if Some(&library) != default.as_ref() {
            let origin = origin.strip_prefix("/").unwrap_or(origin);
            tree.file(Path::new(BY_ORIGIN).join(origin).join(STOCK_LIBRARY), bridge(&library));
        }
    };
    for prefix in conda_environments(program, arguments) {
        if let Some(library) = find_in(&[prefix.join("lib")]) {
            add(&prefix.join("bin"), library.clone());
            add(&prefix.join("sbin"), library);
        }
    }

    let mut add_program = |path: &Path, elf: &Elf| {
        let library = find_in(&[&elf.rpath, search, &elf.runpath].concat());
        if let Some((origin, library)) = origin(path).zip(library) {
            add(&origin, library);
        }
    };
    // Launchers such as mpirun, env and sh take the real program as an argument.
    for path in mentioned_files(arguments) {
        if let Some(elf) = Elf::read(&path) {
            add_program(&path, &elf);
        }
    }
    if let Some((path, elf)) = program.image() {
        add_program(path, elf);
    }
}

/// The library that programs without a search path of their own would load.
pub fn system_library() -> Option<PathBuf> {
    // Every format of the loader's cache holds its paths as C strings.
    let cache = fs::read("/etc/ld.so.cache").unwrap_or_default();
    let cached = cache.split(|&byte| byte == 0).filter_map(|path| {
        let directory = path.strip_suffix(SONAME.as_bytes())?;
        directory.starts_with(b"/").then(|| PathBuf::from(OsStr::from_bytes(directory)))
    });
    let multiarch = format!("/usr/lib/{}-linux-gnu", env::consts::ARCH);
    let built_in = [&multiarch, "/usr/lib64", "/usr/lib"].map(PathBuf::from);
    find_in(&cached.chain(built_in).collect::<Vec<_>>())
}

fn find_in(directories: &[PathBuf]) -> Option<PathBuf> {
    let mut libraries = directories.iter().filter_map(|directory| {
        Some(Path::new(".").join(directory).canonicalize().ok()?.join(SONAME))
    });
    libraries.find(|library| Elf::read(library).is_some_and(|elf| elf.native))
}

/// The conda environments that the program or its children are likely to use.
fn conda_environments(program: &Program, arguments: &[OsString]) -> Vec<PathBuf> {
    let registry = env::var_os("HOME").map(|home| Path::new(&home).join(".conda/environments.txt"));
    let registry = registry.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default();
    let hints = (registry.lines().map(PathBuf::from))
        .chain(env::var_os("CONDA_PREFIX").map(PathBuf::from))
        .chain(search_path())
        .chain([program.path().to_owned()])
        .chain(words(arguments).map(PathBuf::from));
    let enclosing = |hint: PathBuf| {
        let hint = hint.canonicalize().ok()?;
        hint.ancestors().find(|prefix| prefix.join("conda-meta").is_dir()).map(Path::to_owned)
    };
    hints.filter_map(enclosing).collect()
}

fn mentioned_files(arguments: &[OsString]) -> impl Iterator<Item = PathBuf> {
    let directories = search_path();
    words(arguments).filter_map(move |word| {
        let on_path = directories.iter().map(|directory| directory.join(word));
        on_path.chain([word.into()]).find(|path| path.is_file())
    })
}

/// The first words of the arguments, split roughly as a shell would.
fn words(arguments: &[OsString]) -> impl Iterator<Item = &OsStr> {
    const MAX_WORDS: usize = 256;
    let separates = |byte: &u8| byte.is_ascii_whitespace() || b";&|()'\"=".contains(byte);
    let words = arguments.iter().flat_map(move |argument| argument.as_bytes().split(separates));
    words.filter(|word| !word.is_empty()).take(MAX_WORDS).map(OsStr::from_bytes)
}

fn bridge(library: &Path) -> Vec<u8> {
    let start = BRIDGE.windows(PLACEHOLDER.len()).position(|window| window == PLACEHOLDER);
    let start = start.expect("the bridge is linked against the placeholder");
    // A path that could be opened is shorter than the placeholder.
    let mut path = library.as_os_str().as_bytes().to_vec();
    path.resize(PLACEHOLDER.len(), 0);
    [&BRIDGE[..start], &path, &BRIDGE[start + path.len()..]].concat()
}
