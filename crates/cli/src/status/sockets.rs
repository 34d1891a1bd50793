//! The TCP connections of the programs under `--sockets`, as sections.

use cordage_fabric::Fabric;
use cordage_fabric::status::{Audience, Figure, Section};
use cordage_stream::survey::{Survey, Way};

/// None until `--sockets` has been used on this fabric.
pub fn sections(fabric: &Fabric) -> Vec<Section> {
    let Some(survey) = Survey::of(&crate::run::sockets::homes(fabric)) else {
        return Vec::new();
    };
    let figures = [
        Figure::counter("sent_bytes", "What the connection has sent past TCP."),
        Figure::counter("received_bytes", "What it has received past TCP."),
    ];
    let mut connections = Section::new("sockets", &["pid", "local", "remote"], &figures)
        .with_notes(&["program", "path", "reason"])
        .unexported();
    for end in &survey.connections {
        let (path, reason) = match end.way {
            Way::Channel => ("channel", ""),
            Way::Fabric => ("fabric", ""),
            Way::Tcp(reason) => ("tcp", reason.text()),
        };
        let [pid, local, remote] =
            [end.pid.to_string(), end.local.to_string(), end.remote.to_string()];
        let texts = [&pid, &local, &remote, &end.name, path, reason];
        connections.push(Audience::Everybody, &texts, &[end.sent, end.received]);
    }

    let figures = [
        Figure::counter("accelerated", "Connections whose two ends agreed on a channel."),
        Figure::counter("carried_bytes", "What went past TCP."),
    ];
    let mut totals = Section::new("socket_totals", &[], &figures);
    totals.push(Audience::Everybody, &[], &[survey.accelerated, survey.bytes]);

    let figures = [Figure::counter("connections", "Channels that were given up for this reason.")];
    let mut returns = Section::new("socket_returns", &["reason"], &figures);
    for (reason, count) in survey.returned {
        returns.push(Audience::Everybody, &[reason], &[count]);
    }
    vec![connections, totals, returns]
}
