//! `cordage top`: a fabric's traffic, live.

mod draw;
mod rates;
mod units;

use std::collections::VecDeque;
use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cordage_fabric::Fabric;
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use signal_hook::consts::{SIGINT, SIGTERM};

use self::rates::{Interval, Level, Order, Sample};
use crate::{FabricOption, status};

/// The first rates are shown after this long, and a signal or a new size is noticed within it.
const MOMENT: Duration = Duration::from_millis(250);
/// The intervals that the charts remember.
const HISTORY: usize = 512;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    fabric: FabricOption,

    /// The time between updates, such as 2, 0.5s or 250ms
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = units::interval)]
    interval: Duration,
}

/// What is shown, and what the keys have chosen.
struct View {
    fabric: String,
    interval: Interval,
    /// Bytes and messages a second, the latest first.
    history: VecDeque<[u64; 2]>,
    /// Why the last sample could not be taken.
    trouble: Option<String>,
    /// The traffic is page 0, and the sections follow.
    page: usize,
    depth: Level,
    order: Order,
    /// The first row on the screen, and how many fit.
    scroll: usize,
    height: usize,
    paused: bool,
}

fn sample(options: &cordage_fabric::Options) -> Result<Sample> {
    // Opened each time, since a daemon may have come or gone.
    let fabric = Fabric::open(options)?;
    Ok(Sample::new(status::survey(&fabric)?, fabric.is_managed(), Instant::now()))
}

pub fn top(options: Options) -> Result<()> {
    ensure!(
        io::stdout().is_terminal(),
        "top needs a terminal; `cordage status --json` and `cordage metrics` print the figures"
    );
    let fabric = options.fabric.options()?;
    let mut view = View {
        fabric: fabric.directory().to_string_lossy().escape_debug().to_string(),
        interval: Interval::new(sample(&fabric)?),
        history: VecDeque::new(),
        trouble: None,
        page: 0,
        depth: Level::QueuePair,
        order: Order::Bytes,
        scroll: 0,
        height: 0,
        paused: false,
    };
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, stop.clone())?;
    }
    block_resizes();
    let mut terminal = ratatui::try_init()?;
    let shown = view.show(&mut terminal, &fabric, options.interval, &stop);
    drop(terminal);
    shown.and(ratatui::try_restore().map_err(Into::into))
}

/// crossterm overlooks keys that arrive together with SIGWINCH, so the window is measured instead.
fn block_resizes() {
    // SAFETY: zeroes are an empty set, and the pointers are to a live one.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGWINCH);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
    }
}

impl View {
    fn show(
        &mut self,
        terminal: &mut DefaultTerminal,
        fabric: &cordage_fabric::Options,
        period: Duration,
        stop: &AtomicBool,
    ) -> Result<()> {
        let (mut due, mut changed) = (Instant::now() + period.min(MOMENT), true);
        while !stop.load(Ordering::Relaxed) {
            if changed || terminal.size()? != terminal.get_frame().area().as_size() {
                terminal.draw(|frame| draw::screen(frame, self))?;
            }
            changed = event::poll(due.saturating_duration_since(Instant::now()).min(MOMENT))?;
            if changed && matches!(event::read()?, Event::Key(key) if !self.press(key)) {
                break;
            }
            if Instant::now() >= due {
                if !self.paused {
                    self.trouble = sample(fabric)
                        .map(|new| self.advance(new))
                        .err()
                        .map(|error| format!("{error:#}").replace(char::is_control, " "));
                }
                (due, changed) = (Instant::now() + period, true);
            }
        }
        Ok(())
    }

    fn advance(&mut self, sample: Sample) {
        self.interval.advance(sample);
        let total = self.interval.total();
        self.history.truncate(HISTORY - 1);
        self.history.push_front([total.bytes_sent as u64, total.messages_sent as u64]);
    }

    /// Acts on a key. False if it is one that quits.
    fn press(&mut self, key: KeyEvent) -> bool {
        let pages = 1 + self.interval.sections().count();
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return false,
            KeyCode::Char('q' | 'Q') | KeyCode::Esc => return false,
            KeyCode::Char('1') => self.depth = Level::Tenant,
            KeyCode::Char('2') => self.depth = Level::Process,
            KeyCode::Char('3') => self.depth = Level::QueuePair,
            KeyCode::Char('s') => self.order = self.order.next(),
            KeyCode::Char('p' | ' ') => self.paused ^= true,
            KeyCode::Tab | KeyCode::Right => {
                (self.page, self.scroll) = ((self.page + 1) % pages, 0)
            }
            KeyCode::BackTab | KeyCode::Left => {
                (self.page, self.scroll) = ((self.page + pages - 1) % pages, 0);
            }
            KeyCode::Up | KeyCode::Char('k') => self.scroll = self.scroll.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.scroll += 1,
            KeyCode::PageUp => self.scroll = self.scroll.saturating_sub(self.height),
            KeyCode::PageDown => self.scroll += self.height,
            KeyCode::Home => self.scroll = 0,
            // Drawing brings it back to the last screenful.
            KeyCode::End => self.scroll = usize::MAX,
            _ => {}
        }
        true
    }
}
