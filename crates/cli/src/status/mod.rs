//! `cordage status`: who is on a fabric, and what they have sent.

pub mod report;
pub mod sections;
mod sockets;
mod text;

use std::io::{self, Write};

use anyhow::Result;
use cordage_fabric::Fabric;
use cordage_fabric::status::Snapshot;

use self::report::Report;
pub use self::text::size;
use crate::FabricOption;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// What `status`, `top` and `metrics` show.
pub fn survey(fabric: &Fabric) -> Result<Snapshot> {
    let mut snapshot = fabric.snapshot()?;
    snapshot.sections.extend(sockets::sections(fabric));
    add_bulletins(&mut snapshot);
    Ok(snapshot)
}

/// Adds the sections that services post in their endpoints.
pub fn add_bulletins(snapshot: &mut Snapshot) {
    snapshot.sections.extend(cordage_tier::sections(&snapshot.endpoints));
    snapshot.sections.extend(cordage_switch::report::sections(&snapshot.endpoints));
}

pub fn status(options: Options) -> Result<()> {
    let fabric = Fabric::open(&options.fabric.options()?)?;
    let report = Report::new(&fabric, survey(&fabric)?);
    let text =
        if options.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
