//! `cordage run`: replaces this process with a program that sees the device.

mod cache;
mod elf;
pub mod program;
pub mod shims;
pub mod sigpipe;
pub mod sockets;
mod stock;
mod view;
mod watch;

use std::convert::Infallible;
use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use cordage_abi::symbols::STOCK_LIBRARY;
use cordage_abi::view::{DEVICES, ROCE};
use cordage_fabric::limits::MAX_DEVICES;
use cordage_fabric::{Fabric, HostName, Mode};

use self::cache::{Cache, Tree};
use self::program::{Program, Refusal};
pub use self::stock::system_library;
use crate::FabricOption;

const SONAME: &str = "libibverbs.so.1";
const REMAP_HOOKS: &str = "libcordage-remap.so";

/// The exit status when cordage itself fails, as for `env` and `timeout`.
const LAUNCH_FAILED: u8 = 125;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// How frames leave the program: direct, gate or relay. The last two need a daemon
    /// [default: $CORDAGE_MODE, or the fastest that is allowed]
    #[arg(long)]
    mode: Option<Mode>,

    /// Put the program on a virtual host, which has LIDs and GIDs of its own
    /// [default: $CORDAGE_HOST, or the real host]
    #[arg(long, value_name = "NAME")]
    host: Option<HostName>,

    /// How many devices the program sees: cordage0, cordage1 and so on, each with its own LID
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_DEVICES)))]
    devices: u8,

    /// Move registered memory to where peers can map it, so that their WRITEs and READs are plain
    /// copies. A few uses of that memory then behave differently [default: $CORDAGE_REMAP, or off]
    #[arg(long)]
    remap: bool,

    /// Give this CPU to the progress thread, which then never sleeps [default: $CORDAGE_PROGRESS_CPU]
    #[arg(long, value_name = "CPU")]
    progress_cpu: Option<usize>,

    #[command(flatten)]
    faults: crate::fault::Launch,

    #[command(flatten)]
    sockets: sockets::Launch,

    #[command(flatten)]
    watch: watch::Options,

    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

/// Returns only if the program could not be started.
pub fn run(options: Options) -> Result<Infallible> {
    let (name, arguments) = options.command.split_first().expect("clap requires a program");
    // A TCP program that cannot be accelerated still works.
    let program = Program::find(name, !options.sockets.sockets)?;
    let mut command = program.command(name, arguments);
    // A verb can only return an error number, so this is the place to say what is wrong.
    let mut settings = options.fabric.options()?;
    settings.mode = options.mode.or(settings.mode);
    settings.host = options.host.or(settings.host);
    settings.remap |= options.remap;
    settings.progress_cpu = options.progress_cpu.or(settings.progress_cpu);
    let fabric = Fabric::open(&settings)?;
    fabric.check(&settings)?;
    command.env("CORDAGE_FABRIC", fabric.path());
    command.envs(settings.mode.map(|mode| ("CORDAGE_MODE", mode.name())));
    command.envs(settings.host.as_ref().map(|host| ("CORDAGE_HOST", host.as_str())));
    command.envs(settings.remap.then_some(("CORDAGE_REMAP", "on")));
    command.envs(settings.progress_cpu.map(|cpu| ("CORDAGE_PROGRESS_CPU", cpu.to_string())));
    let devices = devices(&fabric, settings.clone(), options.devices)?;
    options.watch.apply(&mut command)?;
    inject(&mut command, &program, arguments, &devices, settings.remap)?;
    let _keeper = options.faults.prepare(&mut command, &settings)?;
    options.sockets.prepare(&mut command, &fabric, &settings)?;
    Err(become_program(name, command))
}

/// Replaces this process, or returns why it could not.
pub fn become_program(name: &OsStr, mut command: Command) -> anyhow::Error {
    sigpipe::inherit(&mut command);
    Refusal::from_exec(name, &command.exec()).into()
}

/// The exit status for an error of [`run`].
pub fn exit_status(error: &anyhow::Error) -> u8 {
    error.downcast_ref().map_or(LAUNCH_FAILED, Refusal::exit_status)
}

/// The host's first `count` devices, and the one for RoCE if the daemon offers it.
fn devices(
    fabric: &Fabric,
    mut settings: cordage_fabric::Options,
    count: u8,
) -> Result<Vec<view::Shown>> {
    let roce = fabric.ethernet()?.map(|interface| (ROCE as u8, Some(interface)));
    let device = |(index, interface)| {
        settings.device = index;
        Ok((DEVICES[usize::from(index)], fabric.port(&settings)?, interface))
    };
    (0..count).map(|index| (index, None)).chain(roce).map(device).collect()
}

/// Unpacks the stand-in and points the loader at it.
fn inject(
    command: &mut Command,
    program: &Program,
    arguments: &[OsString],
    devices: &[view::Shown],
    remap: bool,
) -> Result<()> {
    // Under another `cordage run`, start from the environment that it was given.
    let mut preloads = list("LD_PRELOAD", b": ");
    preloads.retain(|library| !library.parent().is_some_and(is_unpacked));
    let mut search = list("LD_LIBRARY_PATH", b":;");
    search.retain(|entry| !is_unpacked(entry) && !entry.ends_with(stock::BY_ORIGIN_ENTRY));

    let cache = Cache::open()?;
    let mut tree = Tree::default();
    tree.link(SONAME, shims::VERBS.path()?);
    tree.link("libibverbs.so", SONAME);
    tree.link(crate::sdk::SONAME, SONAME);
    if remap {
        tree.link(REMAP_HOOKS, shims::REMAP.path()?);
    }
    stock::add_bridges(&mut tree, program, arguments, &search);
    view::add(&mut tree, devices);
    let directory = cache.publish(&tree)?;

    preloads.extend(remap.then(|| directory.join(REMAP_HOOKS)));
    // The preload beats a program's DT_RPATH; the search path serves dlopen("libibverbs.so").
    preloads.push(directory.join(SONAME));
    search.splice(..0, [directory.join(stock::BY_ORIGIN_ENTRY), directory]);
    command.env("LD_PRELOAD", env::join_paths(preloads)?);
    command.env("LD_LIBRARY_PATH", env::join_paths(search)?);
    allow_preloads(command);
    Ok(())
}

/// AddressSanitizer stops a program if a preload comes before its runtime, unless told not to.
pub fn allow_preloads(command: &mut Command) {
    const ALLOW_PRELOAD: &str = "verify_asan_link_order=0:";
    let sanitizer = env::var_os("ASAN_OPTIONS").unwrap_or_default();
    if !sanitizer.as_bytes().starts_with(ALLOW_PRELOAD.as_bytes()) {
        command.env("ASAN_OPTIONS", OsString::from_iter([ALLOW_PRELOAD.as_ref(), &*sanitizer]));
    }
}

fn is_unpacked(directory: &Path) -> bool {
    directory.join(STOCK_LIBRARY).exists()
}

/// The entries of an environment variable that holds a list of paths.
pub fn list(variable: &str, separators: &[u8]) -> Vec<PathBuf> {
    let value = env::var_os(variable).filter(|value| !value.is_empty());
    let entries = value.iter().flat_map(|value| value.as_bytes().split(|b| separators.contains(b)));
    entries.map(|entry| OsStr::from_bytes(entry).into()).collect()
}
