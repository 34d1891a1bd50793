//! Where traces and explanations are written.

use std::ffi::OsStr;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::fs::{Mode, OFlags};

/// The variable that turns tracing on.
pub const TRACE: &str = "CORDAGE_TRACE";
/// The one that turns explanations on.
pub const EXPLAIN: &str = "CORDAGE_EXPLAIN";
/// After this many sentences that differ only in their numbers, only the 100th, the 1,000th and so on
/// are written.
const REPEATS: u64 = 10;

/// Standard error, or a file. It keeps no descriptor, which the program might close, and takes no
/// lock, which a forked child might find held.
#[derive(Debug, PartialEq, Eq)]
pub struct Log(Option<PathBuf>);

impl Log {
    /// Reads a variable's value: `on`, `off`, or a file's absolute path.
    pub fn parse(value: &OsStr) -> Result<Option<Self>, &'static str> {
        match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "off" | "0" | "no" | "false" => Ok(None),
            "on" | "1" | "yes" | "true" => Ok(Some(Self(None))),
            _ if value.as_encoded_bytes().starts_with(b"/") => Ok(Some(Self(Some(value.into())))),
            _ => Err("must be on, off or the absolute path of a file"),
        }
    }

    /// Its file, unless it is standard error.
    pub fn file(&self) -> Option<&Path> {
        self.0.as_deref()
    }

    fn named_by(variable: &str) -> Option<Self> {
        Self::parse(&std::env::var_os(variable)?).ok()?
    }

    /// That of the trace, if it is on.
    #[inline]
    pub fn trace() -> Option<&'static Self> {
        static LOG: OnceLock<Option<Log>> = OnceLock::new();
        LOG.get_or_init(|| Self::named_by(TRACE)).as_ref()
    }

    /// That of the explanations, if they are on.
    #[inline]
    pub fn explanations() -> Option<&'static Self> {
        static LOG: OnceLock<Option<Log>> = OnceLock::new();
        LOG.get_or_init(|| Self::named_by(EXPLAIN)).as_ref()
    }

    /// Writes a line with one system call, so that processes can share a file.
    pub fn line(&self, text: impl Display) {
        let line = format!("cordage[{}]: {text}\n", std::process::id());
        let Some(path) = &self.0 else { return write(std::io::stderr().as_fd(), &line) };
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::CLOEXEC;
        if let Ok(file) = rustix::fs::open(path, flags, Mode::from_raw_mode(0o666)) {
            write(file.as_fd(), &line);
        }
    }

    /// Writes a sentence, unless many like it have been written.
    pub fn tell(&self, sentence: &str) {
        static COUNTS: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];
        let mut shape = DefaultHasher::new();
        let words = sentence.split(' ').filter(|word| !word.contains(|c: char| c.is_ascii_digit()));
        words.for_each(|word| word.hash(&mut shape));
        match COUNTS[shape.finish() as usize % COUNTS.len()].fetch_add(1, Ordering::Relaxed) + 1 {
            ..REPEATS => self.line(format_args!("{sentence}.")),
            count if count == 10u64.pow(count.ilog10()) => self.line(format_args!(
                "{sentence}. (That makes {count} like it; the next to be shown is number {count}0.)"
            )),
            _ => {}
        }
    }
}

fn write(fd: BorrowedFd<'_>, line: &str) {
    let mut rest = line.as_bytes();
    while let Ok(written @ 1..) = rustix::io::retry_on_intr(|| rustix::io::write(fd, rest)) {
        rest = &rest[written..];
        if rest.is_empty() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_one_sentence_is_thinned_and_hides_no_other() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let log = Log::parse(file.path().as_os_str()).unwrap().unwrap();
        (0..1500).for_each(|id| log.tell(&format!("request {id:#x} failed")));
        log.tell("something else failed");
        let text = std::fs::read_to_string(file).unwrap();
        assert_eq!(text.lines().count(), 10 + 2 + 1, "{text}");
        assert!(text.contains("request 0x3e7 failed. (That makes 1000 like it"), "{text}");
    }
}
