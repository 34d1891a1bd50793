//! What the port counts.

use cordage_link::section::{Audience, Figure, Section};

macro_rules! figures {
    ($($name:ident: $help:literal,)*) => {
        #[derive(Default)]
        pub(super) struct Figures {
            $(#[doc = $help] pub(super) $name: u64,)*
        }

        impl Figures {
            pub(super) fn section(&self, interface: &str) -> Section {
                let figures = [$(Figure::counter(stringify!($name), $help)),*];
                let mut section = Section::new("roce", &["interface"], &figures);
                section.push(Audience::Operators, &[interface], &[$(self.$name),*]);
                section
            }
        }
    };
}

figures! {
    sent_packets: "Packets sent.",
    sent_bytes: "Their UDP payload.",
    received_packets: "Packets received, good or bad.",
    received_bytes: "Their UDP payload.",
    malformed: "Packets dropped for their headers or their length.",
    bad_crc: "Packets dropped for their invariant CRC.",
    stray: "Packets dropped because no queue pair or connection is theirs.",
    overruns: "Datagrams and frames dropped because the socket or a process had no room.",
    unsent: "Packets dropped for want of a route, or for their length.",
    paced: "Times that a frame was made to wait for the rate, or after congestion.",
    congestion_marks: "Packets that arrived with an ECN mark.",
    notifications_sent: "Congestion notifications sent.",
    notifications_received: "Congestion notifications received.",
}
