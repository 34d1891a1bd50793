//! Putting rules and captures on a board, and taking them off.
//!
//! A writer holds a record lock on the byte with its slot's number. What lasts only as long as its
//! writer, which is a capture or a run's rule, keeps that lock, so the kernel tells when it is stale.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use cordage_fault::{MAX_RULE_LEN, Rule};
use cordage_link::board::{Notice, SLOTS, TEXT_BYTES};
use cordage_link::clock;

use crate::error::{Error, Result};
use crate::home::{Fabric, Opened};

const _: () = assert!(MAX_RULE_LEN <= TEXT_BYTES);

/// A rule on a board, and its counts over all processes.
#[derive(Clone, Debug)]
pub struct Entry {
    /// Its number on the board.
    pub id: u64,
    /// The rule.
    pub rule: Rule,
    /// Whether it is for the processes of one `cordage run` alone.
    pub of_run: bool,
    /// The occasions that it has matched.
    pub matched: u64,
    /// Those on which it has fired.
    pub fired: u64,
    slot: usize,
}

/// The rules and captures of an embedded fabric, or of a tenant. A process should open each only once.
pub struct Board<'a> {
    fabric: &'a Fabric,
    tenant: Option<String>,
    opened: Opened,
    /// The slots that are this handle's for as long as it lives, and their ids.
    leased: Vec<(usize, u64)>,
}

/// Sets a record lock of `kind` on one byte, or with a command that only asks, says if it could.
pub(super) fn lock_byte(file: &OwnedFd, command: i32, kind: i32, byte: u64) -> bool {
    let mut lock = libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte as _,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: the commands for record locks read and write one `flock`. The program's errno is put back.
    let done = unsafe {
        let errno = *libc::__errno_location();
        let result = libc::fcntl(file.as_raw_fd(), command, &raw mut lock);
        *libc::__errno_location() = errno;
        result == 0
    };
    if command == libc::F_OFD_GETLK { !done || lock.l_type == libc::F_UNLCK as _ } else { done }
}

/// The rule in a notice. Anybody who shares the board may have written something else there.
pub(super) fn rule_of(notice: &Notice) -> Option<Rule> {
    match notice {
        Notice { is_capture: true, text, .. } => Rule::capture(text).ok(),
        Notice { run: 0, text, .. } => text.parse().ok(),
        Notice { text, .. } => text.parse().map(Rule::for_launch).ok(),
    }
}

impl<'a> Board<'a> {
    /// The caller's own board, which is made if need be.
    pub fn own(fabric: &'a Fabric) -> Result<Self> {
        Self::open(fabric, None, true)?.ok_or(Error::Version(fabric.path().into()))
    }

    /// A tenant's board, or else all that the caller may open: an operator's are everybody's.
    pub fn all(fabric: &'a Fabric, tenant: Option<String>, create: bool) -> Result<Vec<Self>> {
        let tenants = tenant.map_or_else(|| fabric.board_tenants(), |name| Ok(vec![Some(name)]))?;
        tenants
            .into_iter()
            .filter_map(|name| Self::open(fabric, name, create).transpose())
            .collect()
    }

    fn open(fabric: &'a Fabric, tenant: Option<String>, create: bool) -> Result<Option<Self>> {
        let opened = fabric.open_board(tenant.as_deref(), create)?;
        let board = opened.map(|opened| Self { fabric, tenant, opened, leased: Vec::new() });
        board.iter().for_each(Self::sweep);
        Ok(board)
    }

    /// Whose it is, under a daemon.
    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    fn lock(&self, slot: usize, kind: i32) -> bool {
        lock_byte(&self.opened.file, libc::F_SETLK, kind, slot as u64)
    }

    /// Takes down what writers that were killed have left.
    fn sweep(&self) {
        for (index, slot) in self.opened.board.slots.iter().enumerate() {
            if let Some(notice) = slot.read().filter(|notice| notice.run != 0 || notice.is_capture)
                && self.lock(index, libc::F_WRLCK)
            {
                self.take_down(index, notice.id);
                self.lock(index, libc::F_UNLCK);
            }
        }
    }

    fn take_down(&self, slot: usize, id: u64) {
        let board = &self.opened.board;
        if board.slots[slot].id.compare_exchange(id, 0, SeqCst, SeqCst).is_ok() {
            board.generation.fetch_add(1, SeqCst);
            self.fabric.remove_tap(id);
        }
    }

    fn next_id(&self) -> u64 {
        self.opened.board.last_id.fetch_add(1, SeqCst).wrapping_add(1)
    }

    fn put_up(&mut self, id: u64, rule: &Rule, run: u64, is_capture: bool) -> Result<Entry> {
        let board = &self.opened.board;
        let is_free = |slot: usize| board.slots[slot].id.load(SeqCst) == 0;
        let claim = |slot: &usize| {
            let unleased = self.leased.iter().all(|(leased, _)| leased != slot);
            let locked = is_free(*slot) && unleased && self.lock(*slot, libc::F_WRLCK);
            // Another writer may have filled it just before the lock was had.
            locked && (is_free(*slot) || !self.lock(*slot, libc::F_UNLCK))
        };
        let slot =
            (0..SLOTS).find(claim).ok_or(Error::full("the board of 128 rules and captures"))?;
        let (added, text) = (clock::nanos(clock::now()), rule.to_string());
        board.slots[slot].write(&Notice { id, run, added, is_capture, text });
        board.generation.fetch_add(1, SeqCst);
        match run != 0 || is_capture {
            true => self.leased.push((slot, id)),
            false => _ = self.lock(slot, libc::F_UNLCK),
        }
        Ok(Entry { id, rule: rule.clone(), of_run: run != 0, matched: 0, fired: 0, slot })
    }

    /// Adds all of the rules or none. With a `run` other than zero they are for the processes that have
    /// it in [`RUNS`](super::RUNS), and go when this handle does.
    pub fn add(&mut self, rules: &[Rule], run: u64) -> Result<Vec<Entry>> {
        let mut added = Vec::new();
        for rule in rules {
            let entry = self.put_up(self.next_id(), rule, run, false);
            added.push(entry.inspect_err(|_| added.iter().for_each(|entry| self.remove(entry)))?);
        }
        Ok(added)
    }

    /// Starts a capture, which goes when this handle does. Each message on the socket is an
    /// [`Offer`](super::Offer).
    pub fn capture(&mut self, filter: &Rule) -> Result<(Entry, OwnedFd)> {
        let id = self.next_id();
        let socket = self.fabric.tap(self.tenant(), id, true)?;
        let entry = self.put_up(id, filter, 0, true).inspect_err(|_| self.fabric.remove_tap(id))?;
        Ok((entry, socket))
    }

    /// The rules, oldest first.
    pub fn entries(&self) -> Vec<Entry> {
        let read = |slot: usize| {
            let notice = self.opened.board.slots[slot].read().filter(|it| !it.is_capture)?;
            let (id, rule, of_run) = (notice.id, rule_of(&notice)?, notice.run != 0);
            Some(self.recount(&Entry { id, rule, of_run, matched: 0, fired: 0, slot }))
        };
        let mut entries: Vec<_> = (0..SLOTS).filter_map(read).collect();
        entries.sort_by_key(|entry| entry.id);
        entries
    }

    /// An entry with its counts now. One that goes with this handle keeps them after its removal.
    pub fn recount(&self, entry: &Entry) -> Entry {
        let slot = &self.opened.board.slots[entry.slot];
        Entry {
            matched: slot.matched.load(SeqCst),
            fired: slot.fired.load(SeqCst),
            ..entry.clone()
        }
    }

    /// Takes a rule or a capture off.
    pub fn remove(&self, entry: &Entry) {
        self.take_down(entry.slot, entry.id);
    }

    /// Tells the processes of the changes, and waits until they are in force. Returns the ids of those
    /// that have not answered in time, such as stopped ones. They follow when they run again.
    pub fn publish(&self, patience: Duration) -> Result<Vec<u32>> {
        let (generation, start) = (self.opened.board.generation.load(SeqCst), clock::now());
        loop {
            let mut behind = self.fabric.rouse(self.tenant(), generation)?;
            let waited = clock::now() - start;
            if behind.is_empty() || waited >= patience {
                behind.sort_unstable();
                behind.dedup();
                return Ok(behind);
            }
            std::thread::sleep((waited / 8).max(Duration::from_micros(500)));
        }
    }
}

impl Drop for Board<'_> {
    fn drop(&mut self) {
        if !self.leased.is_empty() {
            self.leased.iter().for_each(|(slot, id)| self.take_down(*slot, *id));
            // If the daemon has gone, so have the processes' devices.
            let _ = self.publish(Duration::ZERO);
        }
    }
}
