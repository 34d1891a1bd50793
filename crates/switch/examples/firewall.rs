//! A small stateful firewall, for the chains of a switch's ports.
//!
//! ```text
//! firewall NAME [tcp:PORT | udp:PORT | icmp]...
//! cordage switch add web --tap eth0 --netns web --chain NAME
//! ```
//!
//! A port may send anything. It is given the replies to that, what the arguments allow, and what IP
//! itself needs: ARP, neighbour discovery, DHCP's replies and ICMP's errors.

use std::collections::HashMap;
use std::net::IpAddr;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cordage_fabric::{Device, Options};
use cordage_switch::service::{Direction, Passing, Service, Verdict};

/// The flows of one port, and how long a silent one is remembered.
const MAX_FLOWS: usize = 65_536;
const IDLE: Duration = Duration::from_secs(600);
const SWEEP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Protocol {
    Tcp,
    Udp,
    /// Pings, whose identifier stands for both ports.
    Icmp,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Flow {
    protocol: Protocol,
    from: (IpAddr, u16),
    to: (IpAddr, u16),
}

enum Packet {
    Needed,
    Of(Flow),
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_be_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// `None` for whatever it does not understand.
fn classify(frame: &[u8]) -> Option<Packet> {
    let ip = &frame[14..];
    let (number, [from, to], rest) = match word(frame, 12)? {
        0x0806 => return Some(Packet::Needed),
        0x0800 => {
            let address = |at| Some(IpAddr::from(*ip.get(at..)?.first_chunk::<4>()?));
            let rest = ip.get(usize::from(ip[0] & 0xf) * 4..).filter(|_| ip[0] & 0xf >= 5)?;
            match word(ip, 6)? & 0x1fff {
                0 => (*ip.get(9)?, [address(12)?, address(16)?], rest),
                // A later fragment is of no use without the first, and cannot overwrite its ports.
                _ => return Some(Packet::Needed),
            }
        }
        0x86dd => {
            let address = |at| Some(IpAddr::from(*ip.get(at..)?.first_chunk::<16>()?));
            (*ip.get(6)?, [address(8)?, address(24)?], ip.get(40..)?)
        }
        _ => return None,
    };
    let (protocol, ports) = match (number, *rest.first()?) {
        (6, _) => (Protocol::Tcp, (word(rest, 0)?, word(rest, 2)?)),
        (17, _) => (Protocol::Udp, (word(rest, 0)?, word(rest, 2)?)),
        (1, 0 | 8) | (58, 128 | 129) => (Protocol::Icmp, (word(rest, 4)?, word(rest, 4)?)),
        (1, 3 | 11 | 12) | (58, 1..=4 | 133..=136) => return Some(Packet::Needed),
        _ => return None,
    };
    Some(match (protocol, ports) {
        (Protocol::Udp, (67, 68) | (547, 546)) => Packet::Needed,
        _ => Packet::Of(Flow { protocol, from: (from, ports.0), to: (to, ports.1) }),
    })
}

struct Firewall {
    open: Vec<(Protocol, u16)>,
    /// For each host, switch and port: the replies that it expects in each VLAN, and when it last sent.
    ports: HashMap<String, HashMap<(u16, Flow), Instant>>,
}

impl Firewall {
    fn judge(&mut self, frame: &Passing<'_>) -> Verdict {
        let flow = match (classify(frame.bytes), frame.direction) {
            (Some(Packet::Of(flow)), _) => flow,
            (None, Direction::Inbound) => return Verdict::Drop,
            _ => return Verdict::Pass,
        };
        let Passing { caller, switch, port, vlan, .. } = *frame;
        let name = format!("{} {:?} {switch} {port}", caller.lid, caller.tenant);
        let expected = self.ports.entry(name).or_default();
        if frame.direction == Direction::Outbound {
            let reply = (vlan, Flow { from: flow.to, to: flow.from, ..flow });
            if expected.len() < MAX_FLOWS || expected.contains_key(&reply) {
                expected.insert(reply, Instant::now());
            }
            return Verdict::Pass;
        }
        let door = (flow.protocol, if flow.protocol == Protocol::Icmp { 0 } else { flow.to.1 });
        match self.open.contains(&door) || expected.contains_key(&(vlan, flow)) {
            true => Verdict::Pass,
            false => Verdict::Drop,
        }
    }

    fn sweep(&mut self) {
        self.ports.retain(|_, flows| {
            flows.retain(|_, last| last.elapsed() < IDLE);
            !flows.is_empty()
        });
    }
}

fn rule(text: &str) -> Option<(Protocol, u16)> {
    let text = text.to_ascii_lowercase();
    match text.split_once(':') {
        Some(("tcp", port)) => Some((Protocol::Tcp, port.parse().ok()?)),
        Some(("udp", port)) => Some((Protocol::Udp, port.parse().ok()?)),
        _ => (text == "icmp").then_some((Protocol::Icmp, 0)),
    }
}

fn serve() -> Result<()> {
    const USAGE: &str = "usage: firewall NAME [tcp:PORT | udp:PORT | icmp]...";
    let mut words = std::env::args().skip(1);
    let name = words.next().filter(|name| !name.starts_with('-')).context(USAGE)?;
    let open =
        words.map(|word| rule(&word).with_context(|| format!("{word:?} is no rule; {USAGE}")));
    let mut firewall = Firewall { open: open.collect::<Result<_>>()?, ports: HashMap::new() };
    let mut service = Service::open(&Device::open(&Options::from_env()?)?, &name)?;
    println!("serving {name}");
    loop {
        let start = Instant::now();
        while start.elapsed() < SWEEP {
            service.serve(Some(SWEEP), |frame| firewall.judge(&frame))?;
        }
        firewall.sweep();
    }
}

fn main() -> ExitCode {
    serve().map_or_else(
        |error| {
            eprintln!("firewall: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
