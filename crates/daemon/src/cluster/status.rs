//! The hosts and the trunks, for `status`, `top` and the metrics.

use cordage_link::section::{Audience, Figure, Section};

use super::Trunks;

impl Trunks {
    pub(super) fn sections(&self) -> [Section; 2] {
        let figures = [
            Figure::gauge("lid", "The host's LID."),
            Figure::gauge("peers", "The processes there that this host knows."),
            Figure::counter("refusals", "The connections that this host has refused."),
        ];
        let mut hosts =
            Section::new("hosts", &["host"], &figures).with_notes(&["address", "state"]);
        let own = &self.membership.own;
        let (text, figures) = (
            [&own.name, &own.address.to_string(), "local"],
            [self.shared.own.lid.into(), 0, self.lobby.refusals],
        );
        hosts.push(Audience::Everybody, &text, &figures);

        let figures = [
            Figure::counter("sent_frames", "Frames sent to the host."),
            Figure::counter("sent_bytes", "Their payload."),
            Figure::counter("received_frames", "Frames received from the host."),
            Figure::counter("received_bytes", "Their payload."),
            Figure::counter("lost_frames", "Frames dropped because the trunk was down."),
            Figure::counter("connects", "The times that the trunk has come up."),
            Figure::counter(
                "moves",
                "The times that a busy pair has moved to a connection of its own.",
            ),
            Figure::gauge(
                "own_connections",
                "The connections that busy pairs have now, in both directions.",
            ),
            Figure::gauge(
                "buffered_bytes",
                "What the daemon holds for receivers that have no room.",
            ),
            Figure::gauge("round_trip_nanoseconds", "The last round trip between the daemons."),
        ];
        let mut trunks =
            Section::new("trunks", &["host"], &figures).with_notes(&["carrier", "problem"]);
        for host in self.hosts.values() {
            let (name, session, it) = (&*host.entry.name, host.session.as_ref(), &host.figures);
            let text = [
                name,
                &host.entry.address.to_string(),
                if session.is_some() { "up" } else { "down" },
            ];
            hosts.push(
                Audience::Everybody,
                &text,
                &[host.lid.into(), host.visitors.len() as u64, 0],
            );
            let figures = [
                it.frames_sent,
                it.bytes_sent,
                it.frames_received,
                it.bytes_received,
                it.frames_lost,
                it.connects,
                it.moves,
                session.map_or(0, |it| it.inflows.streams() + it.outflows.streams()) as u64,
                session.map_or(0, |it| it.inflows.queued) as u64,
                it.round_trip.unwrap_or(0),
            ];
            trunks.push(
                Audience::Operators,
                &[name, self.shared.carrier.name(), &host.problem],
                &figures,
            );
        }
        [hosts, trunks]
    }
}
