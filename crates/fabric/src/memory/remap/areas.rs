//! This process's mappings, read from `/proc` without allocating.

use std::ffi::CStr;

use rustix::fs::{self, Mode, OFlags};
use rustix::mm::MprotectFlags;

use super::{Span, common};
use crate::memory::mappable::token_in;

/// One line of `maps`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Area {
    pub(super) span: Span,
    pub(super) protection: MprotectFlags,
    /// Of its first byte, in its file.
    pub(super) offset: usize,
    pub(super) backing: Backing,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Backing {
    /// Private memory without a file.
    Anonymous,
    /// A shared mapping of the memory file with this token.
    File(u64),
    Other,
}

impl Area {
    pub(super) fn parse(line: &str) -> Option<Self> {
        let hex = |digits| usize::from_str_radix(digits, 16).ok();
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let (span, rights, offset) = (hex(start)?..hex(end)?, fields.next()?, hex(fields.next()?)?);
        let name = fields.nth(2).unwrap_or_default().trim();
        let mut protection = MprotectFlags::empty();
        protection.set(MprotectFlags::READ, rights.contains('r'));
        protection.set(MprotectFlags::WRITE, rights.contains('w'));
        protection.set(MprotectFlags::EXEC, rights.contains('x'));
        let backing = match rights.ends_with('s') {
            true => token_in(name).map_or(Backing::Other, Backing::File),
            false if matches!(name, "" | "[heap]") || name.starts_with("[anon:") => {
                Backing::Anonymous
            }
            false => Backing::Other,
        };
        Some(Self { span, protection, offset, backing })
    }

    /// The part of it that is within `span`.
    pub(super) fn within(&self, span: &Span) -> Option<Self> {
        let span = common(&self.span, span)?;
        Some(Self { offset: self.offset + (span.start - self.span.start), span, ..*self })
    }
}

/// Passes a file's lines to `each` until it has an answer. A line is cut short if it is long, or where
/// it is not UTF-8.
pub(super) fn search<T>(path: &CStr, mut each: impl FnMut(&str) -> Option<T>) -> Option<T> {
    let file = fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let (mut chunk, mut line, mut len) = ([0; 1024], [0; 160], 0);
    loop {
        let count = rustix::io::read(&file, &mut chunk).ok().filter(|count| *count > 0)?;
        for &byte in &chunk[..count] {
            if byte == b'\n' {
                let text = line[..std::mem::take(&mut len)].utf8_chunks().next();
                if let Some(answer) = each(text.map_or("", |text| text.valid())) {
                    return Some(answer);
                }
            } else if len < line.len() {
                (line[len], len) = (byte, len + 1);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_memory_without_a_file_is_anonymous() {
        let backing = |rights, name| {
            let line = format!("1000-3000 {rights} 00002000 00:01 77          {name}");
            Area::parse(&line).unwrap().backing
        };
        let file = "/memfd:cordage-00000000000000ab (deleted)";
        assert_eq!(backing("rw-s", file), Backing::File(0xab));
        for name in ["", "[heap]", "[anon:a name]"] {
            assert_eq!(backing("rw-p", name), Backing::Anonymous);
        }
        for (rights, name) in [("rw-p", file), ("rw-s", "/dev/zero (deleted)"), ("rw-p", "[stack]")]
        {
            assert_eq!(backing(rights, name), Backing::Other);
        }
        assert_eq!(Area::parse("Size:       8 kB"), None);
        let area = Area::parse("1000-4000 r--p 00002000 00:00 0 ").unwrap();
        let part = area.within(&(0x2000..0x9000)).unwrap();
        assert_eq!((part.span, part.offset), (0x2000..0x4000, 0x3000));
    }
}
