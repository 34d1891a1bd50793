//! From two snapshots to the rows of the screen.

use std::collections::HashMap;
use std::time::Instant;

use cordage_fabric::status::{EndpointStatus, Latency, Row, Section, Snapshot, Traffic};

use super::units;
use crate::status::report::QueuePair;
use crate::status::sections::{self, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Tenant,
    Process,
    QueuePair,
}

/// What puts one row above its siblings.
#[derive(Clone, Copy)]
pub enum Order {
    Bytes,
    Messages,
    Latency,
    Trouble,
    Name,
}

impl Order {
    pub fn next(self) -> Self {
        [Self::Messages, Self::Latency, Self::Trouble, Self::Name, Self::Bytes][self as usize]
    }

    pub fn name(self) -> &'static str {
        ["bytes", "messages", "p99", "trouble", "name"][self as usize]
    }

    fn weight(self, rates: &Rates) -> f64 {
        match self {
            Self::Bytes => rates.bytes_sent + rates.bytes_received,
            Self::Messages => rates.messages_sent + rates.messages_received,
            Self::Latency => rates.percentile(99.0).unwrap_or(0.0),
            Self::Trouble => {
                rates.rnr_waits + rates.retries + rates.drops + rates.throttled.unwrap_or(0.0)
            }
            Self::Name => 0.0,
        }
    }
}

/// What happened in a second of the interval, and the latency in all of it.
#[derive(Default)]
pub struct Rates {
    pub messages_sent: f64,
    pub bytes_sent: f64,
    pub messages_received: f64,
    pub bytes_received: f64,
    pub rnr_waits: f64,
    pub retries: f64,
    pub drops: f64,
    /// Only a daemon throttles, and it knows nothing of queue pairs.
    pub throttled: Option<f64>,
    latency: Latency,
}

impl Rates {
    /// In nanoseconds.
    pub fn percentile(&self, percent: f64) -> Option<f64> {
        self.latency.quantile(percent / 100.0).map(|time| time.as_nanos() as f64)
    }
}

pub struct Line {
    pub level: Level,
    pub name: String,
    pub detail: String,
    pub rates: Rates,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    /// `None` is the whole fabric.
    Tenant(Option<String>),
    Process(u32),
    QueuePair(u32, u32),
}

#[derive(Default)]
struct Counts {
    traffic: Traffic,
    latency: Latency,
    throttled: Option<u64>,
}

pub struct Sample {
    snapshot: Snapshot,
    managed: bool,
    taken: Instant,
    counts: HashMap<Key, Counts>,
}

impl Sample {
    pub fn new(mut snapshot: Snapshot, managed: bool, taken: Instant) -> Self {
        let mut counts = HashMap::new();
        let mut note = |key, traffic, latency: &Latency, throttled| {
            counts.insert(key, Counts { traffic, latency: latency.clone(), throttled });
        };
        let mut all = Latency::default();
        snapshot.cgroups.iter().for_each(|group| all += &group.latency);
        note(Key::Tenant(None), snapshot.totals, &all, None);
        for tenant in &snapshot.tenants {
            let (name, mut latency) = (Some(tenant.name.clone()), Latency::default());
            let groups = snapshot.cgroups.iter().filter(|group| group.tenant == name);
            groups.for_each(|group| latency += &group.latency);
            note(Key::Tenant(name), tenant.traffic, &latency, Some(tenant.account.throttled));
        }
        for process in &snapshot.endpoints {
            let throttled = managed.then_some(process.throttled);
            note(Key::Process(process.id), process.traffic, &process.latency, throttled);
            for pair in &process.queue_pairs {
                note(Key::QueuePair(process.id, pair.number), pair.traffic, &pair.latency, None);
            }
        }
        snapshot.sections.insert(0, Section::policy(&snapshot.tenants));
        snapshot.sections.retain(|section| !section.rows.is_empty());
        Self { snapshot, managed, taken, counts }
    }
}

/// The latest sample, and the one before it.
pub struct Interval {
    now: Sample,
    then: Option<Sample>,
}

impl Interval {
    pub fn new(first: Sample) -> Self {
        Self { now: first, then: None }
    }

    pub fn advance(&mut self, sample: Sample) {
        self.then = Some(std::mem::replace(&mut self.now, sample));
    }

    pub fn is_managed(&self) -> bool {
        self.now.managed
    }

    pub fn processes(&self) -> &[EndpointStatus] {
        &self.now.snapshot.endpoints
    }

    pub fn sections(&self) -> impl Iterator<Item = &Section> {
        self.now.snapshot.sections.iter()
    }

    fn rate(&self, now: u64, then: u64) -> f64 {
        let time = self.then.as_ref().map(|then| (self.now.taken - then.taken).as_secs_f64());
        time.map_or(0.0, |seconds| now.saturating_sub(then) as f64 / seconds)
    }

    fn rates(&self, key: &Key) -> Rates {
        // What the earlier sample lacks has begun since.
        let (none, now) = (Counts::default(), &self.now.counts[key]);
        let then = self.then.as_ref().map_or(now, |then| then.counts.get(key).unwrap_or(&none));
        let rate = |of: fn(&Traffic) -> u64| self.rate(of(&now.traffic), of(&then.traffic));
        Rates {
            messages_sent: rate(|traffic| traffic.messages_sent),
            bytes_sent: rate(|traffic| traffic.bytes_sent),
            messages_received: rate(|traffic| traffic.messages_received),
            bytes_received: rate(|traffic| traffic.bytes_received),
            rnr_waits: rate(|traffic| traffic.rnr_waits),
            retries: rate(|traffic| traffic.retries),
            drops: rate(|traffic| traffic.drops),
            throttled: now.throttled.map(|count| self.rate(count, then.throttled.unwrap_or(0))),
            latency: now.latency.since(&then.latency),
        }
    }

    pub fn total(&self) -> Rates {
        self.rates(&Key::Tenant(None))
    }

    /// Each tenant, followed by its processes, each followed by its queue pairs, down to `depth`.
    pub fn lines(&self, depth: Level, order: Order) -> Vec<Line> {
        let line = |level, key, name: &str, detail: String| {
            let [name, detail] = [name, &detail].map(|text| text.escape_debug().to_string());
            Line { level, name, detail, rates: self.rates(&key) }
        };
        let branch = |head: Line, below: &dyn Fn() -> Vec<Vec<Line>>| {
            let below = if head.level < depth { sorted(below(), order) } else { Vec::new() };
            [head].into_iter().chain(below).collect::<Vec<_>>()
        };
        let process = |process: &EndpointStatus| {
            let name = format!("{} {}", process.name, process.pid);
            let suspended = if process.suspended { ", suspended" } else { "" };
            let way = process.card.as_deref().unwrap_or(process.mode.name());
            let detail = format!("{way}{suspended}, in {}", process.cgroup);
            branch(line(Level::Process, Key::Process(process.id), &name, detail), &|| {
                let pairs = process.queue_pairs.iter().map(|pair| {
                    let QueuePair { number, r#type, state, peer, .. } =
                        QueuePair::new(pair, self.processes());
                    let detail = peer.map_or(String::new(), |peer| {
                        let pid = peer.pid.map(|pid| format!(" of {pid}")).unwrap_or_default();
                        format!("to {:#08x}{pid}", peer.queue_pair)
                    });
                    let (key, name) = (
                        Key::QueuePair(process.id, number),
                        format!("{number:#08x} {type} {state}"),
                    );
                    vec![line(Level::QueuePair, key, &name, detail)]
                });
                pairs.collect()
            })
        };
        let tenant = |name: Option<&str>, detail: &str| {
            let key = Key::Tenant(name.map(Into::into));
            branch(line(Level::Tenant, key, name.unwrap_or("all"), detail.into()), &|| {
                let own = self.processes().iter().filter(|it| it.tenant.as_deref() == name);
                own.map(process).collect()
            })
        };
        if !self.now.managed {
            return tenant(None, "");
        }
        let tenants = self.now.snapshot.tenants.iter().map(|it| {
            let state = [(it.cut_off, "cut off"), (it.suspended, "suspended")];
            tenant(Some(&it.name), state.iter().find(|state| state.0).map_or("", |state| state.1))
        });
        sorted(tenants.collect(), order)
    }

    /// A section's headings and rows, with rates in place of its counters.
    pub fn table(&self, section: &Section) -> Vec<Vec<String>> {
        let identity = |row: &Row| -> Vec<String> {
            let labels = row.texts.iter().take(section.labels.len()).cloned();
            labels.chain(row.tenant().map(Into::into)).collect()
        };
        let earlier = self.then.iter().flat_map(|then| &then.snapshot.sections);
        let earlier = earlier.filter(|it| it.name == section.name).flat_map(|it| &it.rows);
        let earlier: HashMap<_, _> = earlier.map(|row| (identity(row), &row.values)).collect();
        let mut headings = sections::headings(section);
        let figures = headings.iter_mut().rev().zip(section.figures.iter().rev());
        figures.filter(|(_, figure)| figure.is_counter).for_each(|(heading, _)| *heading += "/s");
        let rows = section.rows.iter().map(|row| {
            let then = earlier.get(&identity(row));
            let values = section.figures.iter().zip(&row.values).enumerate();
            let values = values.map(|(column, (figure, &now))| {
                let then = then.and_then(|values| values.get(column)).copied().unwrap_or(0);
                let value = if figure.is_counter { self.rate(now, then) } else { now as f64 };
                units::show(value, Unit::of(figure))
            });
            sections::cells(section, row).chain(values).collect()
        });
        [headings].into_iter().chain(rows).collect()
    }
}

/// Joins branches, in the order of their first lines.
fn sorted(branches: Vec<Vec<Line>>, order: Order) -> Vec<Line> {
    let weighed = branches.into_iter().map(|branch| (order.weight(&branch[0].rates), branch));
    let mut weighed: Vec<_> = weighed.collect();
    weighed
        .sort_by(|one, other| other.0.total_cmp(&one.0).then(one.1[0].name.cmp(&other.1[0].name)));
    weighed.into_iter().flat_map(|(_, branch)| branch).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cordage_fabric::status::TenantStatus;

    use super::*;

    #[test]
    fn rates_are_differences_and_decide_the_order() {
        let start = Instant::now();
        let sample = |seconds, tenants: &[(&str, u64, u64)]| {
            let mut snapshot = Snapshot::default();
            for &(name, bytes, throttled) in tenants {
                let mut it = TenantStatus::default();
                (it.name, it.traffic.bytes_sent, it.account.throttled) =
                    (name.into(), bytes, throttled);
                snapshot.tenants.push(it);
            }
            Sample::new(snapshot, true, start + Duration::from_secs(seconds))
        };
        let mut interval = Interval::new(sample(0, &[("a", 9000, 10)]));
        assert_eq!(interval.lines(Level::Tenant, Order::Bytes)[0].rates.bytes_sent, 0.0);
        interval.advance(sample(2, &[("a", 9100, 18), ("b", 400, 0)]));
        let shown = |order| -> Vec<_> {
            let lines = interval.lines(Level::QueuePair, order).into_iter();
            lines.map(|line| format!("{} {}", line.name, line.rates.bytes_sent)).collect()
        };
        assert_eq!(shown(Order::Bytes), ["b 200", "a 50"]);
        assert_eq!(shown(Order::Trouble), ["a 50", "b 200"]);
        let table = interval.table(interval.sections().next().unwrap());
        assert_eq!([&table[0][4], &table[1][0], &table[1][4]], ["THROTTLED/s", "a", "4"]);
    }
}
