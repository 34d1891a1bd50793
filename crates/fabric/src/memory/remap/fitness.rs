//! Which memory can be moved without the program noticing.

use rustix::mm::MprotectFlags;

use super::Span;
use super::areas::{self, Area, Backing};

/// The `VmFlags` of plain memory. Any other, such as locked, wiped on fork or under userfaultfd, asks for
/// something that a file would not give.
const PLAIN: [&str; 11] = ["rd", "wr", "mr", "mw", "me", "ac", "nr", "sd", "hg", "nh", "mg"];

/// Whether `span` is within one mapping of plain private memory, and is no thread's stack.
pub(super) fn is_fit(span: &Span) -> bool {
    let (mut area, mut has_guard) = (None::<Area>, false);
    let is_plain = areas::search(c"/proc/thread-self/smaps", |line| {
        if let Some(next) = Area::parse(line) {
            let guards = |it: &Area| it.protection.is_empty() && it.span.end == next.span.start;
            has_guard = area.as_ref().is_some_and(guards);
            area = Some(next);
            return None;
        }
        let area = area.as_ref().filter(|area| area.span.end > span.start)?;
        if line.strip_prefix("ProtectionKey:").is_some_and(|key| key.trim() != "0") {
            return Some(false);
        }
        let mut flags = line.strip_prefix("VmFlags:")?.split_whitespace();
        Some(
            area.backing == Backing::Anonymous
                && area.protection == MprotectFlags::READ | MprotectFlags::WRITE
                && (area.span.start <= span.start && span.end <= area.span.end)
                && flags.all(|flag| PLAIN.contains(&flag)),
        )
    });
    let area = area.filter(|_| is_plain == Some(true));
    area.is_some_and(|area| may_be_stack(&area.span, span, has_guard) == Some(false))
}

/// A forked child would run on a moved stack before it could be given a copy.
///
/// A thread's stack lies under its descriptor, and the kernel knows where that is from the list of robust
/// mutexes in it. The first thread's descriptor is in plain memory, which has no guard page.
fn may_be_stack(area: &Span, span: &Span, has_guard: bool) -> Option<bool> {
    let here = 0;
    let mut found = area.contains(&(&raw const here).addr());
    for thread in std::fs::read_dir("/proc/self/task").ok()? {
        let thread: u32 = thread.ok()?.file_name().to_str()?.parse().ok()?;
        let (mut list, mut len) = (0usize, 0usize);
        // SAFETY: the kernel writes the two words.
        let failed = unsafe {
            libc::syscall(libc::SYS_get_robust_list, thread, &raw mut list, &raw mut len) != 0
        };
        if failed && std::io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH) {
            return None;
        }
        found |=
            (span.start..area.end).contains(&list) && (has_guard || thread != std::process::id());
    }
    Some(found)
}

/// Whether anything, such as a real card or io_uring, has pinned pages of this process. It would go on
/// using them after a move.
pub(super) fn has_pins() -> bool {
    let pinned = |line: &str| Some(line.strip_prefix("VmPin:")?.trim() != "0 kB");
    areas::search(c"/proc/thread-self/status", pinned).unwrap_or(true)
}
