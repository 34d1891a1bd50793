//! Prometheus's text format, version 0.0.4.

use std::collections::{HashMap, HashSet};
use std::fmt::{self, Display, Formatter, Write};
use std::time::Duration;

use cordage_link::cgroup::CgroupStatus;
use cordage_link::section::{Row, Section};
use cordage_link::status::Snapshot;

/// The rows of one section that are exported for one audience.
const MAX_ROWS: usize = 256;

/// A name, a sentence, and where the value is. A name that ends in `_total` is a counter's.
type Family = (&'static str, &'static str, fn(&CgroupStatus) -> u64);

const FAMILIES: &[Family] = &[
    ("sent_messages_total", "SENDs, WRITEs, READs and atomics that completed.", |group| {
        group.traffic.messages_sent
    }),
    ("sent_bytes_total", "Payload that left: sent, written, or read by a peer.", |group| {
        group.traffic.bytes_sent
    }),
    ("received_messages_total", "Peers' requests that were carried out.", |group| {
        group.traffic.messages_received
    }),
    (
        "received_bytes_total",
        "Payload that arrived: received, written by a peer, or read.",
        |group| group.traffic.bytes_received,
    ),
    ("shortcut_operations_total", "Messages that went straight into another process.", |group| {
        group.traffic.shortcut_operations
    }),
    ("retries_total", "Retransmissions after a loss or a timeout.", |group| group.traffic.retries),
    ("rnr_waits_total", "Waits for a peer to post a receive.", |group| group.traffic.rnr_waits),
    ("drops_total", "Frames dropped on arrival or for want of a destination.", |group| {
        group.traffic.drops
    }),
    ("endpoints", "Processes that are attached, once for each device.", |group| group.endpoints),
    ("queue_pairs", "Queue pairs that exist.", |group| group.queue_pairs),
    ("registered_bytes", "Registered memory that is not paged on demand.", |group| {
        group.registered_bytes
    }),
];

/// The metrics of whatever the snapshot shows.
pub fn render(snapshot: &Snapshot) -> String {
    Text(snapshot).to_string()
}

struct Text<'a>(&'a Snapshot);

impl Display for Text<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Snapshot { cgroups, tenants, sections, .. } = self.0;
        heading(f, "build_info", "gauge", "The release that gathered these figures.")?;
        sample(f, "build_info", [("version", env!("CARGO_PKG_VERSION"))], 1)?;
        for (name, help, value) in FAMILIES {
            heading(f, name, if name.ends_with("_total") { "counter" } else { "gauge" }, help)?;
            cgroups.iter().try_for_each(|group| sample(f, name, labels(group), value(group)))?;
        }
        let help =
            "From post to completion of signalled, reliable requests, estimated from a sample.";
        heading(f, "request_duration_seconds", "histogram", help)?;
        cgroups.iter().try_for_each(|group| histogram(f, group))?;
        let policy = Section::policy(tenants);
        let shown = |section: &&Section| section.exported && !section.rows.is_empty();
        [&policy].into_iter().chain(sections).filter(shown).try_for_each(|it| section(f, it))
    }
}

fn labels(group: &CgroupStatus) -> impl Iterator<Item = (&str, &str)> {
    let tenant = group.tenant.as_deref().map(|tenant| ("tenant", tenant));
    tenant.into_iter().chain([("cgroup", &*group.name)])
}

fn histogram(f: &mut Formatter<'_>, group: &CgroupStatus) -> fmt::Result {
    let latency = &group.latency;
    let bounds = (0..9).flat_map(|decade| [100, 250, 500].map(|nanos| nanos * 10u64.pow(decade)));
    let buckets = bounds.filter(|nanos| (250..=10_000_000_000).contains(nanos)).map(|nanos| {
        ((nanos as f64 / 1e9).to_string(), latency.within(Duration::from_nanos(nanos)))
    });
    for (bound, count) in buckets.chain([("+Inf".into(), latency.count())]) {
        let labels = labels(group).chain([("le", &*bound)]);
        sample(f, "request_duration_seconds_bucket", labels, count)?;
    }
    sample(f, "request_duration_seconds_sum", labels(group), latency.sum().as_secs_f64())?;
    sample(f, "request_duration_seconds_count", labels(group), latency.count())
}

fn section(f: &mut Formatter<'_>, section: &Section) -> fmt::Result {
    // Prometheus takes a repeated series for an error.
    let (mut seen, mut counts) = (HashSet::new(), HashMap::new());
    let rows = section.rows.iter().filter(|row| {
        let count = counts.entry(&row.audience).or_insert(0);
        *count += 1;
        *count <= MAX_ROWS && seen.insert((row.tenant(), row.texts.get(..section.labels.len())))
    });
    let rows: Vec<&Row> = rows.collect();
    for (column, figure) in section.figures.iter().enumerate() {
        let time = figure.name.strip_suffix("_nanoseconds");
        let (stem, unit) = time.map_or((&*figure.name, ""), |stem| (stem, "_seconds"));
        let (kind, total) = if figure.is_counter { ("counter", "_total") } else { ("gauge", "") };
        let name = format!("{}_{stem}{unit}{total}", section.name);
        heading(f, &name, kind, &figure.help)?;
        for (row, value) in rows.iter().filter_map(|row| Some((row, row.values.get(column)?))) {
            let own = section.labels.iter().zip(&row.texts).map(|(name, text)| (&**name, &**text));
            let labels = row.tenant().map(|tenant| ("tenant", tenant)).into_iter().chain(own);
            match time {
                Some(_) => sample(f, &name, labels, *value as f64 / 1e9)?,
                None => sample(f, &name, labels, value)?,
            }
        }
    }
    Ok(())
}

fn heading(f: &mut Formatter<'_>, name: &str, kind: &str, help: &str) -> fmt::Result {
    writeln!(f, "# HELP cordage_{name} {help}\n# TYPE cordage_{name} {kind}")
}

fn sample<'a>(
    f: &mut Formatter<'_>,
    name: &str,
    labels: impl IntoIterator<Item = (&'a str, &'a str)>,
    value: impl Display,
) -> fmt::Result {
    write!(f, "cordage_{name}")?;
    let mut separator = '{';
    for (label, text) in labels {
        write!(f, "{}{label}=\"", std::mem::replace(&mut separator, ','))?;
        text.chars().try_for_each(|character| match character {
            '\\' | '"' => write!(f, "\\{character}"),
            '\n' => f.write_str("\\n"),
            // The format has no escape for these, and the text may be printed on a terminal.
            _ if character.is_control() => write!(f, "\\{}", character.escape_unicode()),
            _ => f.write_char(character),
        })?;
        f.write_char('"')?;
    }
    writeln!(f, "{} {value}", if separator == ',' { "}" } else { "" })
}

#[cfg(test)]
mod tests {
    use cordage_link::section::{Audience, Figure};

    use super::*;

    #[test]
    fn a_name_cannot_leave_its_label() {
        let (mut snapshot, mut group) = (Snapshot::default(), CgroupStatus::default());
        (group.name, group.endpoints) = ("/a\"} 1\nb\\\x1b".into(), 2);
        snapshot.cgroups.push(group);
        let line = r#"cordage_endpoints{cgroup="/a\"} 1\nb\\\\u{1b}"} 2"#;
        assert!(render(&snapshot).lines().any(|found| found == line), "{}", render(&snapshot));
    }

    #[test]
    fn a_section_is_exported_in_base_units_and_within_bounds() {
        let figures =
            [Figure::counter("sent_bytes", "A."), Figure::gauge("wait_nanoseconds", "B.")];
        let mut section = Section::new("pipes", &["peer"], &figures).with_notes(&["state"]);
        section.push(Audience::Tenant("a".into()), &["x", "up"], &[7, 1500]);
        section.push(Audience::Tenant("a".into()), &["x", "down"], &[8, 0]);
        (0..1000).for_each(|n| section.push(Audience::Operators, &[&n.to_string(), ""], &[0, 0]));
        let mut snapshot = Snapshot::default();
        snapshot.sections = vec![section.clone(), section.unexported()];
        let text = render(&snapshot);
        assert!(text.contains("cordage_pipes_sent_bytes_total{tenant=\"a\",peer=\"x\"} 7\n"));
        assert!(text.contains("cordage_pipes_wait_seconds{tenant=\"a\",peer=\"x\"} 0.0000015\n"));
        assert_eq!(text.matches("\ncordage_pipes_sent").count(), 1 + MAX_ROWS);
    }

    #[test]
    fn fuzz_no_figure_or_label_breaks_a_line() {
        let (mut group, mut snapshot) = (CgroupStatus::default(), Snapshot::default());
        (group.tenant, group.name) = (Some("tenant".into()), "/system.slice/a.service".into());
        let mut section =
            Section::new("pipes", &["peer"], &[Figure::gauge("wait_nanoseconds", "A.")]);
        section.push(Audience::Tenant("tenant".into()), &["peer"], &[7]);
        let (groups, rows) = (vec![group], section.rows.clone());
        snapshot.sections.push(section);
        cordage_fuzz::fuzz(300, |mutator| {
            (snapshot.cgroups, snapshot.sections[0].rows) =
                (mutator.value(&groups), mutator.value(&rows));
            for line in render(&snapshot).lines().filter(|line| !line.starts_with("# ")) {
                let (series, value) = line.rsplit_once(' ').unwrap();
                assert!(
                    series.starts_with("cordage_") && !series.contains(char::is_control),
                    "{line}"
                );
                assert!(value.parse::<f64>().is_ok_and(f64::is_finite), "{line}");
            }
        });
    }
}
