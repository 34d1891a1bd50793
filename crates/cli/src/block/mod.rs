//! `cordage block`: stores, volumes and their servers.

mod text;

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{ArgGroup, Args, Subcommand, value_parser};
use cordage_block::report::CacheMode;
use cordage_block::{Address, Admin, CacheOptions, ServerOptions, Slot, StoreOptions};
use serde::Serialize;

use self::text::Bar;

pub type Options = crate::Family<Action>;

#[derive(Subcommand)]
pub enum Action {
    /// Keep volumes' replicas in a file or on a device
    Store(Store),
    /// Export a volume by NBD or ATA over Ethernet, and make it if it is new
    Serve(Box<Serve>),
    /// Show stores and their volumes
    List(Common),
    /// Show a volume's stores, its cache and any work under way
    Status {
        #[command(flatten)]
        common: Common,
        /// The volume, with @HOST if its server is on another host [default: all]
        #[arg(long, value_name = "NAME")]
        volume: Option<Address>,
    },
    /// Check every block of a volume, and repair what is corrupt
    Scrub(Target),
    /// Move a store's part of a volume to another store
    Replace {
        #[command(flatten)]
        target: Target,
        /// The store that leaves; it need not be running
        #[arg(long, value_name = "STORE")]
        old: Address,
        /// The store that takes its place
        #[arg(long, value_name = "STORE")]
        new: Address,
    },
    /// Change the cache of a running server
    Cache {
        #[command(flatten)]
        target: Target,
        /// write-through, write-back or pass-through
        #[arg(long, visible_alias = "cache-mode")]
        mode: Option<CacheMode>,
        /// How much of the cache may be dirty before writing back starts
        #[arg(long, value_name = "PERCENT", value_parser = percent)]
        dirty_threshold: Option<u8>,
    },
    /// Delete a volume that has no server, and all its data
    Delete {
        #[command(flatten)]
        target: Target,
        /// Stores to leave alone, such as those that are lost
        #[arg(long, value_name = "STORES", value_delimiter = ',')]
        without: Vec<String>,
    },
}

#[derive(Args)]
pub struct Store {
    /// The name by which servers find it
    #[arg(long)]
    name: String,
    /// Its file, which is made if it is missing, or its block device
    #[arg(long)]
    file: PathBuf,
    /// The size of a new file, such as 1GiB
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// Make a store of a block device, if that is blank
    #[arg(long)]
    format: bool,
    /// Give a tenant's volumes to another; OLD is empty for those made without a daemon
    #[arg(long, value_name = "OLD=NEW", value_parser = renaming)]
    rename_tenant: Vec<(String, String)>,
}

#[derive(Args)]
#[command(group(ArgGroup::new("export").required(true).multiple(true)))]
pub struct Serve {
    /// The volume
    #[arg(long, value_name = "NAME")]
    volume: String,
    /// Its stores, each NAME or NAME@HOST
    #[arg(long, value_delimiter = ',', required = true)]
    stores: Vec<Address>,
    /// The size of a new volume, such as 512MiB
    #[arg(long, value_parser = size)]
    size: Option<u64>,
    /// How many stores keep each block of a new volume [default: 2, or 1 with one store]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=16))]
    replicas: Option<u8>,
    /// How many stripes a new volume has [default: the stores divided by the replicas]
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=16))]
    stripes: Option<u8>,
    /// Export by NBD on a unix socket, which only this user can open
    #[arg(long, value_name = "PATH", group = "export")]
    nbd_socket: Vec<PathBuf>,
    /// Export by NBD to anybody who reaches a TCP port; a port alone is on 127.0.0.1
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = tcp_address, group = "export")]
    nbd_listen: Vec<SocketAddr>,
    /// Export by ATA over Ethernet to anybody on an interface
    #[arg(long, value_name = "INTERFACE", group = "export")]
    aoe: Option<String>,
    /// The address on that interface
    #[arg(long, value_name = "SHELF.SLOT", default_value_t, requires = "aoe")]
    aoe_address: Slot,
    /// A local cache: a file, which is made if it is missing, or a block device
    #[arg(long, value_name = "FILE")]
    cache: Option<PathBuf>,
    /// The size of a new cache
    #[arg(long, value_name = "SIZE", value_parser = size, requires = "cache")]
    cache_size: Option<u64>,
    /// write-through, write-back or pass-through
    #[arg(long, value_name = "MODE", default_value_t, requires = "cache")]
    cache_mode: CacheMode,
    /// How much of the cache may be dirty before writing back starts
    #[arg(long, value_name = "PERCENT", value_parser = percent, default_value = "50", requires = "cache")]
    dirty_threshold: u8,
    /// Make a cache of a block device, if that is blank
    #[arg(long, requires = "cache")]
    format: bool,
    /// Give up the writes that another write-back cache holds
    #[arg(long)]
    abandon_cache: bool,
    /// Start without stores that are lost for good, and give up any writes that only they have
    #[arg(long, value_name = "STORES", value_delimiter = ',')]
    without: Vec<String>,
    /// How long a store may be silent before it is left out
    #[arg(long, value_name = "TIME", value_parser = timeout, default_value = "10s")]
    store_timeout: Duration,
    /// How long requests wait while a stripe has no store, before they fail
    #[arg(long, value_name = "TIME", value_parser = cordage_units::duration, default_value = "60s")]
    io_timeout: Duration,
}

#[derive(Args)]
pub struct Common {
    /// The stores to ask, each NAME or NAME@HOST [default: all of this host's]
    #[arg(long, value_delimiter = ',')]
    stores: Vec<Address>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    common: Common,
    /// The volume, with @HOST if its server is on another host
    #[arg(long, value_name = "NAME")]
    volume: Address,
}

fn size(text: &str) -> Result<u64, String> {
    let size = cordage_units::size(text.trim())?;
    if size == 0 { Err("must not be zero".into()) } else { Ok(size) }
}

fn timeout(text: &str) -> Result<Duration, String> {
    let time = cordage_units::duration(text.trim())?;
    if time < Duration::from_millis(10) { Err("must be at least 10 ms".into()) } else { Ok(time) }
}

fn percent(text: &str) -> Result<u8, &'static str> {
    let number = text.trim().trim_end_matches('%').trim().parse().ok();
    number.filter(|&number| number <= 100).ok_or("must be a whole percentage, from 0 to 100")
}

fn renaming(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(old, new)| (old.into(), new.into())).ok_or("write OLD=NEW")
}

fn tcp_address(text: &str) -> Result<SocketAddr> {
    match text.parse() {
        Ok(port) => Ok((Ipv4Addr::LOCALHOST, port).into()),
        Err(_) => text.to_socket_addrs()?.next().context("it has no address"),
    }
}

pub fn block(Options { fabric, action }: Options) -> Result<()> {
    let fabric = &fabric.options()?;
    match action {
        Action::Store(Store { name, file, size, format, rename_tenant }) => {
            let options = StoreOptions { name, file, size, format, renamed_tenants: rename_tenant };
            cordage_block::store(fabric, &options)
        }
        Action::Serve(options) => serve(fabric, *options),
        Action::List(common) => common.report(fabric, Admin::list, text::listing).map(drop),
        Action::Status { common, volume: Some(volume) } => {
            Target { common, volume }.report(fabric, Admin::status, text::status).map(drop)
        }
        Action::Status { common, volume: None } => {
            let all = |admin: &mut Admin| {
                let listed = admin.list()?.volumes.into_iter();
                listed.map(|one| admin.status(&one.volume.parse()?)).collect::<Result<Vec<_>>>()
            };
            common.report(fabric, all, |all| text::statuses(all)).map(drop)
        }
        Action::Scrub(target) => {
            let scrub = target.report(
                fabric,
                |admin, volume| admin.scrub(volume, Bar::of("scrubbing")),
                text::scrub,
            )?;
            ensure!(
                scrub.lost_blocks == 0,
                "no replica has {} blocks intact; reading them fails until they are written",
                scrub.lost_blocks
            );
            Ok(())
        }
        Action::Replace { target, old, new } => {
            let replace = |admin: &mut Admin, volume: &Address| {
                admin.replace(volume, &old, &new, Bar::of("copying"))
            };
            target.report(fabric, replace, text::status).map(drop)
        }
        Action::Cache { target, mode, dirty_threshold } => {
            let change = |admin: &mut Admin, volume: &Address| {
                admin.cache(volume, mode, dirty_threshold, Bar::of("writing back"))
            };
            target.report(fabric, change, text::status).map(drop)
        }
        Action::Delete { target, without } => {
            let said = |stores: &Vec<String>| format!("deleted from {}\n", stores.join(", "));
            target.report(fabric, |admin, volume| admin.delete(volume, &without), said).map(drop)
        }
    }
}

fn serve(fabric: &cordage_fabric::Options, options: Serve) -> Result<()> {
    let cache = options.cache.map(|file| CacheOptions {
        file,
        size: options.cache_size,
        format: options.format,
        mode: options.cache_mode,
        dirty_threshold: options.dirty_threshold,
    });
    let server = ServerOptions {
        volume: options.volume,
        stores: options.stores,
        size: options.size,
        stripes: options.stripes,
        replicas: options.replicas,
        without: options.without,
        nbd_sockets: options.nbd_socket,
        nbd_addresses: options.nbd_listen,
        aoe: options.aoe.map(|interface| (interface, options.aoe_address)),
        cache,
        abandon_cache: options.abandon_cache,
        store_timeout: options.store_timeout,
        io_timeout: options.io_timeout,
    };
    cordage_block::serve(fabric, &server)
}

impl Common {
    /// Does the work, and prints its result.
    fn report<T: Serialize>(
        self,
        fabric: &cordage_fabric::Options,
        work: impl FnOnce(&mut Admin) -> Result<T>,
        text: impl FnOnce(&T) -> String,
    ) -> Result<T> {
        let result = work(&mut Admin::open(fabric, &self.stores)?)?;
        let mut value = serde_json::to_value(&result)?;
        value.as_object_mut().map(|fields| fields.insert("version".into(), 1.into()));
        let shown = if self.json { format!("{value:#}\n") } else { text(&result) };
        io::stdout().write_all(shown.as_bytes())?;
        Ok(result)
    }
}

impl Target {
    fn report<T: Serialize>(
        self,
        fabric: &cordage_fabric::Options,
        work: impl FnOnce(&mut Admin, &Address) -> Result<T>,
        text: impl FnOnce(&T) -> String,
    ) -> Result<T> {
        let Self { common, volume } = self;
        common.report(
            fabric,
            |admin| work(admin, &volume).with_context(|| format!("volume {volume}")),
            text,
        )
    }
}
