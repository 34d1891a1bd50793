//! The section `[roce]`.

use serde::Serialize;

use super::units;
use super::value::{Result, Value, quote};

/// The window's limits, in bytes.
const WINDOWS: std::ops::RangeInclusive<u64> = 8 << 10..=2 << 20;
const MAX_INTERFACE_NAME: usize = 15;

/// The device that speaks RoCEv2.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Roce {
    /// The network interface whose addresses are its GIDs.
    pub interface: String,
    /// The tenants that have the device, or `None` for all.
    pub tenants: Option<Vec<String>>,
    /// The pace of all that it sends, in bits a second.
    #[serde(rename = "bits_per_second")]
    pub rate: Option<u64>,
    /// The most bytes that a queue pair has on their way, or `None` to go by the socket's buffer.
    #[serde(rename = "window_bytes")]
    pub window: Option<u64>,
}

impl Roce {
    /// Reads the section. `known` are the names of the tenants.
    pub(super) fn parse(section: Value<'_>, known: &[&str]) -> Result<Self> {
        let [interface, tenants, rate, window] =
            section.fields("in [roce]", ["interface", "tenants", "rate", "window"])?;
        let interface = interface
            .ok_or_else(|| section.error("[roce] needs an interface, such as \"eth0\""))?;
        let what = "the name of a network interface, such as \"eth0\"";
        let name = interface.string(what)?;
        if name.len() > MAX_INTERFACE_NAME || name.contains([' ', '/', ':']) {
            return Err(interface.expected(what));
        }
        let tenant = |item: Value<'_>| {
            let name = item.string("a tenant's name")?;
            let found = known.iter().find(|known| known.eq_ignore_ascii_case(name));
            found.map(|name| (*name).to_owned()).ok_or_else(|| {
                item.error(format!("unknown tenant {} in [roce]; give it a section", quote(name)))
            })
        };
        let window = window.map(|window| match window.quantity(units::size)? {
            bytes if WINDOWS.contains(&bytes) => Ok(bytes),
            _ => Err(window.expected("from 8 KiB to 2 MiB")),
        });
        Ok(Self {
            interface: name.into(),
            tenants: tenants
                .map(|list| list.items().into_iter().map(tenant).collect())
                .transpose()?,
            rate: rate.map(|rate| rate.quantity(units::rate)).transpose()?,
            window: window.transpose()?,
        })
    }

    /// Whether a tenant has the device.
    pub fn admits(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|names| names.iter().any(|name| name == tenant))
    }

    /// Its lines in the policy's text.
    pub(super) fn rows(&self) -> [(&str, Option<String>); 4] {
        let tenants = match self.tenants.as_deref() {
            None => "all".into(),
            Some([]) => "none".into(),
            Some(names) => names.join(", "),
        };
        [
            ("interface", Some(self.interface.clone())),
            ("tenants", Some(tenants)),
            ("rate", self.rate.map(units::show_rate)),
            ("window", self.window.map(units::show_size)),
        ]
    }
}
