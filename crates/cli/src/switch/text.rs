//! A switch's ports and addresses, as tables and as JSON.

use anyhow::Result;
use cordage_switch::report::{Settings, Station, Summary, word};
use serde::Serialize;
use serde_json::json;

use crate::status::size;

fn table<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let cell = |text: String| if text.is_empty() { "-".to_owned() } else { text };
    crate::table::table("", headings, rows.map(|row| row.map(cell)))
}

#[derive(Serialize)]
struct Port<'a> {
    #[serde(flatten)]
    summary: &'a Summary,
    #[serde(flatten)]
    settings: &'a Settings,
}

pub fn ports(ports: &[(Summary, Settings)], as_json: bool) -> Result<String> {
    if as_json {
        let ports: Vec<_> =
            ports.iter().map(|(summary, settings)| Port { summary, settings }).collect();
        return Ok(serde_json::to_string(&json!({ "version": 1, "ports": ports }))? + "\n");
    }
    let headings = [
        "PORT", "KIND", "ATTACHED", "OWNER", "VLAN", "TAGGED", "CHAIN", "SENT", "RECEIVED",
        "DROPPED", "STATE",
    ];
    let rows = ports.iter().map(|(it, settings)| {
        let reason = settings.reason.as_ref().map(|why| format!(": {why}"));
        [
            it.port.clone(),
            word(it.kind),
            settings.attached.clone(),
            it.owner.clone().unwrap_or_default(),
            if settings.vlan == 0 { String::new() } else { settings.vlan.to_string() },
            settings.tagged.clone(),
            settings.chain.join(","),
            size(it.counters.sent_bytes),
            size(it.counters.received_bytes),
            it.counters.drops.total().to_string(),
            word(it.state) + &reason.unwrap_or_default(),
        ]
    });
    Ok(table(headings, rows))
}

pub fn stations(stations: &[Station], as_json: bool) -> Result<String> {
    if as_json {
        return Ok(serde_json::to_string(&json!({ "version": 1, "addresses": stations }))? + "\n");
    }
    let rows = stations.iter().map(|it| {
        let vlan = it.vlan.map(|vlan| vlan.to_string()).unwrap_or_default();
        let idle = it.idle_seconds.map_or("its own".into(), |seconds| format!("{seconds} s"));
        [it.port.clone(), vlan, it.mac.clone(), idle]
    });
    Ok(table(["PORT", "VLAN", "ADDRESS", "IDLE"], rows))
}
