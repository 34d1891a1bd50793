//! `cordage status`: who is on a fabric, and what they have sent.

mod report;
mod text;

use std::io::{self, Write};

use anyhow::Result;
use cordage_fabric::Fabric;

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

pub fn status(options: Options) -> Result<()> {
    let fabric = Fabric::open(&options.fabric.options()?)?;
    let report = Report::new(&fabric, fabric.snapshot()?);
    let text =
        if options.json { serde_json::to_string(&report)? + "\n" } else { report.to_string() };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
