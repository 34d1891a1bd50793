//! Tables that describe themselves. Whatever is put in one appears in `cordage status`, its JSON,
//! `cordage top` and the metrics.

use serde::{Deserialize, Serialize};

use crate::status::TenantStatus;

/// A column of numbers. A name that ends in `bytes` or `_nanoseconds` gives it that unit.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Figure {
    /// Lower-case words joined by underscores.
    pub name: String,
    /// A sentence that says what it is.
    pub help: String,
    /// Whether it only ever rises, so that its rate is what matters.
    pub is_counter: bool,
}

impl Figure {
    /// One that only ever rises.
    pub fn counter(name: &str, help: &str) -> Self {
        Self { name: name.into(), help: help.into(), is_counter: true }
    }

    /// One that says how things are now.
    pub fn gauge(name: &str, help: &str) -> Self {
        Self { is_counter: false, ..Self::counter(name, help) }
    }
}

/// Whom a daemon shows a row. Operators see every row.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Audience {
    /// Nobody else.
    Operators,
    /// The tenant that the row belongs to.
    Tenant(String),
    /// Every tenant.
    Everybody,
}

/// One thing in a [`Section`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Row {
    /// Who may see it.
    pub audience: Audience,
    /// The values of the section's labels, and then of its notes.
    pub texts: Vec<String>,
    /// The values of its figures.
    pub values: Vec<u64>,
}

impl Row {
    /// The tenant that it belongs to.
    pub fn tenant(&self) -> Option<&str> {
        match &self.audience {
            Audience::Tenant(name) => Some(name),
            _ => None,
        }
    }
}

/// A table of things of one kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Section {
    /// What the things are called: lower-case words joined by underscores, like the columns' names.
    pub name: String,
    /// The columns that, with its tenant, tell one row from another.
    pub labels: Vec<String>,
    /// Further columns of text, which may change, and which the metrics leave out.
    pub notes: Vec<String>,
    /// The columns of numbers.
    pub figures: Vec<Figure>,
    /// Whether the metrics have it.
    pub exported: bool,
    /// The things.
    pub rows: Vec<Row>,
}

fn owned(texts: &[&str]) -> Vec<String> {
    texts.iter().map(|text| (*text).into()).collect()
}

impl Section {
    /// A table without rows.
    pub fn new(name: &str, labels: &[&str], figures: &[Figure]) -> Self {
        let (name, labels, figures) = (name.into(), owned(labels), figures.into());
        Self { name, labels, notes: Vec::new(), figures, exported: true, rows: Vec::new() }
    }

    /// Adds columns of text.
    pub fn with_notes(self, notes: &[&str]) -> Self {
        Self { notes: owned(notes), ..self }
    }

    /// Keeps it out of the metrics, as befits things that come and go.
    pub fn unexported(self) -> Self {
        Self { exported: false, ..self }
    }

    /// Adds a row.
    ///
    /// # Panics
    /// Unless there is a text for each label and note, and a value for each figure.
    pub fn push(&mut self, audience: Audience, texts: &[&str], values: &[u64]) {
        let columns = (self.labels.len() + self.notes.len(), self.figures.len());
        assert_eq!((texts.len(), values.len()), columns, "a row of {}", self.name);
        self.rows.push(Row { audience, texts: owned(texts), values: values.into() });
    }

    /// Drops the rows that are not for this tenant.
    pub fn restrict_to(&mut self, tenant: Option<&str>) {
        let own = |row: &Row| tenant.is_some() && row.tenant() == tenant;
        self.rows.retain(|row| row.audience == Audience::Everybody || own(row));
    }

    /// What the relay and the gates have counted for each tenant.
    pub fn policy(tenants: &[TenantStatus]) -> Self {
        let figures = [
            Figure::counter("messages", "Requests that the relay or a gate let through."),
            Figure::counter("bytes", "Their payload, and that which READs and atomics fetched."),
            Figure::counter("relayed_bytes", "Payload that the relay, and not a gate, carried."),
            Figure::counter("throttled", "Times that a frame was made to wait for a rate."),
            Figure::counter("denied", "Frames dropped because policy does not allow them."),
            Figure::counter("forged", "Frames dropped as forged or malformed."),
            Figure::gauge("suspended", "Whether an operator has suspended the tenant."),
            Figure::gauge("cut_off", "Whether an operator has cut the tenant off."),
        ];
        let mut section = Self::new("policy", &[], &figures);
        for tenant in tenants {
            let account = &tenant.account;
            let values = [
                account.messages,
                account.bytes,
                tenant.relayed_bytes,
                account.throttled,
                account.denied,
                account.forged,
                tenant.suspended.into(),
                tenant.cut_off.into(),
            ];
            section.push(Audience::Tenant(tenant.name.clone()), &[], &values);
        }
        section
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_is_shown_its_own_rows_and_the_public_ones() {
        let mut section = Section::new("things", &["name"], &[]);
        section.push(Audience::Operators, &["private"], &[]);
        section.push(Audience::Everybody, &["public"], &[]);
        section.push(Audience::Tenant("a".into()), &["a's"], &[]);
        section.push(Audience::Tenant("b".into()), &["b's"], &[]);
        let mut shown = |tenant| {
            section.restrict_to(tenant);
            section.rows.iter().map(|row| row.texts[0].clone()).collect::<Vec<_>>()
        };
        assert_eq!(shown(Some("a")), ["public", "a's"]);
        assert_eq!(shown(None), ["public"]);
    }
}
