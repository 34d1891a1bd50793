//! What `cordage block` prints for people.

use std::fmt::Write as _;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use cordage_block::report::{Listing, Progress, Scrub, Status, StoreStatus};
use cordage_units::show_size;

use crate::table::table;

fn word(state: impl std::fmt::Debug) -> String {
    format!("{state:?}").to_lowercase()
}

pub(super) fn listing(listing: &Listing) -> String {
    if listing.stores.is_empty() {
        return "No store is running.\n".into();
    }
    let stores = listing.stores.iter().map(|store| match &store.reason {
        Some(reason) => [store.name.clone(), "-".into(), "-".into(), format!("away: {reason}")],
        None => [
            store.name.clone(),
            show_size(store.size_bytes),
            show_size(store.free_bytes),
            "ready".into(),
        ],
    });
    let volumes = listing.volumes.iter().map(|volume| {
        let stores: Vec<_> = volume.stores.iter().map(|store| &*store.name).collect();
        [
            volume.volume.clone(),
            show_size(volume.size_bytes),
            volume.stripes.to_string(),
            volume.replicas.to_string(),
            stores.join(","),
            word(volume.state),
            if volume.served { "yes" } else { "no" }.into(),
        ]
    });
    table("", ["STORE", "SIZE", "FREE", "STATE"], stores)
        + "\n"
        + &table(
            "",
            ["VOLUME", "SIZE", "STRIPES", "REPLICAS", "STORES", "STATE", "SERVED"],
            volumes,
        )
}

pub(super) fn statuses(all: &[Status]) -> String {
    match all {
        [] => "No store that answers has a volume.\n".into(),
        _ => all.iter().map(status).collect::<Vec<_>>().join("\n"),
    }
}

pub(super) fn status(status: &Status) -> String {
    let Status { volume, stripes, replicas, .. } = status;
    let (state, size) = (word(status.state), show_size(status.size_bytes));
    let served = if status.served { "served" } else { "not served" };
    let mut text = format!(
        "volume {volume}: {state}, {served}; {size}, stripes {stripes}, replicas {replicas}\n"
    );
    let row = |store: &StoreStatus| {
        let remarks = [
            store.reason.clone(),
            store.progress.map(bar),
            store.replaces.as_ref().map(|old| format!("replaces {old}")),
            (store.copied_bytes > 0).then(|| format!("{} copied", show_size(store.copied_bytes))),
        ];
        [
            store.name.clone(),
            word(store.state),
            remarks.into_iter().flatten().collect::<Vec<_>>().join(", "),
        ]
    };
    text += &table("", ["STORE", "STATE", ""], status.stores.iter().map(row));
    if let Some(cache) = status.cache {
        let [used, size, dirty] =
            [cache.used_bytes, cache.size_bytes, cache.dirty_bytes].map(show_size);
        let _ = writeln!(
            text,
            "cache: {}, {used} of {size} used, {dirty} dirty (threshold {}%), {} hits, {} misses",
            cache.mode, cache.dirty_threshold, cache.hits, cache.misses
        );
    } else if status.needs_cache {
        text += "cache: a write-back cache may hold writes that the stores lack\n";
    }
    match status.scrub {
        Some(running @ Scrub { running: true, .. }) => {
            _ = writeln!(text, "scrub: {}", bar(running.progress))
        }
        Some(done) => _ = write!(text, "scrub: {}", scrub(&done)),
        None => {}
    }
    if status.repaired_blocks > 0 {
        let _ = writeln!(text, "repaired: {} blocks", status.repaired_blocks);
    }
    text
}

pub(super) fn scrub(scrub: &Scrub) -> String {
    let checked = show_size(scrub.progress.done_bytes);
    format!(
        "{checked} checked, {} blocks repaired, {} lost\n",
        scrub.repaired_blocks, scrub.lost_blocks
    )
}

fn bar(Progress { done_bytes, total_bytes }: Progress) -> String {
    const WIDTH: usize = 30;
    let percent = (done_bytes.min(total_bytes) * 100).checked_div(total_bytes).unwrap_or(0);
    let filled = "#".repeat(percent as usize * WIDTH / 100);
    format!("[{filled:-<WIDTH$}] {percent:3}% of {}", show_size(total_bytes))
}

/// A progress bar on standard error. A terminal has it redrawn, and a log gets a line now and then.
pub(super) struct Bar {
    label: &'static str,
    is_terminal: bool,
    shown: Instant,
    is_drawn: bool,
}

impl Bar {
    /// Dropping the function clears the bar.
    pub(super) fn of(label: &'static str) -> impl FnMut(Progress) {
        let mut bar = Self {
            label,
            is_terminal: io::stderr().is_terminal(),
            shown: Instant::now(),
            is_drawn: false,
        };
        move |progress| bar.show(progress)
    }

    fn show(&mut self, progress: Progress) {
        if self.is_terminal {
            let _ = write!(io::stderr(), "\r{} {}\x1b[K", self.label, bar(progress));
            self.is_drawn = true;
        } else if self.shown.elapsed() >= Duration::from_secs(5) {
            let _ = writeln!(io::stderr(), "{} {}", self.label, bar(progress));
            self.shown = Instant::now();
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if self.is_drawn {
            let _ = write!(io::stderr(), "\r\x1b[K");
        }
    }
}
