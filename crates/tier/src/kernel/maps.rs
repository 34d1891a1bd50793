//! A process's mappings, and which of their pages are in memory.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;

use super::call;

/// Private anonymous mappings with nothing but gaps between them.
#[derive(Debug, PartialEq, Eq)]
pub struct Stretch {
    /// From the end of the other mapping before them to the start of the one after.
    pub bounds: Range<u64>,
    pub mappings: Vec<Range<u64>>,
}

/// Reads an open `/proc/PID/maps`.
pub fn stretches(mut maps: &File) -> io::Result<Vec<Stretch>> {
    let mut text = Vec::new();
    maps.rewind()?;
    maps.read_to_end(&mut text)?;
    Ok(parse(&String::from_utf8_lossy(&text)))
}

fn parse(text: &str) -> Vec<Stretch> {
    let mapping = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        let is_private = fields.next()?.ends_with('p');
        let name = fields.nth(3);
        let is_anonymous = name.is_none_or(|name| name == "[heap]" || name.starts_with("[anon:"));
        Some((range, is_private && is_anonymous))
    };
    let (mut all, mut start, mut mappings) = (Vec::new(), None, Vec::<Range<u64>>::new());
    for (range, is_ours) in text.lines().filter_map(mapping) {
        if is_ours {
            mappings.push(range);
        } else if let Some(first) = mappings.first() {
            let bounds = start.replace(range.end).unwrap_or(first.start)..range.start;
            all.push(Stretch { bounds, mappings: std::mem::take(&mut mappings) });
        } else {
            start = Some(range.end);
        }
    }
    // Beyond the stack there is nothing that can be registered.
    all
}

/// The runs of pages from the start of `range` on that hold data, and the address at which the look
/// ended. It takes well under a millisecond. `pagemap` is an open `/proc/PID/pagemap`.
pub fn filled(pagemap: &File, range: &Range<u64>) -> io::Result<(Vec<Range<u64>>, u64)> {
    const PRESENT: u64 = 1 << 3;
    const SWAPPED: u64 = 1 << 4;
    const ZERO: u64 = 1 << 5;
    let mut runs = [[0u64; 3]; 256];
    let (room, most) = ([runs.as_mut_ptr() as u64, runs.len() as u64], 16 << 10);
    let mut words = [96, 0, range.start, range.end, 0, room[0], room[1], most, ZERO, ZERO, 0, 0];
    words[10] = PRESENT | SWAPPED;
    // SAFETY: `PAGEMAP_SCAN` writes no more runs than there is room for.
    let count = unsafe { call(pagemap, (b'f', 16), &mut words) }?;
    Ok((runs[..count].iter().map(|[start, end, _]| *start..*end).collect(), words[4]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_covers_the_gaps_up_to_other_mappings() {
        let text = "1000-2000 r-xp 0 fe:00 12 /bin/a name\n3000-4000 rw-p 0 00:00 0 [heap]\n\
                    5000-6000 ---p 0 00:00 0\n8000-9000 rw-s 0 00:01 7 /dev/zero (deleted)\n\
                    9000-a000 rw-p 0 00:00 0 [anon:x y]\nb000-c000 rw-p 0 00:00 0 [stack]\n";
        let found: Vec<_> =
            parse(text).into_iter().map(|it| (it.bounds, it.mappings.len())).collect();
        assert_eq!(found, [(0x2000..0x8000, 2), (0x9000..0xb000, 1)]);
    }
}
