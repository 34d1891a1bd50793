//! The sections that describe themselves, as JSON and as text.

use std::fmt;

use cordage_fabric::status::{Figure, Row, Section};
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::size;
use crate::table::aligned;

/// In JSON, each is an array of objects under its own name.
pub struct Sections(pub Vec<Section>);

impl Serialize for Sections {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|section| {
            let object = |row: &Row| -> Map<String, Value> {
                let texts = text_columns(section).into_iter().zip(texts(section, row));
                let texts = texts.map(|(name, text)| (name.into(), text.into()));
                let values = section.figures.iter().zip(&row.values);
                texts.chain(values.map(|(it, value)| (it.name.clone(), (*value).into()))).collect()
            };
            (&section.name, section.rows.iter().map(object).collect::<Vec<_>>())
        }))
    }
}

impl fmt::Display for Sections {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for section in self.0.iter().filter(|section| !section.rows.is_empty()) {
            writeln!(f, "\n{}", title(section))?;
            let rows = section.rows.iter().map(|row| {
                let values = section.figures.iter().zip(&row.values);
                let values = values.map(|(figure, &value)| match Unit::of(figure) {
                    Unit::Bytes => size(value),
                    Unit::Nanoseconds => format!("{:.1?}", std::time::Duration::from_nanos(value)),
                    Unit::Count => value.to_string(),
                });
                cells(section, row).chain(values).collect()
            });
            let rows: Vec<_> = [headings(section)].into_iter().chain(rows).collect();
            f.write_str(&aligned("  ", &rows))?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy)]
pub enum Unit {
    Count,
    Bytes,
    Nanoseconds,
}

impl Unit {
    pub fn of(figure: &Figure) -> Self {
        match figure.name.rsplit('_').next() {
            Some("bytes") => Self::Bytes,
            Some("nanoseconds") => Self::Nanoseconds,
            _ => Self::Count,
        }
    }
}

fn has_tenants(section: &Section) -> bool {
    section.rows.iter().any(|row| row.tenant().is_some())
}

fn text_columns(section: &Section) -> Vec<&str> {
    let own = section.labels.iter().chain(&section.notes).map(String::as_str);
    has_tenants(section).then_some("tenant").into_iter().chain(own).collect()
}

fn texts<'a>(section: &Section, row: &'a Row) -> impl Iterator<Item = Option<&'a str>> + use<'a> {
    let own = row.texts.iter().map(|text| Some(text.as_str()));
    has_tenants(section).then(|| row.tenant()).into_iter().chain(own)
}

/// A row's texts, escaped so that none can send commands to the terminal.
pub fn cells<'a>(section: &Section, row: &'a Row) -> impl Iterator<Item = String> + use<'a> {
    texts(section, row).map(|text| text.unwrap_or("-").escape_debug().to_string())
}

pub fn title(section: &Section) -> String {
    let mut title = section.name.replace('_', " ");
    title.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    title
}

/// Those of the texts, and then those of the figures.
pub fn headings(section: &Section) -> Vec<String> {
    let figures = section.figures.iter().map(|it| it.name.trim_end_matches("_nanoseconds"));
    let names = text_columns(section).into_iter().chain(figures);
    names.map(|name| name.replace('_', " ").to_uppercase()).collect()
}

#[cfg(test)]
mod tests {
    use cordage_fabric::status::Audience;

    use super::*;

    #[test]
    fn a_section_needs_no_code_of_its_own() {
        let figures = [Figure::counter("sent_bytes", ""), Figure::gauge("wait_nanoseconds", "")];
        let mut section = Section::new("long_pipes", &["peer"], &figures);
        section.push(Audience::Tenant("a".into()), &["x\x1b"], &[2048, 1500]);
        let sections = Sections(vec![section]);
        let row = serde_json::json!(
            {"tenant": "a", "peer": "x\x1b", "sent_bytes": 2048, "wait_nanoseconds": 1500}
        );
        assert_eq!(serde_json::to_value(&sections).unwrap()["long_pipes"][0], row);
        let text = "\nLong pipes\n  TENANT  PEER     SENT BYTES  WAIT\n  a       x\\u{1b}  2.0 KiB     1.5µs\n";
        assert_eq!(sections.to_string(), text);
    }
}
