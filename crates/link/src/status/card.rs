//! What an endpoint shows when it stands beside a real device, which its process uses directly.

use std::sync::atomic::{AtomicU8, Ordering};

use crate::section::{Audience, Figure, Section};
use crate::status::EndpointStatus;

/// The real device's name, padded with zeros. It is empty in any other endpoint.
#[repr(C)]
pub struct Name([AtomicU8; 64]);

impl Name {
    pub fn set(&self, name: &str) {
        self.0.iter().zip(name.bytes()).for_each(|(to, byte)| to.store(byte, Ordering::Relaxed));
    }

    /// The process wrote it, so whatever does not belong in a name comes out as `?`.
    pub fn get(&self) -> Option<String> {
        let bytes = self.0.iter().map(|it| it.load(Ordering::Relaxed)).take_while(|it| *it != 0);
        let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
        let name: String = bytes.map(|it| if plain(it) { char::from(it) } else { '?' }).collect();
        Some(name).filter(|name| !name.is_empty())
    }
}

/// The processes that use real devices, if there are any.
pub fn section(endpoints: &[EndpointStatus]) -> Option<Section> {
    let figures = [
        Figure::gauge("queue_pairs", "The process's queue pairs on the device."),
        Figure::counter("sent_messages", "Send requests that it has posted."),
        Figure::counter("sent_bytes", "The payload of its SENDs and WRITEs."),
        Figure::counter("received_messages", "Receives that it has polled."),
        Figure::counter("received_bytes", "Their payload, and that of its READs and atomics."),
    ];
    let mut section =
        Section::new("cards", &["device", "pid", "endpoint"], &figures).with_notes(&["program"]);
    for endpoint in endpoints {
        let EndpointStatus { card: Some(card), traffic, .. } = endpoint else { continue };
        section.push(
            endpoint.tenant.clone().map_or(Audience::Everybody, Audience::Tenant),
            &[card, &endpoint.pid.to_string(), &endpoint.id.to_string(), &endpoint.name],
            &[
                endpoint.queue_pairs.len() as u64,
                traffic.messages_sent,
                traffic.bytes_sent,
                traffic.messages_received,
                traffic.bytes_received,
            ],
        );
    }
    Some(section).filter(|section| !section.rows.is_empty())
}
