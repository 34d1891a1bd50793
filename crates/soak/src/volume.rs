//! A volume's client, which knows what each block may hold.

use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::Duration;

use cordage_testkit::NbdClient;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const BLOCK: usize = 4096;
pub const BYTES: usize = 8 << 20;
const PAUSE: Duration = Duration::from_millis(100);

/// What a write with this stamp puts in a block. Stamp 0 is zeroes.
fn contents(block: usize, stamp: u64) -> Vec<u8> {
    let line = |index: u64| [stamp, block as u64, index, !stamp].map(u64::to_le_bytes);
    match stamp {
        0 => vec![0; BLOCK],
        _ => (0..8).map(|index| line(index).as_flattened().repeat(16)).collect::<Vec<_>>().concat(),
    }
}

pub struct Checker {
    socket: PathBuf,
    journal: File,
    is_flawed: bool,
    random: SmallRng,
    /// For each block the last acknowledged write, and those since that were cut short.
    stamps: Vec<Vec<u64>>,
    /// Where reading goes on, so that every block has its turn.
    cursor: usize,
}

impl Checker {
    /// Runs one on a thread, until the result is dropped and the server has gone.
    pub fn start(socket: PathBuf, journal: File, seed: u64, is_flawed: bool) -> Arc<()> {
        let (random, stamps) = (SmallRng::seed_from_u64(seed), vec![vec![0]; BYTES / BLOCK]);
        let checker = Self { socket, journal, is_flawed, random, stamps, cursor: 0 };
        let wanted = Arc::new(());
        let weak = Arc::downgrade(&wanted);
        std::thread::spawn(move || checker.run(&weak));
        wanted
    }

    fn run(mut self, wanted: &Weak<()>) {
        let mut client = None;
        while wanted.strong_count() > 0 {
            client = client.or_else(|| NbdClient::try_connect(&self.socket, None).ok());
            match client.as_mut().map(|client| self.round(client)) {
                Some(Ok(())) => self.note("."),
                Some(Err(_)) => {
                    self.note("x");
                    client = None;
                }
                None => {}
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn note(&mut self, text: &str) {
        self.journal.write_all(text.as_bytes()).expect("write the journal");
    }

    fn round(&mut self, client: &mut NbdClient) -> io::Result<()> {
        for _ in 0..3 {
            let most = 1 << self.random.random_range(0..7);
            let len = self.random.random_range(1..=most);
            let start = self.random.random_range(0..=self.stamps.len() - len);
            self.write(client, start..start + len)?;
            if self.random.random_ratio(1, 3) {
                self.read(client, start..start + len)?;
            }
        }
        let start = self.cursor;
        self.cursor = (start + 32) % self.stamps.len();
        self.read(client, start..start + 32)
    }

    fn write(&mut self, client: &mut NbdClient, blocks: Range<usize>) -> io::Result<()> {
        let (way, offset) = (self.random.random_range(0..16), blocks.start * BLOCK);
        let stamp = if way == 0 { 0 } else { self.random.random_range(1..u64::MAX) };
        let mut data =
            blocks.clone().map(|block| contents(block, stamp)).collect::<Vec<_>>().concat();
        data[0] ^= u8::from(self.is_flawed);
        self.stamps[blocks.clone()].iter_mut().for_each(|stamps| stamps.push(stamp));
        match way {
            0 => client.write_zeroes(offset, data.len())?,
            1 => client.write(offset, &data)?,
            _ => client.write_unflushed(offset, &data)?,
        }
        self.stamps[blocks].fill(vec![stamp]);
        Ok(())
    }

    /// A block that has been read once must stay as it was seen.
    fn read(&mut self, client: &mut NbdClient, blocks: Range<usize>) -> io::Result<()> {
        let data = client.read(blocks.start * BLOCK, blocks.len() * BLOCK)?;
        for (block, data) in blocks.zip(data.chunks(BLOCK)) {
            let stamps = &mut self.stamps[block];
            match stamps.iter().find(|&&stamp| contents(block, stamp) == data) {
                Some(&stamp) => *stamps = vec![stamp],
                None => {
                    let stamps: Vec<_> = stamps.iter().map(|stamp| stamp.to_le_bytes()).collect();
                    let head = &data[..16];
                    self.note(&format!(
                        "!block {block} starts {head:02x?}, and its stamps are {stamps:02x?}"
                    ));
                }
            }
        }
        Ok(())
    }
}
