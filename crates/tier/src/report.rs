//! What pagers and lenders show in `cordage status`.

use anyhow::Result;
use cordage_fabric::Device;
use cordage_fabric::status::{Audience, EndpointStatus, Figure, Section};
use serde::{Deserialize, Serialize};

const TAG: &[u8] = b"tier/1";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Paging {
    pub pid: u32,
    pub program: String,
    pub has_agent: bool,
    pub is_full: bool,
    pub copies: u64,
    pub hot: u64,
    pub cold: u64,
    pub faults: u64,
    pub read_ahead: u64,
    pub evicted: u64,
    pub scans: u64,
    pub damaged: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Lending {
    pub name: String,
    pub size: u64,
    pub lent: u64,
    pub borrowers: u64,
}

#[derive(Serialize, Deserialize)]
pub enum Bulletin {
    Pager(Paging),
    Lender(Lending),
}

impl Bulletin {
    pub fn post(&self, device: &Device) -> Result<()> {
        Ok(device.post_bulletin(&postcard::to_extend(self, TAG.to_vec())?)?)
    }
}

/// The tables `tiers` and `lenders`, unless they are empty.
pub fn sections(endpoints: &[EndpointStatus]) -> impl Iterator<Item = Section> + use<> {
    let figures = [
        Figure::gauge("hot_bytes", "The program's private anonymous pages that are in memory."),
        Figure::gauge("cold_bytes", "Those that are in the cold tier."),
        Figure::counter("faults", "Times that a thread has waited for a cold page."),
        Figure::counter("read_ahead_bytes", "What came back before it was asked for."),
        Figure::counter("evicted_bytes", "What has gone to the cold tier."),
        Figure::counter("scans", "Samples of a batch's use."),
        Figure::gauge("copies", "The places that still hold the cold pages."),
        Figure::gauge("full", "Whether eviction has stopped for want of room."),
        Figure::counter("damaged", "Copies of pages that failed their checksum."),
    ];
    let mut tiers =
        Section::new("tiers", &["pid", "pager"], &figures).with_notes(&["program", "decider"]);
    let figures = [
        Figure::gauge("size_bytes", "What it may lend."),
        Figure::gauge("lent_bytes", "What it has lent."),
        Figure::gauge("borrowers", "The pagers that it has lent to."),
    ];
    let mut lenders = Section::new("lenders", &["name", "pid"], &figures);
    for endpoint in endpoints {
        let audience = endpoint.tenant.clone().map_or(Audience::Everybody, Audience::Tenant);
        let own = endpoint.pid.to_string();
        match endpoint.bulletin.strip_prefix(TAG).and_then(|it| postcard::from_bytes(it).ok()) {
            Some(Bulletin::Pager(it)) => tiers.push(
                audience,
                &[
                    &it.pid.to_string(),
                    &own,
                    &it.program,
                    ["fallback", "agent"][usize::from(it.has_agent)],
                ],
                &[
                    it.hot,
                    it.cold,
                    it.faults,
                    it.read_ahead,
                    it.evicted,
                    it.scans,
                    it.copies,
                    it.is_full.into(),
                    it.damaged,
                ],
            ),
            Some(Bulletin::Lender(it)) => {
                lenders.push(audience, &[&it.name, &own], &[it.size, it.lent, it.borrowers]);
            }
            None => {}
        }
    }
    [tiers, lenders].into_iter().filter(|section| !section.rows.is_empty())
}

#[cfg(test)]
mod tests {
    use cordage_fuzz::{blank, fuzz};

    use super::*;

    #[test]
    fn fuzz_a_bulletin_gives_one_whole_row_or_none() {
        let pager =
            Bulletin::Pager(Paging { pid: 9, program: "redis".into(), hot: 1 << 40, ..blank() });
        let bulletins = [pager, Bulletin::Lender(Lending { name: "pool".into(), ..blank() })];
        let mut endpoints: [EndpointStatus; 1] = [blank()];
        fuzz(2000, |mutator| {
            let sound = postcard::to_extend(mutator.pick(&bulletins), TAG.to_vec()).unwrap();
            endpoints[0].bulletin = mutator.mutated(&sound);
            let Some(section) = sections(&endpoints).next() else { return false };
            let [row] = &section.rows[..] else { panic!("{section:?}") };
            assert_eq!(
                (row.texts.len(), row.values.len()),
                (section.labels.len() + section.notes.len(), section.figures.len())
            );
            true
        });
    }
}
