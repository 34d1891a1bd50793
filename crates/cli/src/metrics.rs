//! `cordage metrics`: a fabric's figures for Prometheus, with or without a daemon.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::PathBuf;

use anyhow::Result;
use cordage_fabric::Fabric;
use cordage_metrics::{Exporter, Reader, Refused};
use cordage_policy::config::Metrics;

use crate::{FabricOption, status};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// Serve them over HTTP, to you and to root, instead of printing them once. A port alone is
    /// one of 127.0.0.1
    #[arg(long, value_name = "[ADDRESS:]PORT", value_parser = Metrics::address)]
    listen: Option<SocketAddr>,

    /// Serve them to whoever bears the token in this file, and to nobody else. Any address but a
    /// loopback one needs it
    #[arg(long, value_name = "FILE", requires = "listen")]
    token_file: Option<PathBuf>,
}

pub fn metrics(options: Options) -> Result<()> {
    let fabric = options.fabric.options()?;
    // Opened each time, since a daemon may have come or gone.
    let survey = || status::survey(&Fabric::open(&fabric)?);
    let first = survey()?;
    let Some(address) = options.listen else {
        return Ok(io::stdout().write_all(cordage_metrics::render(&first).as_bytes())?);
    };
    let exporter = Exporter::bind(address, options.token_file.as_deref())?;
    let _ = writeln!(io::stderr(), "cordage: the metrics are at {}", exporter.url()?);
    let me = rustix::process::geteuid().as_raw();
    exporter.serve(|reader| match reader {
        Reader::User(user) if user != me && user != 0 => Err(Refused::Forbidden),
        _ => survey().map_err(|error| Refused::Unavailable(format!("{error:#}"))),
    })
}
