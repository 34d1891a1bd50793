//! The report for people.

use std::fmt;

use super::report::{Listener, Process, QueuePair, Report, Tenant};
use crate::table::table;

const HEADINGS: [&str; 9] =
    ["QP", "TYPE", "STATE", "PEER", "SENT", "RECEIVED", "RETRIES", "RNR", "DROPS"];
const TENANT_HEADINGS: [&str; 8] =
    ["TENANT", "STATE", "SENT", "ACCOUNTED", "RELAYED", "THROTTLED", "DENIED", "FORGED"];

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (totals, processes) = (&self.totals, self.processes.len());
        let plural = if processes == 1 { "" } else { "es" };
        let kind = if self.managed { "Managed fabric" } else { "Fabric" };
        // Names are escaped, so that none can send commands to the terminal.
        writeln!(f, "{kind} {}: {processes} process{plural}", self.fabric.escape_debug())?;
        writeln!(
            f,
            "In all: sent {}, received {}, {} retries, {} RNR waits, {} drops",
            amount(totals.messages_sent, totals.bytes_sent),
            amount(totals.messages_received, totals.bytes_received),
            totals.retries,
            totals.rnr_waits,
            totals.drops,
        )?;
        if !self.tenants.is_empty() {
            writeln!(f)?;
            f.write_str(&table("  ", TENANT_HEADINGS, self.tenants.iter().map(tenant_row)))?;
        }
        for process in &self.processes {
            writeln!(
                f,
                "\n{} (pid {}): {}",
                process.name.escape_debug(),
                process.pid,
                facts(process)
            )?;
            let pool = &process.pool;
            writeln!(
                f,
                "  pool: {} of {} in rings, {} in lanes, {} promotions, {} demotions",
                size(pool.ring_bytes),
                size(pool.budget_bytes),
                size(pool.lane_bytes),
                pool.promotions,
                pool.demotions,
            )?;
            for Listener { space, address, port } in &process.listeners {
                writeln!(f, "  listens on {address} port {port} ({space} port space)")?;
            }
            if process.queue_pairs.is_empty() {
                writeln!(f, "  no queue pairs")?;
            } else {
                let rows = process.queue_pairs.iter().map(|pair| row(process, pair));
                f.write_str(&table("  ", HEADINGS, rows))?;
            }
        }
        self.sections.fmt(f)
    }
}

fn facts(process: &Process) -> String {
    let gates = process.links.iter().filter(|link| link.gate).count();
    let facts = [
        process.tenant.as_ref().map(|name| format!("tenant {}", name.escape_debug())),
        process.host.as_ref().map(|name| format!("host {}", name.escape_debug())),
        process.real_device.then(|| format!("real device {}", process.device)),
        (process.lid != 1 && !process.real_device)
            .then(|| format!("{} with LID {}", process.device, process.lid)),
        Some(format!("mode {}", process.mode)),
        Some(format!("{} registered", size(process.registered_bytes))),
        (process.dormant > 0).then(|| format!("{} ports or unused connections", process.dormant)),
        (gates > 0).then(|| format!("{gates} of {} links in through gates", process.links.len())),
        process.suspended.then(|| "suspended".to_owned()),
    ];
    facts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn tenant_row(tenant: &Tenant) -> [String; TENANT_HEADINGS.len()] {
    let Tenant { name, state, traffic, account, relayed_bytes } = tenant;
    [
        name.escape_debug().to_string(),
        (*state).to_owned(),
        amount(traffic.messages_sent, traffic.bytes_sent),
        amount(account.messages, account.bytes),
        size(*relayed_bytes),
        account.throttled.to_string(),
        account.denied.to_string(),
        account.forged.to_string(),
    ]
}

fn row(process: &Process, pair: &QueuePair) -> [String; HEADINGS.len()] {
    let traffic = &pair.traffic;
    let peer = pair.peer.as_ref().map_or("-".to_owned(), |peer| match peer.pid {
        Some(pid) => format!("{:#08x} (pid {pid})", peer.queue_pair),
        None if process.real_device => format!("{:#08x}", peer.queue_pair),
        None if peer.lid != process.lid => format!("{:#08x} (LID {})", peer.queue_pair, peer.lid),
        None => format!("{:#08x} (gone)", peer.queue_pair),
    });
    [
        format!("{:#08x}", pair.number),
        pair.r#type.to_owned(),
        pair.state.to_owned(),
        peer,
        amount(traffic.messages_sent, traffic.bytes_sent),
        amount(traffic.messages_received, traffic.bytes_received),
        traffic.retries.to_string(),
        traffic.rnr_waits.to_string(),
        traffic.drops.to_string(),
    ]
}

fn amount(messages: u64, bytes: u64) -> String {
    format!("{messages} ({})", size(bytes))
}

/// A number of bytes in the largest unit that it fills.
pub fn size(bytes: u64) -> String {
    let power = bytes.checked_ilog(1024).unwrap_or(0);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
    format!("{:.*} {unit}", usize::from(power > 0), bytes as f64 / 1024f64.powi(power as i32))
}
