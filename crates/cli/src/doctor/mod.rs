//! `cordage doctor`: what this machine allows, and whether two processes can talk.

mod self_test;

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};

use anyhow::{Result, ensure};
use cordage_abi::view::DEVICE;
use cordage_fabric::{Fabric, Mode};
use serde_json::json;

use crate::FabricOption;
use crate::run::system_library;
use crate::status::size;

/// With less room than this, few processes get dedicated links.
const AMPLE_SPACE: u64 = 32 << 20;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Be the self-test's second process
    #[arg(long, hide = true, num_args = 3)]
    initiate: Option<Vec<u64>>,
}

/// A check that did not fail. A note is something that works, but less well than it could.
enum Finding {
    Good(String),
    Note(String),
}

use Finding::{Good, Note};

pub fn doctor(options: Options) -> Result<()> {
    let settings = options.fabric.options()?;
    if let Some(&[number, addr, key]) = options.initiate.as_deref() {
        return self_test::initiate(&settings, number.try_into()?, addr, key.try_into()?);
    }

    let (mut healthy, mut checks) = (true, Vec::new());
    let mut report = |subject: &str, finding: Result<Finding>| {
        healthy &= finding.is_ok();
        let (verdict, text): (_, &dyn Display) = match &finding {
            Ok(Good(text)) => ("ok", text),
            Ok(Note(text)) => ("note", text),
            Err(error) => ("FAIL", error),
        };
        if options.json {
            let (verdict, text) = (verdict.to_lowercase(), format!("{text:#}"));
            checks.push(json!({ "subject": subject, "verdict": verdict, "text": text }));
            return Ok(());
        }
        writeln!(io::stdout(), "{verdict:4}  {subject:12}  {text:#}")
    };
    report("libibverbs", Ok(library()))?;
    report("real devices", Ok(real_devices()))?;
    report("processors", processors())?;
    match Fabric::open(&settings)
        .and_then(|fabric| fabric.check(&settings).map(|mode| (fabric, mode)))
    {
        Err(error) => report("fabric", Err(error.into()))?,
        Ok((fabric, mode)) => {
            report("fabric", room(&fabric))?;
            report("mode", Ok(chosen_mode(&fabric, &settings, mode)))?;
            match self_test::run(&fabric, &settings) {
                Err(error) => report("self-test", Err(error))?,
                Ok(used_shortcut) => {
                    let passed = "two processes did a SEND, a WRITE, a READ and an atomic add";
                    report("self-test", Ok(Good(passed.to_owned())))?;
                    if mode == Mode::Direct {
                        report("shortcut", Ok(shortcut(settings.shortcuts, used_shortcut)))?;
                    }
                }
            }
        }
    }
    if options.json {
        writeln!(
            io::stdout(),
            "{}",
            json!({ "version": 1, "healthy": healthy, "checks": checks })
        )?;
    }
    ensure!(healthy, "programs cannot run until what failed is put right");
    Ok(())
}

fn library() -> Finding {
    match system_library() {
        Some(path) => Good(format!("{path:?}")),
        None => Note("not installed; most programs need it (on Debian, libibverbs1)".to_owned()),
    }
}

fn real_devices() -> Finding {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name()).filter(|name| name != DEVICE);
    let mut names: Vec<_> = names.map(|name| format!("{name:?}")).collect();
    names.sort();
    Good(match names.is_empty() {
        true => "none, and none is needed".to_owned(),
        false => format!("{}, listed after {DEVICE}", names.join(", ")),
    })
}

fn processors() -> Result<Finding> {
    Ok(match std::thread::available_parallelism()?.get() {
        1 => Note("1; programs that poll will take turns, which is slow".to_owned()),
        count => Good(count.to_string()),
    })
}

fn room(fabric: &Fabric) -> Result<Finding> {
    if fabric.is_managed() {
        return Ok(Good(format!("{:?}, managed by a daemon", fabric.path())));
    }
    let (free, total) = fabric.space()?;
    let text =
        format!("{:?}, without a daemon, {} free of {}", fabric.path(), size(free), size(total));
    Ok(if rustix::fs::statfs(fabric.path())?.f_type != libc::TMPFS_MAGIC {
        Note(format!("{text}; it is not on tmpfs, so traffic may be written to disk"))
    } else if free < AMPLE_SPACE {
        Note(format!("{text}; large jobs need more (for a container, --shm-size)"))
    } else {
        Good(text)
    })
}

fn chosen_mode(fabric: &Fabric, settings: &cordage_fabric::Options, mode: Mode) -> Finding {
    if mode != Mode::Relay || settings.mode.is_some() {
        return Good(mode.to_string());
    }
    let mut faster = settings.clone();
    faster.mode = Some(Mode::Gate);
    fabric
        .check(&faster)
        .map_or_else(|why| Note(format!("{mode}; {why}")), |_| Good(mode.to_string()))
}

fn shortcut(wanted: bool, used: bool) -> Finding {
    const COST: &str = "a WRITE or READ whose target is not polling is slower";
    match (wanted, used) {
        (_, true) => Good("process_vm_readv and process_vm_writev are allowed".to_owned()),
        (false, _) => Note(format!("switched off by CORDAGE_SHORTCUTS; {COST}")),
        (true, _) => Note(format!("process_vm_readv is denied (by seccomp or Yama); {COST}")),
    }
}
