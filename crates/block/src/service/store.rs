//! A store's process.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cordage_fabric::{Device, Options};
use rustix::event::{PollFd, PollFlags};

use super::{Pace, log, random_word, stop_signals, wait};
use crate::blocks::UNIT_BYTES;
use crate::buffers;
use crate::fabric::{Port, Role, Visitor};
use crate::image::{Header, Image, Kind, medium};
use crate::protocol::Reply;
use crate::record::check_name;
use crate::show_size;
use crate::store::{Group, Session, Store};

/// Replies leave once there is this much of them, so that the server can start on them.
const BATCH: u64 = 128 << 10;
/// How often a store that is never idle looks for a signal.
const LOOK_UP: Duration = Duration::from_millis(50);

/// What a store is started with.
#[derive(Clone, Debug)]
pub struct StoreOptions {
    /// Its name.
    pub name: String,
    /// Its file or block device.
    pub file: PathBuf,
    /// The size that a new file is made with, and an old one must have.
    pub size: Option<u64>,
    /// Whether a blank block device may be made a store.
    pub format: bool,
    /// Tenants' old and new names. The one user of an embedded fabric has the empty name.
    pub renamed_tenants: Vec<(String, String)>,
}

/// Runs a store until SIGTERM or SIGINT.
pub fn store(fabric: &Options, options: &StoreOptions) -> Result<()> {
    let StoreOptions { name, file, size, .. } = options;
    check_name(name)?;
    let signals = stop_signals()?;
    let device = Device::open(fabric)?;
    // The name is taken first, so that no file is made for a store that cannot run.
    let mut port =
        Port::open(&device, Role::Store, name).with_context(|| format!("store {name}"))?;
    let header = Header {
        kind: Kind::Store,
        size: size.unwrap_or(0),
        id: random_word()?,
        name: name.clone(),
    };
    let opened = medium::open(file, &header, options.format);
    let opened =
        opened.and_then(|file| Image::open(Box::new(file), Kind::Store, name, header.size));
    let mut image = opened.with_context(|| format!("cannot use {file:?}"))?;
    options.renamed_tenants.iter().try_for_each(|(old, new)| image.rename_owner(old, new))?;
    let free = show_size(u64::from(image.free()) * UNIT_BYTES);
    log(format_args!(
        "store {name} is ready, with {} volumes and {free} free",
        image.replicas().len()
    ));

    let (store, mut pace, mut looked) =
        (RefCell::new(Store::new(image)), Pace::new(), Instant::now());
    loop {
        let greet = |tenant: &str| store.borrow_mut().open(tenant);
        let mut worked = port.poll(greet, |session| store.borrow_mut().close(&session))?;
        let store = &mut *store.borrow_mut();
        port.visitors.values_mut().for_each(|visitor| worked |= answer(store, visitor));
        if let Some(failure) = store.image().failure() {
            bail!("cannot write {file:?}: {failure}");
        }
        let may_sleep = pace.may_sleep(worked, || port.arm())?;
        if may_sleep || looked.elapsed() >= LOOK_UP {
            let timeout = port.sweep() * u32::from(may_sleep);
            wait(
                &mut [PollFd::new(&port, PollFlags::IN), PollFd::new(&signals, PollFlags::IN)],
                timeout,
            )?;
            looked = Instant::now();
            if signals.read_signal()?.is_some() {
                return store
                    .image()
                    .commit(None)
                    .with_context(|| format!("cannot write {file:?}"));
            }
        }
    }
}

/// Gives one link its turn, and says whether it had any use for it.
fn answer(store: &mut Store, visitor: &mut Visitor<Session>) -> bool {
    let mut worked = false;
    if let Some(notice) = visitor.has_room().then(|| store.notice(&mut visitor.state)).flatten() {
        visitor.put(&notice);
    }
    let mut waiting = 0;
    while waiting < BATCH {
        let Some(group) = Group::gather(|| visitor.take()) else { break };
        worked = true;
        for reply in store.answer_group(&mut visitor.state, group) {
            waiting = visitor.put(&reply);
            if let Reply::Blocks(blocks) = reply {
                buffers::give_back(blocks.data);
            }
        }
    }
    visitor.flush();
    worked
}
